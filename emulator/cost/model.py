"""The physical model: a launch floor, and a smooth maximum of compute and memory time."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.graph.work import Work
from topologies.cluster import Cluster, LinkKind
from topologies.units import GB, US

Array = NDArray[np.floating[Any]]
Mode = Literal["functional", "timed", "hybrid"]


class Parts(NamedTuple):
    """Seconds: a fixed delay, then arithmetic and data movement that mostly hide each other."""

    latency: Array
    compute: Array
    movement: Array

    @property
    def seconds(self) -> Array:
        return self.latency + np.cbrt(self.compute**3 + self.movement**3)


@dataclass(frozen=True)
class Efficiency:
    """What real kernels and collectives reach, as shares of the data sheet's peaks."""

    launch: float = 2.5 * US
    compute: float = 0.72
    memory: float = 0.85
    link: float = 0.8


@dataclass(frozen=True)
class CostModel:
    cluster: Cluster
    step_overhead: float
    """Seconds that the engine's host code adds to every step."""
    mode: Mode = "timed"
    compute_scale: float = 1.0
    memory_scale: float = 1.0
    link_scale: float = 1.0
    efficiency: Efficiency = Efficiency()

    def kernel(self, work: Work, units: Array, weight_reads: Array | float = 1.0) -> Parts:
        """No units, no kernel."""
        gpu, reached, runs = self.cluster.chip.gpu, self.efficiency, units > 0
        flops = gpu.flops(work.math) * reached.compute / self.compute_scale
        bandwidth = gpu.hbm_gb_per_s * GB * reached.memory / self.memory_scale
        return Parts(
            runs * (work.launches * reached.launch * self.compute_scale),
            units * (work.flops / flops),
            (units * work.bytes + runs * weight_reads * work.weight_bytes) / bandwidth,
        )

    def latency(self, link: LinkKind) -> float:
        return self.cluster.link(link).latency * self.link_scale

    def bandwidth(self, link: LinkKind) -> float:
        """What one GPU's port delivers in one direction."""
        return self.cluster.link(link).bandwidth * self.efficiency.link / self.link_scale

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
