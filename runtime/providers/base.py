"""What a provider is given of a model, and the kernel that it makes of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph.attention import Attention
from runtime.graph.ops import Op
from runtime.graph.tensors import Weight
from runtime.providers.accounting import Compiled
from runtime.store.store import Store
from topologies.errors import SuperchipError

Floats = NDArray[np.float32]
Ranked = list[Floats]
"""An array for each rank."""
Progress = Callable[[int, int], None]
"""Called with the amount done and the total."""


@dataclass(frozen=True, slots=True)
class Node:
    op: Op
    layer: int
    stage: int


Watch = Callable[[Node, list[Ranked]], None]
"""Called with a node and, for each of its outputs, each rank's [rows, width]. A rank has the rows
of its attention group or, between a dispatch and its combine, those that were sent to it."""


@dataclass(frozen=True)
class Subgraph:
    """Ops in running order, for `groups` attention groups of `tp` ranks."""

    nodes: tuple[Node, ...]
    groups: int
    tp: int
    page_size: int

    def weights(self) -> Iterable[tuple[Weight, int]]:
        """Each weight and its layer, once."""
        return {(weight, node.layer): None for node in self.nodes for weight in node.op.weights}

    def caches(self) -> dict[int, Attention]:
        return {node.layer: node.op for node in self.nodes if isinstance(node.op, Attention)}


@dataclass(slots=True)
class Chunk:
    """New tokens of one sequence. Token `i` goes into row `start + i` of its cache."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    group: int = 0
    outputs: int = 1
    """How many of the last tokens' logits are wanted."""
    positions: Sequence[int] | None = None
    """For RoPE and windows; by default a token's row."""
    mask: NDArray[np.uint32] | None = None
    """Bit `j % 32` of word `j // 32` of row `i` lets token `i` see token `j <= i` of this chunk."""
    goes_on: bool = False
    """The next step will probably be this sequence's alone, with the token that this one chooses.
    The pages have a free row for that token, so a provider may start on it early."""

    @property
    def decodes(self) -> bool:
        """Whether it is one ordinary token, whose successor is wanted."""
        return (
            len(self.tokens) == self.outputs == 1 and self.positions is None and self.mask is None
        )


@dataclass(slots=True)
class Outputs:
    tokens: NDArray[np.integer[Any]]
    """The argmax of each wanted row, in the chunks' order."""
    routes: NDArray[np.integer[Any]]
    """The experts chosen: [new tokens, layers with experts, top k]."""
    logits: Floats | None = None


class UnsupportedError(SuperchipError):
    """What a provider turns out to be unable to do, though NumPy may."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason[0].upper()}{reason[1:]}. Use --provider numpy.")
        self.reason = reason


class Kernel(Compiled, ABC):
    """A model's compiled subgraph, with its weights and its KV cache."""

    def __init__(self, subgraph: Subgraph, store: Store) -> None:
        super().__init__(store)
        self.subgraph = subgraph
        self.collective_seconds = 0.0
        """Host time spent issuing or computing collectives."""
        self.copy_seconds = 0.0
        """Host time spent handing over tokens."""

    def execute(
        self, chunks: Sequence[Chunk], *, logits: bool = False, watch: Watch | None = None
    ) -> Outputs:
        """One forward pass. A chunk may read cache rows that an earlier one writes.

        `watch` sees every node in running order, and needs a provider that was opened unfused.
        """
        started = perf_counter()
        outputs = self._execute(chunks, logits, watch)
        self._tally(perf_counter() - started)
        return outputs

    @abstractmethod
    def _execute(self, chunks: Sequence[Chunk], logits: bool, watch: Watch | None) -> Outputs: ...

    @abstractmethod
    def move_rows(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copy cache slots (page x page size + offset) from source to target, in every layer and
        on every rank. All sources are read before any target is written; no target comes twice."""

    @abstractmethod
    def read_cache(self, layer: int, pages: Sequence[int]) -> Floats:
        """[tokens, tp ranks, KV heads on a rank, entry]"""

    @abstractmethod
    def write_cache(self, layer: int, pages: Sequence[int], entries: Floats) -> None:
        """The inverse of `read_cache`."""
