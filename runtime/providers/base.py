"""The provider contract: say what you can run, compile it, and account for your memory."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph.attention import Attention
from runtime.graph.ops import Op
from runtime.graph.tensors import Weight
from runtime.weights.source import WeightSource
from topologies.errors import SuperchipError
from topologies.units import format_bytes

Floats = NDArray[np.float32]
Progress = Callable[[int, int], None]
"""Called with the amount done and the total."""


@dataclass(frozen=True, slots=True)
class Node:
    op: Op
    layer: int
    stage: int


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


@dataclass(eq=False)
class Allocation:
    """A handle on host memory. Kernels hold this, never the storage, which may be replaced."""

    size: int
    stage: int
    storage: Any
    texture: bool = False


@dataclass
class Allocator:
    """A kernel's live allocations."""

    live: set[Allocation] = field(default_factory=set)

    def adopt(self, storage: Any, size: int, stage: int) -> Allocation:
        allocation = Allocation(size, stage, storage)
        self.live.add(allocation)
        return allocation

    def free(self, allocation: Allocation) -> None:
        self.live.remove(allocation)
        allocation.storage = None


class Kernel(ABC):
    """A compiled subgraph with its weights and its KV cache."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph = subgraph
        self.allocator = Allocator()
        self.collective_seconds = 0.0
        """Host time spent issuing or computing collectives."""
        self.copy_seconds = 0.0
        """Host time spent handing over tokens."""

    @abstractmethod
    def execute(self, chunks: Sequence[Chunk], *, logits: bool = False) -> Outputs:
        """One forward pass. A chunk may read cache rows that an earlier one writes."""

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
    on_device: bool
    """Whether allocations are wgpu buffers, as opposed to plain RAM."""

    def __init__(self) -> None:
        self._kernels: list[Kernel] = []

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
        self._kernels.append(self._compile(subgraph, weights, progress))
        return self._kernels[-1]

    @abstractmethod
    def _compile(self, subgraph: Subgraph, weights: WeightSource, progress: Progress) -> Kernel: ...

    def allocations(self) -> list[Allocation]:
        return [allocation for kernel in self._kernels for allocation in kernel.allocator.live]

    def shutdown(self) -> None:
        for allocation in self.allocations():
            allocation.storage = None
        self._kernels.clear()

    def _check_ram(self, subgraph: Subgraph, element_bytes: int) -> None:
        """Refuse weights that the operating system would kill the process for."""
        needed = sum(a.size for a in self.allocations()) + element_bytes * sum(
            weight.elements(0) * weight.shards for weight, _ in subgraph.weights()
        )
        if hasattr(os, "sysconf"):
            ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            if needed > 0.9 * ram:
                raise SuperchipError(
                    f"The weights take {format_bytes(needed)} on the {self.name} provider, and "
                    f"this machine has {format_bytes(ram)} of RAM. `superchip simulate` times a "
                    "model of any size."
                )
