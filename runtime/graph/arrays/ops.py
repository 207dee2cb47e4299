"""The array ops that slide no window."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from runtime.graph.arrays.base import (
    ELEMENTS,
    NUMBERS,
    ArrayOp,
    AxisMap,
    Element,
    Shape,
    aligned,
    broadcast,
    require,
)
from runtime.graph.work import Work


class Arithmetic(ArrayOp):
    arity = (2,)
    elements = NUMBERS

    def shape(self) -> Shape:
        return broadcast(*(x.shape for x in self.inputs))


class Add(Arithmetic):
    pass


class Sub(Arithmetic):
    pass


class Mul(Arithmetic):
    pass


class Div(Arithmetic):
    """An integer quotient is cut towards zero, and is 0 if the divisor is."""


class Relu(ArrayOp):
    elements = NUMBERS


class Sigmoid(ArrayOp):
    pass


class Tanh(ArrayOp):
    pass


@dataclass(frozen=True)
class Reshape(ArrayOp):
    to: tuple[int, ...]
    """ONNX's second input. A 0 copies a dimension, unless `allowzero`, and a -1 is inferred."""
    allowzero: bool = False

    elements = ELEMENTS

    def shape(self) -> Shape:
        old, size = self.inputs[0].shape, self.inputs[0].size
        copied = {} if self.allowzero else dict(enumerate(old))
        new = [copied.get(i, 0) if n == 0 else n for i, n in enumerate(self.to)]
        if -1 in new and (known := -prod(new)) > 0:
            new[new.index(-1)] = size // known
        fits = prod(new) == size and min(new, default=0) >= 0
        require(fits, f"cannot make {list(self.to)} of {list(old)}")
        return tuple(new)

    def axis_maps(self) -> Sequence[AxisMap]:
        """An axis goes on in the one that has as many elements before it."""
        old, new = self.inputs[0].shape, self.shape()
        starts = {prod(new[:axis]): axis for axis in range(len(new))}
        return [tuple(starts.get(prod(old[:axis])) for axis in range(len(old)))]

    def work(self) -> tuple[Work, ...]:
        return ()


@dataclass(frozen=True)
class Transpose(ArrayOp):
    perm: tuple[int, ...] | None = None

    elements = ELEMENTS

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(range(len(self.inputs[0].shape)))[::-1] if self.perm is None else self.perm

    def shape(self) -> Shape:
        old = self.inputs[0].shape
        require(sorted(self.order) == list(range(len(old))), "needs each axis once in perm")
        return tuple(old[axis] for axis in self.order)

    def axis_maps(self) -> Sequence[AxisMap]:
        return [tuple(map(self.order.index, range(len(self.order))))]


@dataclass(frozen=True)
class Softmax(ArrayOp):
    axis: int = -1
    flatten: bool = False
    """Over all axes from `axis` on, as before opset 13."""

    @property
    def axes(self) -> range:
        rank = len(self.inputs[0].shape)
        require(-rank <= self.axis < rank, f"has no axis {self.axis}")
        return range(self.axis % rank, rank if self.flatten else self.axis % rank + 1)

    @property
    def extents(self) -> tuple[int, int, int]:
        """The elements before, along and after those axes."""
        shape, start, stop = self.inputs[0].shape, self.axes.start, self.axes.stop
        return prod(shape[:start]), prod(shape[start:stop]), prod(shape[stop:])

    def shape(self) -> Shape:
        require(self.axes, "has no axis")
        return super().shape()

    def axis_maps(self) -> Sequence[AxisMap]:
        return [tuple(None if axis in self.axes else axis for axis in range(len(self.shape())))]


@dataclass(frozen=True)
class BatchNormalization(ArrayOp):
    """Inputs: x, and each channel's scale, bias, mean and variance."""

    epsilon: float = 1e-5
    momentum: float = 0.9
    training_mode: bool = False
    """Use the batch's own statistics, and also give the new running mean and variance."""

    arity = (5,)
    uniform = False

    def results(self) -> list[tuple[Shape, Element]]:
        x, *rest = self.inputs
        require(x.shape, "needs a batch axis")
        channels = x.shape[1:2] or (1,)
        require(all(v.shape == channels for v in rest), "needs one parameter for each channel")
        given = [x, *rest[2:]] if self.training_mode else [x]
        return [(array.shape, array.element) for array in given]

    def axis_maps(self) -> Sequence[AxisMap]:
        return self._by_sample(not self.training_mode)


class Product(ArrayOp):
    """Each element of the result is a sum of `depth` products."""

    @property
    def depth(self) -> int:
        raise NotImplementedError

    def work(self) -> tuple[Work, ...]:
        flops = 2 * self.outputs[0].size * self.depth
        return (Work("matmul", self.rows, flops, self.row_bytes, family="gemm", depth=self.depth),)


class MatMul(Product):
    arity = (2,)
    elements = NUMBERS

    @property
    def depth(self) -> int:
        return self.inputs[0].shape[-1]

    def shape(self) -> Shape:
        a, b = (x.shape for x in self.inputs)
        agree = a and b and a[-1] == b[-2:][0]
        require(agree, f"cannot multiply {list(a)} by {list(b)}")
        return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))

    def axis_maps(self) -> Sequence[AxisMap]:
        a, b = (x.shape for x in self.inputs)
        stack, last = broadcast(a[:-2], b[:-2]), len(self.shape()) - 1
        return [
            (*aligned(a[:-2], stack), len(stack), None) if len(a) > 1 else (None,),
            (*aligned(b[:-2], stack), None, last) if len(b) > 1 else (None,),
        ]


@dataclass(frozen=True)
class Gemm(Product):
    """`alpha` A B + `beta` C. B is a matrix, and A a vector, a matrix or a stack of them."""

    alpha: float = 1.0
    beta: float = 1.0
    trans_a: bool = False
    trans_b: bool = False

    arity = (2, 3)
    elements = NUMBERS

    @property
    def order(self) -> tuple[int, ...]:
        """Of A's axes, once it is transposed."""
        axes = tuple(range(len(self.inputs[0].shape)))
        return axes[:-2] + axes[-2:][::-1] if self.trans_a else axes

    @property
    def depth(self) -> int:
        return self.inputs[0].shape[self.order[-1]]

    def shape(self) -> Shape:
        a, b, *c = (x.shape for x in self.inputs)
        agree = a and len(b) == 2 and self.depth == b[self.trans_b]
        require(agree, f"cannot multiply {list(a)} by {list(b)}")
        shape = (*(a[axis] for axis in self.order[:-1]), b[not self.trans_b])
        require(broadcast(shape, *c) == shape, f"cannot broadcast C to {list(shape)}")
        return shape

    def axis_maps(self) -> Sequence[AxisMap]:
        last = len(self.order) - 1
        a = tuple(None if axis == last else axis for axis in self.order)
        b = (last, None) if self.trans_b else (None, last)
        return [a, b, *(aligned(c.shape, self.shape()) for c in self.inputs[2:])]
