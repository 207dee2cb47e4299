"""Weights on the device. Ranks that hold the same slice share it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph.tensors import Axis, Weight
from runtime.providers.accounting import Allocator
from runtime.providers.base import Node
from runtime.providers.webgpu.device import Target
from runtime.providers.webgpu.layout import ALIGNMENT, padded
from runtime.providers.webgpu.memory import TEXTURE_ROW_BYTES
from runtime.store.allocation import Allocation, Bytes, as_bytes
from runtime.weights.source import WeightSource
from topologies.units import round_up


@dataclass(frozen=True)
class Window:
    """Some output rows of a stack of matrices, small enough to bind and move.

    The buffer is [copy, expert, half, row, input]. A gated stack has two halves: gate and up.
    """

    first: int
    rows: int
    halves: int
    experts: int
    copies: int
    inputs: int
    dtype: str


class DeviceWeights:
    """Gives each weight a place in the store, which reads it whenever it has to."""

    def __init__(
        self, allocator: Allocator, source: WeightSource, target: Target, window_bytes: int
    ) -> None:
        self._window_bytes = window_bytes
        self._allocator = allocator
        self._source = source
        self._target, self._textures = target, target.cpu
        self._stacks: dict[Hashable, list[tuple[Window, Allocation]]] = {}
        self._arrays: dict[Hashable, Allocation] = {}

    def matrices(
        self, node: Node, weights: tuple[Weight, ...], *, gated: bool = False
    ) -> list[tuple[Window, Allocation]]:
        """The matrices one below the other, each padded; or, if gated, as the two halves."""
        key = (weights, node.layer, gated)
        if key not in self._stacks:
            self._stacks[key] = self._cut(node, weights, gated)
        return self._stacks[key]

    def array(self, node: Node, weight: Weight) -> Allocation:
        """A small weight in f32: [copy, ..., last axis padded]."""
        key = (weight, node.layer)
        if key not in self._arrays:
            load = partial(self._widened, node, weight, weight.shards)
            self._keep(key, node, weight.shards * prod(_padded_shape(weight)), load)
        return self._arrays[key]

    def biases(self, node: Node, weights: tuple[Weight, ...], summed: Axis) -> Allocation:
        """[copy, expert, the biases padded and end to end]. Only the first shard of the axis that
        the product sums over keeps its bias, so that the bias is added once."""
        key = (weights, node.layer)
        if key not in self._arrays:
            copies = max(summed.shards, *(weight.shards for weight in weights))

            def load() -> NDArray[np.float32]:
                joined = np.concatenate([self._widened(node, w, copies) for w in weights], axis=-1)
                joined[[summed.span(rank).start > 0 for rank in range(copies)]] = 0
                return joined

            self._keep(key, node, copies * sum(prod(_padded_shape(w)) for w in weights), load)
        return self._arrays[key]

    def spans(self, node: Node, axis: Axis) -> Allocation:
        """Each rank's first item and number of items."""
        if axis not in self._arrays:
            spans = (axis.span(rank) for rank in range(axis.shards))
            pairs = np.array([(span.start, len(span)) for span in spans], np.uint32)
            self._keep(axis, node, pairs.size, pairs.copy)
        return self._arrays[axis]

    def number(self, node: Node, value: int) -> Allocation:
        """For what differs by layer in a shader that all layers share."""
        if value not in self._arrays:
            self._keep(value, node, 1, lambda: np.array([value], np.uint32))
        return self._arrays[value]

    def _widened(self, node: Node, weight: Weight, copies: int) -> NDArray[np.float32]:
        stacked = np.zeros((copies, *_padded_shape(weight)), np.float32)
        for rank in range(copies):
            shard = self._source.read(weight, node.layer, rank)
            stacked[rank][tuple(map(slice, shard.shape))] = shard
        return stacked

    def _keep(
        self, key: Hashable, node: Node, words: int, load: Callable[[], NDArray[Any]]
    ) -> None:
        self._arrays[key] = self._allocate(node, 4 * words, lambda: as_bytes(load()))

    def _allocate(
        self, node: Node, size: int, load: Callable[[], Bytes], *, texture: bool = False
    ) -> Allocation:
        self._target.check_binding(repr(node.op.name), size)
        return self._allocator.add(Allocation(size, node.stage, load, texture=texture))

    def _cut(
        self, node: Node, weights: Sequence[Weight], gated: bool
    ) -> list[tuple[Window, Allocation]]:
        dtypes = {self._source.dtype(weight, node.layer) for weight in weights}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
        *stack, _, inputs = weights[0].axes
        experts, halves = stack[0].most if stack else 1, 2 if gated else 1
        copies = max(weight.shards for weight in weights)
        height = sum(map(_height, weights)) // halves
        columns = padded(inputs.width)
        group_bytes = copies * experts * halves * columns * dtype.itemsize
        most = max(self._window_bytes // group_bytes // ALIGNMENT, 1) * ALIGNMENT

        windows = []
        for first in range(0, height, most):
            rows = min(most, height - first)
            window = Window(first, rows, halves, experts, copies, columns, dtype.name)
            size = round_up(rows * group_bytes, TEXTURE_ROW_BYTES if self._textures else 4)
            load = partial(self._read, node, weights, window, size)
            windows.append((window, self._allocate(node, size, load, texture=self._textures)))
        return windows

    def _read(self, node: Node, weights: Sequence[Weight], window: Window, size: int) -> Bytes:
        data = np.zeros(size, np.uint8)
        shape = (window.copies, window.experts, window.halves, window.rows, window.inputs)
        stack: NDArray[Any] = np.ndarray(shape, window.dtype, data.data)
        *tops, bottom = accumulate(map(_height, weights), initial=0)
        for weight, top in zip(weights, tops, strict=True):
            half, top = divmod(top, bottom // window.halves)
            start = max(window.first, top)
            stop = min(window.first + window.rows, top + _height(weight))
            for rank in range(window.copies) if start < stop else ():
                part = self._source.read(weight, node.layer, rank, slice(start - top, stop - top))
                part = part if part.ndim == 3 else part[None]
                place = stack[rank, :, half, start - window.first :]
                place[tuple(map(slice, part.shape))] = part
        return data


def _height(matrix: Weight) -> int:
    return padded(matrix.axes[-2].width)


def _padded_shape(weight: Weight) -> tuple[int, ...]:
    *outer, inner = (axis.width for axis in weight.axes)
    return *outer, padded(inner)
