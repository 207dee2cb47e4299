"""Seeded random weights that do not depend on how they are sliced."""

import math
import zlib
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from runtime.graph.tensors import Role, Weight
from runtime.weights.source import ALL

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
POOL = 1_048_573
STRIDE = 648_061
"""Near POOL over the golden ratio, which keeps rows' windows apart. POOL is prime."""


class SeededWeights:
    """Each row of a weight is a window into one pool of normal numbers.

    So billions of parameters appear at the speed of a memory copy, any slice can be had alone,
    and no two rows of a matrix are equal.
    """

    def __init__(self, seed: int) -> None:
        self._normal = np.random.default_rng(seed).standard_normal(POOL, np.float32)
        self._pools: dict[tuple[float, float, int], NDArray[Any]] = {}

    def dtype(self, weight: Weight, layer: int) -> np.dtype[Any]:
        return BFLOAT16

    def read(self, weight: Weight, layer: int, rank: int, rows: slice = ALL) -> NDArray[Any]:
        *outer, inner = weight.axes
        offsets = "/".join(str(place.offset) for place in weight.stored)
        numbers = np.zeros((), np.int64)
        for axis in outer:
            own = axis.span(rank).start * axis.unit + np.arange(axis.size(rank))
            numbers = numbers[..., None] * axis.count * axis.unit + own
        if outer:
            numbers = numbers[..., rows]
        first = zlib.crc32(f"{weight.name}/{layer}/{offsets}".encode())
        starts = (first + numbers % POOL * STRIDE) % POOL + inner.span(rank).start * inner.unit
        pool = self._pool(weight.role, inner.count * inner.unit)
        return np.array(sliding_window_view(pool, inner.size(rank))[starts], copy=None)

    def _pool(self, role: Role, length: int) -> NDArray[Any]:
        """Scaled so that activations keep their size from layer to layer."""
        mean, deviation = {Role.GAIN: (1.0, 0.1), Role.BIAS: (0.0, 0.1)}.get(
            role, (0.0, 2.0 ** -round(math.log2(length) / 2))
        )
        key = (mean, deviation, POOL + max(length, POOL // 16))
        if key not in self._pools:
            values = (mean + deviation * self._normal).astype(BFLOAT16)
            self._pools[key] = np.resize(values, key[2])
        return self._pools[key]
