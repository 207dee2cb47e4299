"""The price of weights in host memory. Reading them overlaps with nothing, as measured on GH200."""

from dataclasses import dataclass

import numpy as np

from emulator.cost.experts import ExpertsTerm, expected_busiest, expected_woken
from emulator.cost.model import CostModel
from emulator.cost.roofline import Array, Parts
from emulator.cost.terms import RoutedTerm, Routes, Term, Traffic
from runtime.graph.work import Measure


@dataclass(eq=False)
class OffloadTerm(Term):
    cost: CostModel
    size: float
    """Bytes that cross the link for one read of the op's weights."""
    ranks: int

    def parts(self, units: Array) -> Parts:
        return self._reading((units > 0) * 1.0)

    def streamed(self, units: Array) -> Array:
        return (units > 0) * (self.size * self.ranks)

    def _reading(self, reads: Array) -> Parts:
        """A coherent link is read in place. Otherwise each read is first a copy into HBM."""
        cost = self.cost
        copy = 0.0 if cost.cluster.chip.host_link.coherent else cost.latency("host")
        return Parts(reads * copy, np.zeros_like(reads), reads * (self.size / cost.weight_stream))


@dataclass(eq=False)
class OffloadedExpertsTerm(OffloadTerm, RoutedTerm):
    """Only the experts that are woken are read."""

    experts: ExpertsTerm

    def parts(self, units: Array) -> Parts:
        return self._reading(expected_busiest(self.experts.op, units, self.experts.imbalance)[1])

    def streamed(self, units: Array) -> Array:
        return expected_woken(self.experts.op, units, self.experts.imbalance) * self._expert_bytes

    def routed(self, routes: Routes) -> tuple[float, Traffic | None]:
        _, woken = self.experts.loads(routes)
        seconds = float(self._reading(woken.max(axis=1)).seconds.sum())
        return seconds, Traffic(Measure.STAGE_TOKENS, 0, {"host": woken.sum() * self._expert_bytes})

    @property
    def _expert_bytes(self) -> float:
        """Over all ranks that share an expert."""
        return self.size * self.experts.op.ffn.shards
