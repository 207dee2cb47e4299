"""The ops that slide a window over [batch, channel, ...]."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from runtime.graph.arrays.base import NUMBERS, ArrayOp, AxisMap, Element, Shape, require
from runtime.graph.arrays.ops import Product
from topologies.units import ceil_div

LARGEST_PLANE = 2**30


class Slide(NamedTuple):
    """Along one axis, tap `t` of window `w` reads at `w * stride + t * dilation - before`."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    windows: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def over_pads(self) -> "Slide":
        """The same windows, with the pads taken as part of the input."""
        return self._replace(size=self.before + self.size + self.after, before=0, after=0)


@dataclass(frozen=True)
class Windowed(ArrayOp):
    kernel_shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET"

    @property
    def slides(self) -> tuple[Slide, ...]:
        raise NotImplementedError

    def _slide(self, kernel: Shape, ceil: bool) -> tuple[Slide, ...]:
        sizes = self.inputs[0].shape[2:]
        rank = len(sizes)
        strides, dilations = self.strides or (1,) * rank, self.dilations or (1,) * rank
        pads = self.pads or (0,) * 2 * rank
        lengths = {len(kernel), len(strides), len(dilations), len(pads) / 2}
        require(rank and lengths == {rank}, f"needs its window given for {rank} spatial axes")
        require(min(*kernel, *strides, *dilations) > 0, "needs positive sizes and steps")
        require(min(pads) >= 0, "cannot have negative pads")
        require(self.auto_pad == "NOTSET" or not any(pads), "cannot have both pads and auto_pad")
        axes = zip(sizes, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
        slides = tuple(self._fit(Slide(*axis), ceil) for axis in axes)
        plane = prod(s.before + s.size + s.after + s.stride + s.dilation for s in slides)
        require(plane <= LARGEST_PLANE, f"pads a channel past {LARGEST_PLANE:,} elements")
        return slides

    def _fit(self, slide: Slide, ceil: bool) -> Slide:
        if self.auto_pad.startswith("SAME"):
            windows = ceil_div(slide.size, slide.stride)
            padding = max((windows - 1) * slide.stride + slide.reach - slide.size, 0)
            before = (padding + (self.auto_pad == "SAME_LOWER")) // 2
            return slide._replace(before=before, after=padding - before, windows=windows)
        room = slide.before + slide.size + slide.after - slide.reach
        windows = room // slide.stride + 1
        if ceil and self.auto_pad == "NOTSET":
            windows = ceil_div(room, slide.stride) + 1
            windows -= (windows - 1) * slide.stride >= slide.before + slide.size
        require(windows > 0, "has a window larger than its padded input")
        return slide._replace(windows=windows)

    def axis_maps(self) -> Sequence[AxisMap]:
        return self._by_sample(len(self.outputs) == 1)  # MaxPool's indices count the samples.


@dataclass(frozen=True)
class Pool(Windowed):
    ceil_mode: bool = False

    @cached_property
    def slides(self) -> tuple[Slide, ...]:
        return self._slide(self.kernel_shape, self.ceil_mode)

    def shape(self) -> Shape:
        return (*self.inputs[0].shape[:2], *(slide.windows for slide in self.slides))


@dataclass(frozen=True)
class MaxPool(Pool):
    storage_order: Literal[0, 1] = 0
    """Of the indices, its second output: 1 numbers the spatial axes column by column."""

    elements = NUMBERS

    def results(self) -> list[tuple[Shape, Element]]:
        return [*super().results(), (self.shape(), np.dtype(np.int64))]


@dataclass(frozen=True)
class AveragePool(Pool):
    count_include_pad: bool = False
    """The pads count, but not what `ceil_mode` lets a window overhang them by."""


@dataclass(frozen=True)
class Conv(Windowed, Product):
    """Cross-correlation with weights [outputs, inputs / `group`, ...], and perhaps a bias."""

    group: int = 1

    arity = (2, 3)

    @cached_property
    def slides(self) -> tuple[Slide, ...]:
        return self._slide(self.inputs[1].shape[2:], ceil=False)

    @property
    def depth(self) -> int:
        return prod(self.inputs[1].shape[1:])

    def shape(self) -> Shape:
        x, w, *bias = (array.shape for array in self.inputs)
        agree = len(x) == len(w) > 2 and self.group > 0 and x[1] == w[1] * self.group
        require(
            agree and w[0] % self.group == 0,
            f"cannot apply weights {list(w)} to {list(x)} with group {self.group}",
        )
        require(self.kernel_shape in ((), w[2:]), "has a kernel_shape unlike its weights'")
        require(bias in ([], [w[:1]]), "needs one bias for each output channel")
        return (x[0], w[0], *(slide.windows for slide in self.slides))
