"""The cost model's fitted coefficients. Each has a physical meaning, and none is keyed by model."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from topologies.chip import Part
from topologies.documents import read_document, validating

SHIPPED = Path(__file__).with_name("calibration.json")
FORMAT: Literal["superchip.calibration/1"] = "superchip.calibration/1"


def _coefficient(default: float, least: float, most: float, spread: float) -> Any:
    """`spread` is how far a fit is expected to move it."""
    return Field(default, ge=least, le=most, json_schema_extra={"spread": spread})


class KernelFit(Part):
    """One family of kernels. The defaults are for those that no table covers."""

    floor_us: float = _coefficient(2.0, 0, 200, 10)
    compute: float = _coefficient(0.72, 0.02, 1, 0.3)
    """This and the next are shares of the data sheet's peaks."""
    memory: float = _coefficient(0.85, 0.02, 1, 0.2)
    sharpness: float = _coefficient(2.0, 1, 8, 1)
    """How well arithmetic and memory traffic hide each other: 1 adds them, 8 takes the larger."""
    padding_rows: float = _coefficient(0, 0, 512, 30)
    """That tiles waste, for each matrix."""
    serial_ns: float = _coefficient(0, 0, 50, 1)
    """For each element of the dimension that a thread block walks alone."""
    extra_passes: float = _coefficient(0, 0, 100, 3)
    """Over the activations, to quantise or permute them."""
    score_ps: float = _coefficient(0, 0, 1e4, 10)
    task_ns: float = _coefficient(0, 0, 1e3, 10)


class LinkFit(Part):
    """A collective inside an NVLink domain takes the quicker of two protocols.

    Latencies are multiples of the link's, and rates are shares of its rate.
    """

    low_latency: float = _coefficient(1.0, 0.1, 50, 2)
    low_rate: float = _coefficient(0.4, 0.01, 1, 0.3)
    bulk_latency: float = _coefficient(4.0, 0.1, 200, 5)
    bulk_rate: float = _coefficient(0.8, 0.01, 1, 0.3)
    growth: float = _coefficient(0.2, 0, 2, 0.3)
    """Of the latency, with each doubling of the ranks beyond two."""


class Overheads(Part):
    """What an engine adds to, or hides of, the kernels as they were measured alone."""

    step_ms: float = _coefficient(0.3, 0.1, 100, 0.5)
    """Host time in each step that the GPU's work does not hide."""
    request_us: float = _coefficient(3, 0, 1e3, 8)
    """Host time for each token that a step samples."""
    layer_us: float = _coefficient(5, 0, 1e3, 15)
    """GPU time in each layer, for small kernels and the gaps between kernels."""
    routing_us: float = _coefficient(5, 0, 1e3, 15)
    """The same again in each layer that has experts."""
    eager_us: float = _coefficient(30, 0, 1e3, 30)
    """Host time to launch a kernel outside a CUDA graph, as in every step with prompts."""
    eager_latent_us: float = _coefficient(200, 0, 1e4, 800)
    """The same for a layer's many small calls that expand latent attention for a prompt."""
    eager_recurrent_us: float = _coefficient(200, 0, 1e4, 800)
    """The same for a layer's calls that take a prompt through linear attention, chunk by chunk."""
    intake_ms: float = _coefficient(15, 0, 1e4, 30)
    """From the client to the scheduler and back."""
    queue_steps: float = _coefficient(1, 0, 100, 2)
    """Decode steps that are already scheduled, or pass between polls, when a request comes."""
    handoff_ms: float = _coefficient(20, 0, 1e4, 60)
    """The handshake between a prefill pool and a decode pool."""
    admit_ms: float = _coefficient(0.3, 0, 1e3, 1)
    """For each request, one at a time in each replica."""
    tokenize_us: float = _coefficient(1, 0, 1e3, 1)
    """The same, for each prompt token."""
    imbalance: float = _coefficient(0.5, 0, 20, 1)
    """The variance of the experts' popularity, over its squared mean."""
    matmul_floor: float = _coefficient(0.7, 0, 3, 0.3)
    """This and the next three: the share of the floors that is left in a whole model's graph."""
    attention_floor: float = _coefficient(0.6, 0, 3, 0.3)
    experts_floor: float = _coefficient(0.8, 0, 3, 0.3)
    other_floor: float = _coefficient(0.7, 0, 3, 0.3)
    arithmetic_time: float = _coefficient(1, 0.5, 5, 0.15)
    """Multiplies the time of all arithmetic: clocks drop under sustained load."""
    matmul_time: float = _coefficient(1, 0.5, 5, 0.15)
    """This and the rest multiply the time beyond the floors. No rate exceeds the data sheet's."""
    attention_time: float = _coefficient(1, 0.5, 5, 0.25)
    experts_time: float = _coefficient(1, 0.5, 5, 0.25)
    other_time: float = _coefficient(1, 0.5, 10, 0.7)
    all_reduce_time: float = _coefficient(1, 0.5, 5, 0.3)
    """This and the next are below 1 where compute hides a part."""
    all_to_all_time: float = _coefficient(1, 0.3, 5, 0.3)


class TypicalError(Part):
    """Median errors over the deployments measured on one chip."""

    rows: int
    errors: dict[str, Annotated[float, Field(ge=0)]]
    held_out: bool


class Calibration(Part):
    format: Literal["superchip.calibration/1"] = Field(default=FORMAT, alias="schema")
    credit: str = ""
    errors: dict[str, TypicalError] = Field(default_factory=dict)
    """By chip."""
    overheads: dict[str, Overheads] = Field(default_factory=dict)
    """By `architecture/engine`."""
    links: dict[str, LinkFit] = Field(default_factory=dict)
    """By `collective/architecture/engine`."""
    kernels: dict[str, KernelFit] = Field(default_factory=dict)
    """By `family/architecture/engine/format`."""

    def text(self) -> str:
        """JSON with a line for each entry, and without the coefficients that a fit left alone."""
        sections = []
        for name, section in self.model_dump(by_alias=True).items():
            body = json.dumps(section)
            if isinstance(section, dict):
                entries = sorted(self.model_dump(exclude_unset=True).get(name, {}).items())
                lines = (f"    {json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries)
                body = "{\n" + ",\n".join(lines) + "\n  }"
            sections.append(f'  "{name}": {body}')
        return "{\n" + ",\n".join(sections) + "\n}\n"


def load_calibration(path: str | Path | None) -> Calibration:
    if path is None:
        return _shipped()
    with validating(path):
        return Calibration.model_validate({"schema": None} | read_document(Path(path)))


@cache
def _shipped() -> Calibration:
    return load_calibration(SHIPPED)


_NEAREST_FORMATS = {
    "fp8": ("fp8_block",),
    "fp8_block": ("fp8",),
    "nvfp4": ("mxfp4",),
    "mxfp4": ("nvfp4",),
    "int4": (),
}
_ENGINES = ("trtllm", "sglang", "vllm")


@dataclass(frozen=True)
class Tuning:
    """A calibration as one engine on one architecture sees it.

    What was not measured for this engine is taken from another, and then from a like format.
    """

    calibration: Calibration
    architecture: str
    engine: str
    overheads: Overheads

    @classmethod
    def of(cls, calibration: Calibration, architecture: str, engine: str) -> "Tuning":
        overheads = calibration.overheads.get(f"{architecture}/{engine}") or Overheads()
        return cls(calibration, architecture, engine, overheads)

    def kernel(self, family: str, kernel_format: str) -> KernelFit:
        for name in (kernel_format, *_NEAREST_FORMATS.get(kernel_format, ()), "bf16"):
            for engine in (self.engine, *_ENGINES):
                if fit := self.calibration.kernels.get(
                    f"{family}/{self.architecture}/{engine}/{name}"
                ):
                    return fit
        return KernelFit()

    def link(self, collective: str) -> LinkFit:
        keys = (f"{collective}/{self.architecture}/{e}" for e in (self.engine, "nccl", "sglang"))
        return next(filter(None, map(self.calibration.links.get, keys)), LinkFit())
