"""The mathematics of each array op."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from runtime.graph.arrays import ops, windows
from runtime.graph.arrays.base import FLOATS, ArrayOp
from runtime.graph.arrays.windows import Slide
from runtime.providers.reference.compute import sigmoid, softmax

Values = NDArray[Any]
MatMul = Callable[[Values, Values], Values]

PATCH_ELEMENTS = 2**22
"""Of a convolution's input, laid out window by window, that are multiplied at once."""
FEW_TAPS = 64


def evaluate(op: ArrayOp, inputs: Sequence[Values], matmul: MatMul = np.matmul) -> list[Values]:
    """16-bit floats are computed in f32, and the result is rounded."""
    if not any(array.size for array in op.outputs):
        return [np.empty(array.shape, array.element) for array in op.outputs]
    wide = [
        x.astype(np.float32) if x.dtype.name in FLOATS and x.itemsize < 4 else x for x in inputs
    ]
    with np.errstate(all="ignore"):
        results = zip(_evaluate(op, wide, matmul), op.outputs, strict=False)
        return [np.asarray(values, array.element) for values, array in results]


def _evaluate(op: ArrayOp, inputs: Sequence[Values], matmul: MatMul) -> list[Values]:
    x, *rest = inputs
    match op:
        case ops.Add():
            return [x + rest[0]]
        case ops.Sub():
            return [x - rest[0]]
        case ops.Mul():
            return [x * rest[0]]
        case ops.Div():
            return [x / rest[0] if x.dtype.kind == "f" else (x - np.fmod(x, rest[0])) // rest[0]]
        case ops.Relu():
            return [np.maximum(x, 0)]
        case ops.Sigmoid():
            return [sigmoid(x)]
        case ops.Tanh():
            return [np.tanh(x)]
        case ops.Reshape():
            return [x.reshape(op.outputs[0].shape)]
        case ops.Transpose():
            return [x.transpose(op.order)]
        case ops.Softmax():
            return [softmax(x, tuple(op.axes))]
        case ops.BatchNormalization():
            return _normalise(op, *inputs)
        case ops.MatMul():
            return [matmul(x, rest[0])]
        case ops.Gemm():
            y = _scaled(
                op.alpha, matmul(x.transpose(op.order), rest[0].T if op.trans_b else rest[0])
            )
            return [y + _scaled(op.beta, rest[1]) if rest[1:] and op.beta else y]
        case windows.MaxPool():
            return _max_pool(op, x)
        case windows.AveragePool():
            return [_average_pool(op, x)]
        case windows.Conv():
            return [_convolve(op, matmul, *inputs)]
    raise NotImplementedError(op)


def _scaled(factor: float, x: Values) -> Values:
    return x if factor == 1 else factor * x


def _normalise(op: ops.BatchNormalization, x: Values, *parameters: Values) -> list[Values]:
    scale, bias, mean, variance = parameters
    running = []
    if op.training_mode:
        others = tuple(axis for axis in range(x.ndim) if axis != 1)
        pairs = (mean, mean := x.mean(others)), (variance, variance := x.var(others))
        running = [old * op.momentum + new * (1 - op.momentum) for old, new in pairs]
    factor, bias, mean = (
        np.reshape(v, (-1,) + (1,) * (x.ndim - 2))
        for v in (scale / np.sqrt(variance + op.epsilon), bias, mean)
    )
    return [(x - mean) * factor + bias, *running]


def _patches(x: Values, slides: Sequence[Slide], fill: float) -> Values:
    """A view [batch, channel, window..., tap...]."""
    ends = [max((s.windows - 1) * s.stride + s.reach - s.before - s.size, 0) for s in slides]
    pads = [(0, 0), (0, 0), *((s.before, end) for s, end in zip(slides, ends, strict=True))]
    padded = np.pad(x, pads, constant_values=fill) if np.any(pads) else x
    view = sliding_window_view(padded, [s.reach for s in slides], tuple(range(2, x.ndim)))
    starts = (slice(0, s.windows * s.stride, s.stride) for s in slides)
    taps = (slice(None, None, s.dilation) for s in slides)
    return np.asarray(view[:, :, *starts, *taps])


def _fold(combine: np.ufunc, patches: Values, rank: int) -> Values:
    """NumPy is slow to reduce short axes, so a small window goes tap by tap."""
    taps = patches.shape[-rank:]
    if prod(taps) > FEW_TAPS:
        return np.asarray(combine.reduce(patches, tuple(range(-rank, 0))))
    return reduce(combine, (patches[(..., *tap)] for tap in np.ndindex(taps)))


def _max_pool(op: windows.MaxPool, x: Values) -> list[Values]:
    rank = len(op.slides)
    patches = _patches(x, op.slides, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min)
    highest = _fold(np.maximum, patches, rank)
    if len(op.outputs) == 1:
        return [highest]
    plane = prod(x.shape[2:])
    within = np.arange(plane).reshape(x.shape[2:], order="F" if op.storage_order else "C")
    numbers = np.arange(0, x.size, plane).reshape(x.shape[:2] + (1,) * rank) + within
    places, values = (
        p.reshape(*highest.shape, -1) for p in (_patches(numbers, op.slides, -1), patches)
    )
    chosen = ((values == highest[..., None]) | (values != values)) & (places >= 0)
    return [highest, np.take_along_axis(places, chosen.argmax(-1, keepdims=True), -1)[..., 0]]


def _average_pool(op: windows.AveragePool, x: Values) -> Values:
    def sums(values: Values, slides: Sequence[Slide]) -> Values:
        return _fold(np.add, _patches(values, slides, 0), len(slides))

    counted = [s.over_pads() if op.count_include_pad else s for s in op.slides]
    ones = np.ones((1, 1, *(s.size for s in counted)), x.dtype)
    return np.asarray(sums(x, op.slides) / sums(ones, counted))


def _convolve(op: windows.Conv, matmul: MatMul, x: Values, w: Values, *bias: Values) -> Values:
    rank, shape = len(op.slides), op.outputs[0].shape[1:]
    places = prod(shape[1:])
    patches = np.moveaxis(_patches(x, op.slides, 0), range(-rank, 0), range(2, 2 + rank))
    matrices = w.reshape(op.group, len(w) // op.group, op.depth)
    y = np.empty((len(x), *shape), x.dtype)
    step = max(PATCH_ELEMENTS // max(op.group * op.depth * places, 1), 1)
    for first in range(0, len(x), step):
        block = patches[first : first + step]
        columns = block.reshape(len(block), op.group, op.depth, places)
        y[first : first + step] = matmul(matrices, columns).reshape(-1, *shape)
    if bias:
        y += bias[0].reshape((-1,) + (1,) * rank)
    return y
