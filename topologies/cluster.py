"""A number of GPUs laid out as a chip profile repeated over its network."""

from dataclasses import dataclass
from typing import Literal

from topologies.chip import Chip, Link

LinkKind = Literal["nvlink", "network", "host"]


@dataclass(frozen=True, slots=True)
class Cluster:
    chip: Chip
    gpus: int

    def domain(self, gpu: int) -> int:
        """The GPU's NVLink domain. Inside one, every GPU is equally near, whatever its tray."""
        return gpu // self.chip.nvlink.domain_gpus

    def tray(self, gpu: int) -> int:
        return gpu // self.chip.tray.gpus

    def route(self, source: int, target: int) -> LinkKind:
        return "nvlink" if self.domain(source) == self.domain(target) else "network"

    def link(self, kind: LinkKind) -> Link:
        """One GPU's port of that kind, while every GPU uses its own."""
        if kind == "host":
            shared = self.chip.host_link
            return Link(gb_per_s=shared.gb_per_s / shared.gpus, latency_us=shared.latency_us)
        return self.chip.nvlink if kind == "nvlink" else self.chip.network
