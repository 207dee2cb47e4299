"""The serving engines' own defaults, on a GPU with 80 GB or more."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Engine:
    """Batch limits are for an attention group, over all its micro-batches."""

    max_num_seqs: int
    max_num_batched_tokens: int
    gpu_memory_utilization: float
    block_size: int
    step_overhead_ms: float = 0.3
    """An estimate of the host time that a step does not hide."""


ENGINES = {
    "vllm": Engine(1024, 8192, 0.9, block_size=16),
    "sglang": Engine(4096, 8192, 0.88, block_size=1),
    "trtllm": Engine(2048, 8192, 0.9, block_size=32),
}
