"""The decoder that a config's traits and layer types describe: Gemma's, or a Doppler manifest's."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from runtime.graph.graph import Block, Graph
from runtime.graph.ops import Activation, Add, Lookup
from runtime.graph.tensors import Axis, Role, Split, Value, Weight, whole
from runtime.models.attention import grouped_attention, linear_attention
from runtime.models.builder import LAYER, Builder, Sublayer, decoder
from runtime.models.config import LayerType, ModelConfig
from runtime.models.feedforward import dense_ffn, gating, mixtral_moe


class _Kind(NamedTuple):
    attention: LayerType
    rotates: bool
    shares_cache: bool


def described(c: ModelConfig) -> Graph:
    traits = c.traits

    def kind_of(layer: int) -> _Kind:
        return _Kind(
            c.layer_types[layer] if c.layer_types else "full_attention",
            rotates=layer not in traits.unrotated_layers,
            shares_cache=layer >= c.layers - traits.shared_cache_layers,
        )

    def sublayers(kind: _Kind) -> tuple[Sublayer, Sublayer]:
        width = c.ffn * (2 if kind.shares_cache and traits.double_ffn else 1)
        return _attention(c, kind), partial(_feedforward, width=width)

    graph = decoder(c, kind_of, sublayers)
    return _with_layer_inputs(c, graph) if traits.layer_input_size else graph


def _attention(c: ModelConfig, kind: _Kind) -> Sublayer:
    if kind.attention == "linear_attention":
        return linear_attention
    traits, local = c.traits, kind.attention == "sliding_attention"
    own: dict[str, object] = {}
    if not local:
        own["given_head_size"] = traits.global_head_size or c.head_size
        own["given_kv_heads"] = traits.global_kv_heads or c.kv_heads
    elif c.local_rope_theta:
        own = {"rope_theta": c.local_rope_theta, "rope_scaling": c.local_rope_scaling}
        own |= {"rotary_dim": None, "partial_rotary_factor": traits.local_rotary_factor or 1.0}
    return partial(
        grouped_attention,
        window=c.window if local else None,
        qk_norm="head" if traits.qk_norm else None,
        gated=traits.output_gate,
        scale=c.query_scalar**-0.5 if c.query_scalar else None,
        shape=c.model_copy(update=own),
        keys_as_values=not local and traits.global_kv_heads is not None,
        rotates=kind.rotates,
        shares_cache=kind.shares_cache,
    )


def _feedforward(b: Builder, x: Value, width: int) -> Value:
    if not b.config.experts:
        return dense_ffn(b, x, width)
    y = mixtral_moe(b, x)
    if not b.config.traits.dense_beside_experts:
        return y
    return b.apply(Add, "add_shared", x.axis, y, dense_ffn(b, x, width))


def _with_layer_inputs(c: ModelConfig, graph: Graph) -> Graph:
    """Gemma 4's per-layer inputs: a vector for each token and layer, gated into the stream."""
    size, b = c.traits.layer_input_size, Builder(c)
    rows = Axis(c.traits.layer_input_vocabulary or c.vocabulary, split=Split.VOCABULARY)
    width = whole(c.layers * size)
    table = Weight("model.embed_tokens_per_layer.weight", (rows, width), Role.EMBEDDING)
    (looked_up,) = b.add(Lookup("layer_input_embed", (), (Value("layer_rows", width),), table))
    (mixed,) = b.linear("layer_input_mix", b.hidden, "model", per_layer_model_projection=width)
    b.apply(Add, "layer_input_sum", width, looked_up, mixed)
    first = Block((*graph.first.ops, *b.ops))

    b, own = Builder(c), Value("layer_input", whole(size))
    x = replace(b.hidden, name="ffn_residual")
    (gate,) = b.linear("layer_input_gate", x, LAYER, per_layer_input_gate=own.axis)
    y = b.apply(Activation, "layer_input_activation", own.axis, gate, own, gating=gating(b))
    (y,) = b.linear("layer_input_proj", y, LAYER, per_layer_projection=x.axis)
    y = b.norm("layer_input_norm", y, f"{LAYER}.post_per_layer_input_norm")
    b.add(Add("layer_input_residual", (x, y), (b.hidden,)))
    body = (
        replace(block, ops=(*block.ops[:-1], replace(block.ops[-1], outputs=(x,)), *b.ops))
        for block in graph.body
    )
    return Graph(first, tuple(body), graph.last)
