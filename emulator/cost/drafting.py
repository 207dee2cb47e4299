"""What speculation adds to a step: the drafter's passes, and packing the accepted KV rows.

As in engines, the drafter's first pass covers every row of the step, prompts included. Each later
pass has a row for each path of each decoding request.
"""

from dataclasses import dataclass

from emulator.cost.model import CostModel
from emulator.cost.roofline import Array, Parts
from emulator.cost.stages import CONTEXTS, stage_terms
from emulator.cost.terms import KernelTerm, Term, Traffic
from parallelism.placement import Placement
from parallelism.speculation import Speculation
from runtime.graph.attention import Stateful
from runtime.graph.graph import OUTSIDE, Graph
from runtime.graph.ops import Op
from runtime.graph.work import Measure, Work


@dataclass(eq=False)
class DraftTerm(Term):
    """A term of the drafter, in the measures of the model's step."""

    inner: Term
    share: float
    """Its own units for each of the step's."""
    runs: int

    def parts(self, units: Array) -> Parts:
        one, runs = self.inner.parts(units * self.share), self.runs
        seconds = (one.latency * runs, one.compute * runs, one.movement * runs)
        return Parts(*seconds, one.sharpness, one.handling * runs)


def with_drafting(
    terms: list[Term],
    graph: Graph,
    speculation: Speculation,
    cost: CostModel,
    placement: Placement,
    stage: int,
) -> list[Term]:
    """A stage's terms, with those that speculation puts before and after them."""
    first, last = graph.first.ops[0], graph.last.ops[-1]
    if speculation.paths > 1:  # A single path is accepted where it lies.
        row = sum(op.token_bytes * layers for op, layers in graph.ops(Stateful))
        work = Work("other", Measure.DECODES, bytes=2 * row * speculation.depth)
        packing = KernelTerm(last, (OUTSIDE,), "other", work.per, work, cost.kernel(work))
        terms = [*terms, _as_draft(last, packing, work.per, 1 / speculation.width)]
    if stage != speculation.stage:
        return terms
    if speculation.own_layer:
        return terms + _passes(last, speculation, cost, placement, stage)
    return _passes(first, speculation, cost, placement, stage) + terms


def _passes(
    anchor: Op, speculation: Speculation, cost: CostModel, placement: Placement, stage: int
) -> list[Term]:
    if not (program := speculation.program):
        return []
    own = Placement(cost.cluster, program.plan, placement.stage(stage)[0])
    width, paths, later = speculation.width, speculation.paths, speculation.depth - 1

    def terms(queries: int) -> list[Term]:
        found = stage_terms(program.stages[0], cost, own, 0, queries)
        return [term for term in found if term.category != "overhead"]

    passes: list[Term] = [
        _as_draft(anchor, term, term.per, 1 / width if term.per is Measure.OUTPUTS else 1)
        for term in terms(width)
    ]
    rows = dict.fromkeys((Measure.TOKENS, Measure.OUTPUTS, Measure.DECODES), paths / width)
    rows[Measure.STAGE_TOKENS] = program.plan.attention_dp * paths / width
    for term in terms(paths) if later else ():
        if term.per in CONTEXTS:
            passes.append(_as_draft(anchor, term, term.per, 1, later))
        elif term.per in rows:
            passes.append(
                _as_draft(anchor, term, Measure.DECODES, rows[term.per], later, paths / width)
            )
    return passes


def _as_draft(
    anchor: Op, term: Term, per: Measure, share: float, passes: int = 1, rows: float | None = None
) -> DraftTerm:
    """`rows` is the pass's share of the rows that the stage verifies, if it has no prompts."""
    runs, traffic = passes * len(term.layers), term.traffic
    if traffic:
        scale = runs * (rows or share)
        traffic = Traffic(
            Measure.STAGE_OUTPUTS if rows else traffic.per,
            wire={link: size * scale for link, size in traffic.wire.items()},
            transfers=traffic.transfers * runs,
        )
    return DraftTerm(
        *(anchor, (OUTSIDE,), term.category if term.link else "draft", per, term, share, runs),
        launches=term.launches * runs,
        link=term.link,
        traffic=traffic,
    )
