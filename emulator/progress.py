"""Progress on stderr: a bar on a terminal, and elsewhere a line for each long task."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

PATIENCE = 0.5
"""Seconds of work before anything is shown."""


class Reporter(Protocol):
    def __call__(self, task: str, done: int, total: int, /) -> None: ...


reporter: ContextVar[Reporter] = ContextVar("reporter", default=lambda *_: None)
"""The API is silent; the command line listens."""


@contextmanager
def silent() -> Iterator[None]:
    token = reporter.set(lambda *_: None)
    try:
        yield
    finally:
        reporter.reset(token)


@contextmanager
def showing_progress() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(reporter.reset, reporter.set(_Display(stack)))
        yield


class _Display:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._due = monotonic() + PATIENCE
        self._task = ""
        self._bar: tuple[Progress, TaskID] | None = None

    def __call__(self, task: str, done: int, total: int) -> None:
        if monotonic() < self._due and (task == self._task or not self._task):
            return
        self._task = task
        if sys.stderr.isatty():
            bar, line = self._bar = self._bar or self._open()
            bar.update(line, description=task, completed=done, total=total, refresh=True)
            self._due = monotonic() + 0.1
        else:
            print(f"{task}: {done / total:.0%}", file=sys.stderr)
            self._due = monotonic() + 10

    def _open(self) -> "tuple[Progress, TaskID]":
        from rich.console import Console
        from rich.progress import Progress

        bar = Progress(console=Console(stderr=True), transient=True, auto_refresh=False)
        return self._stack.enter_context(bar), bar.add_task("")
