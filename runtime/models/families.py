"""The model families: each a short function from its config to a graph."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from runtime.graph.graph import Graph
from runtime.models import feedforward as ffn
from runtime.models.attention import grouped_attention, latent_attention, linear_attention
from runtime.models.builder import Sublayer, decoder, uniform_decoder
from runtime.models.config import ModelConfig, Traits
from runtime.models.described import described


def llama(c: ModelConfig) -> Graph:
    return uniform_decoder(c, grouped_attention, ffn.dense_ffn)


def mistral(c: ModelConfig) -> Graph:
    return uniform_decoder(c, partial(grouped_attention, window=c.window), ffn.dense_ffn)


def mixtral(c: ModelConfig) -> Graph:
    return uniform_decoder(c, partial(grouped_attention, window=c.window), ffn.mixtral_moe)


def qwen(c: ModelConfig, **attention: Any) -> Graph:
    def window_of(layer: int) -> int | None:
        sliding = c.use_sliding_window and _slides(c, layer, layer >= c.max_window_layers)
        return c.window if sliding else None

    def sublayers(window: int | None) -> tuple[Sublayer, Sublayer]:
        return partial(grouped_attention, window=window, **attention), ffn.dense_ffn

    return decoder(c, window_of, sublayers)


def qwen3_moe(c: ModelConfig) -> Graph:
    window = c.window if c.use_sliding_window else None
    attention = partial(grouped_attention, window=window, qk_norm="head")
    return decoder(
        c,
        lambda layer: layer not in c.mlp_only_layers and (layer + 1) % c.decoder_sparse_step == 0,
        lambda routed: (attention, ffn.qwen_moe if routed else ffn.dense_ffn),
    )


def qwen3_5(c: ModelConfig) -> Graph:
    def is_linear(layer: int) -> bool:
        if c.layer_types:
            return c.layer_types[layer] == "linear_attention"
        return (layer + 1) % c.full_attention_interval != 0

    full = partial(grouped_attention, qk_norm="head", gated=True)
    feedforward = ffn.qwen_moe if c.experts else ffn.dense_ffn
    return decoder(c, is_linear, lambda linear: (linear_attention if linear else full, feedforward))


def granite(c: ModelConfig) -> Graph:
    attention = partial(grouped_attention, scale=c.attention_multiplier)
    return uniform_decoder(c, attention, ffn.granite_moe if c.experts else ffn.dense_ffn)


def deepseek(c: ModelConfig) -> Graph:
    return decoder(
        c,
        lambda layer: layer >= c.dense_layers,
        lambda routed: (latent_attention, ffn.deepseek_moe if routed else ffn.dense_ffn),
    )


def gpt_oss(c: ModelConfig) -> Graph:
    return decoder(
        c,
        lambda layer: c.window if _slides(c, layer, layer % 2 == 0) else None,
        lambda window: (partial(grouped_attention, window=window, sinks=True), ffn.gpt_oss_moe),
    )


def minimax(c: ModelConfig) -> Graph:
    return uniform_decoder(c, partial(grouped_attention, qk_norm="row"), ffn.minimax_moe)


def gemma3(c: ModelConfig) -> Graph:
    kinds = c.layer_types or tuple(
        "sliding_attention" if (layer + 1) % c.window_period else "full_attention"
        for layer in range(c.layers)
    )
    traits = Traits(qk_norm=True, sandwich_norms=True, gain_shift=1.0)
    implied = {"layer_types": kinds, "traits": traits, "embedding_multiplier": c.hidden**0.5}
    return described(c.model_copy(update=implied))


def _slides(c: ModelConfig, layer: int, otherwise: bool) -> bool:
    return c.layer_types[layer] == "sliding_attention" if c.layer_types else otherwise


@dataclass(frozen=True)
class Family:
    build: Callable[[ModelConfig], Graph]
    defaults: dict[str, Any] = field(default_factory=dict)
    """What transformers assumes for this family when the file leaves a field out."""


_DEEPSEEK = Family(deepseek, {"norm_topk_prob": True})
_QWEN3_5 = Family(qwen3_5, {"partial_rotary_factor": 0.25})
_GEMMA3 = Family(
    gemma3,
    {"num_hidden_layers": 26, "hidden_size": 2304, "intermediate_size": 9216}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "tie_word_embeddings": True}
    | {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256}
    | {"sliding_window": 4096, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
)

FAMILIES = {
    "llama": Family(llama),
    "mistral": Family(mistral, {"sliding_window": 4096}),
    "mixtral": Family(mixtral, {"rope_theta": 1e6, "rms_norm_eps": 1e-5}),
    "qwen2": Family(partial(qwen, qkv_bias=True), {"sliding_window": 4096}),
    "qwen3": Family(partial(qwen, qk_norm="head"), {"sliding_window": 4096, "head_dim": 128}),
    "qwen3_moe": Family(qwen3_moe, {"sliding_window": 4096}),
    "qwen3_next": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "granite": Family(granite),
    "granitemoe": Family(granite),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "glm_moe_dsa": _DEEPSEEK,
    "gpt_oss": Family(
        gpt_oss,
        {"sliding_window": 128, "attention_bias": True, "rope_theta": 150e3, "rms_norm_eps": 1e-5},
    ),
    "minimax_m2": Family(minimax, {"rope_theta": 5e6, "head_dim": 128}),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "doppler": Family(described),
}
