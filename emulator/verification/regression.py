"""Repeating a recorded run, and telling changed values from changed times."""

from collections import defaultdict
from collections.abc import Iterator
from math import isclose
from pathlib import Path
from typing import NamedTuple

import numpy as np

from emulator.commands.common import inputs_of
from emulator.options import RunOptions
from emulator.subject import model_of
from emulator.verification.comparison import Tally
from emulator.verification.options import VerifyOptions
from emulator.verification.proof import basis, executed, temperatures, workbench
from emulator.verification.recording import Witness, to_repeat
from emulator.verification.reference import follow
from emulator.verification.script import Case, Ids
from emulator.verification.ties import Draws, relative_error
from reports.loading import load_saved_run
from reports.records import PlanRecord
from reports.verification import SavedRequest, SavedRun, TimingChange, VerificationResult
from runtime.providers.base import Floats

SAME_TIME = 1e-9
"""Sums of floats may round differently on another machine."""


def check_record(options: VerifyOptions, path: Path) -> VerificationResult:
    saved = load_saved_run(path)
    repeated = to_repeat(options, saved, path)
    examiner = _Examiner(saved, repeated, options.tolerance)
    result, now = examiner.run(repeated, path.parent)
    changes, limit = list(_timing_changes(saved, now)), options.timing_tolerance
    return VerificationResult(
        inputs=inputs_of(options) | inputs_of(repeated),
        model=str(repeated.model),
        chip=result.hardware.name,
        provider=now.provider,
        adapter=now.adapter,
        basis=basis(repeated, f"{path}, recorded on {saved.provider}", options.tolerance),
        checks=[examiner.tally(now, result.plan).check(result.plan)],
        timing_changes=changes,
        timing_passed=limit is None
        or all(c.change is not None and abs(c.change) <= limit for c in changes),
    )


def _timing_changes(saved: SavedRun, now: SavedRun) -> Iterator[TimingChange]:
    for name in now.times | saved.times:
        old, new = saved.times.get(name), now.times.get(name)
        if old is None or new is None or not isclose(old, new, rel_tol=SAME_TIME):
            change = new / old - 1 if old and new is not None else None
            yield TimingChange(name=name, recorded=old, now=new, change=change)


class _Seen(NamedTuple):
    error: float
    plausible: bool
    """Whether logits within the tolerance could have given the recorded token."""


class _Examiner(Witness):
    """Holds each row of logits against the record while the whole row is at hand."""

    def __init__(self, saved: SavedRun, options: RunOptions, tolerance: float) -> None:
        super().__init__()
        self._saved, self._options, self._tolerance = saved, options, tolerance
        self._draws = Draws(temperatures(options, len(saved.outputs)), options.seed, tolerance)
        self._seen: defaultdict[int, list[_Seen]] = defaultdict(list)

    def see_logits(self, request: int, logits: Floats) -> None:
        super().see_logits(request, logits)
        output, requests = len(self._seen[request]), self._saved.outputs
        if request >= len(requests) or output >= len(requests[request].token_ids):
            return
        old, error = requests[request], np.inf
        if output < len(old.top_logits) and max(ids := old.top_token_ids[output]) < len(logits):
            # The recorded tokens must have their logits still, and no other may have passed them.
            now = np.stack([logits[ids], np.sort(logits)[::-1][: len(ids)]])
            error = relative_error(now, np.array([old.top_logits[output]] * 2), logits)
        plausible = self._draws.could_give(request, logits, old.token_ids[output])
        self._seen[request].append(_Seen(error, plausible))

    def tally(self, now: SavedRun, plan: PlanRecord) -> Tally:
        saved, tally = self._saved, Tally(self._tolerance)
        if len(saved.outputs) != len(now.outputs):
            tally.faults.append(f"{len(now.outputs)} requests ran, not {len(saved.outputs)}.")
        for request, pair in enumerate(zip(saved.outputs, now.outputs, strict=False)):
            self._judge(tally, request, *pair, plan)
        if not (tally.token_ties or tally.expert_ties):  # After one, other bytes may be right.
            old, new = saved.collective_payload_bytes, now.collective_payload_bytes
            tally.faults += [
                f"{kind} carried {new.get(kind, 0):,} bytes, not {old.get(kind, 0):,}."
                for kind in old | new
                if old.get(kind, 0) != new.get(kind, 0)
            ]
        return tally

    def _judge(
        self, tally: Tally, request: int, old: SavedRequest, new: SavedRequest, plan: PlanRecord
    ) -> None:
        """Up to the first fault or near-tie, after which the two runs have nothing in common."""
        if old.prompt_token_ids != new.prompt_token_ids:
            tally.fail(request, "the prompt has other tokens")
            return
        pairs = enumerate(zip(old.experts, new.experts, strict=False))
        rerouted = next((position for position, (was, now) in pairs if was != now), np.inf)
        outputs = zip(old.token_ids, new.token_ids, self._seen[request], strict=False)
        for output, (was, token, seen) in enumerate(outputs):
            if rerouted < len(old.prompt_token_ids) + output:
                if self._experts_tie(old, new, int(rerouted), plan):
                    tally.expert_ties += 1
                else:
                    tally.fail(request, f"position {rerouted} went to other experts")
                return
            if not tally.logits_agree(request, output, seen.error):
                return
            if token != was:
                if seen.plausible:
                    tally.token_ties += 1
                else:
                    tally.fail(request, f"output {output} is token {token}, not {was}")
                return
        for name in ("token_ids", "top_logits", "experts"):
            if (had := len(getattr(old, name))) != (has := len(getattr(new, name))):
                tally.fail(request, f"there are {has} entries of {name}, not {had}")
                return

    def _experts_tie(
        self, old: SavedRequest, new: SavedRequest, position: int, plan: PlanRecord
    ) -> bool:
        """Whether the unsharded model, within the tolerance, can choose as either run did."""
        options, length = self._options, position + 1
        now = _routes(new.experts[:length])
        try:
            recorded = _routes(old.experts[:length]).reshape(now.shape)
        except ValueError:
            return False
        stages = max(plan.pp, plan.prefill.pp if plan.prefill else 1)
        bench = workbench(options, *executed(options, model_of(options), stages), "numpy")
        case = Case((new.prompt_token_ids + new.token_ids)[:length], length)
        (first, second), _ = follow(bench, [case, case], [recorded, now], self._tolerance)
        return np.array_equal(first.routes, recorded) and np.array_equal(second.routes, now)


def _routes(experts: list[str]) -> Ids:
    return np.array([[ids.split() for ids in token.split("|")] for token in experts]).astype(int)
