"""The record of `superchip bench`, and its rendering. All its times are the host's."""

from typing import Any

from reports.records import Document, Record
from reports.terminal import console, facts, figure, table
from topologies.units import format_bytes

_TILE_COUNTS = ("tile", "tiles", "last", "shapes")


class Check(Record):
    name: str
    value: float | None
    limit: float
    """That the value may reach."""
    passed: bool


class Speed(Record):
    rounds: int
    time_ms: float
    gflops: float


class SingleKernel(Record):
    input_bytes: int
    output_bytes: int
    compile_ms: float
    """With the first run, as some drivers compile only then."""
    resident: Speed
    with_weight_upload: Speed
    relative_error: float | None
    """The largest difference from float64, over the largest output."""


class TileSweep(Record):
    tile: int
    tiles: int
    last_tile: int
    shapes_compiled: int = 0
    compile_ms: float | None = None
    speed: Speed | None = None
    relative_error: float | None = None
    failure: str | None = None


class ProviderBench(Record):
    name: str
    adapter: str
    single: SingleKernel
    sweep: list[TileSweep]
    checks: list[Check]
    fallbacks: list[str]


class Transfer(Record):
    source: str
    target: str
    size_bytes: int
    gb_per_s: float


class BenchResult(Document):
    FORMAT = "superchip.bench/1"

    inputs: dict[str, Any]
    providers: list[ProviderBench]
    tiers: list[Transfer]
    passed: bool

    def _repr_html_(self) -> Any:
        """It has no page, so a notebook shows its fields."""


def show_bench(result: BenchResult) -> None:
    terminal, given, benches = console(), result.inputs, result.providers
    single, names = benches[0].single, [bench.name for bench in benches]
    ins, outs, columns = given["in_channels"], given["out_channels"], given["columns"]
    product = (
        f"y[{outs}, {columns}] from W[{ins}, {outs}] and x[{ins}, {columns}] in {given['dtype']}; "
        f"{format_bytes(single.input_bytes)} in and {format_bytes(single.output_bytes)} out as f32"
    )
    terminal.print(facts([("Product", product), *((b.name, b.adapter) for b in benches)]))

    runs = [
        (
            b.name,
            figure(b.single.compile_ms),
            *_speed(b.single.resident),
            *_speed(b.single.with_weight_upload),
        )
        for b in benches
    ]
    tiles = [(b.name, *_tile_row(sweep)) for b in benches for sweep in b.sweep]
    checks = [
        (row[0].name, f"{row[0].limit:g}", *map(_verdict, row))
        for row in zip(*(b.checks for b in benches), strict=True)
    ]
    moves = [
        (f"{t.source} to {t.target}", format_bytes(t.size_bytes), figure(t.gb_per_s))
        for t in result.tiers
    ]
    for header, rows in (
        (("One kernel", "compile ms", "ms", "GFLOP/s", "ms with upload", "GFLOP/s"), runs),
        (("Tile sweep", *_TILE_COUNTS, "compile ms", "ms", "GFLOP/s", "error"), tiles),
        (("Check", "at most", *names), checks),
        (("Tiers", "size", "GB/s"), moves),
    ):
        terminal.print()
        terminal.print(table(header, rows))
    failures = [
        ("FAIL", f"Tile {s.tile}: {s.failure}") for b in benches for s in b.sweep if s.failure
    ]
    if failures:
        terminal.print(facts(failures))


def _speed(speed: Speed | None) -> tuple[str, str]:
    return (figure(speed.time_ms), figure(speed.gflops)) if speed else ("FAIL", "-")


def _tile_row(sweep: TileSweep) -> tuple[str, ...]:
    counts = map(str, (sweep.tile, sweep.tiles, sweep.last_tile, sweep.shapes_compiled))
    return *counts, figure(sweep.compile_ms), *_speed(sweep.speed), _small(sweep.relative_error)


def _verdict(check: Check) -> str:
    return f"{_small(check.value)} {'ok' if check.passed else 'FAIL'}"


def _small(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"
