"""Which neighbouring ops share a dispatch."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from runtime.graph.attention import Attention, Rope
from runtime.graph.collectives import AllReduce
from runtime.graph.ops import Activation, Add, Linear, Norm, Op
from runtime.graph.tensors import Value
from runtime.providers.base import Node


@dataclass(eq=False)
class Fused:
    """A node, with the ops that prepare its inputs and those that finish its outputs."""

    node: Node
    before: list[Op] = field(default_factory=list)
    after: list[Op] = field(default_factory=list)


def fuse(nodes: Sequence[Node], apart: Callable[[Node], bool]) -> list[Fused]:
    """Nodes for which `apart` holds, and those with a user's kernel, keep a kernel of their own."""
    layers = groupby(nodes, lambda node: (node.stage, node.layer))
    return [fused for _, layer in layers for fused in _fuse_layer(list(layer), apart)]


def _fuse_layer(nodes: list[Node], apart: Callable[[Node], bool]) -> list[Fused]:
    readers = Counter(value.name for node in nodes for value in node.op.inputs)
    result: list[Fused] = []
    makers: dict[str, Fused] = {}

    def maker(value: Value, kind: type[Op]) -> Fused | None:
        """What ends in an op of that kind whose result goes nowhere but here."""
        found = makers.get(value.name)
        if found and found in result and type([found.node.op, *found.after][-1]) is kind:
            return found if readers[value.name] == 1 else None
        return None

    def absorb(fused: Fused, earlier: Fused) -> None:
        result.remove(earlier)
        fused.before.insert(0, earlier.node.op)

    for node in nodes:
        op, fused = node.op, Fused(node)
        if not (op.kernels or apart(node)):
            if type(op) is Linear and (norm := maker(op.inputs[0], Norm)):
                if _spans_row(norm.node.op):
                    absorb(fused, norm)
            elif isinstance(op, Attention):
                inputs = op.inputs
                if rope := maker(op.queries[-1], Rope):
                    absorb(fused, rope)
                    inputs += rope.node.op.inputs
                for value in inputs:
                    # Each thread would sum a latent, which is far wider than a head, on its own.
                    norm = maker(value, Norm)
                    if norm and _spans_head(norm.node.op) and not _spans_row(norm.node.op):
                        absorb(fused, norm)
            elif isinstance(op, Activation | AllReduce | Add):
                last = op.inputs[-1]
                if earlier := maker(last, Linear) or maker(last, AllReduce):
                    result.remove(earlier)
                    earlier.after.append(op)
                    fused = earlier
            makers.update((value.name, fused) for value in op.outputs)
        result.append(fused)
    return result


def _spans_head(op: Op) -> bool:
    return len(op.inputs) == 1 and op.weights[0].axes[0].width == op.inputs[0].axis.unit


def _spans_row(op: Op) -> bool:
    return _spans_head(op) and op.inputs[0].axis.count == 1
