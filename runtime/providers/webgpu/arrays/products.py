"""MatMul, Gemm and Conv, on the matrix kernels that the models use.

Both operands are laid out as those kernels want them: a row for each sum, padded. Then the products
are put in their places, scaled and biased.
"""

from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from runtime.graph.arrays.base import Array, broadcast
from runtime.graph.arrays.ops import Gemm, MatMul, Product
from runtime.graph.arrays.windows import Conv
from runtime.providers.webgpu.arrays.recorder import ArrayRecorder, View
from runtime.providers.webgpu.dispatches import Bound, Reads
from runtime.providers.webgpu.layout import Layout, Scratch, Tensor, padded
from runtime.providers.webgpu.lowering.matmul import choose_tile, multiply
from runtime.providers.webgpu.weights import Window
from topologies.units import MIB, ceil_div

BLOCK_BYTES = 64 * MIB
"""The most rows that are laid out at once. A convolution's repeat each input many times."""
F32 = np.dtype(np.float32)


@dataclass(frozen=True)
class Stack:
    """Where an array has the elements of a stack of matrices."""

    array: Array
    copies: View
    rows: View
    columns: View
    patches: dict[str, Any] = field(default_factory=dict)
    """For a convolution's input, whose rows are windows and whose columns are taps."""

    @classmethod
    def of(cls, array: Array, view: View, copies: int, rows: int) -> "Stack":
        """The view's first axes number the copies, the next the rows, and the rest the columns."""
        return cls(array, view[:copies], view[copies : copies + rows], view[copies + rows :])

    @property
    def views(self) -> tuple[View, View, View]:
        return self.copies, self.rows, self.columns


def matmul(r: ArrayRecorder, op: MatMul) -> None:
    (a, b), (y,) = op.inputs, op.outputs
    left = a.shape if len(a.shape) > 1 else (1, *a.shape)
    right = b.shape if len(b.shape) > 1 else (*b.shape, 1)
    stack = broadcast(left[:-2], right[:-2])
    if prod(right[:-2]) == 1:  # One matrix serves all rows.
        stack, left, right = (), (prod(left[:-1]), left[-1]), right[-2:]
    rank = len(stack)
    weights = View.of(right).spread((*stack, *right[-2:])).transposed((*range(rank), -1, -2))
    _product(
        *(r, op, Stack.of(a, View.of(left).spread((*stack, *left[-2:])), rank, 1)),
        Stack.of(b, weights, rank, 1),
        Stack.of(y, View.of((*stack, left[-2], right[-1])), rank, 1),
    )


def gemm(r: ArrayRecorder, op: Gemm) -> None:
    (a, b, *c), (y,) = op.inputs, op.outputs
    rows = len(a.shape) - 1
    _product(
        *(r, op, Stack.of(a, View.of(a.shape).transposed(op.order), 0, rows)),
        Stack.of(b, View.of(b.shape).transposed((0, 1) if op.trans_b else (1, 0)), 0, 1),
        Stack.of(y, View.of(y.shape), 0, rows),
        (c[0], View.of(c[0].shape).spread(y.shape)) if c and op.beta else None,
        alpha=op.alpha,
        beta=op.beta,
    )


def conv(r: ArrayRecorder, op: Conv) -> None:
    (x, w, *bias), (y,) = op.inputs, op.outputs
    batch, outputs, places = *y.shape[:2], prod(y.shape[2:])
    grouped = (op.group, outputs // op.group)
    result = Stack.of(y, View.of((batch, *grouped, places)).transposed((1, 0, 3, 2)), 1, 2)
    patches = {"slides": op.slides, "channels": x.shape[1], "group_channels": w.shape[1]}
    by_channel = View((batch, outputs, places), (0, 1, 0))
    _product(
        *(r, op, Stack(x, result.copies, result.rows, View.of((op.depth,)), patches)),
        Stack.of(w, View.of((*grouped, op.depth)), 1, 1),
        result,
        (bias[0], by_channel) if bias else None,
    )


def _product(
    r: ArrayRecorder,
    op: Product,
    x: Stack,
    w: Stack,
    y: Stack,
    bias: tuple[Array, View] | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> None:
    """y[copy, row, column] = `alpha` x[copy, row] . w[copy, column] + `beta` bias."""
    copies, rows, columns = (view.size for view in y.views)
    depth, element = padded(op.depth), y.array.element
    half = element.name == "float16"
    window = Window(0, columns, 1, 1, copies, depth, "float16" if half else "float32")
    room = min(BLOCK_BYTES, r.target.binding_bytes) // (4 * copies * max(depth, columns))
    block = min(max(room, 1), rows)
    tile = choose_tile(r, block, depth, copies * columns)

    weights: Bound = _lay_out(r, "weights", w, columns, 0, half=half, copies_first=True)
    if r.cpu and rows > tile.rows:
        weights = r.mirror(weights, copies * columns * depth // (1 + half), "weights/mirror")
    in_place = copies == 1 and block == rows and y.columns == View.of((columns,))
    in_place &= element == F32 and not bias and alpha == 1
    for first in range(0, rows, block):
        count = min(block, rows - first)
        inputs = Tensor(_lay_out(r, "inputs", x, count, first), Layout(copies, depth, depth))
        sums = r[y.array] if in_place else r.scratch("sums", count, copies * columns)
        products = Tensor(sums, Layout(copies, columns, columns))
        step: Reads = {"step": r.counts(count, first)}
        jobs = ceil_div(count, tile.rows) * copies
        multiply(r, tile, jobs, [(window, weights)], inputs, count, step, products, scale=1.0)
        if not in_place:
            reads = {**step, "sums": sums, "bias": r[bias[0]] if bias else None}
            finish = {"alpha": alpha, "beta": beta, "bias_view": bias and bias[1], "views": y.views}
            r.each("array_place", count * copies * columns, reads, r[y.array], element, **finish)


def _lay_out(
    r: ArrayRecorder,
    role: str,
    stack: Stack,
    rows: int,
    first: int,
    *,
    half: bool = False,
    copies_first: bool = False,
) -> Scratch:
    """Those rows as [row, copy, column] or [copy, row, column]; in f16 if `half`."""
    copies, columns = stack.copies.size, stack.columns.size
    row_words = copies * padded(columns) // (1 + half)
    whole, source = rows == stack.rows.size, r[stack.array]
    plain = (stack.rows.at("i"), stack.columns.at("i")) == (
        View((rows,), (padded(columns),)).at("i"),
        View.of((padded(columns),)).at("i"),
    )
    if whole and plain and copies == 1 and not half and not stack.patches:
        return Scratch(source.name, row_words)
    lasting = whole and r.is_input(stack.array) and not stack.patches
    if lasting:
        r.follows[len(r.dispatches)] = source.name
    laid = r.scratch(f"array{len(r.dispatches)}" if lasting else role, rows, row_words)
    r.each(
        "array_lay_out",
        rows * row_words,
        {"step": r.counts(rows, first), "x": source},
        laid,
        F32,
        views=stack.views,
        words=row_words // copies,
        half=half,
        copies_first=copies_first,
        **stack.patches,
    )
    return laid
