"""Optimisation levels, and what they switch."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from topologies.documents import validating
from topologies.errors import SuperchipError

Level = Literal["none", "basic", "aggressive", "custom"]
ThreadCount = Annotated[int, Field(ge=1, le=1024)]

OPTIONS = {
    "enable_fusion": "fusion",
    "enable_kernel_caching": "caching",
    "enable_workers": "workers",
    "worker_count": "threads",
    # The names that ronn-providers has for the nearest things.
    "enable_simd": "fusion",
    "enable_web_workers": "workers",
}

log = logging.getLogger("superchip")


@dataclass(frozen=True)
class Settings:
    level: Level = "aggressive"
    fusion: bool = True
    caching: bool = True
    workers: bool = True
    """NumPy deals large ops out to threads, and wgpu gets a pass ready while the last one runs."""
    threads: ThreadCount = field(default_factory=lambda: min(os.cpu_count() or 1, 8))

    def changed(
        self, level: str | None, threads: int | None, options: Mapping[str, str]
    ) -> "Settings":
        """What is None stays. `custom` starts from the present switches."""
        changes: dict[str, Any] = {} if threads is None else {"threads": threads}
        if level is not None:
            changes["level"] = level = str(level).lower()
            if level != "custom":
                changes |= dict.fromkeys(("fusion", "caching"), level != "none")
                changes["workers"] = level == "aggressive"
        if options and (level or self.level) != "custom":
            raise SuperchipError("Only the optimisation level `custom` takes options.")
        for name, value in options.items():
            if name in OPTIONS:
                changes[OPTIONS[name]] = value
            else:
                log.warning("The provider option %r has no effect.", name)
        spellings = {OPTIONS[name]: name for name in options if name in OPTIONS}
        with validating("Bad provider setting", lambda name: spellings.get(name, name)):
            return TypeAdapter(Settings).validate_python(vars(replace(self, **changes)))
