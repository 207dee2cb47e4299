"""The price of routed experts: the busiest rank's, which reads only the experts that it wakes."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from emulator.cost.model import Array, Parts
from emulator.cost.terms import KernelTerm, RoutedTerm, Routes, Traffic
from runtime.graph.experts import Experts


@dataclass(eq=False)
class ExpertsTerm(KernelTerm, RoutedTerm):
    op: Experts

    def parts(self, units: Array) -> Parts:
        return self.cost.kernel(self.work, *expected_busiest(self.op, units))

    def routed(self, routes: Routes) -> tuple[float, Traffic | None]:
        seconds = self.cost.kernel(self.work, *self.loads(routes)).seconds
        return float(seconds.max(axis=1).sum()), None

    def loads(self, routes: Routes) -> tuple[Array, Array]:
        """Rows and woken experts, each [layer, group of ranks that hold the same experts]."""
        experts, layers = self.op.experts, len(self.layers)
        numbered = routes.experts + experts.count * np.arange(layers)[:, None]
        counts = np.bincount(numbered.ravel(), minlength=layers * experts.count).reshape(layers, -1)
        starts = sorted({span.start for span in experts.spans})
        rows, woken = (
            np.add.reduceat(c, starts, axis=1, dtype=float) for c in (counts, counts > 0)
        )
        return rows, woken


def expected_woken(op: Experts, tokens: Array) -> Array:
    """In the whole layer."""
    return op.experts.count * (1 - (1 - op.top_k / op.experts.count) ** tokens)


def expected_busiest(op: Experts, tokens: Array) -> tuple[Array, Array]:
    """Rows and woken experts on the busiest rank, if every token picks its experts uniformly."""
    count, held, top_k = op.experts.count, op.experts.most, op.top_k
    share, ranks = held / count, len(set(op.experts.spans))
    spread = share * (1 - share) / max(count - 1, 1)  # of a hypergeometric draw

    rows = _largest(
        tokens * top_k * share, tokens * top_k * (count - top_k) * spread, share, ranks
    ).clip(np.minimum(tokens, 1), tokens * min(top_k, held))
    awake = expected_woken(op, tokens)
    woken = _largest(awake * share, awake * (count - awake) * spread, awake / count, ranks)
    return rows, woken.clip(np.minimum(tokens, 1), np.minimum(rows, held))


def _largest(mean: Array, variance: Array, chance: Array | float, draws: int) -> Array:
    """The expected largest of several binomial-like counts: Blom's normal score, with skew."""
    if draws == 1:
        return mean
    score = NormalDist().inv_cdf((draws - 0.375) / (draws + 0.25))
    deviation = np.sqrt(np.maximum(variance, 0))
    skew = max(score**2 - 1, 0) / 6 * (1 - 2 * chance) * np.minimum(2 * deviation, 1)
    return np.asarray(mean + score * deviation + skew)
