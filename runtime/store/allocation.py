"""Handles on stored bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def as_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Tier(IntEnum):
    """From fast to slow."""

    VRAM = 0
    RAM = 1
    DISK = 2


@dataclass(eq=False, slots=True)
class Allocation:
    """Kernels hold this, never the storage, which the store replaces."""

    size: int
    stage: int = 0
    load: Callable[[], Bytes] | None = None
    """For clean bytes, which never change: reads them from their checkpoint, or makes them again.
    That stands for their place on disk. Any other allocation starts as zeros."""
    scratch: bool = False
    """Whether eviction may forget the contents, so that they are zeros again."""
    texture: bool = False

    passing: bool = False
    """Whether it is streamed. Then it is evicted first, and pushes no one else onto the disk."""
    locks: int = 0
    storage: Any = None
    """On the device."""
    host: Bytes | None = None
    """In RAM. Only clean bytes are ever in both places."""
    spilled: bool = False

    @property
    def tier(self) -> Tier | None:
        """The fastest that has it. Zeros that were never used are nowhere."""
        if self.storage is not None:
            return Tier.VRAM
        if self.host is not None:
            return Tier.RAM
        return Tier.DISK if self.spilled or self.load else None
