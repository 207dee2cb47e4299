"""What a chip file describes. FLOP/s are dense and link rates are per direction."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from topologies.dtypes import Math
from topologies.units import GB, MIB, TERA, US

MAX_GPUS = 100_000

Figure = Annotated[float, Field(ge=1e-6, le=1e12)]
Latency = Annotated[float, Field(ge=0, le=1e9)]
Share = Annotated[float, Field(ge=1e-6, le=1)]
GpuCount = Annotated[int, Field(gt=0, le=MAX_GPUS)]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Gpu(Part):
    name: str
    architecture: Literal["hopper", "blackwell"]
    """Whose fitted efficiencies apply."""
    bf16_tflops: Figure
    fp8_tflops: Figure | None = None
    fp4_tflops: Figure | None = None
    hbm_mib: Figure
    hbm_gb_per_s: Figure
    power_w: Figure

    @property
    def hbm_bytes(self) -> int:
        return int(self.hbm_mib * MIB)

    def flops(self, math: Math) -> float:
        """The dense peak. A format that the GPU lacks is widened and computes in bf16."""
        peaks = {"tf32": self.bf16_tflops / 2, "fp8": self.fp8_tflops, "fp4": self.fp4_tflops}
        return (peaks.get(math) or self.bf16_tflops) * TERA


class Host(Part):
    """A Grace CPU, or the x86 side of a node."""

    name: str
    gpus: GpuCount
    memory_gb: Figure
    memory_gb_per_s: Figure


class Link(Part):
    gb_per_s: Figure
    latency_us: Latency

    @property
    def bandwidth(self) -> float:
        return self.gb_per_s * GB

    @property
    def latency(self) -> float:
        return self.latency_us * US


class NvLink(Link):
    domain_gpus: GpuCount


class HostLink(Link):
    """NVLink-C2C or PCIe. Its rate is divided among the `gpus` that hang on it."""

    name: str
    gpus: GpuCount
    coherent: bool
    """A GPU reads the host's memory in place, with no copy into HBM first."""
    to_gpu_efficiency: Share
    to_host_efficiency: Share
    """The shares of the nominal rate that large copies reach."""


class Tray(Part):
    """A compute tray or node: what runs one operating system."""

    gpus: GpuCount
    nvme_gb: Figure
    nvme_gb_per_s: Figure


class Chip(Part):
    name: str
    description: str
    gpus: GpuCount
    gpu: Gpu
    host: Host
    host_link: HostLink
    tray: Tray
    nvlink: NvLink
    network: Link
    sources: dict[str, str] = {}
    """Where each figure comes from, by its dotted name."""

    @model_validator(mode="after")
    def _parts_nest(self) -> Self:
        for part, inner, whole, outer in (
            ("host_link.gpus", self.host_link.gpus, "host.gpus", self.host.gpus),
            ("host.gpus", self.host.gpus, "tray.gpus", self.tray.gpus),
            ("tray.gpus", self.tray.gpus, "gpus", self.gpus),
        ):
            if outer % inner:
                raise ValueError(f"{part} ({inner}) must divide {whole} ({outer})")
        return self
