"""What a provider needs from wherever the weights are."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from runtime.graph.tensors import Weight

ALL = slice(None)


class WeightSource(Protocol):
    def dtype(self, weight: Weight, layer: int) -> np.dtype[Any]:
        """The host dtype: bfloat16, float16 or float32."""

    def read(self, weight: Weight, layer: int, rank: int, rows: slice = ALL) -> NDArray[Any]:
        """The rank's slice, with a dimension for each of the weight's axes. Of matrices, only
        those `rows` of the slice."""
