"""Rotary frequencies, with Llama 3's, YaRN's and linear scaling."""

import math

import numpy as np

from runtime.graph.attention import Rotation
from runtime.models.config import ModelConfig, RopeScaling
from topologies.errors import SuperchipError


def rotation(config: ModelConfig, size: int, *, interleaved: bool = False) -> Rotation:
    """The rotation of `size` elements of a head."""
    if size < 2 or size % 2:
        raise SuperchipError(f"RoPE turns pairs, so it cannot cover {size} elements of a head.")
    scaling = config.rope_scaling or RopeScaling()
    original_length = scaling.original_length or config.max_length
    pairs = np.arange(size // 2)
    frequencies = config.rope_theta ** (-2 * pairs / size)

    # Each frequency is a blend of itself and itself slowed by the factor.
    slowed = np.ones(len(pairs)) if scaling.kind == "linear" else np.zeros(len(pairs))
    magnitude = 1.0
    if scaling.kind == "llama3":
        turns = original_length * frequencies / math.tau
        slowed = np.interp(turns, (scaling.low_freq_factor, scaling.high_freq_factor), (1, 0))
    elif scaling.kind == "yarn":
        low, high = (
            size / 2 * math.log(original_length / (turns * math.tau), config.rope_theta)
            for turns in (scaling.beta_fast, scaling.beta_slow)
        )
        if scaling.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        slowed = np.clip((pairs - low) / (high - low or 1e-3), 0, 1)
        magnitude = _yarn_gain(scaling, 1)
        if scaling.mscale and scaling.mscale_all_dim:
            magnitude = _yarn_gain(scaling, scaling.mscale) / softmax_gain(config) ** 0.5
        magnitude = scaling.attention_factor or magnitude
    frequencies *= 1 - slowed + slowed / scaling.factor
    return Rotation(tuple(frequencies.tolist()), magnitude, interleaved)


def softmax_gain(config: ModelConfig) -> float:
    """The part of YaRN's correction that latent attention puts into its softmax scale."""
    scaling = config.rope_scaling
    if scaling is None or scaling.kind == "default":
        return 1.0
    return _yarn_gain(scaling, scaling.mscale_all_dim) ** 2


def _yarn_gain(scaling: RopeScaling, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(scaling.factor, 1))
