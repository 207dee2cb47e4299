"""Predicting measured rows by simulation, and the errors."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from emulator.accuracy.measurements import QUANTITIES, Row, prepare
from emulator.commands.simulate import simulation
from emulator.cost.calibration import Calibration, load_calibration
from emulator.workers import Workers
from reports.accuracy import Errors, Prediction, Slice
from topologies.errors import SuperchipError


def predict_all(
    pool: Workers, task: str, rows: Sequence[Row], calibrations: Sequence[Calibration]
) -> list[Prediction]:
    """Each row with its own calibration."""
    jobs = list(zip(rows, calibrations, strict=True))
    return pool.map(task, _predict, jobs, [row.seconds for row in rows])


def _predict(job: tuple[Row, Calibration]) -> Prediction:
    row, calibration = job
    predicted: dict[str, float] = {}
    try:
        if own := row.given.get("calibration"):
            calibration = load_calibration(own)
        options, _, note = prepare(row, calibration)
        result = simulation(options, calibration)
        metrics = result.metrics
        values = (metrics.mean_ttft_ms, metrics.mean_tpot_ms, metrics.output_throughput)
        predicted = {name: value for name, value in zip(QUANTITIES, values, strict=True) if value}
        if result.failures:
            predicted, note = {}, f"A request {result.failures[0].reason}."
        elif missing := row.measured.keys() - predicted.keys():
            predicted, note = {}, f"The simulation has no {min(missing)}."
    except SuperchipError as error:
        note = str(error)
    labels = {name: row.label(name) for name in ("chip", "model", "engine")}
    return Prediction(id=row.id, measured=row.measured, predicted=predicted, note=note, **labels)


def summarise(errors: Sequence[float]) -> Errors:
    median, p90 = np.percentile(errors, [50, 90])
    return Errors(rows=len(errors), median=median, mean=float(np.mean(errors)), p90=p90)


def slices(predictions: Sequence[Prediction]) -> list[Slice]:
    """Overall, then by chip, model and engine."""
    found = []
    for by in ("all", "chip", "model", "engine"):
        errors: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for p in (p for p in predictions if p.predicted):
            name = getattr(p, by, "all")
            for quantity, measured in p.measured.items():
                key = name if by == "model" else name.lower()
                errors[key][quantity].append(abs(p.predicted[quantity] / measured - 1))
        found += [
            Slice(by=by, name=name, errors={q: summarise(e) for q, e in errors[name].items()})
            for name in sorted(errors)
        ]
    return found
