"""The mean and percentiles of inter-token gaps, from runs of them and without listing them."""

import numpy as np

from emulator.cost.roofline import Array

BINS = 4096


class Gaps:
    """Run `i` is `first[i] + growth[i] * k` for `k < count[i]`, seen by `weight[i]` requests.
    None is empty."""

    def __init__(self, runs: Array) -> None:
        self._runs = runs
        first, growth, count, weight = runs.T
        gaps, last = count * weight, first + growth * (count - 1)
        self.total = float(gaps.sum())
        self._seconds = float((gaps * (first + last)).sum() / 2)

        # Histograms of where the runs begin and end leave few of them to search for any rank.
        least = first.min()
        scale = (BINS - 1) / (last.max() - least or 1)
        self._bins = [((values - least) * scale).astype(np.int16) for values in (first, last)]
        self._begun, self._ended = (np.bincount(b, gaps, BINS).cumsum() for b in self._bins)

    def mean(self) -> float:
        return self._seconds / self.total

    def percentile(self, percent: float) -> float:
        """With NumPy's linear interpolation."""
        rank, fraction = divmod((self.total - 1) * percent / 100, 1)
        below = self._ranked(rank)
        return below + fraction * (self._ranked(rank + 1) - below) if fraction else below

    def _ranked(self, rank: float) -> float:
        """The gap with `rank` others before it. Bisects, dropping the runs left behind."""
        lowest, highest = (c.searchsorted(rank, "right") for c in (self._begun, self._ended))
        rank -= self._ended[lowest - 1] if lowest else 0
        first_bins, last_bins = self._bins
        near = np.flatnonzero((last_bins >= lowest) & (first_bins <= highest))
        first, growth, count, weight = runs = self._runs[near].T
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
