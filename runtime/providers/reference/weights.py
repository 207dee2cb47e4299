"""Weights in RAM, widened on loading: NumPy has no fast product for 16-bit floats."""

from itertools import accumulate

import numpy as np

from runtime.graph.tensors import Weight
from runtime.providers.accounting import Allocator
from runtime.providers.base import Floats, Node
from runtime.store.allocation import Allocation, Bytes
from runtime.weights.source import WeightSource


class HostWeight:
    """The ranks' different slices, end to end in one allocation."""

    def __init__(self, allocator: Allocator, source: WeightSource, weight: Weight, node: Node):
        self._source, self._weight, self._layer = source, weight, node.layer
        ranks = range(weight.shards)
        self._shapes = [[axis.size(rank) for axis in weight.axes] for rank in ranks]
        *self._offsets, size = accumulate((4 * weight.elements(r) for r in ranks), initial=0)
        self.allocation = allocator.add(Allocation(size, node.stage, self._load))

    def shard(self, rank: int) -> Floats:
        """While the allocation is in RAM."""
        assert self.allocation.host is not None
        return self._view(self.allocation.host, rank % len(self._shapes))

    def _view(self, data: Bytes, rank: int) -> Floats:
        return np.ndarray(self._shapes[rank], np.float32, data.data, self._offsets[rank])

    def _load(self) -> Bytes:
        data = np.empty(self.allocation.size, np.uint8)
        for rank in range(len(self._shapes)):
            self._view(data, rank)[...] = self._source.read(self._weight, self._layer, rank)
        return data
