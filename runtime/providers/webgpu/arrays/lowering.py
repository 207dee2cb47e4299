"""From array ops to dispatches."""

from collections.abc import Callable
from math import prod
from typing import Any

from runtime.graph.arrays import ops, windows
from runtime.graph.arrays.base import ELEMENTS, FLOATS, ArrayOp
from runtime.graph.arrays.graph import ArrayGraph
from runtime.graph.graph import OUTSIDE
from runtime.providers.base import Node, UnsupportedError
from runtime.providers.webgpu.arrays import products
from runtime.providers.webgpu.arrays.recorder import ArrayRecorder, View
from runtime.providers.webgpu.device import Target

DEVICE_ELEMENTS = frozenset(name for name in ELEMENTS if not name.endswith("64"))
NARROWEST_PRODUCT = 8
"""A group with fewer output channels would leave most of a tile idle."""


def elementwise(r: ArrayRecorder, op: ArrayOp) -> None:
    y, views = op.outputs[0], [View.of(x.shape) for x in op.inputs]
    if isinstance(op, ops.Transpose):
        views = [views[0].transposed(op.order)]
    elif isinstance(op, ops.BatchNormalization):
        if op.training_mode:
            raise UnsupportedError("it has no kernel for training_mode")
        views[1:] = [View.of((*x.shape, *(1,) * (len(y.shape) - 2))) for x in op.inputs[1:]]
    r.each(
        "array_map",
        y.size,
        {f"x{index}": r[x] for index, x in enumerate(op.inputs)},
        r[y],
        y.element,
        op=type(op).__name__,
        views=tuple(view.spread(y.shape) for view in views),
        epsilon=op.attributes.get("epsilon"),
    )


def softmax(r: ArrayRecorder, op: ops.Softmax) -> None:
    (x,), (y,), (outer, length, inner) = op.inputs, op.outputs, op.extents
    lanes = 1 if r.cpu or length < 256 else 64
    sizes = {"length": length, "inner": inner, "lanes": lanes, "iterations": 3 * length}
    r.each("array_softmax", outer * inner * lanes, {"x": r[x]}, r[y], y.element, **sizes)


def slide(r: ArrayRecorder, op: windows.Windowed) -> None:
    """A thread goes through each window."""
    (x, *weights), (y,) = op.inputs, op.outputs
    group_channels = weights[0].shape[1] if weights else 1
    r.each(
        "array_window",
        y.size,
        dict(zip(("x", "w", "bias"), map(r.__getitem__, op.inputs), strict=False)),
        r[y],
        y.element,
        iterations=group_channels * prod(s.taps for s in op.slides),
        op=type(op).__name__,
        slides=op.slides,
        channels=x.shape[1],
        group_channels=group_channels,
        outputs=y.shape[1],
        groups=op.attributes.get("group", x.shape[1]),
        count_pads=op.attributes.get("count_include_pad"),
    )


def conv(r: ArrayRecorder, op: windows.Conv) -> None:
    wide = op.outputs[0].shape[1] // op.group >= NARROWEST_PRODUCT or op.depth > 1024
    (products.conv if wide else slide)(r, op)


ARRAY_LOWERINGS: dict[type[ArrayOp], Callable[..., Any]] = {
    **dict.fromkeys((ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Transpose), elementwise),
    **dict.fromkeys((ops.Relu, ops.Sigmoid, ops.Tanh, ops.BatchNormalization), elementwise),
    ops.Reshape: lambda *_: None,
    ops.Softmax: softmax,
    ops.MatMul: products.matmul,
    ops.Gemm: products.gemm,
    windows.MaxPool: slide,
    windows.AveragePool: slide,
    windows.Conv: conv,
}


def lower_arrays(graph: ArrayGraph, target: Target) -> ArrayRecorder:
    """Raises `UnsupportedError` for what the kernels or the adapter cannot do."""
    r = ArrayRecorder(target, graph)
    r.check()
    for op in graph.ops:
        r.node = Node(op, OUTSIDE, 0)
        if op is graph.ops[0]:
            r.widen_inputs()
        if isinstance(op, ops.Product) and op.inputs[0].element.name not in FLOATS:
            raise UnsupportedError("it multiplies only matrices of floats")
        if op.outputs[0].size:
            ARRAY_LOWERINGS[type(op)](r, op)
    r.check()
    return r
