"""What providers and kernels count: memory and time."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from runtime.store.allocation import Allocation, Tier
from runtime.store.store import Store
from topologies.errors import SuperchipError
from topologies.units import US, ceil_div, format_bytes

PAGE_BYTES = 64 * 1024
ALIGNMENT = 16


@dataclass(frozen=True)
class MemoryUsage:
    """Of one kernel, in all tiers."""

    peak_bytes: int = 0
    current_bytes: int = 0
    allocation_count: int = 0


@dataclass(frozen=True)
class MemoryInfo:
    """Of the tier in which a provider computes."""

    total_bytes: int
    allocated_bytes: int
    peak_bytes: int
    allocation_count: int
    deallocation_count: int
    average_allocation_size: float
    pages_used: int
    fragmentation_ratio: float
    """The share of those pages that is empty."""

    @classmethod
    def of(cls, store: Store) -> "MemoryInfo":
        used, arrivals = store.used[store.fastest], store.arrivals
        pages = ceil_div(used, PAGE_BYTES)
        return cls(
            *(store.limit, used, store.peaks[store.fastest], arrivals, store.departures),
            average_allocation_size=store.arrived_bytes / max(arrivals, 1),
            pages_used=pages,
            fragmentation_ratio=1 - used / (pages * PAGE_BYTES) if pages else 0.0,
        )


@dataclass(frozen=True)
class Buffer:
    allocation: Allocation
    size: int
    memory_type: Tier
    alignment: int = ALIGNMENT


class Allocator:
    """One owner's part of the store."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.live: list[Allocation] = []
        self._used: set[Allocation] = set()
        self._peak = self._count = self._arrivals = 0

    def add(self, allocation: Allocation) -> Allocation:
        """The store moves it between the tiers as it needs room."""
        self.live.append(self.store.add(allocation))
        return allocation

    def allocate(self, shape: Sequence[int], dtype: Any) -> Buffer:
        """Zeros that stay where the provider computes until they are deallocated."""
        store, size = self.store, prod(shape) * np.dtype(dtype).itemsize
        if min(shape, default=0) < 0:
            raise SuperchipError(f"A buffer cannot have the shape {list(shape)}.")
        pinned = sum(allocation.size for allocation in store.live if allocation.locks)
        if pinned + size > store.limit:
            raise SuperchipError(
                f"Cannot allocate {format_bytes(size)}: {format_bytes(pinned)} of "
                f"{format_bytes(store.limit)} are taken. Deallocate some, or raise the limit."
            )
        allocation = self.add(Allocation(size))
        store.promote(allocation, store.fastest)
        allocation.locks += 1
        return Buffer(allocation, size, store.fastest)

    def deallocate(self, buffer: Buffer) -> None:
        if buffer.allocation not in self.live:
            raise SuperchipError("That buffer is another allocator's, or is already deallocated.")
        self.usage()
        self.live.remove(buffer.allocation)
        self._used.discard(buffer.allocation)
        self.store.free(buffer.allocation)

    def free_all(self) -> None:
        self.usage()
        self._used.clear()
        while self.live:
            if (allocation := self.live.pop()) in self.store.live:
                self.store.free(allocation)

    def note(self) -> None:
        """Keep the peak up to date. This costs nothing while nothing moves."""
        if self._arrivals != self.store.arrivals:
            self.usage()

    def usage(self) -> MemoryUsage:
        """An allocation counts from when it first takes memory."""
        held = {a for a in self.live if a.storage is not None or a.host is not None or a.spilled}
        current = sum(allocation.size for allocation in held)
        self._count += len(held - self._used)
        self._used |= held
        self._peak, self._arrivals = max(self._peak, current), self.store.arrivals
        return MemoryUsage(self._peak, current, self._count)


@dataclass(frozen=True)
class PerformanceStats:
    execution_count: int = 0
    average_time_us: float = 0.0
    min_time_us: float = 0.0
    max_time_us: float = 0.0


class Compiled:
    """What every kernel has: its part of the store, and a tally of its runs."""

    def __init__(self, store: Store) -> None:
        self.allocator = Allocator(store)
        self._runs, self._seconds, self._shortest, self._longest = 0, 0.0, float("inf"), 0.0

    def performance_stats(self) -> PerformanceStats:
        if not self._runs:
            return PerformanceStats()
        times = (self._seconds / self._runs, self._shortest, self._longest)
        return PerformanceStats(self._runs, *(seconds / US for seconds in times))

    def memory_usage(self) -> MemoryUsage:
        return self.allocator.usage()

    def _tally(self, seconds: float, runs: int = 1) -> None:
        self._runs += runs
        self._seconds += seconds
        self._shortest = min(self._shortest, seconds / runs)
        self._longest = max(self._longest, seconds / runs)
        self.allocator.note()
