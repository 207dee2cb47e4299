"""What the wgpu provider supports, and the kernels that it makes."""

from collections.abc import Callable

from runtime.graph.arrays.base import ArrayOp
from runtime.graph.arrays.graph import ArrayGraph
from runtime.graph.ops import Op
from runtime.providers.arrays import ArrayKernel
from runtime.providers.base import Kernel, Node, Progress, Subgraph, UnsupportedError
from runtime.providers.contract import Provider
from runtime.providers.webgpu.arrays.kernel import WgpuArrayKernel
from runtime.providers.webgpu.arrays.lowering import ARRAY_LOWERINGS, DEVICE_ELEMENTS, lower_arrays
from runtime.providers.webgpu.device import Device, Target, open_device
from runtime.providers.webgpu.kernel import WgpuKernel
from runtime.providers.webgpu.lowering import LOWERINGS
from runtime.providers.webgpu.shaders import templates_digest
from runtime.store.budgets import NO_BUDGETS, Budgets
from runtime.weights.source import WeightSource
from topologies.units import MIB, power_of_two

SMALLEST_WINDOW = 64 * 1024
LARGEST_STREAMED_WINDOW = 128 * MIB


class WgpuProvider(Provider):
    name = "wgpu"
    supported_ops = frozenset({*LOWERINGS, *ARRAY_LOWERINGS})
    data_types = DEVICE_ELEMENTS

    def __init__(
        self,
        device: Device | None = None,
        target: Target | None = None,
        unfused: Callable[[Node], bool] = lambda _: False,
        budgets: Budgets = NO_BUDGETS,
    ) -> None:
        """`target` overrides the device's kernel family and limits; `unfused` picks the nodes
        that keep a kernel of their own."""
        self.device = device or open_device()
        super().__init__(budgets, self.device.memory())
        self.target = target or self.device.target
        self.unfused = unfused
        self.adapter = self.device.name
        self.performance_profile = "cpu" if self.device.target.cpu else "gpu"
        self.code_digest = templates_digest()
        self._shaders_before = len(self.device.pipelines)

    @property
    def shaders_compiled(self) -> int:
        return len(self.device.pipelines) - self._shaders_before

    def obstacle(self, op: Op) -> str | None:
        if (reason := super().obstacle(op)) or not isinstance(op, ArrayOp):
            return reason
        try:
            lower_arrays(ArrayGraph((op,), op.inputs, op.outputs), self.target)
        except UnsupportedError as error:
            return error.reason
        return None

    def _compile_subgraph(self, graph: ArrayGraph) -> ArrayKernel:
        return WgpuArrayKernel(lower_arrays(graph, self.target), self.device, self.store)

    def _compile(self, subgraph: Subgraph, weights: WeightSource, progress: Progress) -> Kernel:
        with self.device.guarded():
            while True:
                kernel = WgpuKernel(self, subgraph, weights, self._window_bytes(subgraph))
                self._warn_if_slow()
                if kernel.load(progress):
                    return kernel
                # The device filled up, and only now is its size known. Cut the windows to suit.
                kernel.allocator.free_all()

    def _window_bytes(self, subgraph: Subgraph) -> int:
        """A small part of the device's memory. But each window is a shader to compile, so no
        weight is cut into more than about eight, unless they would be too large to stream."""
        sizes = [2 * weight.elements(0) * weight.shards for weight, _ in subgraph.weights()]
        finest = min(max(max(sizes) // 8, SMALLEST_WINDOW), LARGEST_STREAMED_WINDOW)
        window = max(power_of_two(self.store.limit // 64 + 1), finest)
        if self.store.total_bytes + sum(sizes) > self.store.limit:
            window = min(window, LARGEST_STREAMED_WINDOW)
        return min(window, self.target.binding_bytes)
