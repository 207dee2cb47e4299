"""From nodes that name their arrays to a checked graph in running order."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache, cached_property
from graphlib import CycleError, TopologicalSorter
from math import isfinite
from typing import Any, Self

from numpy.typing import NDArray
from pydantic import TypeAdapter

from runtime.graph.arrays import ops, windows
from runtime.graph.arrays.base import Array, ArrayOp, MalformedOpError, require
from topologies.documents import validating
from topologies.errors import SuperchipError, did_you_mean

OPS: dict[str, type[ArrayOp]] = {
    kind.__name__: kind
    for kind in (
        *(ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Reshape, ops.Transpose),
        *(ops.Relu, ops.Sigmoid, ops.Tanh, ops.BatchNormalization),
        *(windows.MaxPool, windows.AveragePool, ops.MatMul, ops.Gemm, ops.Softmax, windows.Conv),
    )
}
SPELLINGS = {"ReLU": "Relu"}

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


@dataclass(frozen=True)
class NodeSpec:
    """As in ONNX: the op's type and attributes, and the names of its arrays."""

    op_type: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""


@dataclass(frozen=True)
class ArrayGraph:
    """Weights are inputs like any other, so one kernel serves them all."""

    ops: tuple[ArrayOp, ...]
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]

    @classmethod
    def of(
        cls,
        nodes: Sequence[NodeSpec],
        inputs: Sequence[Array],
        outputs: Sequence[str],
        constants: Mapping[str, NDArray[Any]] | None = None,
    ) -> Self:
        """The nodes may come in any order. `constants` has the shapes that Reshapes name."""
        check_types(node.op_type for node in nodes)
        arrays, built = {array.name: array for array in inputs}, []
        for node in _ordered(nodes, [array.name for array in inputs]):
            built.append(op := _build(node, arrays, constants or {}))
            arrays |= {array.name: array for array in op.outputs}
        if missing := [name for name in outputs if name not in arrays]:
            raise SuperchipError(f"Nothing in the graph gives its output {missing[0]!r}.")
        return cls(tuple(built), tuple(inputs), tuple(arrays[name] for name in outputs))

    @cached_property
    def signature(self) -> str:
        """Shapes, types, attributes and wiring, and no names."""
        arrays = (*self.inputs, *(array for op in self.ops for array in op.outputs))
        numbers = {array.name: number for number, array in enumerate(arrays)}
        nodes = [
            (
                type(op).__name__,
                op.attributes,
                [numbers[x.name] for x in op.inputs],
                len(op.outputs),
            )
            for op in self.ops
        ]
        return repr((list(map(str, arrays)), nodes, [numbers[y.name] for y in self.outputs]))

    @cached_property
    def homes(self) -> dict[str, Array]:
        """For each array, the first that lies in its buffer. A Reshape moves nothing, and an
        intermediate result takes the place of a like one that is no longer needed."""
        roots = {array.name: array for array in self.inputs}
        last_use: dict[str, int] = {}
        for index, op in enumerate(self.ops):
            for y in op.outputs:
                roots[y.name] = roots[op.inputs[0].name] if isinstance(op, ops.Reshape) else y
            last_use |= {roots[array.name].name: index for array in op.inputs + op.outputs}
        kept = {roots[array.name].name for array in self.inputs + self.outputs}

        homes = {array.name: array for array in self.inputs}
        spare: dict[tuple[int, str], list[Array]] = defaultdict(list)
        for index, op in enumerate(self.ops):
            for y in op.outputs:
                if roots[y.name] is not y:
                    homes[y.name] = homes[roots[y.name].name]
                else:
                    like = spare[y.size, y.element.name]
                    homes[y.name] = like.pop() if like else y
            for root in dict.fromkeys(roots[array.name] for array in op.inputs + op.outputs):
                if last_use[root.name] == index and root.name not in kept:
                    spare[root.size, root.element.name].append(homes[root.name])
        return homes

    def part(self, start: int, stop: int) -> "ArrayGraph":
        """Those ops, with all that they take from outside and all that is wanted of them."""
        own = self.ops[start:stop]
        made = {y.name: y for op in own for y in op.outputs}
        taken = {x.name: x for op in own for x in op.inputs if x.name not in made}
        wanted = (*(x for op in self.ops[stop:] for x in op.inputs), *self.outputs)
        given = {y.name: y for y in wanted if y.name in made}
        return ArrayGraph(own, tuple(taken.values()), tuple(given.values()))


def check_types(op_types: Iterable[str]) -> None:
    if unknown := sorted({name for name in op_types if SPELLINGS.get(name, name) not in OPS}):
        hint = did_you_mean(unknown[0], OPS, 0.8)
        raise SuperchipError(
            f"No provider has a kernel for {' or '.join(unknown)}.{hint} "
            f"The ops are {', '.join(sorted(OPS))}."
        )


def _ordered(nodes: Sequence[NodeSpec], given: Sequence[str]) -> list[NodeSpec]:
    makers: dict[str, int | None] = {}
    made = [(name, i) for i, node in enumerate(nodes) for name in node.outputs if name]
    for name, maker in (*((name, None) for name in given), *made):
        if name in makers:
            raise SuperchipError(f"The graph defines {name!r} twice.")
        makers[name] = maker
    needs = {
        i: [maker for name in node.inputs if (maker := makers.get(name)) is not None]
        for i, node in enumerate(nodes)
    }
    if all(maker < i for i, earlier in needs.items() for maker in earlier):
        return list(nodes)
    try:
        return [nodes[i] for i in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        cycle = " -> ".join(_title(nodes[i]) for i in error.args[1])
        raise SuperchipError(f"The graph has a cycle: {cycle}.") from error


def _title(node: NodeSpec) -> str:
    return f"{node.op_type} {node.name or next(iter(node.outputs), '')!r}"


def _build(
    node: NodeSpec, arrays: Mapping[str, Array], constants: Mapping[str, NDArray[Any]]
) -> ArrayOp:
    kind = OPS[SPELLINGS.get(node.op_type, node.op_type)]
    names, given = list(node.inputs), dict(node.attributes)
    while names and not names[-1]:  # An optional input that is left out may be named "".
        names.pop()
    try:
        if kind is ops.Reshape and len(names) == 2:
            shape = names.pop()
            require(shape in constants, f"needs its shape, {shape!r}, to be a constant")
            given["to"] = constants[shape].tolist()
        for name in names:
            require(name in arrays, f"reads {name!r}, which nothing defines")
        inputs = tuple(arrays[name] for name in names)
        _check_inputs(kind, inputs)
        require(node.outputs and node.outputs[0], "has no output")
        op = kind(node.name or node.outputs[0], inputs, (), **_attributes(node, kind, given))
        results = op.results()
        require(not any(node.outputs[len(results) :]), f"gives only {len(results)} of its outputs")
    except MalformedOpError as error:
        raise SuperchipError(f"{_title(node)} {error}.") from error
    last = max(i for i, name in enumerate(node.outputs) if name)
    wanted = [name or f"{node.outputs[0]}:{i}" for i, name in enumerate(node.outputs[: last + 1])]
    outputs = (Array.of(name, *result) for name, result in zip(wanted, results, strict=False))
    return replace(op, outputs=tuple(outputs))


def _check_inputs(kind: type[ArrayOp], inputs: Sequence[Array]) -> None:
    counts = " or ".join(map(str, kind.arity))
    require(len(inputs) in kind.arity, f"takes {counts} inputs, not {len(inputs)}")
    elements = sorted({x.element.name for x in inputs})
    require(not kind.uniform or len(elements) == 1, f"cannot mix {' and '.join(elements)}")
    for element in elements:
        require(element in kind.elements, f"is not defined on {element}")


def _attributes(node: NodeSpec, kind: type[ArrayOp], given: Mapping[str, Any]) -> dict[str, Any]:
    types, checked = kind.attribute_types(), {}
    for spelling, value in given.items():
        name = re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", spelling)
        require(name in types, f"has no attribute {spelling!r}")
        with validating(f"{_title(node)}, {spelling}"):
            checked[name] = value = _adapter(types[name]).validate_python(value)
        require(not isinstance(value, float) or isfinite(value), f"needs a finite {spelling}")
    for needed in (f.name for f in fields(kind) if f.name in types and f.default is MISSING):
        require(needed in checked, f"needs the attribute {needed!r}")
    return checked
