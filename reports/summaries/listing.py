"""How much of a long list a table shows."""

from collections.abc import Sequence

ROWS_SHOWN = 15


def more_note(rows: Sequence[object]) -> str:
    hidden = len(rows) - ROWS_SHOWN
    return f" The record has {hidden:,} more, which --json shows." if hidden > 0 else ""
