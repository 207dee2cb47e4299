"""Every option, once: the API's keywords, the command line's flags and a config file's keys.

This module loads with `--help`, so it imports nothing slow. None means "not given".
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NewType, get_args, get_origin

from annotated_types import Ge, Gt, Le

MAX_REQUESTS = 20_000_000
MAX_TOKENS = 100_000_000

Degree = Annotated[int, Ge(1), Le(100_000)]
Tokens = Annotated[int, Ge(1), Le(MAX_TOKENS)]
Requests = Annotated[int, Ge(1), Le(MAX_REQUESTS)]
Share = Annotated[float, Gt(0), Le(1)]
Amount = Annotated[float, Ge(0), Le(1e6)]
Scale = Annotated[float, Ge(1e-6), Le(1e6)]
Limit = Annotated[float, Ge(1e-3), Le(1e9)]
ChipChoice = str | Path | dict[str, Any]  # A dictionary is what a chip file would hold.
ByteCount = NewType("ByteCount", int)  # A plain int would make the flag refuse 512MiB.

_SCHEDULER = "The address of a Dask scheduler (default: this machine's cores)."

ALIASES = {"tensor_parallel_size": "tp", "pipeline_parallel_size": "pp", "max_tokens": "osl"}
PATH_OPTIONS = ("model", "chip", "trace", "calibration", "graph", "patch", "draft")
"""Those that may name a file which bears on the result."""
FILE_OPTIONS = ("config", "save", "csv", "html", "figures", "timeline", "timeline_window")
"""Those that do not bear on the result."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def leaves(annotation: Any) -> list[Any]:
    """The plain types and the literal values in an annotation."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return list(arguments)
    if origin in (None, list, dict):
        return [list[str] if origin is list else annotation]
    return [
        leaf for part in arguments[: 1 if origin is Annotated else None] for leaf in leaves(part)
    ]


def option(panel: str, text: str, default: Any = None) -> Any:
    return field(default=default, kw_only=True, metadata={"panel": panel, "help": text})


@dataclass(frozen=True)
class DeploymentOptions:
    """What `run`, `simulate` and `plan` share."""

    model: str | Path = field(
        metadata={"help": "A Hub id, folder, config.json or Doppler manifest."}
    )

    gpus: Degree | None = option("Cluster", "Repeat the profile up to this size; --dp fills it.")

    tp: Degree | None = option("Plan", "Tensor parallelism. With no plan, the smallest that fits.")
    pp: Degree | None = option("Plan", "Pipeline stages.")
    dp: Degree | None = option("Plan", "Replicas.")
    ep: Degree | None = option("Plan", "Groups over which a stage's experts are spread.")
    attention_dp: Degree | None = option("Plan", "Attention groups in a stage (default ep / tp).")
    micro_batches: Degree | None = option("Plan", "Steps in flight in a pipeline (default pp).")

    prefill_tp: Degree | None = option("Prefill pool", "As --tp. Any of these adds the pool.")
    prefill_pp: Degree | None = option("Prefill pool", "As --pp.")
    prefill_dp: Degree | None = option("Prefill pool", "As --dp.")
    prefill_ep: Degree | None = option("Prefill pool", "As --ep.")
    prefill_attention_dp: Degree | None = option("Prefill pool", "As --attention-dp.")
    prefill_micro_batches: Degree | None = option("Prefill pool", "As --micro-batches.")

    engine: Literal["vllm", "sglang", "trtllm"] = option("Engine", "Whose defaults apply.", "vllm")
    weights: Literal["bf16", "fp8", "nvfp4", "mxfp4", "int4"] | None = option(
        "Engine", "Emulated weight format (default: the checkpoint's)."
    )
    kv: Literal["bf16", "fp8", "f32"] | None = option(
        "Engine", "Emulated KV cache format (default: the checkpoint's)."
    )
    max_num_seqs: Degree | None = option("Engine", "Running requests in an attention group.")
    max_num_batched_tokens: Tokens | None = option(
        "Engine", "Tokens that an attention group has in flight."
    )
    max_model_len: Tokens | None = option("Engine", "Longest request (default: the model's).")
    gpu_memory_utilization: Share | None = option("Engine", "The share of HBM that may be used.")
    block_size: Annotated[int, Ge(1), Le(1024)] | None = option("Engine", "Tokens in a KV block.")
    kv_cache_tokens: Annotated[int, Ge(1), Le(10**15)] | None = option(
        "Engine", "An attention group's KV capacity (default: the memory that is left)."
    )
    no_prefix_caching: bool = option("Engine", "Compute every prompt in full.", False)
    router: Literal["round-robin", "least-loaded", "cache-aware"] = option(
        "Engine", "How requests are spread over replicas and attention groups.", "round-robin"
    )

    isl: Tokens | None = option("Workload", "Prompt tokens.")
    osl: Tokens | None = option("Workload", "Output tokens.")
    min_length_ratio: Share | None = option(
        "Workload", "Draw each length uniformly from this share of it up to all of it."
    )
    concurrency: Requests | None = option("Workload", "Closed loop: requests kept in flight.")
    rate: Annotated[float, Ge(1e-4)] | None = option(
        "Workload", "Poisson arrivals a second; inf sends everything at once."
    )
    seed: Annotated[int, Ge(0), Le(2**63)] = option("Workload", "For all that is random.", 0)

    compute_scale: Scale = option("Timing", "Multiplies compute, launch and host time.", 1.0)
    memory_scale: Scale = option("Timing", "Multiplies the time of HBM reads and writes.", 1.0)
    nvlink_scale: Scale = option("Timing", "Multiplies the time on every link.", 1.0)
    step_overhead_ms: Amount | None = option("Timing", "Host time in each step.")
    calibration: str | Path | None = option("Timing", "From `superchip calibrate`.")

    draft: str | Path | None = option("Speculation", "The drafter: ngram, mtp or a smaller MODEL.")
    draft_tokens: Annotated[int, Ge(1), Le(64)] | None = option(
        "Speculation", "Guessed tokens on each path (default 3)."
    )
    draft_paths: Annotated[int, Ge(1), Le(64)] | None = option(
        "Speculation", "Paths that are merged into a tree (default 1)."
    )

    graph: str | Path | None = option("Kernels", "An execution graph, which selects the kernels.")
    patch: str | Path | None = option("Kernels", "A patch to that graph, or to the model's own.")

    cpu_offload_gb: Amount = option("Emulated tiers", "Weights in Grace memory, per GPU.", 0.0)
    kv_offload_gb: Amount = option("Emulated tiers", "Grace memory for evicted KV, per GPU.", 0.0)
    disk_offload_gb: Amount = option("Emulated tiers", "NVMe for evicted KV, per GPU.", 0.0)


@dataclass(frozen=True)
class ReportOptions:
    config: str | Path | None = option(
        "Files", "These options as TOML or JSON, or a Doppler config."
    )
    save: str | Path | None = option("Files", "Write the result as JSON.")
    html: str | Path | None = option("Files", "Write the report as one page that works offline.")
    figures: str | Path | None = option("Files", "A folder for its figures, as PNG and SVG.")


@dataclass(frozen=True)
class ExpectedDrafts:
    """For the commands that have no values to decide it."""

    acceptance_rate: Annotated[float, Ge(0), Le(1)] | None = option(
        "Speculation", "The chance at each depth that some draft is accepted (default 0.7)."
    )


@dataclass(frozen=True)
class ServingOptions(ReportOptions, DeploymentOptions):
    """What `run` and `simulate` share."""

    chip: ChipChoice = option("Cluster", "A profile (see `superchip chips`) or a file.", "gh200")
    requests: Requests | None = option("Workload", "Requests to measure.")
    warmup_requests: Annotated[int, Ge(0), Le(MAX_REQUESTS)] = option(
        "Workload", "Requests served first and not measured.", 0
    )
    trace: str | Path | None = option("Workload", "An Azure, Mooncake, BurstGPT or Vidur trace.")
    mode: Literal["functional", "timed", "hybrid"] = option(
        "Timing", "What takes time: nothing, everything, or all but the links.", "timed"
    )
    csv: str | Path | None = option("Files", "Write a row for each request.")
    timeline: str | Path | None = option("Files", "Write a Chrome trace for Perfetto, op by op.")
    timeline_window: str | None = option(
        "Files", "START:END in simulated ms (default: from 0, as much as fits)."
    )


@dataclass(frozen=True)
class PlanOptions(ExpectedDrafts, ReportOptions, DeploymentOptions):
    chip: list[ChipChoice] | ChipChoice = option("Cluster", "Repeat it to compare chips.", "gh200")
    ttft: Limit | None = option("Search", "The limit on the time to the first token, in ms.")
    tpot: Limit | None = option("Search", "The limit on the time per output token, in ms.")
    percentile: Annotated[float, Gt(0), Le(100)] = option("Search", "That the limits bind.", 90.0)
    gpu_hour_price: Limit | None = option("Search", "For the cost of a million tokens.")
    scheduler: str | None = option("Search", _SCHEDULER)


@dataclass(frozen=True)
class MeasurementOptions:
    file: str | Path = field(metadata={"help": "A CSV file of measured deployments."})
    scheduler: str | None = option("Work", _SCHEDULER)


@dataclass(frozen=True)
class ValidateOptions(ReportOptions, MeasurementOptions):
    calibration: str | Path | None = option("Work", "From `superchip calibrate`.")
    predictions: str | Path | None = option("Files", "Write each row's predictions as CSV.")


@dataclass(frozen=True)
class CalibrateOptions(MeasurementOptions):
    calibration: str | Path | None = option("Work", "What to start from (default: ours).")
    also: list[str | Path] | None = option("Work", "Another file of measurements; repeatable.")
    kernels: str | Path | None = option("Work", "A folder of kernel tables to fit first.")
    fresh: bool = option("Work", "Start from the data sheets and no calibration.", False)
    cross_validate: bool = option("Work", "Score on rows left out of the fit.", False)
    credit: str | None = option("Files", "Whose measurements these are, to keep in the file.")
    save: str | Path = option("Files", "Where the calibration goes.", "calibration.json")


@dataclass(frozen=True)
class SimulateOptions(ExpectedDrafts, ServingOptions):
    pass


@dataclass(frozen=True)
class RunOptions(ServingOptions):
    prompt: list[str] | str | None = option(
        "Values", "Taken raw; repeat for more. With none, --isl seeded random tokens."
    )
    chat: bool = option("Values", "Put each prompt into the model's chat template.", False)
    ignore_eos: bool = option("Values", "Go on past an end token.", False)
    temperature: list[Amount] | Amount = option(
        "Values", "0 is greedy. Give one for all requests, or repeat it for each.", 0.0
    )
    provider: str | None = option(
        "Values", "wgpu, numpy or an installed one (default: wgpu, or NumPy with no adapter)."
    )
    optimization: Literal["none", "basic", "aggressive"] = option(
        "Values", "basic fuses and caches kernels; aggressive also works ahead.", "aggressive"
    )
    random_weights: bool = option("Values", "Seeded weights: nothing is downloaded.", False)
    miniature: bool = option("Values", "A narrow, seeded model that the plan cuts alike.", False)

    vram_budget: str | ByteCount | None = option(
        "This machine's memory", "The most to keep on the wgpu device, such as 512MiB."
    )
    ram_budget: str | ByteCount | None = option(
        "This machine's memory", "The most to keep in RAM; the rest stays on disk or goes there."
    )
    spill_dir: str | Path | None = option(
        "This machine's memory", "Where the private spill folder goes (default: the temp folder)."
    )
