"""What the commands share: their front door and their output files."""

import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from emulator.arguments import parse
from emulator.options import ServingOptions
from reports import files
from reports.records import SimulationResult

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
            return command(parse(cast(type[Options], kind), given))

        front.__name__ = front.__qualname__ = command.__name__
        front.__doc__, front.__module__ = command.__doc__, command.__module__
        returns = inspect.signature(command).return_annotation
        front.__signature__ = signature.replace(return_annotation=returns)  # type: ignore[attr-defined]
        return front

    return decorate


def check_outputs(options: ServingOptions) -> None:
    outputs = (options.save, options.csv)
    inputs = (options.model, options.chip, options.trace, options.config)
    files.check_outputs([Path(p) for p in outputs if p], [Path(p) for p in inputs if p])


def write_outputs(options: ServingOptions, result: SimulationResult) -> None:
    if options.save:
        files.write_json(result, Path(options.save))
    if options.csv and result.requests:
        files.write_csv(result.requests, Path(options.csv))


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
