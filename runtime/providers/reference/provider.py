"""What the NumPy provider supports, and the kernels that it makes."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from runtime.graph import collectives, ops
from runtime.graph.arrays.base import ArrayOp
from runtime.graph.arrays.graph import OPS, ArrayGraph
from runtime.graph.attention import Attention, Rope
from runtime.graph.experts import Experts, Route
from runtime.providers.arrays import ArrayKernel
from runtime.providers.base import Kernel, Progress, Subgraph
from runtime.providers.contract import Provider
from runtime.providers.reference.array_ops import Values, evaluate
from runtime.providers.reference.arrays import NumpyArrayKernel, Workers
from runtime.providers.reference.kernel import NumpyKernel
from runtime.weights.source import WeightSource


class NumpyProvider(Provider):
    name = "numpy"
    adapter = f"NumPy {np.__version__} (CPU)"
    supported_ops = frozenset(
        {ops.Embed, ops.Linear, ops.HeadLinear, ops.Norm, ops.MeanSquare, ops.Add, ops.Activation}
        | {ops.Select, ops.Sample, Rope, Attention, Route, Experts}
        | {collectives.AllReduce, collectives.AllGather, collectives.Dispatch, collectives.Combine}
        | {collectives.Send, collectives.Receive}
        | set(OPS.values())
    )

    def matmul(self, a: Values, b: Values) -> Values:
        """As NumPy's. It serves MatMul, Gemm, Conv and a model's dense layers."""
        return np.asarray(a @ b)

    def compute(self, op: ArrayOp, inputs: Sequence[Values]) -> list[Values]:
        return evaluate(op, inputs, self.matmul)

    def _compile_subgraph(self, graph: ArrayGraph) -> ArrayKernel:
        return NumpyArrayKernel(graph, self.store, self.compute, self._workers)

    def initialize(self) -> None:
        self._workers.resize(self.settings.threads if self.settings.workers else 1)

    def shutdown(self) -> None:
        self._workers.resize(1)
        super().shutdown()

    @cached_property
    def _workers(self) -> Workers:
        return Workers()

    def _compile(self, subgraph: Subgraph, weights: WeightSource, progress: Progress) -> Kernel:
        kernel = NumpyKernel(subgraph, self.store, weights, self.matmul)
        self.store.require(kernel.cycle.smallest_bytes)
        self._warn_if_slow()
        kernel.cycle.try_to_settle(progress)
        return kernel
