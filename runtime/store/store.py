"""Moves allocations between the tiers, within their budgets."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from runtime.store.allocation import Allocation, Bytes, Tier
from runtime.store.budgets import Budgets
from runtime.store.spill import SpillFolder
from topologies.errors import SuperchipError
from topologies.units import MIB, ceil_div, format_bytes

FULL_DEVICE_SHARE = 0.9
"""Of what a device held when it was found full. The driver needs some memory too."""


class DeviceMemory(Protocol):
    """The VRAM tier. Its operations take effect in order with the work submitted to it."""

    shares_ram: bool

    def create(self, size: int, texture: bool) -> Any:
        """Zeroed storage, or None if the device is full."""

    def destroy(self, storage: Any) -> None: ...

    def upload(self, storage: Any, offset: int, data: Bytes) -> None: ...

    def download(self, storage: Any, offset: int, size: int) -> Bytes: ...

    def copy(self, source: Any, target: Any, size: int) -> None: ...

    def wait(self) -> None:
        """Until they have all taken effect."""


class Store:
    """Evicts what is only passing through, and then what was used least recently."""

    def __init__(self, budgets: Budgets, device: DeviceMemory | None = None) -> None:
        self.budgets = budgets
        self.fastest = Tier.VRAM if device else Tier.RAM
        """Where kernels need their operands."""
        vram, ram = budgets.limits(shared=bool(device and device.shares_ram))
        self.limits = {Tier.VRAM: vram if device else 0, Tier.RAM: ram}
        self.used = dict.fromkeys(Tier, 0)
        """Clean bytes count in RAM while it has a copy, and never on disk."""
        self.peaks = dict.fromkeys(Tier, 0)
        self.live: dict[Allocation, None] = {}
        self.evictions = self.evicted_bytes = 0
        self.arrivals = self.arrived_bytes = self.departures = 0
        """Of allocations, in the fastest tier."""
        self.epoch = 0
        """Changes when anything is resized or leaves the fastest tier."""
        self.device: Any = device
        self._spill = SpillFolder(budgets.spill_dir)
        self._by_age: dict[Tier, dict[Allocation, None]] = {tier: {} for tier in Tier}

    @property
    def limit(self) -> int:
        """Of the fastest tier. It falls if the device turns out to have less."""
        return self.limits[self.fastest]

    @property
    def total_bytes(self) -> int:
        return sum(allocation.size for allocation in self.live)

    def set_limit(self, size: int) -> None:
        """A new budget for the fastest tier. What is there stays."""
        used, tier = self.used[self.fastest], self.fastest
        if size < used:
            raise SuperchipError(
                f"A limit of {format_bytes(size)} is below the {format_bytes(used)} in use. "
                "Free some memory first."
            )
        self.budgets = replace(self.budgets, **{tier.name.lower(): size})  # type: ignore[arg-type]
        spare = self.budgets.limits(shared=bool(self.device and self.device.shares_ram))[tier]
        self.limits[tier] = min(size, used + spare)
        self.epoch += 1

    def has_room(self, tier: Tier, size: int) -> bool:
        return self.used[tier] + size <= self.limits[tier]

    def require(self, size: int) -> None:
        """Refuse an op that needs more than the fastest tier holds."""
        if size > self.limit:
            raise self._too_small(self.fastest, size)

    def add(self, allocation: Allocation) -> Allocation:
        """It takes no memory until it is promoted or written."""
        self.live[allocation] = None
        return allocation

    def free(self, allocation: Allocation) -> None:
        self.forget(allocation)
        del self.live[allocation]

    def forget(self, allocation: Allocation) -> None:
        """It takes no memory again, as when it was added."""
        self._drop(allocation, *Tier)

    def close(self) -> None:
        try:
            for allocation in list(self.live):
                self.free(allocation)
        finally:
            self._spill.close()

    @contextmanager
    def locked(self, allocations: Iterable[Allocation]) -> Iterator[None]:
        """They are not evicted meanwhile. Locks nest."""
        held = list(allocations)
        for allocation in held:
            allocation.locks += 1
        try:
            yield
        finally:
            for allocation in held:
                allocation.locks -= 1

    def read(self, allocation: Allocation, offset: int, size: int) -> Bytes:
        """A copy, from wherever the bytes are."""
        self._use(allocation, offset, size)
        return self._contents(allocation, offset, size).copy()

    def write(self, allocation: Allocation, offset: int, data: Bytes) -> None:
        """To wherever the bytes are."""
        if allocation.load:
            raise ValueError("Clean bytes cannot be written.")
        self._use(allocation, offset, data.size)
        if allocation.storage is not None:
            self.device.upload(allocation.storage, offset, data)
            return
        whole = self._contents(allocation, 0, allocation.size)
        whole[offset : offset + data.size] = data
        if allocation.host is None:
            self._put_aside(allocation, whole)

    def resize(self, allocation: Allocation, size: int) -> None:
        """Scratch starts again from zeros. Anything else grows by zeros, and may change tier."""
        old = allocation.size
        if allocation.load or (size < old and not allocation.scratch):
            raise ValueError("That would lose bytes.")
        self.epoch += 1
        larger = data = None
        if not allocation.scratch and allocation.tier is not None:
            if allocation.storage is not None and self.has_room(Tier.VRAM, size):
                larger = self._create(size, allocation.texture)
            if larger is not None:
                self.device.copy(allocation.storage, larger, old)
            else:
                data = np.pad(self._contents(allocation, 0, old), (0, size - old))
        self._drop(allocation, *Tier)
        allocation.size = size
        if larger is not None:
            allocation.storage = larger
            self._enter(allocation, Tier.VRAM)
        elif data is not None:
            self._put_aside(allocation, data)

    def promote(self, allocation: Allocation, tier: Tier) -> None:
        """Bring it to that tier or leave it in a faster one, evicting no more than it takes."""
        self._use(allocation, 0, 0)
        if allocation.tier is not None and allocation.tier <= tier:
            return
        with self.locked([allocation]):
            if tier is Tier.VRAM:
                self._upload(allocation)
            else:
                self._insist(Tier.RAM, allocation.size)
                self._keep(allocation, self._contents(allocation, 0, allocation.size))

    def evict(self, allocation: Allocation, tier: Tier) -> None:
        """Out of that tier: to RAM if room can be made there, and else to disk."""
        if allocation.locks:
            raise ValueError("A locked allocation cannot be evicted.")
        if allocation in self._by_age[tier]:
            self._save(allocation, tier)
            self._drop(allocation, tier)

    def _use(self, allocation: Allocation, offset: int, size: int) -> None:
        if allocation not in self.live or not 0 <= offset <= offset + size <= allocation.size:
            raise ValueError("The allocation is freed, or does not have those bytes.")
        for by_age in self._by_age.values():
            if allocation in by_age:
                by_age[allocation] = by_age.pop(allocation)

    def _contents(self, allocation: Allocation, offset: int, size: int) -> Bytes:
        if allocation.host is not None:
            whole = allocation.host
        elif allocation.load:
            whole = allocation.load()
        elif allocation.storage is not None:
            return np.asarray(self.device.download(allocation.storage, offset, size))
        elif allocation.spilled:
            whole = self._spill.read(allocation, allocation.size)
        else:
            return np.zeros(size, np.uint8)
        return whole[offset : offset + size]

    def _upload(self, allocation: Allocation) -> None:
        size, data, storage = allocation.size, None, None
        if allocation.tier is not None:
            # Read first, while the device is still busy: making room may have to wait for it.
            data = self._contents(allocation, 0, size)
            storage = self._take_over(allocation)
        while storage is None:
            self._insist(Tier.VRAM, size)
            storage = self._create(size, allocation.texture)
        allocation.storage = storage
        self._enter(allocation, Tier.VRAM)
        if data is None:
            return
        self.device.upload(storage, 0, data)
        if not (allocation.load and allocation.passing):
            self._drop(allocation, Tier.RAM, Tier.DISK)
        elif allocation.host is None and self.has_room(Tier.RAM, size):
            self._keep(allocation, data)

    def _take_over(self, allocation: Allocation) -> Any:
        """On a full device, the storage of a passing allocation of the same shape. Unlike new
        storage, it can be had without waiting for the work that still reads it."""
        if self.has_room(Tier.VRAM, allocation.size) or not self.has_room(Tier.VRAM, 0):
            return None
        for victim in self._by_age[Tier.VRAM]:
            alike = (victim.size, victim.texture) == (allocation.size, allocation.texture)
            if alike and victim.passing and not victim.locks:
                self._save(victim, Tier.VRAM)
                storage, victim.storage = victim.storage, None
                self._drop(victim, Tier.VRAM)
                return storage
        return None

    def _create(self, size: int, texture: bool) -> Any:
        storage = self.device.create(size, texture)
        if storage is None:
            self.limits[Tier.VRAM] = int(FULL_DEVICE_SHARE * (self.used[Tier.VRAM] + size))
        else:
            self.peaks[Tier.VRAM] = max(self.peaks[Tier.VRAM], self.used[Tier.VRAM] + size)
        return storage

    def _insist(self, tier: Tier, size: int) -> None:
        if not self._make_room(tier, size):
            raise self._too_small(tier, size + sum(a.size for a in self._by_age[tier] if a.locks))

    def _make_room(self, tier: Tier, size: int, *, only_clean: bool = False) -> bool:
        """Evicts nothing unless that would be enough."""
        if self.has_room(tier, size):
            return True
        victims = [a for a in self._by_age[tier] if not a.locks and (a.load or not only_clean)]
        if not self.has_room(tier, size - sum(victim.size for victim in victims)):
            return False
        for victim in sorted(victims, key=lambda a: not a.passing):
            self.evict(victim, tier)
            if self.has_room(tier, size):
                break
        return True

    def _save(self, victim: Allocation, tier: Tier) -> None:
        """Before it leaves the tier, put the bytes that could not be had again further down."""
        if not victim.load and not victim.scratch:
            data = self._contents(victim, 0, victim.size)
            if tier is Tier.VRAM:
                self._put_aside(victim, data)
            else:
                self._write_out(victim, data)
        self.evictions += 1
        self.evicted_bytes += victim.size

    def _put_aside(self, allocation: Allocation, data: Bytes) -> None:
        if not allocation.spilled and self._make_room(
            Tier.RAM, allocation.size, only_clean=allocation.passing
        ):
            self._keep(allocation, data)
        else:
            self._write_out(allocation, data)

    def _keep(self, allocation: Allocation, data: Bytes) -> None:
        allocation.host = data
        self._enter(allocation, Tier.RAM)
        self._drop(allocation, Tier.DISK)

    def _write_out(self, allocation: Allocation, data: Bytes) -> None:
        self._spill.write(allocation, data)
        if not allocation.spilled:
            allocation.spilled = True
            self._enter(allocation, Tier.DISK)

    def _enter(self, allocation: Allocation, tier: Tier) -> None:
        self._by_age[tier][allocation] = None
        self.used[tier] += allocation.size
        self.peaks[tier] = max(self.peaks[tier], self.used[tier])
        if tier is self.fastest:
            self.arrivals += 1
            self.arrived_bytes += allocation.size

    def _drop(self, allocation: Allocation, *tiers: Tier) -> None:
        for tier in (tier for tier in tiers if allocation in self._by_age[tier]):
            del self._by_age[tier][allocation]
            self.used[tier] -= allocation.size
            self.epoch += tier is self.fastest
            self.departures += tier is self.fastest
            if tier is Tier.DISK:
                self._spill.delete(allocation)
                allocation.spilled = False
            elif tier is Tier.RAM:
                allocation.host = None
            elif allocation.storage is not None:
                self.device.destroy(allocation.storage)
                allocation.storage = None

    def _too_small(self, tier: Tier, size: int) -> SuperchipError:
        option, budget, memory = (
            ("--vram-budget", self.budgets.vram, "device memory")
            if tier is Tier.VRAM
            else ("--ram-budget", self.budgets.ram, "RAM")
        )
        need = f"One op needs {format_bytes(size)} of {memory}"
        if budget != self.limits[tier]:
            return SuperchipError(
                f"{need}, and this machine can spare {format_bytes(self.limits[tier])}. "
                "`superchip simulate` times a model of any size."
            )
        unit, name = (MIB, "MiB") if size > 4 * MIB else (1024, "KiB")
        return SuperchipError(
            f"{need}, and the budget is {format_bytes(self.limits[tier])}. The smallest that works "
            f"is {option} {ceil_div(size, unit)}{name}."
        )
