"""The options of `verify`. This module loads with `--help`, so it imports nothing slow."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from annotated_types import Ge, Le

from emulator.options import Amount, RunOptions, option

TOLERANCE = 1e-4
NOT_OFFERED = ("csv", "html", "figures", "timeline", "timeline_window")
"""Of `run`'s options, those for reports."""


@dataclass(frozen=True)
class VerifyOptions(RunOptions):
    model: str | Path = field(
        default="", metadata={"help": "An id, a folder or a config.json; optional with --check."}
    )

    all_plans: bool = option(
        "Verification", "Every legal plan that fits (the default with no plan option).", False
    )
    tolerance: Annotated[float, Ge(1e-9), Le(0.1)] = option(
        "Verification", "The error allowed, as a share of the largest logit.", TOLERANCE
    )
    record: str | Path | None = option("Verification", "Prove the plan, and save a timed run.")
    check: str | Path | None = option("Verification", "Repeat a saved run, and compare.")
    timing_tolerance: Amount | None = option(
        "Verification", "With --check, fail if a time moves by more than this share, such as 0.05."
    )
