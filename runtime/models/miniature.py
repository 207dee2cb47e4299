"""A model small enough to execute anywhere, which every plan cuts as it cuts the real one."""

from dataclasses import replace

from runtime.models.catalog import Model

LAYERS = 10
FFN = 72
"""So that each GPU of a rack gets a column."""
VOCABULARY = 256
"""A token for each byte."""
WINDOW = 12
CAPS = {"hidden": 64, "q_rank": 48, "kv_rank": 32, "nope_size": 16, "rope_size": 8}
CAPS |= {"value_size": 24, "window": WINDOW}
HEAD_SIZE = 16


def miniature(model: Model, stages: int = 1) -> Model:
    """The model's first layers, made narrow, for seeded weights.

    Heads, KV heads, experts, top-k and every kind of layer stay. It is the same for all plans,
    unless a pipeline has so many `stages` that it needs more layers.
    """
    real = model.config
    every_kind = 1 + max(block.layers[0] for block in model.graph().body)
    layers = _shrunk(real.layers, max(LAYERS, every_kind, stages + 1))
    head_size = min(real.head_size, HEAD_SIZE)
    rotated = real.rotary_dim or real.head_size * real.partial_rotary_factor

    sizes = {name: min(size, CAPS[name]) for name in CAPS if (size := getattr(real, name))}
    for name in ("ffn", "expert_ffn", "shared_ffn"):
        sizes[name] = _shrunk(getattr(real, name), max(FFN, real.heads), real.heads)
    config = real.model_copy(
        update={
            **sizes,
            "vocabulary": _shrunk(real.vocabulary, max(VOCABULARY, real.heads), real.heads),
            "given_head_size": head_size,
            "rotary_dim": 2 * max(int(rotated * head_size / real.head_size) // 2, 1),
            "layers": layers,
            "layer_types": real.layer_types[:layers],
        }
    )
    return replace(model, name=f"{model.name} (miniature)", config=config, folder=None, hub_id=None)


def _shrunk(size: int, least: int, period: int = 1) -> int:
    """The smallest stand-in for `size` that leaves its remainder by `period`, and that splits
    unevenly into fewer than `least` parts wherever `size` does."""
    uneven = [parts for parts in range(2, least) if size % parts]
    candidates = range(least + (size - least) % period, size, period)
    return next((small for small in candidates if all(small % parts for parts in uneven)), size)
