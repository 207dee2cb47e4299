"""Spreading independent jobs over this machine's cores, or over a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Future, as_completed
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from emulator.progress import reporter, silent
from topologies.errors import SuperchipError

Job = TypeVar("Job")
Result = TypeVar("Result")

WORTH_SHARING = 3.0
"""Seconds of work below which starting processes costs more than it saves."""


class Workers:
    def __init__(self, stack: ExitStack, scheduler: str | None) -> None:
        self._stack = stack
        self._executor: Any = _dask(stack, scheduler) if scheduler else None

    def map(
        self,
        task: str,
        work: Callable[[Job], Result],
        jobs: Sequence[Job],
        seconds: Sequence[float],
    ) -> list[Result]:
        """In the jobs' order, wherever they ran. `seconds` is a guess of what each will take."""
        report, total, done = reporter.get(), round(sum(seconds) * 1e3) + 1, 0.0
        order = sorted(range(len(jobs)), key=lambda job: -seconds[job])
        if self._executor is None and sum(seconds) > WORTH_SHARING:
            self._executor = _local(self._stack)
        finished: Iterator[tuple[int, Result]]
        if self._executor:
            futures = {self._executor.submit(_quietly, work, jobs[job]): job for job in order}
            finished = ((futures[future], _result(future)) for future in as_completed(futures))
        else:
            finished = ((job, _quietly(work, jobs[job])) for job in order)
        results = {}
        for job, result in finished:
            results[job] = result
            done += seconds[job]
            report(task, round(done * 1e3), total)
        return [results[job] for job in range(len(jobs))]


@contextmanager
def workers(scheduler: str | None = None) -> Iterator[Workers]:
    with ExitStack() as stack:
        yield Workers(stack, scheduler)


def _result(future: "Future[Result]") -> Result:
    try:
        return future.result()
    except Exception as error:
        # Dask gives up on a job that was on several workers when they died.
        if (
            isinstance(error, BrokenExecutor | CancelledError)
            or type(error).__name__ == "KilledWorker"
        ):
            raise SuperchipError(
                "A worker or the scheduler died, perhaps for lack of memory. Try a smaller job."
            ) from error
        raise


def _quietly(work: Callable[[Job], Result], job: Job) -> Result:
    with silent():
        return work(job)


def _local(stack: ExitStack) -> Any:
    """loky, unlike multiprocessing, does not run the user's script again in each process."""
    import loky

    if loky.cpu_count() == 1:
        return None
    executor = loky.ProcessPoolExecutor(env={"OPENBLAS_NUM_THREADS": "1"})
    stack.callback(executor.shutdown, kill_workers=True)
    return executor


def _dask(stack: ExitStack, address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise SuperchipError(
            "--scheduler needs Dask. Install superchip with its `dask` extra."
        ) from error
    try:
        client = stack.enter_context(Client(address, timeout=10, set_as_default=False))
        client.wait_for_workers(1, timeout=30)
    except (OSError, ValueError) as error:
        raise SuperchipError(
            f"No Dask scheduler with a worker answers at {address}: {error}"
        ) from error
    return client.get_executor(pure=False)
