"""An attention group's queue and cache, and its share of each micro-batch."""

import sys
from collections import deque
from operator import mul
from typing import TYPE_CHECKING

from emulator.serving.cache import CacheShape, KvCache
from emulator.serving.request import Request

if TYPE_CHECKING:
    from emulator.serving.batch import MicroBatch
    from emulator.serving.replica import Replica
    from emulator.serving.swapping import Swapper

FOREVER = sys.maxsize
"""A step that never comes."""


class Group:
    """What a router sends requests to."""

    def __init__(self, replica: "Replica", index: int, shape: CacheShape) -> None:
        self.replica = replica
        self.index = index
        self.cohorts: list[Cohort] = []
        self.cache = KvCache(shape, self._decoding_blocks, overcommits=replica.engine.preempts)
        self.swapper: Swapper | None = None
        self.waiting: deque[Request] = deque()
        self.running = 0
        self.in_flight = 0
        """Requests routed here that have not ended."""
        self.served = 0

    def enqueue(self, request: Request) -> None:
        self.waiting.append(request)
        self.reconsider()

    def reconsider(self) -> None:
        """Something changed that may let the waiting requests in."""
        for cohort in self.cohorts:
            cohort.batch.ready[cohort] = None

    def recheck_room(self) -> None:
        """The cache may fill sooner than was worked out."""
        for cohort in self.cohorts:
            cohort.safe_until = cohort.batch.safe_until = -1

    def release(self, request: Request) -> None:
        self.cache.release(request, request.computed)
        if self.waiting:
            self.reconsider()

    def _decoding_blocks(self) -> int:
        return sum(map(Cohort.blocks, self.cohorts))


class Cohort:
    """A group's requests in one micro-batch.

    Decoding requests all grow by a token a step, so sums over them are kept as a base and a count,
    and a step touches none of them.
    """

    __slots__ = (
        "_padding",
        "base",
        "batch",
        "count",
        "decoding",
        "group",
        "loaded",
        "near_base",
        "near_count",
        "phases",
        "prefilling",
        "safe_until",
        "seats",
    )

    def __init__(self, batch: "MicroBatch", group: Group) -> None:
        self.batch = batch
        self.group = group
        self.seats = 0
        self.prefilling: Request | None = None
        self.loaded: deque[Request] = deque()
        """Admitted, and their prefixes have come back from a lower tier."""
        self.decoding: dict[Request, None] = {}
        """Oldest first."""
        self.base = self.count = 0
        """Their contexts add up to `base + count * step`."""
        self.near_base = self.near_count = 0
        """The same, each counted up to the model's window."""
        size = group.cache.block_size
        self.phases = [0] * size
        """How many have each `origin % block_size`."""
        self._padding = [-length % size for length in range(2 * size)]
        self.safe_until = FOREVER
        """The last step for which the cache is known to have room."""

    def receive(self, request: Request, now: float) -> None:
        self.batch.fetched.append((self, request))
        self.batch.replica.wake(now)

    def resume(self, request: Request, now: float) -> None:
        self.loaded.append(request)
        self.batch.ready[self] = None
        self.batch.replica.wake(now)

    def blocks(self) -> int:
        """That the decoding requests' tokens take."""
        size, step = len(self.phases), self.batch.step
        padding: int = sum(map(mul, self.phases, self._padding[step % size :]))
        return (self.base + self.count * step + padding) // size

    def steps_within(self, free_blocks: int) -> int:
        """How many more steps need no more than that many new blocks."""
        size, step = len(self.phases), self.batch.step
        rounds, left = divmod(free_blocks, self.count)
        steps = 0
        while (left := left - self.phases[(-step - steps) % size]) >= 0:
            steps += 1
        return rounds * size + steps
