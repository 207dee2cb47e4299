"""A micro-batch whose steps verify draft trees, and so make more than a token for each request.

Its `step` counts tokens. In a simulation all requests advance by the expected number, so the step
times still form an arithmetic series. In a run, each also moves on by what it really accepted.
"""

from collections import Counter
from heapq import heapify
from typing import TYPE_CHECKING

from emulator.cost.pricing import Load
from emulator.serving.batch import MicroBatch
from emulator.serving.group import Cohort
from emulator.serving.request import Request
from topologies.units import ceil_div

if TYPE_CHECKING:
    from emulator.serving.replica import Replica

TOKEN = 2**24
"""Parts of a token are counted in whole numbers, so that jumping and stepping round alike."""


class SpeculativeBatch(MicroBatch):
    def __init__(self, replica: "Replica", lanes: int, tokens_per_step: float) -> None:
        super().__init__(replica, lanes)
        self._pace = round(tokens_per_step * TOKEN)
        self._part = 0
        """Of a token that has been earned and not yet made."""

    def decode_sizes(self) -> tuple[int, int, float, float]:
        rows, all_rows, context, near = super().decode_sizes()
        pacer, part = self._pacer, 0 if self.chunks else self._part / TOKEN
        return rows, all_rows, context + pacer.count * part, near + pacer.near_count * part

    def steady(self) -> tuple[int, float, float]:
        tokens, growth, near_growth = super().steady()
        pace = self._pace / TOKEN
        return ceil_div(tokens * TOKEN - self._part, self._pace), growth * pace, near_growth * pace

    def complete(
        self, end: float, first_end: float, second_gap: float, growth: float, steps: int
    ) -> None:
        if self.decoding and self.decodes:
            tokens, self._part = divmod(self._part + steps * self._pace, TOKEN)
            self.step += tokens - 1
            self._pass_knots()
            self.step -= steps - 1  # which the plain batch adds
        super().complete(end, first_end, second_gap, growth, steps)

    def verified(self, load: Load, trees: dict[Request, int]) -> Load:
        """The load of the step in flight, whose trees turned out to have that many nodes."""
        nodes = Counter({c: sum(trees.get(r, 0) for r in c.decoding) for c in self.cohorts})
        tokens, outputs = nodes.copy(), nodes.copy()
        for cohort, request, start, stop in self.chunks:
            tokens[cohort] += stop - start
            outputs[cohort] += stop == request.prompt + request.generated
        counts = (max(tokens.values()), max(outputs.values()), tokens.total(), max(nodes.values()))
        return (*counts, *load[4:10], outputs.total())

    def accept(self, drafts: dict[Request, int]) -> None:
        """In the step in flight, those requests gain that many tokens more than one."""
        for cohort in self.cohorts:
            for request in cohort.decoding:
                self._skip(cohort, request, drafts.get(request, 0))
            if (cache := cohort.group.cache).promised > cache.capacity:
                cohort.group.recheck_room()
            self._update_race(cohort)
        for heap in (self._endings, self._knots):
            heap[:] = [(step - drafts.get(r, 0), number, r, c) for step, number, r, c in heap]
            heapify(heap)

    def _skip(self, cohort: Cohort, request: Request, tokens: int) -> None:
        size = len(cohort.phases)
        cohort.phases[request.origin % size] -= 1
        request.origin += tokens
        cohort.phases[request.origin % size] += 1
        cohort.base += tokens
        if self._window and not request.fills_window:
            cohort.near_base += tokens
