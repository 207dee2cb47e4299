"""Requests on their way to a replica's scheduler."""

from collections import deque
from math import ceil, sqrt

from emulator.serving.alarm import INSTANT
from emulator.serving.request import Request


class Inbox:
    """The scheduler overlooks an arrival for `lag` decode steps. After a prompt it sees all."""

    def __init__(self, lag: int) -> None:
        self.lag = lag
        self.posted: deque[tuple[float, Request]] = deque()
        """Each with the time of its arrival."""
        self.overlooked: deque[tuple[int, Request]] = deque()
        """Those that have arrived, each with the count of steps at which it is seen."""
        self._count = 0

    def deliver(self, time: float, lag: int) -> None:
        """Queue those that a step at that time sees. Any not yet counted wait `lag` steps."""
        posted, overlooked = self.posted, self.overlooked
        while posted and posted[0][0] <= time:
            overlooked.append((self._count + lag, posted.popleft()[1]))
        while overlooked and overlooked[0][0] <= self._count:
            request = overlooked.popleft()[1]
            request.group.enqueue(request)

    def reveal(self) -> None:
        """All that have arrived are seen by the next step."""
        self._count = self.overlooked[-1][0]

    def limit(self, steps: int, start: float, first: float, growth: float) -> int:
        """How many of a run's steps pass before a request is seen."""
        if self.overlooked:
            unseen = self.overlooked[0][0] - self._count
        elif self.posted and steps > self.lag:
            unseen = steps_begun(self.posted[0][0] - start, first, growth) + self.lag
        else:
            return steps
        return unseen if unseen < steps else steps

    def pass_run(self, steps: int, start: float, first: float, growth: float, end: float) -> None:
        """Count a run's steps, and each arrival's from the step that it fell into."""
        posted = self.posted
        while posted and posted[0][0] <= end + INSTANT:
            time, request = posted.popleft()
            begun = steps_begun(time - start, first, growth)
            self.overlooked.append((self._count + begun + self.lag, request))
        if self.overlooked:
            self._count += steps


def steps_begun(elapsed: float, first: float, growth: float) -> int:
    """How many steps of an arithmetic series began before some time."""
    elapsed -= INSTANT
    if elapsed <= first or not first:
        return 1 if elapsed > 0.0 else 0
    linear = first - 0.5 * growth
    return ceil(2.0 * elapsed / (linear + sqrt(linear * linear + 2.0 * growth * elapsed)))
