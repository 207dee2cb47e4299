"""Feed-forward sublayers: dense, and routed experts in each of their checkpoint layouts."""

from dataclasses import replace
from typing import Any

from runtime.graph.experts import Experts, Route
from runtime.graph.ops import GELU, Activation, Add, Gating, SigmoidGate
from runtime.graph.tensors import Axis, Role, Split, Stored, Value, Weight, whole
from runtime.models.builder import LAYER, Builder
from topologies.dtypes import F32
from topologies.errors import SuperchipError

MLP = f"{LAYER}.mlp"
SPARSE_MOE = f"{LAYER}.block_sparse_moe"


def gating(b: Builder) -> Gating:
    return GELU if b.config.activation.startswith("gelu") else Gating()


def dense_ffn(b: Builder, x: Value, width: int | None = None, prefix: str = MLP) -> Value:
    ffn = Axis(b.config.ffn if width is None else width, split=Split.FFN)
    bias = b.config.mlp_bias
    gate, up = b.linear("gate_up_proj", x, prefix, bias=bias, gate_proj=ffn, up_proj=ffn)
    y = b.apply(Activation, "activation", ffn, gate, up, gating=gating(b))
    return b.linear("down_proj", y, prefix, bias=bias, down_proj=x.axis)[0]


def mixtral_moe(b: Builder, x: Value, **routing: Any) -> Value:
    routes = _route(b, x, f"{SPARSE_MOE}.gate", **routing)
    return _separate_experts(b, x, routes, SPARSE_MOE, ("w1", "w3", "w2"))


def minimax_moe(b: Builder, x: Value) -> Value:
    bias = _choice_bias(b, f"{SPARSE_MOE}.e_score_correction_bias")
    return mixtral_moe(b, x, scoring="sigmoid", bias=bias)


def qwen_moe(b: Builder, x: Value) -> Value:
    routes = _route(b, x, f"{MLP}.gate", normalise=b.config.norm_topk_prob)
    y = _separate_experts(b, x, routes)
    if not b.config.shared_ffn:
        return y
    gate_matrix = Weight(f"{MLP}.shared_expert_gate.weight", (whole(1), x.axis), Role.ROUTER)
    (gate,) = b.project("shared_gate_proj", x, (gate_matrix,))
    shared = dense_ffn(b, x, b.config.shared_ffn, f"{MLP}.shared_expert")
    shared = b.apply(SigmoidGate, "shared_gate", x.axis, shared, gate)
    return b.apply(Add, "add_shared", x.axis, y, shared)


def deepseek_moe(b: Builder, x: Value) -> Value:
    c = b.config
    routes = _route(
        b,
        x,
        f"{MLP}.gate",
        scoring="sigmoid",
        normalise=c.norm_topk_prob,
        scale=c.routed_scale,
        bias=_choice_bias(b, f"{MLP}.gate.e_score_correction_bias"),
        groups=c.expert_groups,
        top_groups=c.top_groups,
    )
    y = _separate_experts(b, x, routes)
    if not c.shared_experts:
        return y
    shared = dense_ffn(b, x, c.shared_experts * c.expert_ffn, f"{MLP}.shared_experts")
    return b.apply(Add, "add_shared", x.axis, y, shared)


def granite_moe(b: Builder, x: Value) -> Value:
    """All experts lie in one tensor, each with its gate's rows before its up's."""
    routes = _route(b, x, f"{SPARSE_MOE}.router.layer")
    experts, ffn = _expert_axes(b)
    gate, up = (
        Weight(
            f"{SPARSE_MOE}.input_linear.weight",
            (experts, ffn, x.axis),
            Role.EXPERT,
            stored=(
                Stored(0, experts.count),
                Stored(1, 2 * ffn.count, at),
                Stored(2, x.axis.width),
            ),
        )
        for at in (0, ffn.count)
    )
    down = Weight(f"{SPARSE_MOE}.output_linear.weight", (experts, x.axis, ffn), Role.EXPERT)
    return b.apply(
        Experts, "experts", x.axis, x, routes, matrices=(gate, up, down), gating=gating(b)
    )


def gpt_oss_moe(b: Builder, x: Value) -> Value:
    """All experts lie in one tensor, transposed, with the columns of gate and up alternating."""
    routes = _route(b, x, f"{MLP}.router", router_bias=True)
    experts, ffn = _expert_axes(b)
    each, hidden = Stored(0, experts.count), x.axis.width
    matrices, biases = [], []
    for at in (0, 1):
        name, columns = f"{MLP}.experts.gate_up_proj", Stored(2, 2 * ffn.count, at, pitch=2)
        stored = (each, columns, Stored(1, hidden))
        matrices.append(Weight(name, (experts, ffn, x.axis), Role.EXPERT, stored=stored))
        stored_bias = (each, replace(columns, dim=1))
        biases.append(Weight(f"{name}_bias", (experts, ffn), Role.BIAS, stored=stored_bias))
    name, stored = f"{MLP}.experts.down_proj", (each, Stored(2, hidden), Stored(1, ffn.count))
    matrices.append(Weight(name, (experts, x.axis, ffn), Role.EXPERT, stored=stored))
    biases.append(Weight(f"{name}_bias", (experts, x.axis), Role.BIAS))
    return b.apply(
        Experts,
        "experts",
        x.axis,
        *(x, routes),
        matrices=tuple(matrices),
        biases=tuple(biases),
        gating=Gating(alpha=1.702, shift=1.0, limit=b.config.swiglu_limit),
    )


def _expert_axes(b: Builder) -> tuple[Axis, Axis]:
    c = b.config
    if not (c.expert_ffn or c.ffn):
        raise SuperchipError("The model's config gives no width for its experts.")
    return Axis(c.experts, split=Split.EXPERTS), Axis(c.expert_ffn or c.ffn, split=Split.EXPERT_FFN)


def _choice_bias(b: Builder, name: str) -> Weight:
    return Weight(name, (whole(b.config.experts),), Role.BIAS, F32)


def _route(b: Builder, x: Value, module: str, router_bias: bool = False, **routing: Any) -> Value:
    experts, top_k = whole(b.config.experts), b.config.top_k
    matrix = Weight(f"{module}.weight", (experts, x.axis), Role.ROUTER)
    biases = (Weight(f"{module}.bias", (experts,), Role.BIAS),) if router_bias else ()
    logits = b.project("router", x, (matrix,), biases)
    routes = Value("routes", whole(2 * top_k), dtype=F32)
    return b.add(Route("route", logits, (routes,), top_k, **routing))[0]


def _separate_experts(
    b: Builder,
    x: Value,
    routes: Value,
    prefix: str = MLP,
    modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Value:
    experts, ffn = _expert_axes(b)
    shapes = ((ffn, x.axis), (ffn, x.axis), (x.axis, ffn))
    matrices = tuple(
        Weight(f"{prefix}.experts.{{expert}}.{module}.weight", (experts, *shape), Role.EXPERT)
        for module, shape in zip(modules, shapes, strict=True)
    )
    return b.apply(Experts, "experts", x.axis, x, routes, matrices=matrices, gating=gating(b))
