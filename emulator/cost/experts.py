"""The price of routed experts: the busiest rank's, which reads only the experts that it wakes."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from emulator.cost.roofline import Array, Parts
from emulator.cost.terms import KernelTerm, RoutedTerm, Routes, Traffic
from runtime.graph.experts import Experts


@dataclass(eq=False)
class ExpertsTerm(KernelTerm, RoutedTerm):
    op: Experts
    imbalance: float
    """The variance of the experts' popularity, over its squared mean."""

    def parts(self, units: Array) -> Parts:
        return self.price(*expected_busiest(self.op, units, self.imbalance))

    def routed(self, routes: Routes) -> tuple[float, Traffic | None]:
        seconds = self.price(*self.loads(routes)).seconds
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


def expected_woken(op: Experts, tokens: Array, imbalance: float) -> Array:
    """In the whole layer. Popularity follows a gamma law, and one token wakes exactly its own."""
    missed = 1 - op.top_k / op.experts.count
    if not missed:
        return np.minimum(tokens, 1) * op.experts.count
    draws, imbalance = -math.log(missed) * np.maximum(tokens - 1, 0), max(imbalance, 1e-6)
    idle = missed * (1 + imbalance * draws) ** (-1 / imbalance)
    return np.asarray(np.minimum(tokens, 1) * op.experts.count * (1 - idle))


def expected_busiest(op: Experts, tokens: Array, imbalance: float) -> tuple[Array, Array]:
    """Rows and woken experts on the busiest rank."""
    count, held, top_k = op.experts.count, op.experts.most, op.top_k
    share, ranks = held / count, len(set(op.experts.spans))
    spread = share * (1 - share) / max(count - 1, 1)  # of a hypergeometric draw

    mean = tokens * top_k * share
    variance = tokens * top_k * (count - top_k) * spread + mean**2 * (1 - share) * imbalance / held
    rows = _largest(mean, variance, share, ranks).clip(
        np.minimum(tokens, 1), tokens * min(top_k, held)
    )
    awake = expected_woken(op, tokens, imbalance)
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
