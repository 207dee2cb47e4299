"""Fitting the engines' overheads to measured deployments.

Simulating the table once takes minutes, so the fit runs on the steady-state estimate. Its step
times are linearised in the overheads, and each row's estimate is scaled to agree with the row's
last simulation. Both are renewed as the fit goes on.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from emulator.accuracy.coefficients import Coefficients
from emulator.accuracy.measurements import QUANTITIES, Row, prepare
from emulator.commands.simulate import DEFAULTS
from emulator.cost.calibration import Calibration, Overheads
from emulator.cost.roofline import Array
from emulator.estimate import Regime, SteadyState, Times, estimate
from emulator.workers import Workers
from reports.accuracy import Prediction
from topologies.errors import SuperchipError
from topologies.units import MS

SPACE = Coefficients(Overheads)
WEIGHTS = np.array([0.7, 1.0, 1.0])[:, None]
"""By quantity. TTFT varies most between repeats of a run."""
LEVELS = {"all": 1.0, "engine": 0.6, "architecture": 0.4, "both": 0.4}
"""An overhead is a sum of parts shared at these levels, each with this share of its spread. So an
engine that has few rows on an architecture leans on the others."""
STIFFNESS = 0.12
MANY_ROWS = 100
"""With fewer, the prior gives way in proportion, or it would outvote a user's own few."""
LOAD_OPTIONS = ("isl", "osl", "concurrency", "requests", "min_length_ratio", "max_model_len")


@dataclass(frozen=True)
class Linearised:
    """The last axis of each array is the row."""

    rows: list[Row]
    keys: list[str]
    """`architecture/engine`"""
    regime: Array
    overheads: Array
    times: Array
    slopes: Array
    """[overhead, time, row]"""

    def estimates(self, overheads: Array) -> Array:
        """[quantity, row]"""
        times = self.times + np.einsum("otr,or->tr", self.slopes, overheads - self.overheads)
        found = estimate(Regime(*self.regime), Times(*np.maximum(times, 0.2 * self.times)))
        return np.array([found.ttft / MS, found.tpot / MS, found.throughput])

    def corrections(self, simulated: Sequence[Prediction]) -> Array:
        """What turns each estimate into the simulation of the same overheads."""
        values = [[p.predicted.get(name, np.nan) for p in simulated] for name in QUANTITIES]
        return np.asarray(np.array(values) / self.estimates(self.overheads))


def linearise(pool: Workers, rows: Sequence[Row], calibration: Calibration) -> Linearised:
    """Rows that cannot be set up are left out."""
    alike: dict[str, list[Row]] = {}
    for row in rows:
        deployment = {name: value for name, value in row.given.items() if name not in LOAD_OPTIONS}
        alike.setdefault(repr(deployment), []).append(row)
    jobs = [(group, calibration) for group in alike.values()]
    parts = [p for p in pool.map("Pricing steps", _linearise, jobs, [0.1] * len(jobs)) if p]
    if not parts:
        raise SuperchipError("No row can be predicted. `superchip validate` lists the reasons.")
    arrays = zip(*((p.regime, p.overheads, p.times, p.slopes) for p in parts), strict=True)
    return Linearised(
        [row for part in parts for row in part.rows],
        [key for part in parts for key in part.keys],
        *(np.concatenate(each, axis=-1) for each in arrays),
    )


def _linearise(job: tuple[list[Row], Calibration]) -> Linearised | None:
    rows, calibration = job
    given: list[dict[str, Any]] = [asdict(DEFAULTS) | row.given for row in rows]
    try:
        longest = max(zip(rows, given, strict=True), key=lambda r: r[1]["isl"] + r[1]["osl"])[0]
        deployment = prepare(longest, calibration)[1].deployment
    except SuperchipError:
        return None
    loads = []
    for own in given:
        mean = (1 + own.get("min_length_ratio", 1)) / 2
        concurrency = own["concurrency"]
        burst = concurrency / max(own.get("requests", 10 * concurrency), concurrency, 1)
        loads.append((concurrency, own["isl"] * mean, own["osl"] * mean, burst))
    state, cost = (
        SteadyState.of(deployment, *np.maximum(np.array(loads, float).T, 1e-3)),
        deployment.cost,
    )

    def times(overheads: Array) -> Array:
        tuning = replace(cost.tuning, overheads=SPACE.exact(overheads))
        return np.array(state.times(replace(cost, tuning=tuning)))

    overheads, nudges = SPACE.vector(cost.tuning.overheads), 0.1 * SPACE.spread
    here = times(overheads)
    slopes = [(times(overheads + nudge) - here) / nudge.sum() for nudge in np.diag(nudges)]
    key = f"{cost.tuning.architecture}/{cost.tuning.engine}"
    each = np.repeat(overheads[:, None], len(rows), axis=1)
    return Linearised(
        rows, [key] * len(rows), np.array(state.regime, float), each, here, np.array(slopes)
    )


def fit_overheads(
    model: Linearised, corrections: Array, prior: Calibration, used: NDArray[np.bool_]
) -> dict[str, Overheads]:
    """The overheads that fit the rows in `used`, and are as near the prior's as they can be."""
    keys = sorted(set(model.keys))
    which = np.array([keys.index(key) for key in model.keys])
    parts = [
        {("all",): LEVELS["all"], ("both", key): LEVELS["both"]}
        | {
            (level, name): LEVELS[level]
            for level, name in zip(("architecture", "engine"), key.split("/"), strict=True)
        }
        for key in keys
    ]
    shared = sorted({name for part in parts for name in part})
    mixing = np.array([[part.get(name, 0.0) for part in parts] for name in shared])
    centre = np.array([SPACE.vector(prior.overheads.get(key) or Overheads()) for key in keys]).T
    least, most, spread = (bound[:, None] for bound in (SPACE.least, SPACE.most, SPACE.spread))

    measured = np.array(
        [[row.measured.get(name, np.nan) for row in model.rows] for name in QUANTITIES]
    )
    targets = np.log(measured / corrections)
    known = np.isfinite(targets) & used
    stiffness = STIFFNESS * min(used.sum() / MANY_ROWS, 1) ** 0.5

    def by_key(x: Array) -> Array:
        return np.asarray(centre + spread * (x.reshape(len(spread), -1) @ mixing))

    def misses(overheads: Array) -> Array:
        return np.asarray(
            (WEIGHTS * (np.log(model.estimates(overheads[:, which])) - targets))[known]
        )

    def residuals(x: Array) -> Array:
        overheads = by_key(x)
        outside = (overheads - overheads.clip(least, most)) / spread
        return np.concatenate([_robust(misses(overheads)), stiffness * x, 10 * outside.ravel()])

    def jacobian(x: Array) -> Array:
        """One evaluation for each overhead, since a row depends on its own key's alone."""
        overheads, nudge = by_key(x), 1e-4
        here, rows_mixing = (
            _robust(misses(overheads)),
            mixing.T[np.broadcast_to(which, known.shape)[known]],
        )
        columns = [
            ((_robust(misses(overheads + nudge * spread * unit[:, None])) - here) / nudge)[:, None]
            * rows_mixing
            for unit in np.eye(len(spread))
        ]
        outside = (overheads != overheads.clip(least, most)).ravel()[:, None]
        bounds = 10 * outside * np.kron(np.eye(len(spread)), mixing.T)
        return np.vstack([np.hstack(columns), stiffness * np.eye(len(x)), bounds])

    start = np.zeros(len(spread) * len(shared))
    found = by_key(least_squares(residuals, start, jacobian, ftol=1e-5, max_nfev=100).x)
    return {key: SPACE.rounded(vector) for key, vector in zip(keys, found.T, strict=True)}


def _robust(misses: Array) -> Array:
    """Squared, this grows as a miss's square up to 5%, and ever more slowly beyond: a few rows
    were measured with settings that nobody recorded."""
    return np.asarray(
        np.sign(misses) * 0.05 * np.sqrt(4 * ((1 + (misses / 0.05) ** 2) ** 0.25 - 1))
    )
