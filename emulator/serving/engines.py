"""The serving engines' own defaults, on a GPU with 80 GB or more."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Engine:
    """Batch limits are for an attention group, over all its micro-batches."""

    max_num_seqs: int
    max_num_batched_tokens: int
    gpu_memory_utilization: float
    block_size: int
    mixes: bool = True
    """Prompts share steps with decodes. If not, decoding stops while there are prompts."""
    packs: bool = True
    """A prompt is cut to fill the rest of a step. If not, only one that fits no step is cut."""
    preempts: bool = True
    """If not, a request is admitted only when there is room for all that it will generate."""

    def most_decodes(self, width: int) -> int:
        """When each takes that many rows of a step."""
        return max(min(self.max_num_seqs, self.max_num_batched_tokens // width), 1)


LIMITS = ("max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "block_size")
"""The fields that are options too."""

ENGINES = {
    "vllm": Engine(1024, 8192, 0.9, block_size=16),
    "sglang": Engine(4096, 8192, 0.88, block_size=1, mixes=False),
    "trtllm": Engine(2048, 8192, 0.9, block_size=32, packs=False, preempts=False),
}
