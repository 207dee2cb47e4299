"""From a program to its terms, and from the terms to a price that is cheap to evaluate."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from emulator.cost.drafting import with_drafting
from emulator.cost.model import CostModel
from emulator.cost.roofline import Array
from emulator.cost.stages import stage_terms
from emulator.cost.terms import RoutedTerm, Term
from parallelism.placement import Placement
from parallelism.sharding import Program
from parallelism.speculation import Speculation
from runtime.graph.graph import Graph
from runtime.graph.work import Measure

Load = tuple[int, int, int, int, int, float, float, float, float, float, int]
"""A step's measures, in the order of `Measure`."""

TABLED = (Measure.TOKENS, Measure.OUTPUTS, Measure.STAGE_TOKENS, Measure.DECODES, Measure.PREFILL)
LINEAR = (
    Measure.CONTEXT,
    Measure.WINDOW_CONTEXT,
    Measure.PAIRS,
    Measure.WINDOW_PAIRS,
    Measure.PREFIX,
)
"""Work on these launches nothing and reads no weights, so its time is proportional to them."""


def decode_load(rows: int, all_rows: int, context: float, near: float) -> Load:
    """A step with no prompts, from the rows of the largest attention group and of them all."""
    return (rows, rows, all_rows, rows, 0, context, near, 0, 0, 0, all_rows)


class Table(dict[int, float]):
    """The seconds of some terms by their measure, worked out a stretch at a time when asked for."""

    STRETCH = 512

    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms = terms

    def __missing__(self, units: int) -> float:
        first = units - units % self.STRETCH
        stretch = np.arange(first, first + self.STRETCH, dtype=np.float64)
        seconds = np.zeros_like(stretch)
        for term in self._terms:
            seconds += len(term.layers) * term.parts(stretch).seconds
        self.update(enumerate(seconds.tolist(), first))
        return self[units]


class StepPrice:
    """Terms folded: a table for each count of rows, and a slope for each sum over contexts."""

    def __init__(self, terms: Sequence[Term]) -> None:
        tables = [Table([term for term in terms if term.per is per]) for per in TABLED + LINEAR]
        self._tables = tuple(tables[: len(TABLED)])
        self.slopes = tuple(table[1] for table in tables[len(TABLED) :])

    def seconds(self, load: Load) -> float:
        (
            tokens,
            outputs,
            all_tokens,
            decodes,
            prefill,
            context,
            near,
            pairs,
            near_pairs,
            prefix,
            _,
        ) = load
        by_tokens, by_outputs, by_all_tokens, by_decodes, by_prefill = self._tables
        a, b, c, d, e = self.slopes
        seconds = by_tokens[tokens] + by_outputs[outputs] + by_all_tokens[all_tokens]
        seconds += by_decodes[decodes] + a * context + b * near
        if prefill:
            seconds += by_prefill[prefill] + c * pairs + d * near_pairs + e * prefix
        return seconds


class PricedProgram:
    """A program where it is placed."""

    def __init__(
        self,
        program: Program,
        placement: Placement,
        cost: CostModel,
        speculation: Speculation | None = None,
    ) -> None:
        self.program = program
        self.cost = cost
        self.speculation = speculation

        def price(stage: int, graph: Graph) -> list[Term]:
            if not speculation:
                return stage_terms(graph, cost, placement, stage)
            verifying = stage_terms(graph, cost, placement, stage, speculation.width)
            return with_drafting(verifying, graph, speculation, cost, placement, stage)

        self.terms = [price(stage, graph) for stage, graph in enumerate(program.stages)]
        """For each stage, in the order of its blocks and ops."""

    @cached_property
    def whole(self) -> StepPrice:
        """A step through all stages, with nothing in its way."""
        return self._fold([term for stage in self.terms for term in stage])

    @cached_property
    def stages(self) -> list[StepPrice]:
        return [self._fold(terms) for terms in self.terms]

    @cached_property
    def routed_terms(self) -> list[tuple[int, RoutedTerm, list[int]]]:
        """Each with its stage, and its layers' places among the layers that have experts."""
        found = [
            (stage, term)
            for stage, terms in enumerate(self.terms)
            for term in terms
            if isinstance(term, RoutedTerm)
        ]
        layers = sorted({layer for _, term in found for layer in term.layers})
        return [(stage, term, [layers.index(at) for at in term.layers]) for stage, term in found]

    def seconds(self, loads: Array) -> Array:
        """As `whole` prices them, for many steps at once, whose measures may be fractions."""
        terms = filter(self.delays, (term for stage in self.terms for term in stage))
        return np.asarray(sum(len(t.layers) * t.parts(loads[t.per]).seconds for t in terms))

    def delays(self, term: Term) -> bool:
        return self.cost.delays(link=term.link is not None)

    def _fold(self, terms: Sequence[Term]) -> StepPrice:
        return StepPrice([term for term in terms if self.delays(term)])
