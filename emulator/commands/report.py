"""`superchip report`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from emulator.commands import common
from reports.comparison import Reportable, compare
from reports.loading import load_record
from topologies.errors import SuperchipError


def report(
    *results: str | Path | Reportable,
    html: str | Path | None = None,
    figures: str | Path | None = None,
) -> Reportable:
    """Render saved results or records. Returns the record, or for several their comparison."""
    if not results:
        raise SuperchipError("There is nothing to report on. Give a result that --save wrote.")
    common.check_paths([html], [r for r in results if isinstance(r, str | Path)], figures)
    named = [
        (Path(result).stem, load_record(Path(result)))
        if isinstance(result, str | Path)
        else ("", result)
        for result in results
    ]
    record = compare(named) if len(named) > 1 else named[0][1]
    with rendering_saved(*(name for name, _ in named)):
        common.write_pages(record, html, figures)
    return record


@contextmanager
def rendering_saved(*names: str) -> Iterator[None]:
    """An edited file can pass for a record, and yet hold values that no run gives together."""
    try:
        yield
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        if not (files := " or ".join(filter(None, names))):
            raise
        raise SuperchipError(
            f"Cannot show the values in {files} ({error!r:.80}). If it was edited, save it anew."
        ) from error
