"""The provider contract: say what you can run, compile it, and account for your memory."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph.attention import Attention
from runtime.graph.ops import Op
from runtime.graph.tensors import Weight
from runtime.store.allocation import Allocation, Tier
from runtime.store.store import Store
from runtime.weights.source import WeightSource
from topologies.errors import SuperchipError
from topologies.units import format_bytes

Floats = NDArray[np.float32]
Ranked = list[Floats]
"""An array for each rank."""
Progress = Callable[[int, int], None]
"""Called with the amount done and the total."""

log = logging.getLogger("superchip")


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


@dataclass(slots=True)
class Outputs:
    tokens: NDArray[np.integer[Any]]
    """The argmax of each wanted row, in the chunks' order."""
    routes: NDArray[np.integer[Any]]
    """The experts chosen: [new tokens, layers with experts, top k]."""
    logits: Floats | None = None


class Allocator:
    """A kernel's part of the store."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.live: list[Allocation] = []

    def add(self, allocation: Allocation) -> Allocation:
        self.live.append(self.store.add(allocation))
        return allocation

    def free_all(self) -> None:
        while self.live:
            self.store.free(self.live.pop())


class Kernel(ABC):
    """A compiled subgraph with its weights and its KV cache."""

    def __init__(self, subgraph: Subgraph, store: Store) -> None:
        self.subgraph = subgraph
        self.allocator = Allocator(store)
        self.collective_seconds = 0.0
        """Host time spent issuing or computing collectives."""
        self.copy_seconds = 0.0
        """Host time spent handing over tokens."""

    @abstractmethod
    def execute(
        self, chunks: Sequence[Chunk], *, logits: bool = False, watch: Watch | None = None
    ) -> Outputs:
        """One forward pass. A chunk may read cache rows that an earlier one writes.

        `watch` sees every node in running order, and needs a provider that was opened unfused.
        """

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


class Provider(ABC):
    name: str
    adapter: str
    supported_ops: frozenset[type[Op]]

    def __init__(self, store: Store) -> None:
        self.store = store

    def can_handle(self, ops: Iterable[Op]) -> list[bool]:
        return [type(op) in self.supported_ops for op in ops]

    def check(self, ops: Sequence[Op]) -> None:
        handled = self.can_handle(ops)
        missing = sorted({type(op).__name__ for op, ok in zip(ops, handled, strict=True) if not ok})
        if missing:
            raise SuperchipError(
                f"This model cannot be executed: the {self.name} provider has no kernel for "
                f"{' or '.join(missing)}. `superchip simulate` can still time it."
            )

    def compile(
        self, subgraph: Subgraph, weights: WeightSource, progress: Progress = lambda *_: None
    ) -> Kernel:
        self.check([node.op for node in subgraph.nodes])
        return self._compile(subgraph, weights, progress)

    @abstractmethod
    def _compile(self, subgraph: Subgraph, weights: WeightSource, progress: Progress) -> Kernel: ...

    def shutdown(self) -> None:
        self.store.close()

    def _warn_if_slow(self) -> None:
        """Before a long load, unless the user chose the limits."""
        store = self.store
        beyond = store.total_bytes - store.limits[Tier.VRAM] - store.limits[Tier.RAM]
        if beyond > 0 and store.budgets.vram is store.budgets.ram is None:
            log.warning(
                "%s of the model do not fit this machine's memory, and will be read again for "
                "every token. `superchip simulate` times a model of any size at once.",
                format_bytes(beyond),
            )
