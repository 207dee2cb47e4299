"""Arrays, and what every op on them states. To the cost model an array is one row."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import prod
from typing import Any, ClassVar, Self

import ml_dtypes
import numpy as np

from runtime.graph.ops import Op
from runtime.graph.tensors import Value, whole
from topologies.dtypes import DType
from topologies.errors import SuperchipError

Shape = tuple[int, ...]
Element = np.dtype[Any]
AxisMap = tuple[int | None, ...]

FLOATS = frozenset({"float16", np.dtype(ml_dtypes.bfloat16).name, "float32", "float64"})
NUMBERS = FLOATS | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
ELEMENTS = NUMBERS | {"bool"}


class MalformedOpError(ValueError):
    """Completes a sentence that starts with the op's name."""


@dataclass(frozen=True, kw_only=True)
class Array(Value):
    shape: Shape
    element: Element

    @classmethod
    def of(cls, name: str, shape: Sequence[int], element: Any = "float32") -> Self:
        kind, sizes = np.dtype(element), tuple(map(int, shape))
        if kind.name not in ELEMENTS:
            raise SuperchipError(f"{name!r} holds {kind.name}, and only real numbers are computed.")
        if min(sizes, default=0) < 0:
            raise SuperchipError(f"{name!r} cannot have the shape {list(sizes)}.")
        dtype = DType(kind.name, 8 * kind.itemsize)
        return cls(name, whole(prod(sizes)), dtype=dtype, shape=sizes, element=np.dtype(kind.name))

    @property
    def size(self) -> int:
        return self.axis.width

    @property
    def nbytes(self) -> int:
        return self.size * self.element.itemsize

    def __str__(self) -> str:
        return f"{self.element.name}{list(self.shape)}"


@dataclass(frozen=True)
class ArrayOp(Op):
    """Its fields are ONNX's attributes. Its class has ONNX's name for it."""

    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]

    arity: ClassVar[tuple[int, ...]] = (1,)
    elements: ClassVar[frozenset[str]] = FLOATS
    uniform: ClassVar[bool] = True
    """Whether all inputs must have one element type."""

    @classmethod
    def attribute_types(cls) -> dict[str, Any]:
        common = {field.name for field in fields(ArrayOp)}
        return {field.name: field.type for field in fields(cls) if field.name not in common}

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.attribute_types()}

    def shape(self) -> Shape:
        """Of the first output. Raises `MalformedOpError` if inputs and attributes do not agree."""
        return self.inputs[0].shape

    def results(self) -> list[tuple[Shape, Element]]:
        """All the outputs that it can give, of which a node takes the first few."""
        return [(self.shape(), self.inputs[0].element)]

    def axis_maps(self) -> Sequence[AxisMap]:
        """For each axis of each input, the output's axis that it becomes, if a slice along it
        gives just that slice of the output. Otherwise None."""
        return [aligned(x.shape, self.shape()) for x in self.inputs]

    def _by_sample(self, independent: bool = True) -> Sequence[AxisMap]:
        """The maps of an op that has a batch first in its first input, and weights after it."""
        first, *rest = ((None,) * len(x.shape) for x in self.inputs)
        return [(0, *first[1:]) if independent else first, *rest]


def aligned(shape: Shape, result: Shape) -> AxisMap:
    """Broadcasting lines axes up from the right."""
    return tuple(range(len(result) - len(shape), len(result)))


def broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " with ".join(str(list(shape)) for shape in shapes)
        raise MalformedOpError(f"cannot broadcast {listed}") from None


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise MalformedOpError(complaint)
