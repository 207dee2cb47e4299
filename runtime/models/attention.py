"""Attention sublayers: grouped-query, latent (dense or sparse) and linear."""

from typing import Literal

from runtime.graph.attention import (
    Attention,
    Indexer,
    LinearAttention,
    SharedAttention,
    SparseAttention,
)
from runtime.graph.ops import HeadLinear, SigmoidGate, ValueNorm
from runtime.graph.tensors import Axis, Role, Split, Stored, Value, Weight, whole
from runtime.models.builder import LAYER, Builder
from runtime.models.config import ModelConfig
from runtime.models.rope import rotation, softmax_gain

SELF_ATTN = f"{LAYER}.self_attn"


def grouped_attention(
    b: Builder,
    x: Value,
    *,
    window: int | None = None,
    qkv_bias: bool = False,
    qk_norm: Literal["head", "row"] | None = None,
    sinks: bool = False,
    gated: bool = False,
    scale: float | None = None,
    shape: ModelConfig | None = None,
    keys_as_values: bool = False,
    rotates: bool = True,
    shares_cache: bool = False,
) -> Value:
    """`shape` stands in for the model's config where kinds of layers differ in heads or RoPE."""
    c = shape or b.config
    heads = Axis(c.heads, c.head_size, Split.HEADS)
    kv_heads = Axis(c.kv_heads, c.head_size, Split.KV_HEADS)
    modules = {"q_proj": heads, "k_proj": kv_heads}
    if not keys_as_values:
        modules["v_proj"] = kv_heads
    if gated:
        modules["gate_proj"] = heads
    q, k, *rest = b.linear("qkv_proj", x, SELF_ATTN, bias=qkv_bias or c.attention_bias, **modules)
    v, *gate = (k, *rest) if keys_as_values else rest
    if c.traits.value_norm:
        v = b.apply(ValueNorm, "v_norm", kv_heads, v)
    if qk_norm:
        q = b.norm("q_norm", q, f"{SELF_ATTN}.q_norm", per_head=qk_norm == "head")
        k = b.norm("k_norm", k, f"{SELF_ATTN}.k_norm", per_head=qk_norm == "head")
    if rotates:
        rotated = min(c.rotary_dim or int(c.head_size * c.partial_rotary_factor), c.head_size)
        q, k = b.rope(rotation(c, rotated, interleaved=c.traits.interleaved_rope), q, k)
    sink = Weight(f"{SELF_ATTN}.sinks", (Axis(c.heads, 1, Split.HEADS),), Role.BIAS)
    y = b.apply(
        SharedAttention if shares_cache else Attention,
        "attention",
        heads,
        *(q, k, v),
        scale=scale or c.head_size**-0.5,
        window=window,
        sinks=sink if sinks else None,
    )
    if gated:
        y = b.apply(SigmoidGate, "output_gate", heads, y, *gate)
    return b.linear("o_proj", y, SELF_ATTN, bias=c.attention_bias, o_proj=x.axis)[0]


def latent_attention(b: Builder, x: Value) -> Value:
    """DeepSeek's MLA in its absorbed form: all heads read one shared latent for each token."""
    c = b.config
    nope, rope, value, absorbed = (
        Axis(c.heads, unit, Split.HEADS)
        for unit in (c.nope_size, c.rope_size, c.value_size, c.kv_rank)
    )
    latent = whole(c.kv_rank)

    down = _packed("kv_a_proj_with_mqa", x.axis, latent, whole(c.rope_size))
    if c.q_rank:
        q_down = _packed("q_a_proj", x.axis, whole(c.q_rank))
        q_input, kv, k_rope = b.project("qkv_a_proj", x, q_down + down)
        q_input = b.norm("q_a_norm", q_input, f"{SELF_ATTN}.q_a_layernorm", eps=1e-6)
    else:
        q_input = x
        kv, k_rope = b.project("kv_a_proj", x, down)
    q_up = _packed("q_b_proj" if c.q_rank else "q_proj", q_input.axis, nope, rope)
    q_nope, q_rope = b.project("q_b_proj", q_input, q_up)

    key_up, value_up = _packed("kv_b_proj", latent, nope, value)
    q = b.apply(HeadLinear, "absorb_k", absorbed, q_nope, matrices=(key_up,), transposed=True)
    kv = b.norm("kv_a_norm", kv, f"{SELF_ATTN}.kv_a_layernorm", eps=1e-6)
    turn = rotation(c, c.rope_size, interleaved=c.rope_interleave)
    q_rope, k_rope = b.rope(turn, q_rope, k_rope)

    inputs = (q, q_rope, kv, k_rope)
    key_size = c.nope_size + c.rope_size
    common = {"scale": key_size**-0.5 * softmax_gain(c), "parts": 2}
    if c.index_topk:
        chosen = _indexer(b, x, q_input)
        y = b.apply(
            SparseAttention, "attention", absorbed, *inputs, chosen, top_k=c.index_topk, **common
        )
    else:
        expanded = key_size + c.value_size
        y = b.apply(Attention, "attention", absorbed, *inputs, prefill_head_size=expanded, **common)
    y = b.apply(HeadLinear, "absorb_v", value, y, matrices=(value_up,))
    return b.linear("o_proj", y, SELF_ATTN, o_proj=x.axis)[0]


def _packed(module: str, inputs: Axis, *parts: Axis) -> tuple[Weight, ...]:
    """The matrices of a module whose rows hold, head by head, each of `parts` in turn."""
    pitch = sum(part.unit for part in parts)
    weights, offset = [], 0
    for part in parts:
        stored = (Stored(0, part.count * pitch, offset, pitch), Stored(1, inputs.width))
        weights.append(Weight(f"{SELF_ATTN}.{module}.weight", (part, inputs), stored=stored))
        offset += part.unit
    return tuple(weights)


def _indexer(b: Builder, x: Value, q_latent: Value) -> Value:
    """Every rank runs the whole indexer, as engines do."""
    c = b.config
    prefix = f"{SELF_ATTN}.indexer"
    (q,) = b.linear("index_q", q_latent, prefix, wq_b=Axis(c.index_heads, c.index_size))
    k, mix = b.linear(
        "index_k", x, prefix, wk=whole(c.index_size), weights_proj=whole(c.index_heads)
    )
    k = b.norm("index_k_norm", k, f"{prefix}.k_norm")
    return b.apply(Indexer, "indexer", whole(c.index_topk), q, k, mix)


def linear_attention(b: Builder, x: Value) -> Value:
    """Qwen3.5's gated delta network."""
    c = b.config
    prefix = f"{LAYER}.linear_attn"
    keys = Axis(c.linear_key_heads, c.linear_key_size, Split.KV_HEADS)
    values = Axis(c.linear_value_heads, c.linear_value_size, Split.HEADS)
    scalars = Axis(c.linear_value_heads, 1, Split.HEADS)
    qkv = tuple(Weight(f"{prefix}.in_proj_qkv.weight", (a, x.axis)) for a in (keys, keys, values))
    gate = Weight(f"{prefix}.in_proj_z.weight", (values, x.axis))
    inputs = b.project("in_proj_qkvz", x, (*qkv, gate))
    inputs += b.linear("in_proj_ab", x, prefix, in_proj_a=scalars, in_proj_b=scalars)
    convolutions = tuple(
        Weight(f"{prefix}.conv1d.weight", (axis, whole(c.linear_kernel)), Role.GAIN)
        for axis in (keys, keys, values)
    )
    y = b.apply(LinearAttention, "linear_attention", values, *inputs, convolutions=convolutions)
    y = b.norm("linear_norm", y, f"{prefix}.norm", per_head=True)
    return b.linear("out_proj", y, prefix, out_proj=x.axis)[0]
