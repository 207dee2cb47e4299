"""Tables and phrases for a terminal of 100 columns. Users' text is never read as markup."""

import re
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from reports.records import PlanRecord, PoolPlan

WIDTH = 100


def console() -> Console:
    terminal = Console(markup=False, highlight=False, emoji=False)
    terminal.width = min(terminal.width, WIDTH) if terminal.is_terminal else WIDTH
    return terminal


def printable(text: str) -> str:
    """With the control characters that could steer a terminal spelt out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda m: repr(m[0])[1:-1], text)


def table(
    header: Iterable[str], rows: Iterable[Iterable[str]], left: Iterable[int] = (0,)
) -> Table:
    """Columns are set to the right, but for those in `left`."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for number, title in enumerate(header):
        heading = Text(printable(title))
        grid.add_column(heading, justify="left" if number in left else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return grid


def facts(rows: Iterable[tuple[str, str]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", min_width=10, no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in rows:
        grid.add_row(Text(printable(label)), Text(printable(text)))
    return grid


def figure(value: float | None) -> str:
    """Three digits at least."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def gpu_range(gpus: range) -> str:
    return f"GPUs {gpus[0]}-{gpus[-1]}" if len(gpus) > 1 else f"GPU {gpus[0]}"


def layout(plan: PlanRecord) -> str:
    if plan.prefill:
        return f"decode {_degrees(plan)}; prefill {_degrees(plan.prefill)}"
    return _degrees(plan)


def _degrees(plan: PoolPlan) -> str:
    degrees = {"tp": plan.tp, "attention-dp": plan.attention_dp, "ep": plan.ep}
    degrees |= {"pp": plan.pp, "dp": plan.dp}
    return ", ".join(f"{name} {n}" for name, n in degrees.items() if n > 1 or name == "tp")
