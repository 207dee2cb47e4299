"""Runs an array graph op by op, on arrays in the store."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph.arrays.base import Array, ArrayOp
from runtime.graph.arrays.graph import ArrayGraph
from runtime.graph.arrays.ops import Gemm, MatMul, Reshape
from runtime.providers.arrays import ArrayKernel
from runtime.store.allocation import Allocation, Tier
from runtime.store.cycle import Cycle
from runtime.store.store import Store

Arrays = Sequence[NDArray[Any]]
Compute = Callable[[ArrayOp, Arrays], Arrays]

WORTH_A_THREAD = 2**17
"""Elements of a result."""


class Workers:
    """Threads that take slices of an op along its first axis. NumPy lets go of the interpreter's
    lock while it works, and BLAS has threads of its own for plain products."""

    def __init__(self) -> None:
        self.count = 1
        self._pool: ThreadPoolExecutor | None = None

    def resize(self, count: int) -> None:
        if self._pool:
            self._pool.shutdown()
        self.count, self._pool = count, ThreadPoolExecutor(count) if count > 1 else None

    def fill(self, op: ArrayOp, compute: Compute, inputs: Arrays, outputs: Arrays) -> None:
        y = op.outputs[0]
        pieces = min(self.count, y.size // WORTH_A_THREAD, *y.shape[:1])
        maps = op.axis_maps() if pieces > 1 and not isinstance(op, MatMul | Gemm) else ()
        cut = [bool(to) and to[0] == 0 and len(x) > 1 for x, to in zip(inputs, maps, strict=False)]
        if not (self._pool and any(cut)):
            for target, values in zip(outputs, compute(op, inputs), strict=True):
                target[...] = values
            return

        def fill_piece(piece: int) -> None:
            rows = slice(*(y.shape[0] * edge // pieces for edge in (piece, piece + 1)))
            own = [x[rows] if sliced else x for x, sliced in zip(inputs, cut, strict=True)]
            target = outputs[0][rows]
            *given, made = (Array.of("", x.shape, x.dtype) for x in (*own, target))
            (target[...],) = compute(replace(op, inputs=tuple(given), outputs=(made,)), own)

        list(self._pool.map(fill_piece, range(pieces)))


class NumpyArrayKernel(ArrayKernel):
    def __init__(self, graph: ArrayGraph, store: Store, compute: Compute, workers: Workers) -> None:
        super().__init__(graph, store)
        self._compute, self._workers = compute, workers
        buffers = {
            home: self.allocator.add(Allocation(home.nbytes))
            for home in dict.fromkeys(graph.homes.values())
        }
        self._buffers = {name: buffers[home] for name, home in graph.homes.items()}
        self._ops = [op for op in graph.ops if not isinstance(op, Reshape)]
        steps = [[self._buffers[a.name] for a in op.inputs + op.outputs] for op in self._ops]
        self._cycle = Cycle(store, steps)

    def _write(self, index: int, values: NDArray[Any]) -> None:
        self._view(self.graph.inputs[index])[...] = values

    def _run(self, times: int) -> None:
        def work(steps: range) -> None:
            for op in self._ops[steps.start : steps.stop]:
                inputs, outputs = (list(map(self._view, side)) for side in (op.inputs, op.outputs))
                self._workers.fill(op, self._compute, inputs, outputs)

        for _ in range(times):
            self._cycle.turn(work)

    def _read(self, index: int) -> NDArray[Any]:
        return self._view(self.graph.outputs[index]).copy()

    def _view(self, array: Array) -> NDArray[Any]:
        buffer = self._buffers[array.name]
        self.allocator.store.promote(buffer, Tier.RAM)
        assert buffer.host is not None
        return np.reshape(buffer.host.view(array.element), array.shape)
