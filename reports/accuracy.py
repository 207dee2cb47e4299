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
