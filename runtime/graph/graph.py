"""A model as a few blocks of ops. Identical layers share a block, so depth costs nothing."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from operator import is_
from typing import Any, TypeVar

from runtime.graph.attention import Attention
from runtime.graph.experts import Experts
from runtime.graph.ops import Op
from runtime.graph.tensors import Axis, Role, Split, Weight

T = TypeVar("T")
Node = TypeVar("Node")
Kind = TypeVar("Kind", bound=Hashable)

OUTSIDE = -1
"""The layer number of what comes before or after the layers."""


@dataclass(frozen=True)
class Block:
    """Ops in running order. A value belongs to its name, and `hidden` goes from block to block."""

    ops: tuple[Op, ...]
    layers: tuple[int, ...] = (OUTSIDE,)

    def divided(self, kind_of: Callable[[int], Kind]) -> dict[Kind, "Block"]:
        """The same ops in a block for each kind of its layers."""
        return {kind: Block(self.ops, at) for kind, at in by_kind(self.layers, kind_of).items()}


@dataclass(frozen=True)
class Graph:
    """The whole model, or the part of it that one pipeline stage holds."""

    first: Block
    body: tuple[Block, ...]
    last: Block

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.first, *self.body, self.last)

    @property
    def depth(self) -> int:
        return sum(len(block.layers) for block in self.body)

    def unrolled(self) -> Iterator[tuple[int, Block]]:
        """Each layer's number and block, in running order."""
        by_layer = {layer: block for block in self.body for layer in block.layers}
        yield OUTSIDE, self.first
        yield from sorted(by_layer.items())
        yield OUTSIDE, self.last

    def ops(self, kind: type[T]) -> Iterator[tuple[T, int]]:
        """Each op of that kind, and how many times a step runs it."""
        for block in self.blocks:
            yield from ((op, len(block.layers)) for op in block.ops if isinstance(op, kind))

    def weights(self) -> Iterable[tuple[Weight, int]]:
        """Each weight, and how many layers have one. A tied matrix comes once."""
        outside = {weight: 1 for op in self.first.ops + self.last.ops for weight in op.weights}
        inside = [(w, len(b.layers)) for b in self.body for op in b.ops for w in op.weights]
        return [*outside.items(), *inside]

    def counts(self, split: Split) -> set[int]:
        """The lengths of the axes of one kind."""
        axes: Iterator[Axis] = (axis for weight, _ in self.weights() for axis in weight.axes)
        return {axis.count for axis in axes if axis.split is split}

    @property
    def window(self) -> int | None:
        """The most keys that a query reads in the layers that have such a limit."""
        return next((op.reach for op, _ in self.ops(Attention) if op.reach), None)

    def parameters(self, *, active: bool = False) -> int:
        """All parameters, or those that one token uses, embeddings included."""
        share = 1.0
        if active:
            share = next((op.top_k / op.experts.count for op, _ in self.ops(Experts)), 1.0)
        return round(
            sum(
                weight.elements(0) * layers * (share if weight.role is Role.EXPERT else 1)
                for weight, layers in self.weights()
            )
        )


def by_kind(layers: Iterable[int], kind_of: Callable[[int], Kind]) -> dict[Kind, tuple[int, ...]]:
    alike: dict[Kind, list[int]] = {}
    for layer in layers:
        alike.setdefault(kind_of(layer), []).append(layer)
    return {kind: tuple(own) for kind, own in alike.items()}


def rewrite(node: Node, kind: type[T], change: Callable[[T], T]) -> Node:
    """A copy of a graph, block or op in which everything of one type has been changed."""

    done: dict[int, Any] = {}  # Many ops share each value and axis.

    def visit(item: Any) -> Any:
        if isinstance(item, kind):
            return change(item)
        if type(item) is tuple:
            parts = tuple(map(visit, item)) if item and _nested(type(item[0])) else item
            return item if all(map(is_, parts, item)) else parts
        if id(item) not in done:
            old = ((name, getattr(item, name)) for name in _nested(type(item)))
            new = {name: now for name, was in old if (now := visit(was)) is not was}
            done[id(item)] = replace(item, **new) if new else item
        return done[id(item)]

    result: Node = visit(node)
    return result


def _nested_fields(kind: type) -> tuple[str, ...]:
    """The fields of a dataclass that can hold others."""
    plain = (str, int, float, bool)
    return tuple(f.name for f in fields(kind) if f.type not in plain) if is_dataclass(kind) else ()


_nested: Callable[[type], tuple[str, ...]] = cache(_nested_fields)
