"""Printing a command's record."""

from collections.abc import Callable
from typing import Any


def serve(
    command: Callable[..., Any],
    options: dict[str, Any],
    as_json: bool,
    show: Callable[[Any], None] | None = None,
) -> Any:
    """Run a command that takes a while, and print its record; by default as a report does."""
    from emulator.progress import showing_progress

    with showing_progress():
        result = command(**options)
    emit(result, as_json, lambda: (show or _show_report)(result))
    return result


def emit(record: Any, as_json: bool, show: Callable[[], None]) -> None:
    if as_json:
        print(record.model_dump_json(indent=2, ensure_ascii=True))
    else:
        show()


def _show_report(record: Any) -> None:
    from reports.summaries import show_record

    show_record(record)
