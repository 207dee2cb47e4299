"""The calls of every decode step and upload, made on wgpu-native's C interface.

Through wgpu-py, a dispatch costs twice as much, and a read goes by way of a polling thread whose
wake-ups can take as long as a small model's whole step. This is why wgpu is pinned to one minor
version. Errors still surface: wgpu validates a pass when its encoder finishes.
"""

from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from wgpu.backends.wgpu_native._ffi import ffi, lib

from runtime.store.allocation import Bytes
from topologies.errors import SuperchipError

LOST = "The wgpu device was lost. Try again, or use --provider numpy."


class Command(NamedTuple):
    pipeline: Any
    bind_group: Any
    width: int
    height: int
    timed: bool


def record(compute_pass: Any, commands: list[Command]) -> float:
    """Returns the seconds spent on the commands that are `timed`."""
    handle, null, seconds = compute_pass._internal, ffi.NULL, 0.0
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
    dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
    for pipeline, bind_group, width, height, timed in commands:
        started = perf_counter() if timed else 0.0
        set_pipeline(handle, pipeline._internal)
        set_bind_group(handle, 0, bind_group._internal, 0, null)
        dispatch(handle, width, height, 1)
        if timed:
            seconds += perf_counter() - started
    return seconds


class Mapper:
    """Reads and writes mappable buffers on the calling thread."""

    def __init__(self, device: Any, *, spin: bool) -> None:
        """Spinning, as CUDA does, beats sleeping unless the adapter needs this core."""
        self._device, self._block = device, not spin
        self._statuses: list[int | BaseException] = []
        self._callback = ffi.callback(
            "void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)",
            lambda status, *_: self._statuses.append(status),
            # Ctrl-C during a wait is raised in the callback, where cffi would print and drop it.
            onerror=lambda _, error, __: self._statuses.append(error),
        )
        fields = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": self._callback}
        self._info = ffi.new("WGPUBufferMapCallbackInfo *", fields)

    def read(self, buffer: Any) -> NDArray[np.uint32]:
        data = np.empty(buffer.size, np.uint8)
        self.read_into(buffer, data)
        return data.view(np.uint32)

    def read_into(self, buffer: Any, data: Bytes) -> None:
        data[:] = np.frombuffer(self._map(buffer, lib.WGPUMapMode_Read, data.size), np.uint8)
        lib.wgpuBufferUnmap(buffer._internal)

    def write(self, buffer: Any, data: Bytes) -> None:
        np.frombuffer(self._map(buffer, lib.WGPUMapMode_Write, data.size), np.uint8)[:] = data
        lib.wgpuBufferUnmap(buffer._internal)

    def wait(self) -> None:
        """For all the work that has been submitted."""
        lib.wgpuDevicePoll(self._device._internal, True, ffi.NULL)

    def _map(self, buffer: Any, mode: int, size: int) -> Any:
        """Waits for the work that uses the buffer."""
        handle = buffer._internal
        self._statuses.clear()
        lib.wgpuBufferMapAsync(handle, mode, 0, size, self._info[0])
        lib.wgpuDevicePoll(self._device._internal, False, ffi.NULL)
        while not self._statuses:
            lib.wgpuDevicePoll(self._device._internal, self._block, ffi.NULL)
        if isinstance(self._statuses[-1], BaseException):
            raise self._statuses[-1]
        if self._statuses[-1] != lib.WGPUMapAsyncStatus_Success:
            raise SuperchipError(LOST)
        return ffi.buffer(lib.wgpuBufferGetMappedRange(handle, 0, size), size)
