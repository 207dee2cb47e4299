"""Dealing out the batch of an array graph, where that provably leaves its result as it is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parallelism.sharding import even_spans
from runtime.graph.arrays.base import Array, ArrayOp
from runtime.graph.arrays.graph import ArrayGraph
from runtime.graph.arrays.ops import Reshape
from runtime.providers.contract import Provider


class MixesSamplesError(Exception):
    pass


@dataclass(frozen=True)
class BatchSplit:
    graph: ArrayGraph
    samples: tuple[int, ...]
    """On each GPU that has any."""
    axes: dict[str, int]
    """For each array that is dealt out, the axis along which the samples lie in equal runs."""
    obstacle: str | None = None
    """Why one GPU has it all."""

    def shard(self, samples: int) -> ArrayGraph:
        """The graph for that many samples."""

        def cut(arrays: Sequence[Array]) -> tuple[Array, ...]:
            return tuple(self._cut(a, samples) if a.name in self.axes else a for a in arrays)

        def cut_op(op: ArrayOp) -> ArrayOp:
            op = replace(op, inputs=cut(op.inputs), outputs=cut(op.outputs))
            if isinstance(op, Reshape):
                return replace(op, to=op.outputs[0].shape, allowzero=True)
            return op

        graph = self.graph
        return ArrayGraph(tuple(map(cut_op, graph.ops)), cut(graph.inputs), cut(graph.outputs))

    def execute(self, provider: Provider, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """GPU after GPU. Those with as many samples share a kernel, and the weights in it."""
        shards = {samples: self.shard(samples) for samples in set(self.samples)}
        results, loaded = [], None
        for first, stop in pairwise(accumulate(self.samples, initial=0)):
            kernel = provider.compile_subgraph(shards[stop - first])
            if loaded and loaded is not kernel:
                loaded.release()
            for index, (array, values) in enumerate(zip(self.graph.inputs, inputs, strict=True)):
                if array.name in self.axes:
                    kernel.write(index, values[first:stop])
                elif kernel is not loaded:
                    kernel.write(index, values)
            kernel.run()
            results.append([kernel.read(index) for index in range(len(self.graph.outputs))])
            loaded = kernel
        return [
            np.concatenate(parts, self.axes[array.name]) if array.name in self.axes else parts[0]
            for array, parts in zip(self.graph.outputs, zip(*results, strict=True), strict=True)
        ]

    def _cut(self, array: Array, samples: int) -> Array:
        shape = list(array.shape)
        shape[self.axes[array.name]] = shape[self.axes[array.name]] // sum(self.samples) * samples
        return Array.of(array.name, shape, array.element)


def split_batch(graph: ArrayGraph, given: Sequence[str], gpus: int) -> BatchSplit:
    """The batch is the first axis of the first of the `given` inputs. Others that are as long are
    dealt out with it or, failing that, taken for weights."""
    arrays = [array for array in graph.inputs if array.name in given and array.shape]
    batch = arrays[0].shape[0] if arrays else 1
    if min(batch, gpus) < 2:
        return BatchSplit(graph, (batch,), {})
    samples = tuple(map(len, even_spans(batch, min(gpus, batch))))
    obstacles = []
    for dealt in ([a for a in arrays if a.shape[0] == batch], arrays[:1]):
        axes = {array.name: 0 for array in dealt}
        try:
            for op in graph.ops:
                if any(x.name in axes for x in op.inputs):
                    axes[op.outputs[0].name] = _follow(op, axes, batch)
        except MixesSamplesError as error:
            obstacles.append(str(error))
        else:
            return BatchSplit(graph, samples, axes)
    return BatchSplit(graph, (batch,), {}, obstacles[0])


def _follow(op: ArrayOp, axes: dict[str, int], batch: int) -> int:
    """The axis of the op's output along which the samples lie."""
    mapped = list(zip(op.inputs, op.axis_maps(), strict=True))
    axis, *others = {to[axes[x.name]] for x, to in mapped if x.name in axes}
    if (
        axis is None
        or others
        or op.outputs[0].shape[axis] % batch
        or any(
            x.shape[to.index(axis)] != 1 for x, to in mapped if x.name not in axes and axis in to
        )
    ):
        raise MixesSamplesError(f"{type(op).__name__} {op.name!r} works across the batch")
    return axis
