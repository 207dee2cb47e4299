"""The mean and percentiles of inter-token gaps, from runs of them and without listing them."""

import numpy as np

from emulator.cost.roofline import Array


class Gaps:
    """Run `i` is `first[i] + growth[i] * k` for `k < count[i]`, seen by `weight[i]` requests."""

    def __init__(self, runs: Array) -> None:
        self._runs = np.ascontiguousarray(runs[runs[:, 2] > 0].T)
        self.total = float((self._runs[2] * self._runs[3]).sum())

    def mean(self) -> float:
        first, growth, count, weight = self._runs
        return float((weight * count * (first + growth * (count - 1) / 2)).sum() / self.total)

    def percentile(self, percent: float) -> float:
        """With NumPy's linear interpolation."""
        rank, fraction = divmod((self.total - 1) * percent / 100, 1)
        below = self._ranked(rank)
        return below + fraction * (self._ranked(rank + 1) - below) if fraction else below

    def _ranked(self, rank: float) -> float:
        """The gap with `rank` others before it. Bisects, dropping the runs left behind."""
        first, growth, count, weight = runs = self._runs
        low, high = first.min() * (1 - 1e-9), (first + growth * (count - 1)).max()
        while high - low > 1e-13 * high:
            first, growth, count, weight = runs
            middle = (low + high) / 2
            within = np.clip(np.floor((middle - first) / (growth + 1e-300)) + 1, 0, count)
            if (within * weight).sum() > rank:
                high, undecided = middle, within > 0
            else:
                low, undecided = middle, within < count
                rank -= (count * weight)[~undecided].sum()
            runs = runs[:, undecided]
        return float(high)
