"""A workload, from the options that describe it."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emulator.options import MAX_REQUESTS, ServingOptions, flag
from emulator.serving.prefixes import Edge, shared_paths
from emulator.serving.request import Request
from emulator.workloads.traces import Trace, read_trace
from topologies.errors import SuperchipError


@dataclass(frozen=True)
class Defaults:
    isl: int
    osl: int
    concurrency: int | None
    """None sends everything at once."""


@dataclass(frozen=True)
class Workload:
    trace: Trace
    concurrency: int | None
    """If it is a closed loop; otherwise the trace has the arrival times."""
    warmup: int
    resolved: dict[str, Any] = field(default_factory=dict)

    @property
    def longest(self) -> int:
        return int((self.trace.prompts + self.trace.outputs).max())

    @property
    def measured(self) -> NDArray[np.bool_]:
        return np.arange(len(self.trace.prompts)) >= self.warmup

    def requests(self, block_size: int, *, prefix_caching: bool, timeless: bool) -> list[Request]:
        trace = self.trace
        prompts, count = trace.prompts.tolist(), len(trace.prompts)
        paths: list[tuple[Edge, ...]] = [()] * count
        if prefix_caching and trace.prefix_ids:
            paths = shared_paths(trace.prefix_ids, prompts, trace.tokens_per_id, block_size)
        columns = [prompts, trace.outputs.tolist(), paths, self.measured.tolist()]
        if trace.arrivals is not None:
            columns.append([0.0] * count if timeless else trace.arrivals.tolist())
        return list(map(Request, range(count), *columns))


def build_workload(
    options: ServingOptions, defaults: Defaults, prompts: list[int] | None = None
) -> Workload:
    """`prompts` are the lengths of prompts that the user wrote out."""
    refuse_together(options, "concurrency", "rate")
    rng, warmup = np.random.default_rng(options.seed), options.warmup_requests
    resolved: dict[str, Any] = {}
    if options.trace:
        refuse_together(options, "trace", "isl", "osl", "min_length_ratio")
        trace = read_trace(Path(options.trace))
        count = warmup + (options.requests or len(trace.prompts) - warmup)
        if not warmup < count <= len(trace.prompts):
            raise SuperchipError(
                f"{options.trace} has {len(trace.prompts):,} requests, too few for --requests and "
                "--warmup-requests."
            )
        trace = trace.first(count)
    else:
        in_flight = options.concurrency or defaults.concurrency
        count = warmup + (options.requests or (10 * in_flight if in_flight else 1))
        count = len(prompts) if prompts else count
        if not warmup < count <= MAX_REQUESTS:
            raise SuperchipError(
                f"{count:,} requests, {warmup:,} of them a warm-up: at least one must be measured, "
                f"and the limit is {MAX_REQUESTS:,}. Set --requests."
            )
        resolved = {"osl": options.osl or defaults.osl}
        if not prompts:
            resolved["isl"] = options.isl or defaults.isl
        ratio = options.min_length_ratio or 1.0
        lengths = np.array(prompts) if prompts else _lengths(rng, resolved["isl"], ratio, count)
        trace = Trace(lengths, _lengths(rng, resolved["osl"], ratio, count))

    concurrency = options.concurrency
    if options.rate == math.inf:
        concurrency, resolved["rate"] = count, None
    elif options.rate:
        gaps = rng.exponential(1 / options.rate, count)
        trace = trace.arriving(np.cumsum(gaps) - gaps[0])
    elif not concurrency and trace.arrivals is None:
        concurrency = defaults.concurrency or count
    resolved["concurrency"] = concurrency
    if not prompts:
        resolved["requests"] = count - warmup
    return Workload(trace.arriving(None) if concurrency else trace, concurrency, warmup, resolved)


def refuse_together(options: object, name: str, *others: str) -> None:
    for other in others:
        if getattr(options, name) and getattr(options, other):
            raise SuperchipError(f"{flag(name)} and {flag(other)} contradict each other. Drop one.")


def _lengths(rng: np.random.Generator, most: int, ratio: float, count: int) -> NDArray[np.int64]:
    return rng.integers(max(math.ceil(round(ratio * most, 6)), 1), most, count, endpoint=True)
