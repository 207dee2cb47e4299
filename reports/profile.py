"""What a result keeps so that its page can be drawn. Its size does not grow with the workload."""

from dataclasses import dataclass
from typing import Literal

PoolName = Literal["aggregated", "decode", "prefill"]


@dataclass(frozen=True)
class OpTime:
    op: str
    category: str
    ms: float


@dataclass(frozen=True)
class Kernel:
    """An op on the busiest GPU, summed over a step's layers: a point under the roofline."""

    op: str
    category: str
    flops: float
    hbm_bytes: float
    ms: float


@dataclass(frozen=True)
class StageTimeline:
    blocks: list[int]
    """Indices into the step's `blocks`, in running order."""
    starts_ms: list[float]
    """For each of several such steps that enter the empty pipeline together."""


@dataclass(frozen=True)
class TypicalStep:
    """A step that really ran. The counts are those of the attention group that set its pace."""

    kind: Literal["prefill", "decode"]
    pool: PoolName
    first_gpu: int
    stage_gpus: int
    prompt_tokens: int
    decodes: int
    context_tokens: int
    """That each decoding request reads, on average."""
    ms: float
    blocks: list[list[OpTime]]
    """Each distinct layer once, and what comes before and after the layers."""
    stages: list[StageTimeline]
    kernels: list[Kernel]


@dataclass(frozen=True)
class LinkLoad:
    link: str
    bytes: int
    gb_per_s: float
    """This and the next are for one GPU. This is the mean over the whole run."""
    peak_gb_per_s: float


@dataclass(frozen=True)
class Histogram:
    edges_ms: list[float]
    logarithmic: bool
    requests: list[int]


@dataclass(frozen=True)
class LoadOverTime:
    """Means over equal intervals from time 0, warm-up included."""

    interval_s: float
    waiting: list[float]
    """Requests that have arrived and have no token yet."""
    decoding: list[float]
    output_tokens_per_s: list[float]
    """With each request's tokens spread evenly from its first to its last."""


@dataclass(frozen=True)
class Profile:
    ops: dict[PoolName, list[OpTime]]
    """The pool's mean step, longest op first."""
    steps: list[TypicalStep]
    links: list[LinkLoad]
    latencies: dict[str, Histogram]
    """`ttft`, `tpot` and `e2el`, over the measured requests."""
    load: LoadOverTime | None
