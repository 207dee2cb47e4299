"""A merged emulation config, checked."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from pydantic.alias_generators import to_camel

from topologies.chip import GpuCount, Part
from topologies.documents import Table, naming, validating
from topologies.doppler.merge import merge
from topologies.errors import SuperchipError

Amount = Annotated[float, Field(gt=0, le=1e21)]
Size = Annotated[int, Field(gt=0, le=10**18)]


class Block(Part, alias_generator=to_camel):
    pass


class GpuSpec(Block):
    name: str
    vram_bytes: Size
    hbm_bandwidth_bytes_per_sec: Amount
    fp16_tflops: Amount
    fp8_tflops: Amount | None = None


class CpuSpec(Block):
    name: str
    cores: Size
    memory_bytes: Size
    memory_bandwidth_bytes_per_sec: Amount


class Topology(Block):
    gpu_count: GpuCount
    gpus_per_node: GpuCount
    node_count: GpuCount
    cpu_count: GpuCount

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if self.gpu_count != self.gpus_per_node * self.node_count:
            raise ValueError(
                f"gpuCount ({self.gpu_count}) must be gpusPerNode x nodeCount "
                f"({self.gpus_per_node} x {self.node_count})"
            )
        return self


class Link(Block):
    bandwidth_bytes_per_sec: Amount
    latency_us: Amount


class HostLink(Link):
    coherent: bool


class Degree(Block):
    enabled: bool
    degree: GpuCount

    @property
    def size(self) -> int:
        return self.degree if self.enabled else 1


class Pipeline(Degree):
    degree: GpuCount = Field(alias="stages")
    micro_batches: GpuCount


class Parallelism(Block):
    tensor_parallel: Degree
    pipeline_parallel: Pipeline
    data_parallel: Degree
    expert_parallel: Degree


class Scaling(Block):
    compute_scale: Amount
    memory_scale: Amount
    nvlink_scale: Amount


class Tier(Block):
    name: str | None = None
    max_bytes: Size | None = None
    bandwidth_bytes_per_sec: Amount | None = None


class LocalResources(Block):
    tier1_vram: Tier | None = None
    tier2_ram: Tier | None = None
    tier3_storage: Tier | None = None


class Emulation(Block):
    enabled: bool
    target_chip: str
    timing_mode: Literal["functional", "timed", "hybrid"]
    gpu_spec: GpuSpec
    cpu_spec: CpuSpec
    topology: Topology
    nvlink: Link
    nvlink_c2c: HostLink = Field(alias="nvlinkC2C")
    parallelism: Parallelism
    timing_scaling: Scaling
    local_resources: LocalResources = Field(default_factory=LocalResources)
    opfs_root_path: str
    max_active_working_set_bytes: Size
    stats_enabled: bool
    log_operations: bool

    @model_validator(mode="after")
    def _plan_fits(self) -> Self:
        blocks, gpus = self.parallelism, self.topology.gpu_count
        tp, pp = blocks.tensor_parallel.size, blocks.pipeline_parallel.size
        if tp * pp * (dp := blocks.data_parallel.size) > gpus:
            raise ValueError(
                f"parallelism takes TP x PP x DP = {tp} x {pp} x {dp} GPUs, and topology.gpuCount "
                f"is {gpus}"
            )
        return self

    @property
    def stock(self) -> "Emulation":
        return Emulation.model_validate(merge({"targetChip": self.target_chip}))


def read_emulation(overrides: Table, path: Path) -> Emulation:
    with naming(path):
        fields = merge(overrides)
    with validating(path):
        config = Emulation.model_validate(fields)
    if not config.enabled:
        raise SuperchipError(f'{path} leaves emulation disabled. Add "enabled": true to it.')
    return config
