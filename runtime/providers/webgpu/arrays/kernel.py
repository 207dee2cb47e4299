"""Runs an array graph as one command buffer or, if its buffers do not all fit, in pieces."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph.arrays.base import Array
from runtime.providers.arrays import ArrayKernel
from runtime.providers.webgpu.arrays.recorder import ArrayRecorder, word_type
from runtime.providers.webgpu.device import Device
from runtime.providers.webgpu.layout import Scratch
from runtime.providers.webgpu.passes import Bindings
from runtime.store.allocation import Allocation, Tier, as_bytes
from runtime.store.cycle import Cycle
from runtime.store.store import Store


class WgpuArrayKernel(ArrayKernel):
    def __init__(self, recorded: ArrayRecorder, device: Device, store: Store) -> None:
        super().__init__(recorded.graph, store)
        self._recorded, self._device, self._store = recorded, device, store
        self._buffers: dict[str, Allocation] = {}
        for scratch in recorded.words:
            # A texture is filled just before it is read, and cannot be read back.
            blank = Allocation(0, scratch=scratch.texture, texture=scratch.texture)
            buffer = self._buffers.setdefault(scratch.name, blank)
            buffer.size = max(buffer.size, recorded.size(scratch))
        operands = [
            [self._buffers[b.name] if isinstance(b, Scratch) else b for b in dispatch.buffers]
            for dispatch in recorded.dispatches
        ]
        for buffer in dict.fromkeys([*self._buffers.values(), *(b for o in operands for b in o)]):
            self.allocator.add(buffer)
        self._bindings = Bindings(device, recorded.dispatches, operands)
        self._cycle = Cycle(store, operands)
        self._up_to_date: set[int] = set()
        self._bindings.compile()

    def _write(self, index: int, values: NDArray[Any]) -> None:
        array = self.graph.inputs[index]
        if sent := self._recorded.narrow.get(array.name):
            buffer, data = self._buffers[sent.name], as_bytes(values)
            data = np.pad(data, (0, 2)) if array.size % 2 else data
        else:
            buffer = self._buffer(array)
            data = as_bytes(values.astype(word_type(array.element), copy=False))
        with self._device.guarded():
            self._store.promote(buffer, Tier.VRAM)
            self._store.write(buffer, 0, data)
        name, follows = self._recorded[array].name, self._recorded.follows
        self._up_to_date = {step for step in self._up_to_date if follows[step] != name}

    def _run(self, times: int) -> None:
        with self._device.guarded():
            for _ in range(times):
                self._cycle.turn(self._submit)
            self._device.mapper.wait()

    def _submit(self, steps: range) -> None:
        due = [step for step in steps if step not in self._up_to_date]
        self._device.submit(self._bindings.commands(due))
        self._up_to_date.update(step for step in due if step in self._recorded.follows)

    def _read(self, index: int) -> NDArray[Any]:
        array = self.graph.outputs[index]
        words = self._store.read(self._buffer(array), 0, 4 * array.size)
        values = words.view(word_type(array.element)).astype(array.element, copy=False)
        return np.reshape(values, array.shape)

    def _buffer(self, array: Array) -> Allocation:
        return self._buffers[self._recorded[array].name]
