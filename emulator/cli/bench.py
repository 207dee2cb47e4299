"""`superchip bench`."""

from typing import Any

import typer

import emulator
from emulator.cli.flags import with_flags
from emulator.cli.output import serve
from emulator.options_providers import BenchOptions

app = typer.Typer()


@app.command(epilog="Example: superchip bench --dtype f32 --tile 100 --tile 256")
@with_flags(BenchOptions)
def bench(as_json: bool, **options: Any) -> None:
    """Time and check this machine's matmul kernel, with NumPy beside it, and its memory tiers."""
    from reports.bench import show_bench

    if not serve(emulator.bench, options, as_json, show_bench).passed:
        raise typer.Exit(1)
