"""Which attention group is slowest. Each one's attention time is a straight line in the step."""

from math import inf

Line = tuple[float, float]
"""A level and a slope."""


class Race:
    """A change to one group is judged against the leader alone. All groups are compared only when
    the leader has slowed, or one of them may have caught up. The first of equals leads."""

    def __init__(self, groups: int) -> None:
        self.most = 0
        """Decoding requests in the group that has most."""
        self._counts = [0] * groups
        self._lines: list[Line] = [(0.0, 0.0)] * groups
        self._leader = 0
        self._safe_until = inf
        """Nobody passes the leader up to this step."""

    def update(self, group: int, count: int, level: float, slope: float, step: int) -> None:
        before, self._counts[group] = self._counts[group], count
        if count > self.most:
            self.most = count
        elif before == self.most:
            self.most = max(self._counts)

        leader, line = self._leader, (level, slope)
        lead, self._lines[group] = self._lines[leader], line
        time, lead_time = slope * step + level, lead[1] * step + lead[0]
        if time > lead_time or (time == lead_time and group < leader):
            self._leader = group
            self._watch(line, lead)
        elif group == leader:
            self._safe_until = -inf
        else:
            self._watch(lead, line)

    def leader(self, step: int) -> int:
        if step > self._safe_until:
            self._leader, self._safe_until = self._slowest(step), inf
            lead = self._lines[self._leader]
            for line in self._lines:
                self._watch(lead, line)
        return self._leader

    def leads_until(self, first: int, last: int) -> int:
        """The last step, up to `last`, in which the leader at `first` is still the slowest."""
        while last > self._safe_until and last > first:
            if (rival := self._slowest(last)) == self._leader:
                break
            crossing = _crossing(self._lines[self._leader], self._lines[rival])
            last = max(min(int(crossing), last - 1), first) if crossing < inf else first
        return last

    def _slowest(self, step: float) -> int:
        step = float(step)
        times = [slope * step + level for level, slope in self._lines]
        return times.index(max(times))

    def _watch(self, ahead: Line, behind: Line) -> None:
        # A step's margin leaves ties to the full comparison.
        if behind[1] > ahead[1] and (safe := _crossing(ahead, behind) - 1.0) < self._safe_until:
            self._safe_until = safe


def _crossing(ahead: Line, behind: Line) -> float:
    gain = behind[1] - ahead[1]
    return (ahead[0] - behind[0]) / gain if gain > 0.0 else inf
