"""How fast bytes move within and between the tiers, by the calls that the store makes."""

from collections.abc import Callable
from contextlib import closing
from time import perf_counter

import numpy as np

from reports.bench import Transfer
from runtime.store.spill import SpillFolder
from runtime.store.store import Store
from topologies.errors import SuperchipError
from topologies.units import GB, MIB

SIZE = 64 * MIB
REPEATS = 3
DEVICE_COPIES = 8
"""In one timing, as a GPU makes one in less time than it takes to hear of it."""


def measure_tiers(store: Store, size: int = SIZE) -> list[Transfer]:
    """The best of a few. Like the store's, the disk's bytes pass through the system's cache."""
    data = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)
    device = store.device

    def transfer(source: str, target: str, move: Callable[[], object], times: int = 1) -> Transfer:
        timings = []
        for _ in range(REPEATS):
            started = perf_counter()
            for _ in range(times):
                move()
            if device:
                device.wait()
            timings.append((perf_counter() - started) / times)
        rate = size / min(timings) / GB
        return Transfer(source=source, target=target, size_bytes=size, gb_per_s=rate)

    transfers = []
    if device:
        first, second = (device.create(size, False) for _ in range(2))
        if first is None or second is None:
            raise SuperchipError("The device is too full to be measured. Free some of its memory.")
        transfers += [
            transfer("device", "device", lambda: device.copy(first, second, size), DEVICE_COPIES),
            transfer("ram", "device", lambda: device.upload(first, 0, data)),
            transfer("device", "ram", lambda: device.download(first, 0, size)),
        ]
        device.destroy(first)
        device.destroy(second)
    spare = data.copy()
    with closing(SpillFolder(store.budgets.spill_dir)) as folder:
        return [
            *transfers,
            transfer("ram", "ram", lambda: np.copyto(spare, data)),
            transfer("ram", "disk", lambda: folder.write("data", data)),
            transfer("disk", "ram", lambda: folder.read("data", size)),
        ]
