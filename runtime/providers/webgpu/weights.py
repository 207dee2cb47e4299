"""Weights on the device. Ranks that hold the same slice share it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph.tensors import Axis, Weight
from runtime.providers.base import Allocation, Allocator, Node
from runtime.providers.webgpu.device import TEXTURE_ROW_BYTES, Device, Target
from runtime.providers.webgpu.layout import ALIGNMENT, padded
from runtime.weights.source import WeightSource
from topologies.errors import SuperchipError
from topologies.units import format_bytes, round_up


@dataclass(frozen=True)
class Window:
    """Some output rows of a stack of matrices, small enough for one binding.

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
    """Uploads each weight when it is first asked for."""

    def __init__(self, device: Device, allocator: Allocator, source: WeightSource, target: Target):
        self._device = device
        self._allocator = allocator
        self._source = source
        self._limit, self._textures = target.binding_bytes, target.cpu
        self._stacks: dict[Hashable, list[tuple[Window, Allocation]]] = {}
        self._arrays: dict[Hashable, Allocation] = {}

    def matrices(
        self, node: Node, weights: tuple[Weight, ...], *, gated: bool = False
    ) -> list[tuple[Window, Allocation]]:
        """The matrices one below the other, each padded; or, if gated, as the two halves."""
        key = (weights, node.layer, gated)
        if key not in self._stacks:
            self._stacks[key] = self._upload_stack(node, weights, gated)
        return self._stacks[key]

    def array(self, node: Node, weight: Weight) -> Allocation:
        """A small weight in f32: [copy, ..., last axis padded]."""
        key = (weight, node.layer)
        if key not in self._arrays:
            self._keep(key, node, self._widened(node, weight, weight.shards))
        return self._arrays[key]

    def biases(self, node: Node, weights: tuple[Weight, ...], summed: Axis) -> Allocation:
        """[copy, expert, the biases padded and end to end]. Only the first shard of the axis that
        the product sums over keeps its bias, so that the bias is added once."""
        key = (weights, node.layer)
        if key not in self._arrays:
            copies = max(summed.shards, *(weight.shards for weight in weights))
            joined = np.concatenate([self._widened(node, w, copies) for w in weights], axis=-1)
            joined[[summed.span(rank).start > 0 for rank in range(copies)]] = 0
            self._keep(key, node, joined)
        return self._arrays[key]

    def spans(self, node: Node, axis: Axis) -> Allocation:
        """Each rank's first item and number of items."""
        if axis not in self._arrays:
            spans = (axis.span(rank) for rank in range(axis.shards))
            self._keep(axis, node, np.array([(s.start, len(s)) for s in spans], np.uint32))
        return self._arrays[axis]

    def number(self, node: Node, value: int) -> Allocation:
        """For what differs by layer in a shader that all layers share."""
        if value not in self._arrays:
            self._keep(value, node, np.array([value], np.uint32))
        return self._arrays[value]

    def _widened(self, node: Node, weight: Weight, copies: int) -> NDArray[np.float32]:
        *outer, inner = (axis.width for axis in weight.axes)
        stacked = np.zeros((copies, *outer, padded(inner)), np.float32)
        for rank in range(copies):
            shard = self._source.read(weight, node.layer, rank)
            stacked[rank][tuple(map(slice, shard.shape))] = shard
        return stacked

    def _keep(self, key: Hashable, node: Node, data: NDArray[Any]) -> None:
        self._arrays[key] = self._allocate(node, data.nbytes)
        self._device.upload(self._arrays[key].storage, 0, data)

    def _allocate(self, node: Node, size: int, multiple: int = 4) -> Allocation:
        if size > self._limit:
            raise SuperchipError(
                f"{node.op.name} needs {format_bytes(size)} in one binding, and this adapter stops "
                f"at {format_bytes(self._limit)}. Use --provider numpy."
            )
        size = round_up(size, multiple)
        return self._allocator.adopt(self._device.buffer(size), size, node.stage)

    def _upload_stack(
        self, node: Node, weights: Sequence[Weight], gated: bool
    ) -> list[tuple[Window, Allocation]]:
        dtypes = {self._source.dtype(weight, node.layer) for weight in weights}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
        *stack, _, inputs = weights[0].axes
        experts, halves = stack[0].most if stack else 1, 2 if gated else 1
        copies = max(weight.shards for weight in weights)
        heights = [padded(weight.axes[-2].width) for weight in weights]
        height = sum(heights) // halves
        columns = padded(inputs.width)
        row_bytes = columns * dtype.itemsize
        group_bytes = copies * experts * halves * row_bytes
        most = max(self._limit // group_bytes // ALIGNMENT, 1) * ALIGNMENT

        windows = []
        multiple = TEXTURE_ROW_BYTES if self._textures else 4
        for first in range(0, height, most):
            rows = min(most, height - first)
            window = Window(first, rows, halves, experts, copies, columns, dtype.name)
            windows.append((window, self._allocate(node, rows * group_bytes, multiple)))

        for weight, top in zip(weights, accumulate(heights, initial=0), strict=False):
            half, top = divmod(top, height)
            for rank in range(copies):
                shard = self._source.read(weight, node.layer, rank).astype(dtype, copy=False)
                if shard.shape[-1] < columns:
                    margin = [(0, 0)] * (shard.ndim - 1) + [(0, columns - shard.shape[-1])]
                    shard = np.pad(shard, margin)
                for expert, matrix in enumerate(shard if stack else [shard]):
                    index = (rank * experts + expert) * halves + half
                    for window, allocation in windows:
                        start = max(window.first, top)
                        stop = min(window.first + window.rows, top + len(matrix))
                        if start < stop:
                            offset = (index * window.rows + start - window.first) * row_bytes
                            part = matrix[start - top : stop - top]
                            self._device.upload(allocation.storage, offset, part)
        for _, allocation in windows if self._textures else ():
            allocation.storage = self._device.into_texture(allocation.storage)
            allocation.texture = True
        return windows
