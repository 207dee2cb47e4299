"""What the commands share: their front door and their output files."""

import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from pydantic_core import to_jsonable_python

from emulator.arguments import parse
from emulator.options import FILE_OPTIONS, PATH_OPTIONS, ReportOptions, ServingOptions
from emulator.serving.recorder import recorder_for, recording
from reports import files
from reports.records import SimulationResult

if TYPE_CHECKING:
    from reports.comparison import Reportable

Place = str | Path | None
P = ParamSpec("P")
Options = TypeVar("Options")
Result = TypeVar("Result")


def takes(
    kind: Callable[P, Options],
) -> Callable[[Callable[[Options], Result]], Callable[P, Result]]:
    """Give a function of one options object that object's fields as its parameters."""

    def decorate(command: Callable[[Options], Result]) -> Callable[P, Result]:
        signature = inspect.signature(kind)
        first = next(iter(signature.parameters))

        def front(*subject: Any, **given: Any) -> Result:
            if len(subject) > 1:
                raise TypeError(f"{command.__name__}() takes only {first} by position")
            given |= dict.fromkeys([first], *subject) if subject else {}
            options = parse(cast(type[Options], kind), given)
            # Like the progress reporter, it reaches the scheduler without each command's help.
            wanted = recorder_for(options) if isinstance(options, ServingOptions) else None
            outer = recording.set(wanted)
            try:
                return command(options)
            finally:
                recording.reset(outer)

        front.__name__ = front.__qualname__ = command.__name__
        front.__doc__, front.__module__ = command.__doc__, command.__module__
        returns = inspect.signature(command).return_annotation
        front.__signature__ = signature.replace(return_annotation=returns)  # type: ignore[attr-defined]
        return front

    return decorate


def check_outputs(options: object) -> None:
    def places(*names: str) -> list[Place]:
        given = (getattr(options, name, None) for name in names)
        return [p for place in given for p in (place if isinstance(place, list) else [place])]

    outputs = places("save", "csv", "html", "timeline", "predictions")
    inputs = places(*PATH_OPTIONS, "config", "file", "also")
    check_paths(outputs, inputs, *places("figures"))


def inputs_of(options: object) -> dict[str, Any]:
    """Those that bear on the result, for its record."""
    kept = {k: v for k, v in vars(options).items() if v is not None and k not in FILE_OPTIONS}
    kept.pop("scheduler", None)
    inputs: dict[str, Any] = to_jsonable_python(kept)
    return inputs


def check_paths(outputs: Sequence[Place], inputs: Sequence[Place], folder: Place = None) -> None:
    paths = [Path(p) for p in outputs if p]
    files.check_outputs(paths, [Path(p) for p in inputs if isinstance(p, str | Path)])
    if folder:
        files.check_folder(Path(folder), paths)


def write_outputs(options: ReportOptions, result: "Reportable") -> None:
    if options.save:
        files.write_json(result, Path(options.save))
    if isinstance(options, ServingOptions) and isinstance(result, SimulationResult):
        if options.csv and result.requests:
            files.write_csv(result.requests, Path(options.csv))
        if options.timeline and (recorder := recording.get()):
            from emulator.results.timeline import write_timeline

            write_timeline(recorder, result.hardware, Path(options.timeline))
    write_pages(result, options.html, options.figures)


def write_pages(record: "Reportable", html: Place, figures: Place) -> None:
    if html or figures:
        from reports import page  # It loads matplotlib and Jinja.

        if html:
            page.write_page(record, Path(html))
        if figures:
            page.write_figures(record, Path(figures))


@contextmanager
def collector_paused() -> Iterator[None]:
    """A million live requests would be scanned again and again for cycles that do not die."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
