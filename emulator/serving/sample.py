"""A few of a replica's steps, from which its typical ones are chosen."""

from bisect import bisect_left
from itertools import accumulate

from emulator.cost.pricing import Load
from runtime.graph.work import Measure

DENSITY = 128
"""Notes are taken ever more rarely: about this many each time that the run gets e times longer."""


class LoadSample:
    def __init__(self) -> None:
        self._taken: list[tuple[Load, int]] = []
        self._passed = 0

    def take(self, load: Load, steps: int) -> int:
        """Returns after how many more notes to call again. This one stands for them all."""
        stride = 1 + self._passed // DENSITY
        self._passed += stride
        self._taken.append((load, steps * stride))
        return stride

    def typical(self, *, prefill: bool) -> Load | None:
        """Of the steps with prompt tokens, or of those without, the one with the median token."""
        taken = sorted(item for item in self._taken if bool(item[0][Measure.PREFILL]) == prefill)
        if not taken:
            return None
        tokens = list(accumulate(load[Measure.TOKENS] * steps for load, steps in taken))
        return taken[bisect_left(tokens, tokens[-1] / 2)][0]
