"""A model small enough to execute anywhere, which every plan cuts as it cuts the real one."""

from dataclasses import replace

from runtime.models.catalog import Model
from runtime.models.config import ModelConfig

LAYERS = 10
FFN = 72
"""So that each GPU of a rack gets a column."""
VOCABULARY = 256
"""A token for each byte."""
HEAD_SIZE = 16
CAPS = {"hidden": 64, "window": 12, "query_scalar": HEAD_SIZE}
CAPS |= {"q_rank": 24, "kv_rank": 16, "nope_size": 8, "rope_size": 4, "value_size": 8}


def miniature(model: Model, stages: int = 1) -> Model:
    """The model's first layers, made narrow, for seeded weights.

    Heads, KV heads, experts, top-k and every kind of layer stay. It is the same for all plans,
    unless a pipeline has so many `stages` that it needs more layers.
    """
    real = model.config
    every_kind = 1 + max(block.layers[0] for block in model.graph().body)
    layers = _shrunk(real.layers, max(LAYERS, every_kind, stages + 1))
    sizes = {name: min(size, CAPS[name]) for name in CAPS if (size := getattr(real, name))}
    for name in ("ffn", "expert_ffn", "shared_ffn"):
        sizes[name] = _shrunk(getattr(real, name), max(FFN, real.heads), real.heads)
    # Seeded embeddings are small. Attention would drown them, and all tokens would route alike.
    # But a tied head answers a loud token with that same token.
    loudness = 1 if real.tied else sizes["hidden"] ** 0.5
    config = real.model_copy(
        update={
            **sizes,
            **_heads(real),
            "vocabulary": _shrunk(real.vocabulary, max(VOCABULARY, real.heads), real.heads),
            "embedding_multiplier": real.embedding_multiplier * loudness,
            "layers": layers,
            "layer_types": real.layer_types[:layers],
        }
    )
    return replace(model, name=f"{model.name} (miniature)", config=config, folder=None, hub_id=None)


def _heads(real: ModelConfig) -> dict[str, object]:
    """Narrow heads, of which RoPE turns about the same share."""
    if real.head_size <= HEAD_SIZE:
        return {"given_head_size": real.head_size}

    def whole_pairs(share: float) -> float:
        return max(round(share * HEAD_SIZE / 2), 1) * 2 / HEAD_SIZE

    rotated = real.rotary_dim / real.head_size if real.rotary_dim else real.partial_rotary_factor
    local, wide = real.traits.local_rotary_factor, real.traits.global_head_size
    traits = {
        "local_rotary_factor": local and whole_pairs(local),
        "global_head_size": wide and HEAD_SIZE * (2 if wide > real.head_size else 1),
    }
    return {
        "given_head_size": HEAD_SIZE,
        "rotary_dim": None,
        "partial_rotary_factor": whole_pairs(rotated),
        "traits": real.traits.model_copy(update=traits),
    }


def _shrunk(size: int, least: int, period: int = 1) -> int:
    """The smallest stand-in for `size` that leaves its remainder by `period`, and that splits
    unevenly into fewer than `least` parts wherever `size` does."""
    uneven = [parts for parts in range(2, least) if size % parts]
    candidates = range(least + (size - least) % period, size, period)
    return next((small for small in candidates if all(small % parts for parts in uneven)), size)
