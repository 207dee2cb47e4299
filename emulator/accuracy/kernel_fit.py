"""Fitting each family of kernels and collectives to its table."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from emulator.accuracy.coefficients import Coefficients
from emulator.accuracy.kernel_tables import Collectives, Kernels
from emulator.accuracy.scoring import summarise
from emulator.cost.calibration import KernelFit, LinkFit
from emulator.cost.roofline import Array, kernel_parts, protocols
from emulator.workers import Workers
from reports.accuracy import Errors

_COMMON = ("floor_us", "compute", "memory", "sharpness", "extra_passes")
_PREFILL = ("floor_us", "compute", "extra_passes", "score_ps", "task_ns")
FITTED = {
    "gemm": (*_COMMON, "serial_ns", "padding_rows"),
    "moe": (*_COMMON, "serial_ns", "padding_rows", "task_ns"),
    "attention_decode": (*_COMMON, "score_ps", "task_ns"),
    "mha_decode": (*_COMMON, "score_ps", "task_ns"),
    "mla_decode": (*_COMMON, "score_ps", "task_ns"),
    "attention_prefill": _PREFILL,
    "mla_prefill": _PREFILL,
}

Job = tuple[str, Kernels | Collectives]


def fit_kernels(
    pool: Workers, tables: dict[str, Kernels | Collectives]
) -> tuple[dict[str, Any], dict[str, Errors]]:
    """Each key's fit to all its rows, and each family's errors on shapes left out of a fit."""
    jobs = list(tables.items())
    results = pool.map("Fitting kernels", _fit, jobs, [0.3] * len(jobs))
    errors: defaultdict[str, list[float]] = defaultdict(list)
    for key, (_, held_out) in zip(tables, results, strict=True):
        errors[key.partition("/")[0]] += held_out
    fits = {key: fit for key, (fit, _) in zip(tables, results, strict=True)}
    return fits, {family: summarise(found) for family, found in errors.items() if found}


def _fit(job: Job) -> tuple[KernelFit | LinkFit, list[float]]:
    key, table = job
    space: Coefficients[Any] = Coefficients(LinkFit)
    if isinstance(table, Kernels):
        space = Coefficients(KernelFit, FITTED[key.partition("/")[0]])
    prior = space.vector(space.kind())

    def misses(fit: Any) -> Array:
        return np.asarray(np.log(_predict(table, fit) / table.seconds))

    def solve(rows: NDArray[np.bool_]) -> Any:
        def residuals(x: Array) -> Array:
            # A light pull to the defaults settles what the rows leave open.
            return np.concatenate([misses(space.exact(x))[rows], 0.03 * (x - prior) / space.spread])

        start = np.clip(prior + 0.1 * space.spread, space.least, space.most)
        bounds = (space.least, space.most)
        found = least_squares(
            residuals,
            start,
            bounds=bounds,
            x_scale=space.spread,
            loss="soft_l1",
            f_scale=0.05,
            ftol=1e-5,
        )
        return space.rounded(found.x)

    errors = np.abs(np.expm1(misses(solve(~table.held_out))))[table.held_out]
    return solve(np.ones_like(table.held_out)), errors.tolist()


def _predict(table: Kernels | Collectives, fit: Any) -> Array:
    if isinstance(table, Kernels):
        hardware = (table.peak, table.bandwidth)
        seconds = [
            kernel_parts(work, fit, *hardware, *sizes).seconds for work, *sizes in table.pieces
        ]
        return np.asarray(np.sum(seconds, axis=0))
    lines = protocols(fit, table.latency, table.bandwidth, table.ranks)
    return np.asarray(np.min([a + b * table.port_bytes for a, b in lines], axis=0))
