"""Tables of measured kernels and collectives, as arrays for each entry of the calibration."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emulator.accuracy.kernel_shapes import FAMILIES, Fields, exchanges, rings
from emulator.cost.roofline import Array
from runtime.graph.work import Work
from topologies.errors import SuperchipError
from topologies.profiles import load_chip
from topologies.tables import read_table
from topologies.units import GB, US

TEXT = {"chip", "engine", "dtype", "kv_dtype", "form", "routing", "op", "launch", "kernel", "phase"}
WORK_NUMBERS = (
    "flops",
    "bytes",
    "weight_bytes",
    "launches",
    "depth",
    "input_bytes",
    "scores",
    "tasks",
)

_chip = cache(load_chip)


@dataclass(frozen=True)
class Measured:
    """The rows of one entry of the calibration."""

    seconds: Array
    held_out: NDArray[np.bool_]
    """A fifth of the shapes, the same on every chip and engine."""


@dataclass(frozen=True)
class Kernels(Measured):
    peak: Array
    bandwidth: Array
    pieces: list[tuple[Work, Array, Array]]
    """Whose numbers are arrays, with an element for each row."""


@dataclass(frozen=True)
class Collectives(Measured):
    latency: Array
    bandwidth: Array
    ranks: Array
    port_bytes: Array


def read_kernels(folder: Path) -> dict[str, Kernels | Collectives]:
    """By calibration key. Tables that are absent are skipped."""
    found: dict[str, Kernels | Collectives] = {}
    for name, describe in FAMILIES.items():
        groups: dict[str, list[Fields]] = {}
        for row in _as_deployed(_rows(folder / f"{name}.csv")):
            row["pieces"] = describe(row)
            work = row["pieces"][0][0]
            key = f"{work.family}/{_chip(row['chip']).gpu.architecture}/{row['engine']}"
            groups.setdefault(f"{key}/{work.dtype.name}{work.dtype.scaling}", []).append(row)
        found |= {key: _kernels(rows) for key, rows in groups.items()}
    groups = {}
    for row in (
        *rings(_rows(folder / "collectives.csv")),
        *exchanges(_rows(folder / "moe_dispatch_combine.csv")),
    ):
        key = f"{row['op']}/{_chip(row['chip']).gpu.architecture}/{row['engine']}"
        groups.setdefault(key, []).append(row)
    found |= {key: _collectives(rows) for key, rows in groups.items()}
    if not found:
        raise SuperchipError(f"{folder} has no kernel tables, such as gemm.csv.")
    return found


def _rows(path: Path) -> list[Fields]:
    if not path.is_file():
        return []
    table = read_table(path, ["latency_us"], "A kernel table has chip, engine and latency_us")
    latency = table.numbers("latency_us")
    table.refuse(latency <= 0, "latency_us", "must be above zero")
    names = [name.strip().lower() for name in table.besides("latency_us")]
    texts = {n: [cell.strip().lower() for cell in table.cells(n)] for n in names if n in TEXT}
    sizes = {n: table.counts(n, 2**40).tolist() for n in names if n not in TEXT}
    shapes = [zlib.crc32(repr(shape).encode()) for shape in zip(*sizes.values(), strict=True)]
    columns = texts | sizes | {"seconds": (latency * US).tolist(), "shape": shapes}
    return [
        _Row(path, zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    ]


class _Row(dict[str, Any]):
    def __init__(self, path: Path, cells: Iterator[tuple[str, Any]]) -> None:
        super().__init__(cells)
        self.path = path

    def __missing__(self, name: str) -> Any:
        raise SuperchipError(f"{self.path} has no column {name}.")


def _as_deployed(rows: list[Fields]) -> list[Fields]:
    """On a chip that can multiply mxfp4 weights in fp8, engines do."""
    able = {row["chip"] for row in rows if row.get("dtype") == "w4a8_mxfp4_mxfp8"}
    return [row for row in rows if row.get("dtype") != "w4a16_mxfp4" or row["chip"] not in able]


def _column(rows: list[Fields], value: Callable[[Fields], float]) -> Array:
    return np.array([value(row) for row in rows], float)


def _measured(rows: list[Fields]) -> tuple[Array, NDArray[np.bool_]]:
    return np.array([row["seconds"] for row in rows]), np.array(
        [row["shape"] % 5 == 0 for row in rows]
    )


def _kernels(rows: list[Fields]) -> Kernels:
    pieces = []
    for alike in zip(*(row["pieces"] for row in rows), strict=True):
        works, units, reads = zip(*alike, strict=True)
        numbers: Any = {
            name: np.array([getattr(w, name) for w in works], float) for name in WORK_NUMBERS
        }
        pieces.append(
            (replace(works[0], **numbers), np.array(units, float), np.array(reads, float))
        )
    math = pieces[0][0].dtype.math
    peak = _column(rows, lambda row: _chip(row["chip"]).gpu.flops(math))
    bandwidth = _column(rows, lambda row: _chip(row["chip"]).gpu.hbm_gb_per_s * GB)
    return Kernels(*_measured(rows), peak, bandwidth, pieces)


def _collectives(rows: list[Fields]) -> Collectives:
    return Collectives(
        *_measured(rows),
        latency=_column(rows, lambda row: _chip(row["chip"]).nvlink.latency),
        bandwidth=_column(rows, lambda row: _chip(row["chip"]).nvlink.bandwidth),
        ranks=_column(rows, lambda row: row["gpus"]),
        port_bytes=_column(rows, lambda row: row["port_bytes"]),
    )
