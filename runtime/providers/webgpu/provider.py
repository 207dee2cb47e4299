"""Runs a subgraph as one command buffer a pass, and encodes the next while the GPU works."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from runtime.graph.attention import Rope
from runtime.graph.experts import Route
from runtime.providers.base import (
    Allocation,
    Chunk,
    Floats,
    Kernel,
    Node,
    Outputs,
    Progress,
    Provider,
    Subgraph,
)
from runtime.providers.webgpu.cache import DeviceCache
from runtime.providers.webgpu.device import Device, Target, open_device
from runtime.providers.webgpu.fusion import fuse
from runtime.providers.webgpu.layout import Scratch
from runtime.providers.webgpu.lowering import LOWERINGS, lower, lower_one
from runtime.providers.webgpu.native import Command, record
from runtime.providers.webgpu.recorder import RESULTS, STEP, Recorder, Resources, Shape
from runtime.providers.webgpu.shaders import GRID_WIDTH
from runtime.providers.webgpu.step import Part, StepWriter, passes
from runtime.providers.webgpu.weights import DeviceWeights
from runtime.weights.source import WeightSource
from topologies.errors import SuperchipError
from topologies.units import ceil_div, format_bytes, round_up

SHORTEST_CONTEXT = 512
STEP_WORDS = 4096


class WgpuProvider(Provider):
    name = "wgpu"
    on_device = True
    supported_ops = frozenset(LOWERINGS)

    def __init__(
        self,
        device: Device | None = None,
        target: Target | None = None,
        unfused: Callable[[Node], bool] = lambda _: False,
    ) -> None:
        """`target` overrides the device's kernel family and limits; `unfused` picks the nodes
        that keep a kernel of their own."""
        super().__init__()
        self.device = device or open_device()
        self.target = target or self.device.target
        self.unfused = unfused
        self.adapter = self.device.name

    def _compile(self, subgraph: Subgraph, weights: WeightSource, progress: Progress) -> Kernel:
        if self.device.shares_ram:
            self._check_ram(subgraph, element_bytes=2)
        with self.device.guarded():
            return WgpuKernel(self, subgraph, weights, progress)

    def shutdown(self) -> None:
        for allocation in self.allocations():
            allocation.storage.destroy()
        super().shutdown()


@dataclass
class BoundPass:
    """A pass whose dispatches have their pipelines and buffers."""

    recorded: Recorder
    dispatches: list[Command]
    readback: Any
    encoded: Any = None
    """Commands for the next pass of this shape, if they were encoded ahead."""


class WgpuKernel(Kernel):
    def __init__(
        self, provider: WgpuProvider, subgraph: Subgraph, source: WeightSource, progress: Progress
    ) -> None:
        super().__init__(subgraph)
        self._device = provider.device
        limit = provider.target.binding_bytes
        ops = [node.op for node in subgraph.nodes]
        rotations = dict.fromkeys(op.rotation for op in ops if isinstance(op, Rope))
        self._resources = Resources(
            provider.target,
            subgraph,
            DeviceWeights(self._device, self.allocator, source, provider.target),
            DeviceCache(self._device, self.allocator, subgraph, limit),
            StepWriter(list(rotations), subgraph.page_size),
            routed_layers=[node.layer for node in subgraph.nodes if isinstance(node.op, Route)],
            top_k=next((op.top_k for op in ops if isinstance(op, Route)), 0),
        )
        self._program = fuse(subgraph.nodes, provider.unfused)
        self._recorded: dict[Shape, Recorder] = {}
        self._bound: dict[Shape, BoundPass] = {}
        self._scratch: dict[Scratch, Allocation] = {}

        # Lowering uploads each weight that it meets, and binding compiles. So, as engines do,
        # a decode step is got ready while loading.
        self._resources.cache.reserve(1)
        shape = Shape(1, 1, SHORTEST_CONTEXT, self._resources.cache.pages)
        recorder = self._recorded[shape] = Recorder(self._resources, shape)
        for done, fused in enumerate(self._program, 1):
            lower_one(recorder, fused)
            progress(done, len(self._program))
        self._buffer(STEP, STEP_WORDS)
        self._bind(shape)

    def execute(self, chunks: Sequence[Chunk], *, logits: bool = False) -> Outputs:
        with self._device.guarded():
            self._reserve(max(max(chunk.pages) for chunk in chunks))
            # Short passes keep a CPU responsive, and a desktop GPU within its watchdog's patience.
            rows = 256 if self._resources.target.cpu else 2048
            results = [self._run(*fitted, logits) for fitted in self._fit(chunks, rows)]
        if len(results) == 1:
            return results[0]
        return Outputs(
            np.concatenate([result.tokens for result in results]),
            np.concatenate([result.routes for result in results]),
            np.concatenate([r.logits for r in results if r.logits is not None]) if logits else None,
        )

    def read_cache(self, layer: int, pages: Sequence[int]) -> Floats:
        return self._resources.cache.read(layer, pages)

    def write_cache(self, layer: int, pages: Sequence[int], entries: Floats) -> None:
        self._reserve(max(pages))
        self._resources.cache.write(layer, pages, entries)

    def _reserve(self, last_page: int) -> None:
        if self._resources.cache.reserve(last_page + 1):
            self._bound.clear()

    def _fit(self, chunks: Sequence[Chunk], rows: int) -> list[tuple[list[Part], Shape]]:
        """Passes of at most that many rows, and fewer if a buffer would exceed a binding."""
        fitted = [(parts, self._shape(parts)) for parts in passes(chunks, rows)]
        limit = self._resources.target.binding_bytes
        largest = max(self._record(shape).largest_bytes for _, shape in fitted)
        if largest <= limit:
            return fitted
        rows = min(rows, fitted[0][1].rows)
        if rows == 1:
            raise SuperchipError(
                f"One token needs {format_bytes(largest)} in one binding, and this adapter stops "
                f"at {format_bytes(limit)}. Use --provider numpy."
            )
        return self._fit(chunks, rows // 2)

    def _shape(self, parts: list[Part]) -> Shape:
        """Rounded up, so that few shapes serve all passes."""
        rows = sum(part.stop - part.first for part in parts)
        outputs = sum(part.outputs for part in parts)
        context = max(part.chunk.start + part.stop for part in parts)
        return Shape(
            _bucket(rows),
            _bucket(outputs) if outputs else 0,
            max(_bucket(context), SHORTEST_CONTEXT),
            self._resources.cache.pages,
        )

    def _record(self, shape: Shape) -> Recorder:
        if shape not in self._recorded:
            self._recorded[shape] = lower(self._program, self._resources, shape)
        return self._recorded[shape]

    def _run(self, parts: list[Part], shape: Shape, logits: bool) -> Outputs:
        queue = self._device.queue
        words = self._resources.step.words(parts)
        rows, outputs = int(words[0]), int(words[1])
        step = self._buffer(STEP, max(_bucket(len(words)), STEP_WORDS))
        bound = self._bound.get(shape) or self._bind(shape)
        commands = bound.encoded or self._encode(bound)

        started = perf_counter()
        queue.write_buffer(step, 0, words)
        self.copy_seconds += perf_counter() - started
        queue.submit([commands])
        bound.encoded = self._encode(bound)
        results = self._device.reader.read(bound.readback)

        layers, top_k = len(self._resources.routed_layers), self._resources.top_k
        routes = results[outputs : outputs + rows * layers * top_k].reshape(rows, layers, top_k)
        return Outputs(results[:outputs], routes, self._logits(bound, outputs) if logits else None)

    def _logits(self, bound: BoundPass, outputs: int) -> Floats:
        tensor = bound.recorded[self.subgraph.nodes[-1].op.inputs[0]]
        words = tensor.scratch.row_words
        if not outputs:
            return np.empty((0, tensor.layout.width), np.float32)
        buffer = self._scratch[tensor.scratch].storage
        raw = self._device.queue.read_buffer(buffer, 0, 4 * outputs * words)
        return np.frombuffer(raw, np.float32).reshape(outputs, words)[:, : tensor.layout.width]

    def _buffer(self, scratch: Scratch, words: int) -> Any:
        """The scratch buffer, replaced by a larger one if need be."""
        old, size = self._scratch.get(scratch), round_up(4 * words, 16)
        if old is None or old.size < size:
            if old:
                self.allocator.free(old)
                self._bound.clear()
            storage = (self._device.texture if scratch.texture else self._device.buffer)(size)
            self._scratch[scratch] = self.allocator.adopt(storage, size, 0)
        return self._scratch[scratch].storage

    def _bind(self, shape: Shape) -> BoundPass:
        recorded = self._record(shape)
        for scratch, words in recorded.words.items():
            self._buffer(scratch, words)
        dispatches = []
        for dispatch in recorded.dispatches:
            handles = (self._scratch[b] if isinstance(b, Scratch) else b for b in dispatch.buffers)
            pipeline, group = self._device.bind(dispatch.shader, [h.storage for h in handles])
            width = min(dispatch.workgroups, GRID_WIDTH)
            height = ceil_div(dispatch.workgroups, GRID_WIDTH)
            dispatches.append(Command(pipeline, group, width, height, dispatch.collective))
        readback = self._device.readback_buffer(4 * recorded.words[RESULTS])
        self._bound[shape] = BoundPass(recorded, dispatches, readback)
        return self._bound[shape]

    def _encode(self, bound: BoundPass) -> Any:
        encoder = self._device.gpu.create_command_encoder()
        commands = encoder.begin_compute_pass()
        self.collective_seconds += record(commands, bound.dispatches)
        commands.end()
        results = self._scratch[RESULTS].storage
        encoder.copy_buffer_to_buffer(results, 0, bound.readback, 0, bound.readback.size)
        return encoder.finish()


def _bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()
