"""The dispatches of an array graph, and its buffers."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from runtime.graph.arrays.base import FLOATS, Array, Element, Shape
from runtime.graph.arrays.graph import ArrayGraph
from runtime.providers.webgpu.device import Target
from runtime.providers.webgpu.dispatches import STEP, Bound, Dispatcher
from runtime.providers.webgpu.layout import Scratch
from runtime.providers.webgpu.step import StepWriter
from runtime.store.allocation import Allocation, as_bytes
from topologies.units import ceil_div

THREADS = 64


def word_type(element: Element) -> Element:
    """What the device holds for it."""
    if element.name in FLOATS:
        return np.dtype(np.float32)
    return np.dtype(np.int32 if element.kind == "i" else np.uint32)


@dataclass(frozen=True)
class View:
    """An array's elements in another order, or repeated."""

    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, shape: Shape) -> "View":
        return cls(shape, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def transposed(self, order: tuple[int, ...]) -> "View":
        return View(*(tuple(side[axis] for axis in order) for side in (self.shape, self.strides)))

    def spread(self, shape: Shape) -> "View":
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return View(shape, (*(0,) * (len(shape) - len(self.shape)), *own))

    def __getitem__(self, axes: slice) -> "View":
        return View(self.shape[axes], self.strides[axes])

    @property
    def size(self) -> int:
        return prod(self.shape)

    def at(self, number: str) -> str:
        """WGSL for the place of that element. Axes that lie end to end are taken as one."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if runs and stride == prod(runs[-1]):
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            elif size > 1:
                runs.append((size, stride))
        terms, inner = [], 1
        for size, stride in runs if self.size else ():
            if stride:
                terms.append(f"({number}) / {inner}u % {size}u * {stride}u")
            inner *= size
        return f"({' + '.join(terms) or '0u'})"


class ArrayRecorder(Dispatcher):
    """Buffers go by name, whatever the length of their rows."""

    def __init__(self, target: Target, graph: ArrayGraph) -> None:
        super().__init__(target, StepWriter([], 1).layout)
        self.graph = graph
        self.words[STEP] = 1
        self.follows: dict[int, str] = {}
        """Dispatches that only lay out an input, and so need run only after it is written."""
        self.narrow: dict[str, Scratch] = {}
        """For the inputs that arrive in f16, where they do."""
        self._counts: dict[tuple[int, int], Allocation] = {}
        self._homes = {
            name: self.scratch(f"array/{home.name}", home.size, 1)
            for name, home in graph.homes.items()
        }

    def __getitem__(self, array: Array) -> Scratch:
        return self._homes[array.name]

    def is_input(self, array: Array) -> bool:
        return self.graph.homes[array.name] in self.graph.inputs

    def widen_inputs(self) -> None:
        for array in (x for x in self.graph.inputs if x.element.name == "float16" and x.size):
            sent = self.scratch(f"sent/{array.name}", ceil_div(array.size, 2), 1)
            self.narrow[array.name], self.follows[len(self.dispatches)] = sent, self[array].name
            self.each("array_widen", array.size, {"x": sent}, self[array], np.dtype(np.float32))

    def counts(self, rows: int, first: int = 0) -> Allocation:
        """A step buffer: how many rows there are, and the number of the first."""
        words = np.array([rows, first, 0, 0], np.uint32)
        blank = Allocation(words.nbytes, load=as_bytes(words).copy)
        return self._counts.setdefault((rows, first), blank)

    def each(
        self,
        template: str,
        threads: int,
        reads: Mapping[str, Bound | None],
        y: Bound,
        element: Element,
        **constants: Any,
    ) -> None:
        """Dispatch a template that extends `array.wgsl`."""
        self.dispatch(
            template,
            ceil_div(threads, THREADS),
            reads,
            {"y": y},
            count=threads,
            threads=THREADS,
            element=element.name,
            word={"f": "f32", "i": "i32", "u": "u32"}[word_type(element).kind],
            **constants,
        )

    def check(self) -> None:
        self.target.check_binding("it", self.largest_bytes)
