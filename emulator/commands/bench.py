"""`superchip bench`."""

from contextlib import ExitStack
from itertools import count
from pathlib import Path

from emulator.benchmark.matmul import Problem, benchmark
from emulator.benchmark.tiers import measure_tiers
from emulator.commands import common
from emulator.options_providers import BenchOptions
from emulator.progress import reporter
from reports import files
from reports.bench import BenchResult
from runtime.providers.choice import open_provider
from runtime.store.budgets import Budgets, available_ram
from topologies.documents import user_path
from topologies.errors import SuperchipError
from topologies.units import format_bytes

TILES = (64, 100, 128, 256, 384, 500, 768)
"""100 and 500 leave a ragged last tile."""
ELEMENTS = {"f16": "float16", "f32": "float32"}
BYTES_PER_ELEMENT = 32
"""Of x, W and y, in all the forms in which they are held at once."""


@common.takes(BenchOptions)
def bench(options: BenchOptions) -> BenchResult:
    """Time and check this machine's matmul kernel, with NumPy beside it, and its memory tiers."""
    common.check_outputs(options)
    tiles, sides = _tiles(options), (options.in_channels, options.out_channels, options.columns)
    needed = BYTES_PER_ELEMENT * (sides[0] * sides[1] + (sides[0] + sides[1]) * sides[2])
    if needed > available_ram():
        raise SuperchipError(
            f"That product needs about {format_bytes(needed)} of RAM, and "
            f"{format_bytes(available_ram())} are free. Choose a smaller one."
        )
    budgets = Budgets(spill_dir=user_path(options.spill_dir) if options.spill_dir else None)
    with ExitStack() as stack:
        providers = [open_provider(options.provider, budgets)]
        if providers[0].name != "numpy":
            providers.append(open_provider("numpy", budgets))
        for provider in providers:
            stack.callback(provider.shutdown)
        problem = Problem.seeded(*sides, ELEMENTS[options.dtype], options.seed)
        done, total, progress = count(1), len(providers) * (1 + len(tiles)), reporter.get()
        benches = [
            benchmark(provider, problem, tiles, lambda: progress("Timing", next(done), total))
            for provider in providers
        ]
        tiers = measure_tiers(providers[0].store)
    result = BenchResult(
        inputs=common.inputs_of(options) | {"tile": tiles},
        providers=benches,
        tiers=tiers,
        passed=all(check.passed for measured in benches for check in measured.checks),
    )
    if options.save:
        files.write_json(result, Path(options.save))
    return result


def _tiles(options: BenchOptions) -> list[int]:
    """None is wider than W."""
    for given in map(str, options.tile or ()):
        if not (given.isdecimal() and len(given) < 10 and int(given) > 0):
            raise SuperchipError(f"--tile must be a positive whole number, not {given!r:.60}.")
    widths = (min(int(tile), options.out_channels) for tile in options.tile or TILES)
    return list(dict.fromkeys(widths))
