"""Kernels of array graphs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import astuple
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph.arrays.graph import ArrayGraph
from runtime.providers.accounting import Compiled, MemoryUsage
from runtime.store.store import Store
from topologies.errors import SuperchipError


class ArrayKernel(Compiled, ABC):
    """Inputs and outputs go by position. An input stays until it is written again."""

    def __init__(self, graph: ArrayGraph, store: Store) -> None:
        super().__init__(store)
        self.graph = graph
        self._unwritten = set(range(len(graph.inputs)))
        self._ran = False

    def execute(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        if len(inputs) != len(self.graph.inputs):
            raise SuperchipError(
                f"The kernel takes {len(self.graph.inputs)} inputs, not {len(inputs)}."
            )
        for index, values in enumerate(inputs):
            self.write(index, values)
        self.run()
        return [self.read(index) for index in range(len(self.graph.outputs))]

    def write(self, index: int, values: NDArray[Any]) -> None:
        wanted, values = self.graph.inputs[index], np.asarray(values)
        if (values.shape, values.dtype) != (wanted.shape, wanted.element):
            raise SuperchipError(
                f"Input {index} must be {wanted}, not {values.dtype.name}{list(values.shape)}."
            )
        self._write(index, values)
        self._unwritten.discard(index)

    def run(self, times: int = 1) -> None:
        """Returns when the work is done."""
        if self._unwritten:
            raise SuperchipError(f"Input {min(self._unwritten)} has not been written.")
        started = perf_counter()
        self._run(times)
        self._tally(perf_counter() - started, times)
        self._ran = True

    def read(self, index: int) -> NDArray[Any]:
        if not self._ran:
            raise SuperchipError("The kernel has not run.")
        return self._read(index)

    def release(self) -> None:
        """Give the memory back. The kernel stays compiled, and needs its inputs again."""
        self.allocator.note()
        for allocation in self.allocator.live:
            self.allocator.store.forget(allocation)
        self._unwritten, self._ran = set(range(len(self.graph.inputs))), False

    @abstractmethod
    def _write(self, index: int, values: NDArray[Any]) -> None: ...

    @abstractmethod
    def _run(self, times: int) -> None: ...

    @abstractmethod
    def _read(self, index: int) -> NDArray[Any]: ...


class RelayKernel(ArrayKernel):
    """A graph whose parts run on different providers, and meet in the host's memory."""

    def __init__(self, graph: ArrayGraph, store: Store, parts: Sequence[ArrayKernel]) -> None:
        super().__init__(graph, store)
        self._parts = parts
        self._results: dict[str, NDArray[Any]] = {}

    def memory_usage(self) -> MemoryUsage:
        usages = (astuple(part.memory_usage()) for part in self._parts)
        return MemoryUsage(*map(sum, zip(*usages, strict=True)))

    def release(self) -> None:
        super().release()
        self._results.clear()
        for part in self._parts:
            part.release()

    def _write(self, index: int, values: NDArray[Any]) -> None:
        self._hand_on(self.graph.inputs[index].name, values)

    def _run(self, times: int) -> None:
        for part in list(self._parts) * times:
            part.run()
            for index, array in enumerate(part.graph.outputs):
                self._hand_on(array.name, part.read(index))

    def _read(self, index: int) -> NDArray[Any]:
        return self._results[self.graph.outputs[index].name].copy()

    def _hand_on(self, name: str, values: NDArray[Any]) -> None:
        if any(array.name == name for array in self.graph.outputs):
            self._results[name] = values.copy()
        for part in self._parts:
            for index, array in enumerate(part.graph.inputs):
                if array.name == name:
                    part.write(index, values)
