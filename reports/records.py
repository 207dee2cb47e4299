"""The records that commands return and `--json` prints. Times are simulated unless they say not."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PrivateAttr, computed_field

from reports.profile import PoolName, Profile
from topologies.chip import Chip


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def _repr_html_(self) -> str:
        """For notebooks."""
        from reports.page import fragment

        return fragment(self)


class Document(Record):
    """A record that stands alone, and so names its format."""

    FORMAT: ClassVar[str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def schema(self) -> str:  # type: ignore[override]
        return self.FORMAT


class PoolPlan(Record):
    tp: int
    pp: int
    dp: int
    ep: int
    attention_dp: int
    micro_batches: int
    gpus: int


class PlanRecord(PoolPlan):
    """Its `gpus` counts the prefill pool's too."""

    prefill: PoolPlan | None = None


class Metrics(Record):
    """As `vllm bench serve` defines them, over the measured requests."""

    completed: int
    failed: int
    total_input_tokens: int
    total_output_tokens: int
    duration_s: float
    request_throughput: float | None = None
    output_throughput: float | None = None
    output_throughput_per_gpu: float | None = None
    output_throughput_per_user: float | None = None
    """One over the mean TPOT."""
    mean_ttft_ms: float | None = None
    median_ttft_ms: float | None = None
    p90_ttft_ms: float | None = None
    p99_ttft_ms: float | None = None
    mean_tpot_ms: float | None = None
    median_tpot_ms: float | None = None
    p90_tpot_ms: float | None = None
    p99_tpot_ms: float | None = None
    mean_itl_ms: float | None = None
    median_itl_ms: float | None = None
    p90_itl_ms: float | None = None
    p99_itl_ms: float | None = None
    mean_e2el_ms: float | None = None
    median_e2el_ms: float | None = None
    p90_e2el_ms: float | None = None
    p99_e2el_ms: float | None = None
    prefix_hit_rate: float | None
    preemptions: int


class Memory(Record):
    """The fullest GPU. Weights, activations, reserve and cache add up to its HBM."""

    hbm_bytes: int
    weights_bytes: int
    offloaded_weights_bytes: int
    activations_bytes: int
    reserve_bytes: int
    """The runtime's, the share that may not be used, and what the cache leaves over."""
    kv_cache_bytes: int
    kv_bytes_per_token: int
    kv_capacity_tokens: int


class KvTier(Record):
    """A tier below HBM that keeps evicted KV blocks."""

    tier: str
    capacity_tokens: int
    """This and the peak are for one attention group."""
    peak_tokens: int
    restored_tokens: int


class GpuStats(Record):
    gpu_index: int
    vram_allocated_bytes: int
    """The host's bytes, in any tier, that stand for this GPU."""
    vram_used_bytes: int
    allocation_count: int
    compute_ops: int
    compute_time_ms: float


class LinkStats(Record):
    total_bytes_transferred: int
    transfer_count: int
    simulated_time_ms: float
    actual_time_ms: float
    """The host's."""


class PartitionStats(Record):
    name: str
    allocated_bytes: int
    vram_used_bytes: int
    chunk_count: int


class StoreStats(Record):
    """Where this machine keeps the real bytes. A budget of null is no budget."""

    total_chunks: int = 0
    total_allocated_bytes: int = 0
    vram_used_bytes: int = 0
    ram_used_bytes: int = 0
    disk_used_bytes: int = 0
    vram_budget_bytes: int | None = None
    ram_budget_bytes: int | None = None
    vram_peak_bytes: int = 0
    ram_peak_bytes: int = 0
    """With the copies of weights that were on the device at the time."""
    spill_peak_bytes: int = 0
    """In spill files. Weights that are read again from their checkpoint need none."""
    eviction_count: int = 0
    total_bytes_evicted: int = 0
    partition_stats: list[PartitionStats] = []


class ReplicaStats(Record):
    pool: PoolName
    first_gpu: int
    steps: int
    requests_by_group: list[int]
    stage_busy_ms: list[float]
    stage_overlap_ms: float
    """How much of that ran beside another stage."""


class Stats(Record):
    gpu_stats: list[GpuStats]
    nvlink_stats: LinkStats
    nvlink_c2c_stats: LinkStats
    network_stats: LinkStats
    nvme_stats: LinkStats
    collective_payload_bytes: dict[str, int]
    replica_stats: list[ReplicaStats]
    total_injected_delay_ms: float
    wall_clock_time_ms: float
    """The host's."""
    vram_store: StoreStats


class StepTime(Record):
    """The mean step of a pool, through all its stages."""

    pool: PoolName
    mean_ms: float
    by_category_ms: dict[str, float]


class SpeculationRecord(Record):
    """Counted in a run; in a simulation, what was assumed and what follows from it."""

    tokens_per_step: float | None
    """For a decoding request."""
    acceptance_rate: float | None
    """The chance at each depth that some draft is accepted."""


class Failure(Record):
    reason: str
    requests: int


@dataclass(frozen=True, eq=False)
class RequestTable:
    """A row for each request, warm-up included. Undefined times are NaN."""

    columns: dict[str, NDArray[Any] | list[Any]]


class SimulationResult(Document):
    FORMAT = "superchip.result/1"

    command: Literal["simulate", "run"] = "simulate"
    inputs: dict[str, Any]
    """Keyword arguments that repeat it."""
    hardware: Chip
    timing_basis: str
    plan: PlanRecord
    metrics: Metrics
    failures: list[Failure]
    memory: Memory
    prefill_memory: Memory | None = None
    kv_tiers: list[KvTier]
    speculation: SpeculationRecord | None = None
    step_time: list[StepTime]
    bottleneck: str | None
    stats: Stats
    profile: Profile

    _requests: RequestTable | None = PrivateAttr(None)

    @property
    def requests(self) -> RequestTable | None:
        """Too large for the record: it is written by `--csv`, and absent from a loaded result."""
        return self._requests


class Output(Record):
    prompt: str | None
    prompt_token_ids: list[int]
    token_ids: list[int]
    text: str


class ProviderRecord(Record):
    name: str
    adapter: str
    load_time_ms: float
    """This and the next are the host's times."""
    decode_tokens_per_s: float | None
    """Over the steps that only decode."""
    fallbacks: list[str]
    """What went to NumPy, and why."""
    kernel_cache_hits: int
    kernel_cache_misses: int


class RunResult(SimulationResult):
    command: Literal["run"] = "run"
    outputs: list[Output]
    provider: ProviderRecord
