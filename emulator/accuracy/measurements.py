"""A table of measured deployments, each row as the options that simulate it."""

import logging
import math
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from emulator.arguments import parse
from emulator.commands.simulate import DEFAULTS
from emulator.cost.calibration import Calibration
from emulator.options import ALIASES, FILE_OPTIONS, SimulateOptions, leaves
from emulator.setup import DoesNotFitError, Setup, engine_of, given_plan, set_up
from runtime.models.catalog import find_model
from topologies.errors import SuperchipError, did_you_mean
from topologies.tables import Table, read_table

QUANTITIES = ("ttft_ms", "tpot_ms", "output_throughput")
LABELS = ("id", "engine_version")
RAISED_MEMORY = (0.95, 0.98)

log = logging.getLogger("superchip")


@dataclass(frozen=True)
class Row:
    id: str
    given: dict[str, Any]
    measured: dict[str, float]

    @property
    def seconds(self) -> float:
        """A guess of how long it takes to simulate."""
        requests = self.given.get("requests", 10 * self.given.get("concurrency", 32))
        return 0.03 + 5e-5 * min(max(requests, 0), 1e8)

    def label(self, name: str) -> str:
        return str(self.given.get(name, getattr(SimulateOptions, name, "")))


def read_rows(path: Path) -> list[Row]:
    table = read_table(path, QUANTITIES, f"It needs a model, and one of {', '.join(QUANTITIES)}")
    table.cells("model")
    kinds = {f.name: leaves(f.type) for f in fields(SimulateOptions) if f.name not in FILE_OPTIONS}
    names = {name: name for name in kinds} | ALIASES
    for unknown in (ignored := table.besides(*names, *QUANTITIES, *LABELS)):
        if hint := did_you_mean(unknown.lower(), [*names, *QUANTITIES], cutoff=0.85):
            raise SuperchipError(f"{path} has an unknown column, {unknown}.{hint}")
    if ignored:
        log.warning("These columns are not options, and are ignored: %s.", ", ".join(ignored))

    given = {
        name: _column(table, spelt, kinds[name]) for spelt, name in names.items() if spelt in table
    }
    measured = {name: _column(table, name, [float]) for name in QUANTITIES if name in table}
    for name in measured:
        table.refuse(table.numbers(name, blank=True) <= 0, name, "must be above zero")
    if unnamed := given.get("chip", [None] * len(table)).count(None):
        log.warning("Rows with no chip, of which there are %d, are taken as gh200.", unnamed)
    ids = _column(table, "id", [str]) if "id" in table else [None] * len(table)

    def present(columns: dict[str, list[Any]], row: int) -> dict[str, Any]:
        return {name: cells[row] for name, cells in columns.items() if cells[row] is not None}

    return [
        Row(ids[row] or f"line {line}", present(given, row), present(measured, row))
        for row, line in enumerate(table.lines)
    ]


def _column(table: Table, name: str, kinds: list[Any]) -> list[Any]:
    """None where a cell is blank."""
    if int in kinds or float in kinds:
        numbers = table.numbers(name, whole=int in kinds, blank=True).tolist()
        return [None if math.isnan(number) else number for number in numbers]
    return [None if cell is None else str(cell).strip() or None for cell in table.cells(name)]


def prepare(row: Row, calibration: Calibration) -> tuple[SimulateOptions, Setup, str | None]:
    """The row's options, their set-up, and a note if the memory share had to be raised."""
    options = parse(SimulateOptions, row.given)
    if not row.measured:
        raise SuperchipError("It has no measured value.")
    length = (options.isl or DEFAULTS.isl) + (options.osl or DEFAULTS.osl)
    if not options.trace:
        options = replace(options, max_model_len=options.max_model_len or length)
    if (plan := given_plan(options)) and not options.gpus:
        prefill = given_plan(options, "prefill_")
        gpus = plan.gpus * (options.dp or 1) + (
            prefill.gpus * (options.prefill_dp or 1) if prefill else 0
        )
        options = replace(options, gpus=gpus)

    model, usual = find_model(options.model), engine_of(options).gpu_memory_utilization
    *shares, last = [usual, *(share for share in RAISED_MEMORY if share > usual)]
    for share in shares:
        try:
            setup = set_up(
                replace(options, gpu_memory_utilization=share), model, length, calibration
            )
            if not setup.deployment.obstacle(length - 1, 1):
                break
        except DoesNotFitError:
            continue
    else:
        share = last
        setup = set_up(replace(options, gpu_memory_utilization=share), model, length, calibration)
    note = None if share == usual else f"Memory use raised to {share}."
    return replace(options, gpu_memory_utilization=share), setup, note
