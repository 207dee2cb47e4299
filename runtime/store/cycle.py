"""Going through the same operands again and again, when they may not all fit."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain

from runtime.store.allocation import Allocation, Tier
from runtime.store.store import Store

STREAM_DEPTH = {Tier.VRAM: 3, Tier.RAM: 1}
"""How many of the largest steps there is room to stream. A device works through its queue while
the host sends the next ones; the host alone does one thing at a time."""


class Cycle:
    """Left to itself, LRU would always evict what is needed next, and move everything in each turn.
    So a fixed part stays in the fastest tier, and only the rest passes through the room beside it.
    """

    def __init__(self, store: Store, steps: Sequence[Sequence[Allocation]]) -> None:
        """Each step is the operands of one op. Scratch carries values from step to step."""
        self._store = store
        self._steps = [list(dict.fromkeys(a for a in step if not a.scratch)) for step in steps]
        self._operands = Counter(chain(*self._steps))
        self._scratch = list(dict.fromkeys(a for a in chain(*steps) if a.scratch))
        self._streams = False
        self._epoch: int | None = None

    @property
    def settled(self) -> bool:
        """Whether all is as the last turn left it."""
        return self._epoch == self._store.epoch

    @property
    def resident(self) -> bool:
        """Whether the next turn will move nothing."""
        return self._epoch == self._store.epoch and not self._streams

    @property
    def smallest_bytes(self) -> int:
        return _size(self._scratch) + max(map(_size, self._steps), default=0)

    def try_to_settle(self, progress: Callable[[int, int], None] = lambda *_: None) -> bool:
        """Bring in what stays, and as much of the rest into RAM as fits. Stops and returns False
        if the device turns out to be smaller than was thought."""
        store, limit = self._store, self._store.limit
        store.require(self.smallest_bytes)
        self._epoch = None
        staying = self._scratch + self._divide()
        passing = [a for a in self._operands if a.passing]
        self._streams = bool(passing)
        if passing:
            own = {*self._operands, *self._scratch}
            for other in (a for a in store.live if a not in own):
                store.evict(other, store.fastest)
        # Those that are there already come first, so that they are not evicted for the others.
        staying.sort(key=lambda a: a.tier is not store.fastest)
        for done, allocation in enumerate(staying + passing, 1):
            if not allocation.passing:
                store.promote(allocation, store.fastest)
            elif allocation.load and store.has_room(Tier.RAM, allocation.size):
                store.promote(allocation, Tier.RAM)
            if store.limit != limit:
                return False
            progress(done, len(staying) + len(passing))
        self._epoch = store.epoch
        return True

    def settle(self) -> None:
        while not self.settled:
            self.try_to_settle()

    def turn(self, work: Callable[[range], None]) -> None:
        """Call `work` on runs of steps, in order, each with its operands in the fastest tier."""
        store, first = self._store, 0
        self.settle()
        if not self._streams:
            work(range(len(self._steps)))
            return
        limit = store.limit
        with store.locked(self._scratch):
            for index, step in enumerate(self._steps):
                if all(allocation.tier is store.fastest for allocation in step):
                    continue
                if first < index:
                    work(range(first, first := index))
                with store.locked(step):
                    for allocation in step:
                        store.promote(allocation, store.fastest)
            work(range(first, len(self._steps)))
        self._epoch = store.epoch if store.limit == limit else None

    def _divide(self) -> list[Allocation]:
        """Marks the operands that pass through, and returns the others."""
        room = self._store.limit - _size(self._scratch)
        if _size(list(self._operands)) > room:
            room -= STREAM_DEPTH[self._store.fastest] * max(map(_size, self._steps))
        # First to stay is what would travel most: both ways, or twice a turn. Streaming the largest
        # takes the fewest transfers, and their few sizes let them take over each other's storage.
        uses = self._operands
        for allocation in sorted(uses, key=lambda a: (a.load is not None, -uses[a], a.size)):
            allocation.passing = allocation.size > room
            room -= 0 if allocation.passing else allocation.size
        return [allocation for allocation in self._operands if not allocation.passing]


def _size(allocations: Sequence[Allocation]) -> int:
    return sum(allocation.size for allocation in allocations)
