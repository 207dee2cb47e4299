"""`superchip calibrate`."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from emulator.accuracy.kernel_fit import fit_kernels
from emulator.accuracy.kernel_tables import read_kernels
from emulator.accuracy.measurements import Row, read_rows
from emulator.accuracy.overhead_fit import Linearised, fit_overheads, linearise
from emulator.accuracy.scoring import predict_all, slices
from emulator.commands import common
from emulator.cost.calibration import (
    Calibration,
    KernelFit,
    LinkFit,
    TypicalError,
    load_calibration,
)
from emulator.cost.roofline import Array
from emulator.options import CalibrateOptions
from emulator.setup import DEGREES
from emulator.workers import Workers, workers
from reports import files
from reports.accuracy import CalibrationResult, Errors, Score, Slice
from runtime.models.catalog import find_model
from topologies.errors import SuperchipError

ROUNDS = 2
"""Of full simulation. Each is preceded by two rounds of linearising and fitting."""
FOLDS = 5
DEPLOYMENT = ("chip", "model", "engine", *DEGREES, *(f"prefill_{name}" for name in DEGREES))


@common.takes(CalibrateOptions)
def calibrate(options: CalibrateOptions) -> CalibrationResult:
    """Fit the engines' overheads to measured deployments, and kernels to tables if given any."""
    common.check_outputs(options)
    rows = [row for file in (options.file, *(options.also or ())) for row in read_rows(Path(file))]
    prior = load_calibration(options.calibration)
    kernel_errors: dict[str, Errors] = {}
    with workers(options.scheduler) as pool:
        if options.kernels:
            fits, kernel_errors = fit_kernels(pool, read_kernels(Path(options.kernels)))
            prior = _with_kernels(Calibration() if options.fresh else prior, fits)
        elif options.fresh:
            raise SuperchipError("--fresh starts from nothing, so it needs --kernels.")
        fit = _Fit.to(pool, rows, prior)
        if options.cross_validate:
            scores = [fit.score("deployments", _fold), fit.score("model families", _family)]
        else:
            scores = [fit.score(None, lambda _: None)]

    calibration = fit.calibration.model_copy(
        update={
            "errors": prior.errors | _typical_errors(scores[0]),
            "credit": " ".join(filter(None, [prior.credit, options.credit])),
        }
    )
    with files.replacing(Path(options.save)) as file:
        file.write(calibration.text())
    return CalibrationResult(
        inputs=common.inputs_of(options),
        saved=str(options.save),
        kernel_errors=kernel_errors,
        scores=scores,
    )


def _with_kernels(base: Calibration, fits: dict[str, KernelFit | LinkFit]) -> Calibration:
    kernels = {key: fit for key, fit in fits.items() if isinstance(fit, KernelFit)}
    links = {key: fit for key, fit in fits.items() if isinstance(fit, LinkFit)}
    return base.model_copy(update={"kernels": base.kernels | kernels, "links": base.links | links})


@dataclass(frozen=True)
class _Fit:
    pool: Workers
    prior: Calibration
    model: Linearised
    corrections: Array
    calibration: Calibration
    unusable: int

    @classmethod
    def to(cls, pool: Workers, rows: list[Row], prior: Calibration) -> "_Fit":
        calibration = prior
        model = linearise(pool, rows, calibration)
        corrections: Array = np.ones((3, len(model.rows)))
        everything = np.ones(len(model.rows), bool)
        for number in range(1, ROUNDS + 1):
            for _ in range(2):
                calibration = _refit(model, corrections, prior, everything)
                model = linearise(pool, model.rows, calibration)
            task = f"Simulating, round {number} of {ROUNDS}"
            simulated = predict_all(pool, task, model.rows, [calibration] * len(model.rows))
            corrections = model.corrections(simulated)
        calibration = _refit(model, corrections, prior, everything)
        return cls(pool, prior, model, corrections, calibration, len(rows) - len(model.rows))

    def score(self, held_out: str | None, fold_of: Callable[[Row], object]) -> Score:
        """Simulate each row with overheads that were fitted without its fold."""
        rows = self.model.rows
        folds = [fold_of(row) for row in rows]
        calibrations = {
            fold: _refit(
                self.model, self.corrections, self.prior, np.array([f != fold for f in folds])
            )
            if held_out
            else self.calibration
            for fold in dict.fromkeys(folds)
        }
        task = f"Scoring, with {held_out} left out" if held_out else "Scoring"
        predictions = predict_all(self.pool, task, rows, [calibrations[fold] for fold in folds])
        covered = sum(bool(p.predicted) for p in predictions) / (len(rows) + self.unusable)
        return Score(held_out=held_out, coverage=covered, slices=slices(predictions))


def _refit(
    model: Linearised, corrections: Array, prior: Calibration, used: NDArray[np.bool_]
) -> Calibration:
    overheads = prior.overheads | fit_overheads(model, corrections, prior, used)
    return prior.model_copy(update={"overheads": overheads})


def _fold(row: Row) -> int:
    """Whole deployments: one chip, model, engine and layout."""
    return zlib.crc32(repr([row.given.get(name) for name in DEPLOYMENT]).encode()) % FOLDS


def _family(row: Row) -> str:
    return find_model(row.label("model")).config.family


def _typical_errors(score: Score) -> dict[str, TypicalError]:
    def typical(chip: Slice) -> TypicalError:
        return TypicalError(
            rows=max(errors.rows for errors in chip.errors.values()),
            errors={name: round(errors.median, 3) for name, errors in chip.errors.items()},
            held_out=score.held_out is not None,
        )

    return {Path(chip.name).stem: typical(chip) for chip in score.slices if chip.by == "chip"}
