"""How much each tier may hold: what the user allows, and what the machine has."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

UNLIMITED = 2**62
RAM_SHARE = 0.85
"""Of what is available. The rest is for Python, compiled kernels and bytes in transit."""


@dataclass(frozen=True)
class Budgets:
    """None is no budget."""

    vram: int | None = None
    ram: int | None = None
    spill_dir: Path | None = None

    def limits(self, *, shared: bool) -> tuple[int, int]:
        """For the device and for RAM. A device that shares the RAM has the first call on it."""
        usable = int(RAM_SHARE * available_ram())
        vram, ram = (UNLIMITED if budget is None else budget for budget in (self.vram, self.ram))
        if shared:
            vram = min(vram, usable)
            usable -= vram
        return vram, min(ram, usable)


NO_BUDGETS = Budgets()


def available_ram(proc: Path = Path("/proc"), cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """What this process can take before it is swapped or killed, as far as the system tells."""
    known = [UNLIMITED]
    if hasattr(os, "sysconf"):
        known.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        known.append(1024 * _field(proc / "meminfo", "MemAvailable:"))
    with suppress(OSError, ValueError):  # A container with no limit has the word "max" here.
        limit = int((cgroup / "memory.max").read_text())
        known.append(limit - _field(cgroup / "memory.stat", "anon"))
    return max(min(known), 0)


def _field(file: Path, name: str) -> int:
    if found := re.search(rf"^{name} +(\d+)", file.read_text(), re.MULTILINE):
        return int(found[1])
    raise ValueError(name)
