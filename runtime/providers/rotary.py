"""Rotary angles are computed on the host: a GPU's sine is inexact for large arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph.attention import Rotation
from runtime.providers.base import Floats


def cos_sin(rotation: Rotation, positions: Sequence[int] | NDArray[Any]) -> tuple[Floats, Floats]:
    """Each [positions, pairs]. The angle is rounded to f32, as in the models' training."""
    angles = np.asarray(positions, np.float32)[:, None] * np.array(rotation.frequencies, np.float32)
    magnitude = np.float32(rotation.magnitude)
    return np.cos(angles) * magnitude, np.sin(angles) * magnitude
