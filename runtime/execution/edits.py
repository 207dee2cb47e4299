"""What an execution graph changes in a model's graph, and making those changes."""

from dataclasses import dataclass, replace

from runtime.execution.steps import Step, steps_of
from runtime.graph.attention import Attention, Rope
from runtime.graph.graph import OUTSIDE, Block, Graph, rewrite
from runtime.graph.ops import Activation, Add, Embed, Linear, Norm, Op, UserKernel
from runtime.graph.tensors import Split, Value
from runtime.models.attention import SELF_ATTN
from runtime.models.builder import Builder
from runtime.models.config import ModelConfig
from topologies.units import ceil_div

ADDABLE = {"q_norm": "q_proj", "k_norm": "k_proj"}
"""Each with the step whose heads it normalises."""
LAYERS_IN_SUBMISSION = 4


@dataclass(frozen=True)
class LayerEdits:
    """By step name. Those for what is outside the layers go under `OUTSIDE`."""

    removed: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    kernels: tuple[tuple[str, UserKernel], ...] = ()


@dataclass(frozen=True)
class Edits:
    layers: tuple[tuple[int, LayerEdits], ...] = ()
    waits_in_prefill: bool = False
    """The host waits for each submission of a prompt's layers."""


def removable(step: Step) -> bool:
    return isinstance(step.op, Norm | Rope) or step.name.endswith("_residual")


def replaceable(step: Step) -> bool:
    """Whether the op has a binding layout for users' kernels."""
    op = step.op
    if isinstance(op, Norm):
        return op.gain.axes[0].split is Split.NEVER
    if isinstance(op, Attention):
        return op.parts == 1 and op.sinks is None
    return type(op) in (Linear, Rope, Activation, Add)


def edited(graph: Graph, config: ModelConfig, edits: Edits) -> Graph:
    """Layers that are edited differently get blocks of their own."""
    by_layer, none = dict(edits.layers), LayerEdits()
    body = []
    for block in graph.body:
        alike = block.divided(lambda layer: by_layer.get(layer, none))
        body += [edit_block(part, config, own) for own, part in alike.items()]
    outside = by_layer.get(OUTSIDE, none)
    first, last = (edit_block(block, config, outside) for block in (graph.first, graph.last))
    if edits.waits_in_prefill:
        waits = ceil_div(graph.depth, LAYERS_IN_SUBMISSION)
        first = rewrite(first, Embed, lambda op: replace(op, prefill_waits=waits))
    return Graph(first, tuple(body), last)


def edit_block(block: Block, config: ModelConfig, edits: LayerEdits) -> Block:
    for name in edits.removed:
        if step := steps_of(block).get(name):
            block = _without(block, step)
    for name in edits.added:
        b, step = Builder(config), steps_of(block)[ADDABLE[name]]
        (heads,) = step.results
        normed = b.norm(name, heads, f"{SELF_ATTN}.{name}", per_head=True)
        block = _spliced(block, step.op, (step.op, *b.ops), {heads: normed})
    for name, kernel in edits.kernels:
        if step := steps_of(block).get(name):
            new = tuple(replace(kernel, output=output) for output in step.outputs)
            block = _spliced(block, step.op, (replace(step.op, kernels=step.op.kernels + new),), {})
    return block


def _without(block: Block, step: Step) -> Block:
    op = step.op
    if isinstance(op, Add):
        return _spliced(block, op, (replace(op, scale=0.0),), {})
    kept = [i for i in range(len(op.outputs)) if i not in step.outputs]
    inputs, outputs = (tuple(values[i] for i in kept) for values in (op.inputs, op.outputs))
    rest = (replace(op, inputs=inputs, outputs=outputs),) if kept else ()
    return _spliced(block, op, rest, dict(zip(step.results, step.inputs, strict=True)))


def _spliced(block: Block, old: Op, new: tuple[Op, ...], instead: dict[Value, Value]) -> Block:
    """With `new` in the place of `old`, and the later ops reading some values `instead`."""
    at = block.ops.index(old)
    later = (
        replace(op, inputs=tuple(instead.get(value, value) for value in op.inputs))
        for op in block.ops[at + 1 :]
    )
    return replace(block, ops=(*block.ops[:at], *new, *later))
