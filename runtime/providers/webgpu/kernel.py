"""Runs a subgraph as one command buffer a pass, and encodes the next while the GPU works."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph.attention import Rope
from runtime.graph.experts import Route
from runtime.providers.base import Chunk, Floats, Kernel, Outputs, Progress, Subgraph, Watch
from runtime.providers.webgpu.cache import DeviceCache
from runtime.providers.webgpu.fusion import fuse
from runtime.providers.webgpu.layout import Scratch
from runtime.providers.webgpu.lowering import lower
from runtime.providers.webgpu.moves import RowMover
from runtime.providers.webgpu.passes import BoundPass
from runtime.providers.webgpu.recorder import Recorder, Resources, Shape
from runtime.providers.webgpu.step import Part, StepWriter, passes
from runtime.providers.webgpu.watching import Watcher
from runtime.providers.webgpu.weights import DeviceWeights
from runtime.store.allocation import Allocation
from runtime.weights.source import WeightSource
from topologies.errors import SuperchipError
from topologies.units import power_of_two

if TYPE_CHECKING:
    from runtime.providers.webgpu.provider import WgpuProvider

SHORTEST_CONTEXT = 512
STEP_WORDS = 4096

Words = NDArray[np.uint32]


@dataclass
class EarlyStep:
    """A step that was started before anyone asked for it."""

    chunk: Chunk
    readback: Any

    def answers(self, chunk: Chunk) -> bool:
        pages = list(chunk.pages[: len(self.chunk.pages)])
        return replace(chunk, pages=pages, goes_on=False) == self.chunk


class WgpuKernel(Kernel):
    def __init__(
        self, provider: "WgpuProvider", subgraph: Subgraph, source: WeightSource, window_bytes: int
    ) -> None:
        super().__init__(subgraph, provider.store)
        self._device, self._store = provider.device, provider.store
        ops = [node.op for node in subgraph.nodes]
        rotations = dict.fromkeys(op.rotation for op in ops if isinstance(op, Rope))
        self._resources = Resources(
            provider.target,
            subgraph,
            DeviceWeights(self.allocator, source, provider.target, window_bytes),
            DeviceCache(self.allocator, subgraph, provider.target, window_bytes),
            StepWriter(list(rotations), subgraph.page_size),
            routed_layers=[node.layer for node in subgraph.nodes if isinstance(node.op, Route)],
            top_k=next((op.top_k for op in ops if isinstance(op, Route)), 0),
        )
        self._cache, self._settings = provider.cache, provider.settings
        self._program = fuse(
            subgraph.nodes, provider.unfused if self._settings.fusion else lambda _: True
        )
        self._recorded: dict[Shape, Recorder] = {}
        self._bound: dict[Shape, BoundPass] = self._cache.table()
        self._scratch: dict[Scratch, Allocation] = {}
        self._early: EarlyStep | None = None

        cache = self._resources.cache
        cache.reserve(1)
        self._mover = RowMover(self._device, self.allocator, subgraph, cache)
        self._decode = Shape(1, 1, SHORTEST_CONTEXT, cache.pages, STEP_WORDS)
        self._fits(self._decode)
        recorded = self._record(self._decode)
        # As the context grows, a window of the cache fills up, and scratch may have to mirror it.
        operands = max(recorded.operand_bytes, cache.window_bytes)
        self._store.require(recorded.scratch_bytes + operands + cache.window_bytes)

    def load(self, progress: Progress) -> bool:
        """Read the weights and, as engines do, get a decode step ready. Returns False if the
        device turns out to be smaller than was thought."""
        bound = self._bind(self._decode)
        if loaded := bound.cycle.try_to_settle(progress):
            bound.prepare()
        return loaded

    def _execute(self, chunks: Sequence[Chunk], logits: bool, watch: Watch | None) -> Outputs:
        early, self._early = self._early, None
        watcher = None
        if watch:
            if len(self._program) < len(self.subgraph.nodes):
                raise SuperchipError("Fused ops cannot be watched. Open the provider unfused.")
            watcher = Watcher(watch, self.subgraph, chunks, self._store, self._scratch)
        with self._device.guarded():
            self._reserve(max(max(chunk.pages) for chunk in chunks))
            if len(chunks) == 1 and chunks[0].decodes and not (logits or watch):
                return self._decode_alone(chunks[0], early)
            # Short passes keep a CPU responsive, and a desktop GPU within its watchdog's patience.
            rows = 256 if self._resources.target.cpu else 2048
            results = [self._run(*fitted, logits, watcher) for fitted in self._fit(chunks, rows)]
        if len(results) == 1:
            return results[0]
        return Outputs(
            np.concatenate([result.tokens for result in results]),
            np.concatenate([result.routes for result in results]),
            np.concatenate([r.logits for r in results if r.logits is not None]) if logits else None,
        )

    def move_rows(self, moves: Sequence[tuple[int, int]]) -> None:
        if moves:
            self._early = None
            with self._device.guarded():
                self._reserve(max(map(max, moves)) // self.subgraph.page_size)
                self._mover.move(moves)

    def read_cache(self, layer: int, pages: Sequence[int]) -> Floats:
        return self._resources.cache.read(layer, pages)

    def write_cache(self, layer: int, pages: Sequence[int], entries: Floats) -> None:
        self._early = None
        self._reserve(max(pages))
        self._resources.cache.write(layer, pages, entries)

    def _reserve(self, last_page: int) -> None:
        if self._resources.cache.reserve(last_page + 1):
            self._bound.clear()

    def _fit(self, chunks: Sequence[Chunk], rows: int) -> list[tuple[Words, Shape]]:
        """Passes of at most that many rows, and fewer if their buffers would be too large."""
        fitted = []
        for parts in passes(chunks, rows):
            words = self._resources.step.words(parts)
            shape = self._shape(parts, len(words))
            if not self._fits(shape):
                return self._fit(chunks, shape.rows // 2)
            fitted.append((words, shape))
        return fitted

    def _fits(self, shape: Shape) -> bool:
        recorded, target = self._record(shape), self._resources.target
        if shape.rows > 1:
            # Scratch may take half of the device's memory; the rest keeps weights from streaming.
            needed = recorded.scratch_bytes + max(recorded.scratch_bytes, recorded.operand_bytes)
            return recorded.largest_bytes <= target.binding_bytes and needed <= self._store.limit
        target.check_binding("one token", recorded.largest_bytes)
        return True

    def _shape(self, parts: list[Part], step_words: int) -> Shape:
        """Rounded up, so that few shapes serve all passes."""
        rows = sum(part.stop - part.first for part in parts)
        outputs = sum(part.outputs for part in parts)
        context = max(part.chunk.start + part.stop for part in parts)
        return Shape(
            power_of_two(rows),
            power_of_two(outputs) if outputs else 0,
            max(power_of_two(context), SHORTEST_CONTEXT),
            self._resources.cache.pages,
            max(power_of_two(step_words), STEP_WORDS),
        )

    def _record(self, shape: Shape) -> Recorder:
        if shape not in self._recorded:
            self._recorded[shape] = lower(self._program, self._resources, shape)
        return self._recorded[shape]

    def _run(self, words: Words, shape: Shape, logits: bool, watcher: Watcher | None) -> Outputs:
        rows, outputs = int(words[0]), int(words[1])
        follower = watcher.follow(self._recorded[shape], rows, outputs) if watcher else None
        result = self._read(self._bind(shape).start(words, follower), rows, outputs)
        result.logits = self._logits(shape, outputs) if logits else None
        return result

    def _decode_alone(self, chunk: Chunk, early: EarlyStep | None) -> Outputs:
        """Starts the next step before it waits for this one, so that a GPU never waits for the
        host. A wrong guess costs a whole step, which is why batches do without."""
        if early and early.answers(chunk):
            readback = early.readback
        else:
            ((words, shape),) = self._fit([chunk], 1)
            readback = self._bind(shape).start(words)
        guess = self._guess(chunk) if chunk.goes_on and not self._resources.target.cpu else None
        result = self._read(readback, 1, 1)
        if guess:
            guess.chunk.tokens, self._early = result.tokens.tolist(), guess
        return result

    def _guess(self, last: Chunk) -> EarlyStep | None:
        chunk = Chunk([0], last.start + 1, list(last.pages), last.group)
        (parts,) = passes([chunk], 1)
        words = self._resources.step.words(parts)
        shape = self._shape(parts, len(words))
        if shape in self._bound and self._bound[shape].ready:
            return EarlyStep(chunk, self._bind(shape).start_early(words))
        return None

    def _read(self, readback: Any, rows: int, outputs: int) -> Outputs:
        results = self._device.mapper.read(readback)
        layers, top_k = len(self._resources.routed_layers), self._resources.top_k
        routes = results[outputs : outputs + rows * layers * top_k].reshape(rows, layers, top_k)
        return Outputs(results[:outputs], routes)

    def _logits(self, shape: Shape, outputs: int) -> Floats:
        tensor = self._recorded[shape][self.subgraph.nodes[-1].op.inputs[0]]
        words = tensor.scratch.row_words
        if not outputs:
            return np.empty((0, tensor.layout.width), np.float32)
        raw = self._store.device.download(
            self._scratch[tensor.scratch].storage, 0, 4 * outputs * words
        )
        return np.frombuffer(raw, np.float32).reshape(outputs, words)[:, : tensor.layout.width]

    def _bind(self, shape: Shape) -> BoundPass:
        bound = self._bound.get(shape)
        if not (bound and bound.cycle.settled):
            self._size_scratch(self._recorded[shape])
        return self._cache.fetch(self._bound, shape, lambda: self._bind_anew(shape))

    def _bind_anew(self, shape: Shape) -> BoundPass:
        recorded, ahead = self._recorded[shape], self._settings.workers
        return BoundPass(self, self._device, recorded, self._scratch, ahead=ahead)

    def _size_scratch(self, recorded: Recorder) -> None:
        """Scratch stays as large as any pass has needed, unless weights would make way for it."""
        sizes = {}
        for scratch in recorded.words:
            if scratch not in self._scratch:
                blank = Allocation(0, scratch=True, texture=scratch.texture)
                self._scratch[scratch] = self.allocator.add(blank)
            sizes[self._scratch[scratch]] = recorded.size(scratch)
        growth = sum(max(size - allocation.size, 0) for allocation, size in sizes.items())
        tight = self._store.total_bytes + growth > self._store.limit
        for allocation, size in sizes.items():
            if allocation.size < size or (tight and allocation.size > size):
                self._store.resize(allocation, size)
