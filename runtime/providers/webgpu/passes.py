"""Submitting a recorded pass: as one command buffer if its operands all fit, else in pieces."""

from collections import deque
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.providers.base import Kernel
from runtime.providers.webgpu.device import Device
from runtime.providers.webgpu.dispatches import STEP, Dispatch
from runtime.providers.webgpu.layout import Scratch
from runtime.providers.webgpu.native import Command
from runtime.providers.webgpu.recorder import RESULTS, Recorder
from runtime.providers.webgpu.step import FIRST_TOKEN_BYTE
from runtime.store.allocation import Allocation
from runtime.store.cycle import Cycle


class Bindings:
    """Dispatches with their pipelines and bind groups, which follow the storage as it moves."""

    def __init__(
        self, device: Device, dispatches: list[Dispatch], operands: list[list[Allocation]]
    ) -> None:
        self._device, self._dispatches, self._operands = device, dispatches, operands
        self._bound: dict[int, tuple[list[Any], Command]] = {}

    def compile(self) -> None:
        for dispatch in self._dispatches:
            self._device.pipeline(dispatch.shader)

    def commands(self, steps: Sequence[int]) -> list[Command]:
        for index in steps:
            storages = [allocation.storage for allocation in self._operands[index]]
            if index not in self._bound or self._bound[index][0] != storages:
                dispatch = self._dispatches[index]
                command = self._device.command(
                    dispatch.shader, storages, dispatch.workgroups, timed=dispatch.collective
                )
                self._bound[index] = storages, command
        return [self._bound[index][1] for index in steps]


class BoundPass:
    """A pass whose dispatches have their pipelines and buffers."""

    def __init__(
        self,
        kernel: Kernel,
        device: Device,
        recorded: Recorder,
        scratch: dict[Scratch, Allocation],
        *,
        ahead: bool,
    ) -> None:
        self._kernel, self._device, self._dispatches = kernel, device, recorded.dispatches
        self._step, self._results = scratch[STEP], scratch[RESULTS]
        operands = [
            [scratch[b] if isinstance(b, Scratch) else b for b in dispatch.buffers]
            for dispatch in recorded.dispatches
        ]
        # The last step, after the dispatches, copies the results out.
        self.cycle = Cycle(kernel.allocator.store, [*operands, [self._results]])
        self._readbacks = deque(
            device.readback_buffer(4 * recorded.words[RESULTS]) for _ in range(2)
        )
        """They take turns, so that one pass can be read while the next one runs."""
        self._bindings = Bindings(device, recorded.dispatches, operands)
        self._ahead = ahead
        self._commands: list[Command] = []
        self._encoded: Any = None
        """The whole of the next pass, encoded ahead."""

    def prepare(self) -> None:
        """Compile, and get a resident pass ready to submit."""
        if self.cycle.resident and self._ahead:
            self._commands = self._bindings.commands(range(len(self._dispatches)))
            self._encoded = self._encode(self._commands, last=True)
        else:
            self._encoded = None
            self._bindings.compile()

    @property
    def ready(self) -> bool:
        """Whether starting it takes only a submission."""
        return self.cycle.settled and self._encoded is not None

    def start(self, words: NDArray[np.uint32], follower: Iterator[None] | None = None) -> Any:
        """Takes the contents of the step buffer, and returns the buffer that the results will be
        in. With a `follower`, the dispatches are submitted one by one, and it is advanced after
        each."""
        if not self.cycle.settled:
            self.cycle.settle()
            self.prepare()
        if follower:
            self.cycle.turn(lambda steps: self._submit_singly(steps, words, follower))
        elif self._encoded:
            return self._submit_encoded(words)
        else:
            self.cycle.turn(lambda steps: self._submit(steps, words))
        return self._readbacks[0]

    def start_early(self, words: NDArray[np.uint32]) -> Any:
        """When it is `ready`: as `start`, but its token is what the pass before it chooses."""
        relay = self._device.gpu.create_command_encoder()
        relay.copy_buffer_to_buffer(
            self._results.storage, 0, self._step.storage, FIRST_TOKEN_BYTE, 4
        )
        return self._submit_encoded(words, relay.finish())

    def _submit_encoded(self, words: NDArray[np.uint32], *before: Any) -> Any:
        self._hand_over(words)
        self._device.queue.submit([*before, self._encoded])
        self._readbacks.rotate()
        self._encoded = self._encode(self._commands, last=True)
        return self._readbacks[1]

    def _submit(self, steps: range, words: NDArray[np.uint32]) -> None:
        """Does not wait, so the next operands are read and uploaded while these steps compute."""
        if steps.start == 0:
            self._hand_over(words)
        last = len(self._dispatches) in steps
        commands = self._bindings.commands(steps[:-1] if last else steps)
        self._device.queue.submit([self._encode(commands, last=last)])

    def _submit_singly(
        self, steps: range, words: NDArray[np.uint32], follower: Iterator[None]
    ) -> None:
        for index in steps:
            self._submit(range(index, index + 1), words)
            next(follower, None)

    def _hand_over(self, words: NDArray[np.uint32]) -> None:
        started = perf_counter()
        self._device.queue.write_buffer(self._step.storage, 0, words)
        self._kernel.copy_seconds += perf_counter() - started

    def _encode(self, commands: list[Command], *, last: bool) -> Any:
        encoder, seconds = self._device.encode(commands)
        self._kernel.collective_seconds += seconds
        if last:
            readback = self._readbacks[0]
            encoder.copy_buffer_to_buffer(self._results.storage, 0, readback, 0, readback.size)
        return encoder.finish()
