"""The dynamic-weight matmul: y[o, s] is the sum over i of W[i, o] x[i, s], and W is an input.

The protocol is that of the benchmark in maderix/ANE, with checks that can fail.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isfinite
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reports.bench import Check, ProviderBench, SingleKernel, Speed, TileSweep
from runtime.graph.arrays.base import Array
from runtime.graph.arrays.graph import ArrayGraph, NodeSpec
from runtime.providers.arrays import ArrayKernel
from runtime.providers.contract import Provider
from topologies.errors import SuperchipError
from topologies.units import MS

Matrix = NDArray[np.floating[Any]]

TOLERANCES = {"float16": 2e-3, "float32": 1e-5}
WARM_UPS, RUNS = 3, 50
SWEEP_WARM_UPS, ROUNDS = 2, 20
BUSY_SECONDS = 0.25
"""A GPU that has been idle runs at a fraction of its clock until it has worked for so long."""
LOOP_SECONDS = 3.0
"""A loop that would take longer makes fewer rounds."""


@dataclass(frozen=True)
class Problem:
    x: Matrix
    w: Matrix
    reference: Matrix
    """In float64, from the values before they were rounded."""

    @classmethod
    def seeded(cls, inputs: int, outputs: int, columns: int, element: str, seed: int) -> "Problem":
        rng = np.random.default_rng(seed)
        x, w = (
            rng.uniform(-0.05, 0.05, (inputs, columns)),
            rng.uniform(-0.005, 0.005, (inputs, outputs)),
        )
        return cls(x.astype(element), w.astype(element), w.T @ x)

    def speed(self, repeat: Callable[[int], object], warm_ups: int, rounds: int) -> Speed:
        """`repeat` makes that many whole products, and returns when they are done."""
        started = perf_counter()
        repeat(warm_ups)
        rounds = min(max(int(LOOP_SECONDS * warm_ups / (perf_counter() - started)), 2), rounds)
        started = perf_counter()
        repeat(rounds)
        seconds, flops = (perf_counter() - started) / rounds, 2 * self.w.size * self.x.shape[1]
        return Speed(rounds=rounds, time_ms=seconds / MS, gflops=flops / seconds / 1e9)

    def error(self, y: Matrix) -> float | None:
        error = float(np.abs(y - self.reference).max() / np.abs(self.reference).max())
        return error if isfinite(error) else None


def benchmark(
    provider: Provider, problem: Problem, tiles: Sequence[int], advance: Callable[[], None]
) -> ProviderBench:
    """`advance` is called after the single kernel, and after each tile size."""
    checks = _identity_and_swap(provider, problem.x.dtype)
    single = _single(provider, problem)
    advance()
    sweep = []
    for tile in tiles:
        sweep.append(_sweep(provider, problem, tile))
        advance()
    errors = [single.relative_error, *(row.relative_error for row in sweep)]
    worst = None if None in errors else max(error or 0 for error in errors)
    checks += [
        _check("shapes compiled for a tile size", max(row.shapes_compiled for row in sweep), 2),
        _check("error against float64", worst, TOLERANCES[problem.x.dtype.name]),
    ]
    return ProviderBench(
        name=provider.name,
        adapter=provider.adapter,
        single=single,
        sweep=sweep,
        checks=checks,
        fallbacks=list(provider.statistics().fallbacks),
    )


def _kernel(provider: Provider, x: Matrix, w: Matrix) -> ArrayKernel:
    """As in a model, the columns of x are the rows of the product, and W is the weight."""
    nodes = [NodeSpec("Gemm", "xw", "p", {"transA": 1}), NodeSpec("Transpose", "p", "y")]
    inputs = [Array.of("x", x.shape, x.dtype), Array.of("w", w.shape, w.dtype)]
    return provider.compile_subgraph(ArrayGraph.of(nodes, inputs, "y"))


def _check(name: str, value: float | None, limit: float) -> Check:
    value = float(value) if value is not None and isfinite(value) else None
    return Check(name=name, value=value, limit=limit, passed=value is not None and value <= limit)


def _compiled(provider: Provider) -> int:
    return provider.cache.stats().misses + provider.shaders_compiled


def _identity_and_swap(provider: Provider, element: np.dtype[Any]) -> list[Check]:
    exact, eye = 0.001 * np.arange(64 * 64).reshape(64, 64), np.eye(64, dtype=element)
    x, large = exact.astype(element), exact > 0.001
    (same,) = _kernel(provider, x, eye).execute([x, eye])
    before = _compiled(provider)
    (doubled,) = _kernel(provider, x, 2 * eye).execute([x, 2 * eye])
    return [
        _check("identity: error", np.abs(same - exact).max(), 0.01),
        _check(
            "weight swap: mean y / x, off 2", abs(np.mean(doubled[large] / exact[large]) - 2), 0.1
        ),
        _check("weight swap: compilations", _compiled(provider) - before, 0),
    ]


def _single(provider: Provider, problem: Problem) -> SingleKernel:
    x, w = problem.x, problem.w
    started = perf_counter()
    kernel = _kernel(provider, x, w)
    (y,) = kernel.execute([x, w])
    compiled = perf_counter()
    while provider.performance_profile == "gpu" and perf_counter() < compiled + BUSY_SECONDS:
        kernel.run(WARM_UPS)

    def rewriting(rounds: int) -> None:
        for _ in range(rounds):
            kernel.write(1, w)
            kernel.run()

    single = SingleKernel(
        input_bytes=4 * (x.size + w.size),
        output_bytes=4 * y.size,
        compile_ms=(compiled - started) / MS,
        resident=problem.speed(kernel.run, WARM_UPS, RUNS),
        with_weight_upload=problem.speed(rewriting, WARM_UPS, RUNS),
        relative_error=problem.error(kernel.read(0)),
    )
    kernel.release()
    return single


def _sweep(provider: Provider, problem: Problem, tile: int) -> TileSweep:
    """The cache is emptied first, so that each size is charged for all the shapes that it needs."""
    x, starts = problem.x, range(0, problem.w.shape[1], tile)
    weights = [np.ascontiguousarray(problem.w[:, start : start + tile]) for start in starts]
    row = TileSweep(tile=tile, tiles=len(starts), last_tile=weights[-1].shape[1])
    y = np.full(problem.reference.shape, np.nan, x.dtype)
    kernels: list[ArrayKernel] = []

    def multiply(rounds: int) -> None:
        for _ in range(rounds):
            for start, w, kernel in zip(starts, weights, kernels, strict=True):
                (y[start : start + tile],) = kernel.execute([x, w])

    provider.cache.clear()
    misses, started = provider.cache.stats().misses, perf_counter()
    try:
        kernels += (_kernel(provider, x, w) for w in weights)
        for kernel, w in dict(zip(kernels, weights, strict=True)).items():
            kernel.execute([x, w])
        compile_ms = (perf_counter() - started) / MS
        speed = problem.speed(multiply, SWEEP_WARM_UPS, ROUNDS)
    except SuperchipError as error:
        return row.model_copy(update={"failure": str(error)})
    finally:
        for kernel in set(kernels):
            kernel.release()
    measured = {"compile_ms": compile_ms, "speed": speed, "relative_error": problem.error(y)}
    shapes = provider.cache.stats().misses - misses
    return row.model_copy(update=measured | {"shapes_compiled": shapes})
