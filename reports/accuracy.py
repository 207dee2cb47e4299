"""The record of predictions scored against measurements. Errors are relative."""

from typing import Any

from reports.records import Document, Record


class Errors(Record):
    """Of absolute errors."""

    rows: int
    median: float
    mean: float
    p90: float


class Slice(Record):
    by: str
    """`all`, `chip`, `model` or `engine`."""
    name: str
    errors: dict[str, Errors]
    """By quantity: `ttft_ms`, `tpot_ms` or `output_throughput`."""


class Prediction(Record):
    id: str
    chip: str
    model: str
    engine: str
    measured: dict[str, float]
    predicted: dict[str, float]
    """Empty if the row could not be predicted."""
    note: str | None = None
    """Why not, or what was changed so that it could."""


class ValidationResult(Document):
    FORMAT = "superchip.validation/1"

    inputs: dict[str, Any]
    coverage: float
    slices: list[Slice]
    predictions: list[Prediction]


class Score(Record):
    held_out: str | None
    """What each row's fit left out with it; None for the fit to all rows."""
    coverage: float
    slices: list[Slice]


class CalibrationResult(Document):
    FORMAT = "superchip.calibration-report/1"

    inputs: dict[str, Any]
    saved: str
    kernel_errors: dict[str, Errors]
    """By family, on shapes left out of the fit."""
    scores: list[Score]
