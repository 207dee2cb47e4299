"""`superchip verify`."""

from typing import Any

import typer

import emulator
from emulator.cli.flags import with_flags
from emulator.cli.output import serve
from emulator.verification.options import NOT_OFFERED, VerifyOptions

app = typer.Typer()


@app.command(
    epilog="Example: superchip verify deepseek-ai/DeepSeek-R1 --chip gb200-nvl72 --ep 72 "
    "--miniature"
)
@with_flags(VerifyOptions, without=NOT_OFFERED)
def verify(as_json: bool, **options: Any) -> None:
    """Check that sharded execution matches unsharded execution, or a recorded run.

    A failure names the first layer, op and rank that diverge, and exits with 1.
    """
    from reports.verdict import show_verification

    if not serve(emulator.verify, options, as_json, show_verification).passed:
        raise typer.Exit(1)
