"""Requests on their way to a replica's scheduler."""

from collections import deque
from math import ceil, inf, sqrt

from emulator.serving.alarm import INSTANT
from emulator.serving.request import Request


class Inbox:
    """The scheduler overlooks an arrival for `lag` decode steps. After a prompt it sees all.

    A run of decodes is given by its start, the time of its first step, and the growth of that.
    """

    def __init__(self, lag: int) -> None:
        self.lag = lag
        self.due = inf
        """When the first that is still on its way arrives."""
        self.overlooked: deque[tuple[int, Request]] = deque()
        """Those that have arrived, each with the count of steps at which it is seen."""
        self._posted: deque[tuple[float, Request]] = deque()
        self._count = 0

    def post(self, time: float, request: Request) -> None:
        """Times must not go back."""
        if not self._posted:
            self.due = time
        self._posted.append((time, request))

    def take(self) -> Request:
        """The one that is `due`."""
        posted = self._posted
        _, request = posted.popleft()
        self.due = posted[0][0] if posted else inf
        return request

    def deliver(self, time: float, lag: int) -> None:
        """Queue those that a step at that time sees. Any not yet counted wait `lag` steps."""
        overlooked = self.overlooked
        while self.due <= time:
            overlooked.append((self._count + lag, self.take()))
        while overlooked and overlooked[0][0] <= self._count:
            _, request = overlooked.popleft()
            request.group.enqueue(request)

    def reveal(self) -> None:
        """The next step sees all that are overlooked."""
        self._count = self.overlooked[-1][0]

    def limit(self, steps: int, start: float, first: float, growth: float) -> int:
        """How many of a run's steps pass before a request is seen."""
        if self.overlooked:
            unseen = self.overlooked[0][0] - self._count
        elif steps > self.lag and self._posted:
            unseen = steps_begun(self.due - start, first, growth) + self.lag
        else:
            return steps
        return unseen if unseen < steps else steps

    def pass_run(self, steps: int, start: float, first: float, growth: float, end: float) -> None:
        """Count a run's steps, and each arrival's from the step that it fell into."""
        while self.due <= end + INSTANT:
            begun = steps_begun(self.due - start, first, growth)
            self.overlooked.append((self._count + begun + self.lag, self.take()))
        if self.overlooked:
            self._count += steps


def steps_begun(elapsed: float, first: float, growth: float) -> int:
    """How many steps of an arithmetic series began before some time."""
    elapsed -= INSTANT
    if elapsed <= first or not first:
        return 1 if elapsed > 0.0 else 0
    linear = first - 0.5 * growth
    return ceil(2.0 * elapsed / (linear + sqrt(linear * linear + 2.0 * growth * elapsed)))
