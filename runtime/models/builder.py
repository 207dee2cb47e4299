"""Writing a block op by op, and stacking blocks into a decoder."""

from collections.abc import Callable
from typing import Any

from runtime.graph.attention import Rope, Rotation
from runtime.graph.graph import Block, Graph, Kind, by_kind
from runtime.graph.ops import Add, Embed, Linear, Norm, Op, Sample, Select, SoftCap
from runtime.graph.tensors import Axis, Role, Split, Value, Weight, whole
from runtime.graph.work import Measure
from runtime.models.config import ModelConfig
from topologies.dtypes import I32
from topologies.errors import SuperchipError

LAYER = "model.layers.{layer}"


class Builder:
    """Collects the ops of one block. Each method adds an op and returns its output."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.hidden = Value("hidden", whole(config.hidden))
        self.ops: list[Op] = []

    def apply(self, kind: type[Op], name: str, axis: Axis, *inputs: Value, **fields: Any) -> Value:
        """Add an op with one output, which takes the op's name."""
        output = Value(name, axis, inputs[0].rows)
        self.add(kind(name, inputs, (output,), **fields))
        return output

    def add(self, op: Op) -> tuple[Value, ...]:
        if any(value.axis.width == 0 for value in op.outputs):
            raise SuperchipError(f"The model's config gives no size for {op.name}.")
        self.ops.append(op)
        return op.outputs

    def linear(
        self, name: str, x: Value, prefix: str, *, bias: bool = False, **modules: Axis
    ) -> tuple[Value, ...]:
        """Project `x` by the checkpoint's modules under `prefix`, onto an axis for each."""
        paths = {f"{prefix}.{module}": axis for module, axis in modules.items()}
        matrices = tuple(Weight(f"{path}.weight", (axis, x.axis)) for path, axis in paths.items())
        biases = tuple(Weight(f"{path}.bias", (axis,), Role.BIAS) for path, axis in paths.items())
        return self.project(name, x, matrices, biases if bias else ())

    def project(
        self,
        name: str,
        x: Value,
        matrices: tuple[Weight, ...],
        biases: tuple[Weight, ...] = (),
        scale: float = 1.0,
    ) -> tuple[Value, ...]:
        outputs = tuple(Value(f"{name}.{i}", w.axes[0], x.rows) for i, w in enumerate(matrices))
        return self.add(Linear(name, (x,), outputs, matrices, biases, scale))

    def norm(
        self, name: str, x: Value, module: str, *, per_head: bool = False, eps: float | None = None
    ) -> Value:
        axis = whole(x.axis.unit) if per_head else x.axis
        gain = Weight(f"{module}.weight", (axis,), Role.GAIN, shift=self.config.traits.gain_shift)
        return self.apply(Norm, name, x.axis, x, gain=gain, eps=eps or self.config.eps)

    def rope(self, rotation: Rotation, *inputs: Value) -> tuple[Value, ...]:
        outputs = tuple(Value(f"{value.name}.rotated", value.axis) for value in inputs)
        return self.add(Rope("rope", inputs, outputs, rotation))


Sublayer = Callable[[Builder, Value], Value]


def decoder(
    config: ModelConfig,
    kind_of: Callable[[int], Kind],
    sublayers: Callable[[Kind], tuple[Sublayer, Sublayer]],
) -> Graph:
    """A pre-norm decoder. Each kind of layer has an attention and a feed-forward sublayer."""
    kinds = by_kind(range(config.layers), kind_of)
    body = tuple(Block(_layer(config, *sublayers(kind)), layers) for kind, layers in kinds.items())

    b = Builder(config)
    axes = (Axis(config.vocabulary, split=Split.VOCABULARY), b.hidden.axis)
    table = Weight("model.embed_tokens.weight", axes, Role.EMBEDDING)
    embed = Embed("embed", (), (b.hidden,), table, config.embedding_multiplier)

    head = table if config.tied else Weight("lm_head.weight", axes, Role.EMBEDDING)
    (x,) = b.add(Select("select", (b.hidden,), (Value("last", b.hidden.axis, Measure.OUTPUTS),)))
    x = b.norm("final_norm", x, "model.norm")
    logits = b.project("lm_head", x, (head,), scale=1 / config.logits_scaling)
    if config.logit_cap:
        logits = (b.apply(SoftCap, "logit_cap", axes[0], *logits, cap=config.logit_cap),)
    b.add(Sample("sample", logits, (Value("token", whole(1), Measure.OUTPUTS, I32),)))
    return Graph(Block((embed,)), body, Block(tuple(b.ops)))


def uniform_decoder(config: ModelConfig, attention: Sublayer, ffn: Sublayer) -> Graph:
    return decoder(config, lambda _: None, lambda _: (attention, ffn))


def _layer(config: ModelConfig, attention: Sublayer, ffn: Sublayer) -> tuple[Op, ...]:
    b = Builder(config)
    scale, sandwich = config.residual_multiplier, config.traits.sandwich_norms
    middle = ("post_attn_norm", "post_attention_layernorm")

    def norm(x: Value, name: str, module: str) -> Value:
        return b.norm(name, x, f"{LAYER}.{module}")

    update = attention(b, norm(b.hidden, "input_norm", "input_layernorm"))
    if sandwich:
        update, middle = norm(update, *middle), ("pre_ffn_norm", "pre_feedforward_layernorm")
    x = b.apply(Add, "attn_residual", b.hidden.axis, b.hidden, update, scale=scale)
    update = ffn(b, norm(x, *middle))
    if sandwich:
        update = norm(update, "post_ffn_norm", "post_feedforward_layernorm")
    b.add(Add("ffn_residual", (x, update), (b.hidden,), scale))
    return tuple(b.ops)
