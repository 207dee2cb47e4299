"""How an op states its FLOPs and bytes without knowing the batch or the hardware."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from topologies.dtypes import BF16, DType

Category = Literal["matmul", "attention", "experts", "other", "host"]


class Measure(IntEnum):
    """A quantity of a step. Every piece of work grows with exactly one of them.

    All but the two `STAGE` measures describe one attention group: the one that sets the pace.
    """

    TOKENS = 0
    """New tokens, prefill and decode together."""
    OUTPUTS = 1
    """Rows whose logits are wanted."""
    STAGE_TOKENS = 2
    """New tokens of all attention groups, which meet at the experts."""
    DECODES = 3
    """Sequences that add one token."""
    PREFILL = 4
    """Prompt tokens."""
    CONTEXT = 5
    """Cached tokens that the decoding sequences read."""
    WINDOW_CONTEXT = 6
    """The same, each sequence counted up to the model's window."""
    PAIRS = 7
    """Query-key pairs of the prompt tokens."""
    WINDOW_PAIRS = 8
    """The same, each query counted up to the model's window."""
    PREFIX = 9
    """Cached tokens that the prompt chunks read."""
    STAGE_OUTPUTS = 10
    """Rows whose logits are wanted, in all attention groups."""


@dataclass(frozen=True, slots=True)
class Work:
    """FLOPs and bytes on one rank, for each unit of a measure."""

    category: Category
    per: Measure
    flops: float = 0
    bytes: float = 0
    weight_bytes: float = 0
    """Read once, however many units there are."""
    dtype: DType = BF16
    """Of the weights or the cache."""
    launches: int = 1
    """Kernels that an engine starts for it; 0 for work that rides in another's kernel."""
    family: str = "small"
    """Of kernels that behave alike, and so share fitted efficiencies."""
    depth: float = 0
    """The length of the sum that one thread block works through alone."""
    input_bytes: float = 0
    """Activations that may be gone over again, to quantise or permute them."""
    scores: float = 0
    """Attention scores or keys, each of which costs more than its FLOPs."""
    tasks: float = 0
    """Pieces of work that a thread block must set up."""
