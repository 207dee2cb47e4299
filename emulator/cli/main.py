"""The entry point, and the commands that time or describe a deployment."""

import io
import logging
import signal
import sys
from typing import Annotated, Any

import typer

import emulator
from emulator.cli import bench, graph, verify
from emulator.cli.flags import JsonFlag, with_flags
from emulator.cli.output import emit, serve
from emulator.options import (
    CalibrateOptions,
    PlanOptions,
    RunOptions,
    SimulateOptions,
    ValidateOptions,
)
from topologies.errors import SuperchipError

app = typer.Typer(
    help="Emulate and simulate inference on NVIDIA GH200 and GB200 clusters.",
    epilog="Example: superchip simulate Qwen/Qwen3-32B --chip gh200",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command(
    epilog="Example: superchip run HuggingFaceTB/SmolLM2-135M-Instruct --chip gb200-nvl72 "
    '--tp 3 --pp 2 --prompt "The capital of France is"'
)
@with_flags(RunOptions)
def run(as_json: bool, **options: Any) -> None:
    """Generate real tokens on the emulated cluster, and time them."""
    serve(emulator.run, options, as_json)


@app.command(
    epilog="Example: superchip simulate deepseek-ai/DeepSeek-R1 --chip gb200-nvl72 --ep 72 "
    "--concurrency 1024"
)
@with_flags(SimulateOptions)
def simulate(as_json: bool, **options: Any) -> None:
    """Time a workload from shapes alone, for a model of any size."""
    serve(emulator.simulate, options, as_json)


@app.command(
    epilog="Example: superchip plan deepseek-ai/DeepSeek-R1 --chip gb200-nvl72 --isl 4000 "
    "--osl 1000 --ttft 2000 --tpot 30"
)
@with_flags(PlanOptions)
def plan(as_json: bool, **options: Any) -> None:
    """Search parallelism plans under latency limits.

    A plan option that is given is held fixed. --rate asks for the fewest GPUs that carry a load.
    """
    if not serve(emulator.plan, options, as_json).meets_limits:
        raise typer.Exit(1)


@app.command(epilog="Example: superchip validate examples/gh200.csv --html errors.html")
@with_flags(ValidateOptions)
def validate(as_json: bool, **options: Any) -> None:
    """Simulate each measured deployment, and score the predictions."""
    if not serve(emulator.validate, options, as_json).coverage:
        raise typer.Exit(1)


@app.command(epilog="Example: superchip calibrate mine.csv --save mine.json")
@with_flags(CalibrateOptions)
def calibrate(as_json: bool, **options: Any) -> None:
    """Fit the cost model to measured deployments, on top of the calibration that ships."""
    serve(emulator.calibrate, options, as_json)


@app.command(epilog="Example: superchip report tp4.json tp8.json --html comparison.html")
def report(
    results: Annotated[list[str], typer.Argument(help="Saved results.", metavar="RESULT.json...")],
    html: Annotated[str | None, typer.Option(help="Write the page.", metavar="FILE")] = None,
    figures: Annotated[str | None, typer.Option(help="Write PNG and SVG.", metavar="DIR")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show saved results, side by side if there are several."""
    from emulator.commands.report import rendering_saved
    from reports.summaries import show_record

    record = emulator.report(*results, html=html, figures=figures)
    if as_json or not html:
        with rendering_saved(*results):
            emit(record, as_json, lambda: show_record(record))


@app.command(epilog="Example: superchip chips gb200-nvl72")
def chips(
    chip: Annotated[str | None, typer.Argument(help="A profile or a chip file.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the chip profiles, or show one with the source of each figure."""
    from reports.catalog import show_chips

    record = emulator.chips(chip)
    emit(record, as_json, lambda: show_chips(record, detailed=bool(chip)))


@app.command(epilog="Example: superchip models deepseek-ai/DeepSeek-R1 --chip gb200-nvl72")
def models(
    model: Annotated[str | None, typer.Argument(help="An id, a folder or a config.json.")] = None,
    chip: Annotated[str, typer.Option(help="The chip to find a plan for.")] = "gh200",
    as_json: JsonFlag = False,
) -> None:
    """List the built-in model shapes, or describe any one model."""
    from reports.catalog import show_models

    record = emulator.models(model, chip=chip)
    emit(record, as_json, lambda: show_models(record, detailed=bool(model)))


for more in (verify, graph, bench):
    app.add_typer(more.app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # As Ctrl-C does, it unwinds: workers are stopped, and spill files and drafts removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    notices = logging.StreamHandler()
    notices.setFormatter(logging.Formatter("Note: %(message)s"))
    logging.getLogger("superchip").addHandler(notices)
    logging.getLogger("superchip").propagate = False
    try:
        app(prog_name="superchip")
    except SuperchipError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
