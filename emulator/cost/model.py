"""The prices of one machine under one engine: data-sheet rates, fitted efficiencies, and scales."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from emulator.cost.calibration import Tuning
from emulator.cost.roofline import Array, Numbers, Parts, kernel_parts, protocols
from runtime.graph.work import Work
from topologies.cluster import Cluster, LinkKind
from topologies.units import GB, MS

Mode = Literal["functional", "timed", "hybrid"]
Pricer = Callable[[Array, Numbers], Parts]
"""From units, and how many times the weights are read."""

COPY_EFFICIENCY = {"nvlink": 0.83, "network": 0.95, "host": 0.8}
"""What large point-to-point transfers were measured to reach, as shares of the nominal rate."""


@dataclass(frozen=True, slots=True)
class Front:
    """Seconds that a request spends outside the scheduler; see `Overheads`."""

    intake: float
    admit: float
    each_token: float
    handoff: float


@dataclass(frozen=True)
class CostModel:
    cluster: Cluster
    tuning: Tuning
    mode: Mode = "timed"
    compute_scale: float = 1.0
    memory_scale: float = 1.0
    link_scale: float = 1.0

    def kernel(self, work: Work) -> Pricer:
        gpu, dtype, overheads = self.cluster.chip.gpu, work.dtype, self.tuning.overheads
        fit = self.tuning.kernel(work.family, dtype.name + dtype.scaling)
        slower = getattr(overheads, f"{work.category}_time")
        floor = fit.floor_us * (work.launches if work.family == "small" else 1)
        floor *= getattr(overheads, f"{work.category}_floor")
        slower_compute = slower * self.compute_scale
        fit = fit.model_copy(
            update={
                "floor_us": floor * self.compute_scale,
                "compute": min(fit.compute / slower / overheads.arithmetic_time, 1)
                / self.compute_scale,
                "memory": min(fit.memory / slower, 1),
                "extra_passes": fit.extra_passes * slower,
                **{
                    name: getattr(fit, name) * slower_compute
                    for name in ("serial_ns", "score_ps", "task_ns")
                },
            }
        )
        bandwidth = gpu.hbm_gb_per_s * GB / self.memory_scale
        return partial(kernel_parts, work, fit, gpu.flops(dtype.math), bandwidth)

    @property
    def front(self) -> Front:
        scale, engine = self.compute_scale * self.delays(link=False), self.tuning.overheads
        milliseconds = (
            engine.intake_ms,
            engine.admit_ms,
            engine.tokenize_us / 1e3,
            engine.handoff_ms,
        )
        return Front(*(value * MS * scale for value in milliseconds))

    def latency(self, link: LinkKind) -> float:
        return self.cluster.link(link).latency * self.link_scale

    def bandwidth(self, link: LinkKind) -> float:
        """What one GPU's port delivers in one direction."""
        return self.cluster.link(link).bandwidth * COPY_EFFICIENCY[link] / self.link_scale

    def protocols(self, collective: str, ranks: int, slower: float) -> list[tuple[float, float]]:
        """Inside an NVLink domain: each one's latency, and seconds for a byte through a port."""
        bandwidth = self.cluster.link("nvlink").bandwidth / self.link_scale
        lines = protocols(self.tuning.link(collective), self.latency("nvlink"), bandwidth, ranks)
        return [(float(a) * slower, max(float(b) * slower, 1 / bandwidth)) for a, b in lines]

    def host_port(self, *, to_gpu: bool) -> float:
        link = self.cluster.chip.host_link
        share = link.to_gpu_efficiency if to_gpu else link.to_host_efficiency
        return self.cluster.link("host").bandwidth * share / self.link_scale

    @property
    def host_memory(self) -> float:
        return self.cluster.chip.host.memory_gb_per_s * GB / self.link_scale

    @property
    def disk(self) -> float:
        return self.cluster.chip.tray.nvme_gb_per_s * GB / self.link_scale

    @property
    def weight_stream(self) -> float:
        """The rate at which a GPU reads offloaded weights, while its host's other GPUs do too."""
        return min(self.host_port(to_gpu=True), self.host_memory / self.cluster.host_sharers)

    def delays(self, *, link: bool) -> bool:
        """Whether time on a link, or time off it, moves the clock in this mode."""
        return self.mode == "timed" or (self.mode == "hybrid" and not link)
