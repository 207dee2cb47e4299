"""The record of `run_onnx`."""

from typing import Annotated, Any

import numpy as np
from pydantic import ConfigDict, PlainSerializer

from reports.records import Document, Record


class OpTime(Record):
    name: str
    op_type: str
    time_ms: float


class OnnxProvider(Record):
    name: str
    adapter: str
    fallbacks: list[str]
    """What went to NumPy, and why."""
    kernel_cache_hits: int
    kernel_cache_misses: int
    peak_bytes: int
    wall_clock_time_ms: float
    """The host's time, with loading and compiling."""


class OnnxResult(Document):
    FORMAT = "superchip.onnx/1"
    model_config = ConfigDict(arbitrary_types_allowed=True)

    inputs: dict[str, Any]
    outputs: dict[str, Annotated[np.ndarray, PlainSerializer(np.ndarray.tolist, when_used="json")]]
    """By name, in the model's order."""
    samples_per_gpu: list[int]
    not_split_because: str | None
    time_ms: float
    by_phase_ms: dict[str, float]
    link_bytes: dict[str, int]
    ops: list[OpTime]
    """On the GPU with most samples."""
    provider: OnnxProvider

    def _repr_html_(self) -> Any:
        """It has no page, so a notebook shows its fields."""
