"""All that it takes to use a provider directly, or to write one. See docs/providers.md."""

from runtime.graph.arrays.base import Array, ArrayOp
from runtime.graph.arrays.graph import OPS, ArrayGraph, NodeSpec
from runtime.graph.ops import Op
from runtime.providers.accounting import Allocator, Buffer
from runtime.providers.arrays import ArrayKernel
from runtime.providers.base import Chunk, Kernel, Node, Outputs, Subgraph, UnsupportedError
from runtime.providers.choice import open_provider, provider_names
from runtime.providers.contract import Capability, Provider, Statistics
from runtime.providers.reference.provider import NumpyProvider
from runtime.store.allocation import Allocation, Tier
from runtime.store.budgets import Budgets
from runtime.weights.source import WeightSource

__all__ = [
    "OPS", "Allocation", "Allocator", "Array", "ArrayGraph", "ArrayKernel", "ArrayOp", "Budgets",
    "Buffer", "Capability", "Chunk", "Kernel", "Node", "NodeSpec", "NumpyProvider", "Op", "Outputs",
    "Provider", "Statistics", "Subgraph", "Tier", "UnsupportedError", "WeightSource",
    "open_provider", "provider_names",
]  # fmt: skip
