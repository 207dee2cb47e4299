"""A number of GPUs laid out as a chip profile repeated over its network."""

from dataclasses import dataclass
from typing import Literal

from topologies.chip import Chip, Link

LinkKind = Literal["nvlink", "network", "host", "disk"]


@dataclass(frozen=True, slots=True)
class Cluster:
    chip: Chip
    gpus: int
    """Those in use, from the first on."""

    def domain(self, gpu: int) -> int:
        """The GPU's NVLink domain. Inside one, every GPU is equally near, whatever its tray."""
        return gpu // self.chip.nvlink.domain_gpus

    def host(self, gpu: int) -> int:
        return gpu // self.chip.host.gpus

    def tray(self, gpu: int) -> int:
        return gpu // self.chip.tray.gpus

    @property
    def host_sharers(self) -> int:
        """The most GPUs in use that share one host's memory."""
        return min(self.chip.host.gpus, self.gpus)

    @property
    def tray_sharers(self) -> int:
        return min(self.chip.tray.gpus, self.gpus)

    def route(self, source: int, target: int) -> LinkKind:
        return "nvlink" if self.domain(source) == self.domain(target) else "network"

    def link(self, kind: LinkKind) -> Link:
        """One GPU's port to its host, to NVLink or to the network."""
        if kind == "host":
            shared = self.chip.host_link
            return Link(gb_per_s=shared.gb_per_s / shared.gpus, latency_us=shared.latency_us)
        return self.chip.nvlink if kind == "nvlink" else self.chip.network
