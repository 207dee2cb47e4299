"""Playing the same requests on a sharding and on the unsharded model, and comparing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isfinite

import numpy as np

from emulator.verification.locating import locate
from emulator.verification.reference import follow
from emulator.verification.rig import Sharding, Workbench
from emulator.verification.script import Answer, Case, answers
from emulator.verification.ties import nearly_best, relative_error
from reports.records import PlanRecord
from reports.verification import Check, Divergence, off_by
from runtime.graph.tensors import Split

ONLY_FUSED = (
    "With a kernel for each op every value is right, so only the fused kernels, which `run` uses, "
    "are wrong."
)
NO_OP = "No single op is off by more than the tolerance when the requests are played again."


@dataclass
class Tally:
    """What a comparison has found so far."""

    tolerance: float
    tokens: int = 0
    error: float = 0.0
    token_ties: int = 0
    expert_ties: int = 0
    experts_reached: float | None = None
    faults: list[str] = field(default_factory=list)

    def logits_agree(self, request: int, output: int, error: float) -> bool:
        self.tokens += 1
        self.error = max(self.error, error)
        return error <= self.tolerance or self.fail(
            request, f"a logit of output {output} is {off_by(error)}"
        )

    def fail(self, request: int, fault: str) -> bool:
        self.faults.append(f"Request {request}: {fault}.")
        return False

    def check(self, plan: PlanRecord, divergence: Divergence | None = None) -> Check:
        return Check(
            plan=plan,
            passed=not self.faults,
            max_logit_error=self.error if isfinite(self.error) else None,
            compared_tokens=self.tokens,
            near_tie_tokens=self.token_ties,
            near_tie_experts=self.expert_ties,
            experts_reached=self.experts_reached,
            faults=self.faults,
            divergence=divergence,
        )


def compare(
    bench: Workbench,
    sharding: Sharding,
    plan: PlanRecord,
    cases: Sequence[Case],
    expected: Sequence[Answer],
    tolerance: float,
) -> Check:
    """The kernels are fused, as in `run`. Only a failure is played again unfused."""
    with bench.rig(sharding) as rig:
        actual = answers([(step, rig.execute(step)) for step in rig.steps(cases)])
    tally, judges = Tally(tolerance), dict(enumerate(expected))
    if experts := max(bench.graph.counts(Split.EXPERTS), default=0):
        layers = np.concatenate([answer.routes for answer in actual]).swapaxes(0, 1)
        tally.experts_reached = sum(len(np.unique(ids)) for ids in layers) / len(layers) / experts

    rerouted = [r for r, answer in enumerate(actual) if (answer.routes != judges[r].routes).any()]
    if rerouted:
        routes = [actual[r].routes for r in rerouted]
        again, tally.expert_ties = follow(bench, [cases[r] for r in rerouted], routes, tolerance)
        judges.update(zip(rerouted, again, strict=True))
    for request, answer in enumerate(actual):
        _judge(tally, request, answer, judges[request])
    if not tally.faults:
        return tally.check(plan)

    divergence = locate(bench, sharding, cases, tolerance)
    unlocated = NO_OP if bench.provider == "numpy" else ONLY_FUSED
    tally.faults.insert(0, str(divergence or unlocated))
    return tally.check(plan, divergence)


def _judge(tally: Tally, request: int, actual: Answer, expected: Answer) -> None:
    """A request's first fault is enough."""
    for output, logits in enumerate(expected.logits):
        if not tally.logits_agree(request, output, relative_error(actual.logits[output], logits)):
            return
        token, best = int(actual.tokens[output]), int(expected.tokens[output])
        if not nearly_best(logits, token, tally.tolerance):
            tally.fail(request, f"output {output} is token {token}, not {best}")
            return
        tally.token_ties += token != best
    if len(positions := np.flatnonzero((actual.routes != expected.routes).any(axis=(1, 2)))):
        tally.fail(request, f"position {positions[0]} went to other experts, with no near-tie")
