"""The format's steps as parts of our ops, and the WGSL templates that run them."""

from collections.abc import Iterator
from dataclasses import dataclass

from runtime.graph import ops
from runtime.graph.attention import Attention, Rope
from runtime.graph.experts import Experts, Route
from runtime.graph.graph import Block
from runtime.graph.tensors import Value

FFN = ("gate_proj", "up_proj", "activation", "down_proj")
"""What the step `ffn` stands for."""
CORE = frozenset(
    {"embed", "input_norm", "q_proj", "k_proj", "v_proj", "rope_q", "rope_k", "attention"}
    | {"o_proj", "attn_residual", "post_attn_norm", *FFN, "ffn_residual"}
    | {"final_norm", "lm_head", "sample"}
)
"""What Doppler's graphs list, even for layers without it. Its flags imply all else."""
OURS = frozenset(
    {"q_norm", "k_norm", "attn_gate_proj", "pre_ffn_norm", "post_ffn_norm"}
    | {"router", "route", "experts", "add_shared", "shared_gate_proj"}
    | {"qkv_a_proj", "kv_a_proj", "q_a_norm", "kv_a_norm", "q_b_proj", "absorb_k", "absorb_v"}
    | {"index_q", "index_k", "index_k_norm"}
    | {"in_proj_qkvz", "in_proj_ab", "linear_norm", "out_proj"}
    | {f"layer_input_{op}" for op in ("mix", "sum", "gate", "activation", "proj", "norm")}
    | {"layer_input_residual"}
)
KNOWN = CORE | OURS | {"cast", "ffn", "lm_head_prefill"}

_PRODUCTS = ("matmul_direct.wgsl", "matmul_shared.wgsl")
TEMPLATES: dict[type[ops.Op], tuple[str, ...]] = {
    ops.Embed: ("embed.wgsl",),
    ops.Norm: ("norm.wgsl",),
    ops.HeadLinear: ("head_linear.wgsl",),
    ops.Linear: _PRODUCTS,
    Rope: ("heads.wgsl",),
    Attention: ("attention_tiled.wgsl", "attention_serial.wgsl"),
    ops.Add: ("sum.wgsl",),
    ops.Activation: ("activation.wgsl",),
    Route: ("route.wgsl",),
    Experts: _PRODUCTS,
    ops.Sample: ("argmax.wgsl",),
}
"""Where there are two, the provider takes the one that suits the adapter and the rows."""

_PARTS = {
    "qkv_proj": {"q": "q_proj", "k": "k_proj", "v": "v_proj", "gate": "attn_gate_proj"},
    "gate_up_proj": {"gate": "gate_proj", "up": "up_proj"},
}


@dataclass(frozen=True)
class Step:
    """An op, or the part of one that makes one of its outputs."""

    name: str
    op: ops.Op
    outputs: tuple[int, ...]

    @property
    def templates(self) -> tuple[str, ...]:
        """None at all if the op can only be timed."""
        return next((names for kind, names in TEMPLATES.items() if isinstance(self.op, kind)), ())

    @property
    def inputs(self) -> tuple[Value, ...]:
        if isinstance(self.op, Rope):
            return tuple(self.op.inputs[i] for i in self.outputs)
        return self.op.inputs

    @property
    def results(self) -> tuple[Value, ...]:
        return tuple(self.op.outputs[i] for i in self.outputs)

    @property
    def weights(self) -> str | None:
        """The format's name for its one weight, if it has one."""
        op = self.op
        own = [op.matrices[i] for i in self.outputs] if isinstance(op, ops.Linear) else op.weights
        if self.name == "lm_head" or len(own) != 1:
            return "lm_head" if self.name == "lm_head" else None
        name = own[0].name.removeprefix("model.").removesuffix(".weight")
        return name.replace("layers.{layer}", "layer.{L}")


def steps_of(block: Block) -> dict[str, Step]:
    """In running order."""
    return {step.name: step for op in block.ops for step in _split(op, block)}


def _split(op: ops.Op, block: Block) -> Iterator[Step]:
    if isinstance(op, Rope):
        queries = next(o.queries for o in block.ops if isinstance(o, Attention))
        for i, output in enumerate(op.outputs):
            yield Step("rope_q" if output in queries else "rope_k", op, (i,))
    elif isinstance(op, ops.Linear) and op.name in _PARTS:
        for i, matrix in enumerate(op.matrices):
            yield Step(_PARTS[op.name][matrix.name.split(".")[-2].removesuffix("_proj")], op, (i,))
    else:
        yield Step(op.name, op, tuple(range(len(op.outputs))))
