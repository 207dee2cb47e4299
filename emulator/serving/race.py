"""Which attention group is slowest. Each one's attention time is a straight line in the step."""

import numpy as np


class Race:
    def __init__(self, groups: int) -> None:
        self.counts = [0] * groups
        """Decoding requests in each group."""
        self._levels = np.zeros(groups)
        self._slopes = np.zeros(groups)

    def update(self, group: int, count: int, level: float, slope: float) -> None:
        self.counts[group] = count
        self._levels[group] = level
        self._slopes[group] = slope

    def leader(self, step: int) -> int:
        return int((self._slopes * float(step) + self._levels).argmax())

    def leads_until(self, leader: int, first: int, last: int) -> int:
        """The last step, up to `last`, in which the leader at `first` is still the slowest."""
        while last > first and (rival := self.leader(last)) != leader:
            gain = self._slopes[rival] - self._slopes[leader]
            crossing = (self._levels[leader] - self._levels[rival]) / gain if gain > 0 else first
            last = max(min(int(crossing), last - 1), first)
        return last
