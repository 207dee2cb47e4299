"""The device's buffers and textures, as the store's VRAM tier."""

from collections import deque
from typing import Any

import numpy as np
import wgpu

from runtime.providers.webgpu.native import Mapper
from runtime.providers.webgpu.shaders import TEXTURE_WIDTH
from runtime.store.allocation import Bytes
from topologies.units import MIB, ceil_div

TEXTURE_ROW_BYTES = 16 * TEXTURE_WIDTH
STAGING_BYTES = 16 * MIB
STAGING_BUFFERS = 3

READBACK = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_STAGING = wgpu.BufferUsage.MAP_WRITE | wgpu.BufferUsage.COPY_SRC
_TEXTURE = wgpu.TextureUsage.STORAGE_BINDING | wgpu.TextureUsage.COPY_DST


def is_out_of_memory(error: wgpu.GPUError) -> bool:
    return isinstance(error, wgpu.GPUOutOfMemoryError) or "memory" in str(error).lower()


class WgpuMemory:
    """A texture is whole rows, is uploaded whole, and is never read back."""

    def __init__(self, gpu: Any, mapper: Mapper, *, shares_ram: bool) -> None:
        self.shares_ram = shares_ram
        self._gpu, self._mapper = gpu, mapper
        self._staging: deque[Any] = deque()
        self._readback: Any = None
        self._destroyed = False

    def create(self, size: int, texture: bool) -> Any:
        if self._destroyed:  # That memory comes back only when the work that uses it is done.
            self._mapper.wait()
            self._destroyed = False
        try:
            if texture:
                extent = (TEXTURE_WIDTH, ceil_div(size, TEXTURE_ROW_BYTES), 1)
                return self._gpu.create_texture(size=extent, format="rgba32uint", usage=_TEXTURE)
            return self._gpu.create_buffer(size=size, usage=_STORAGE)
        except wgpu.GPUError as error:
            if is_out_of_memory(error):
                return None
            raise

    def destroy(self, storage: Any) -> None:
        storage.destroy()
        self._destroyed = True

    def upload(self, storage: Any, offset: int, data: Bytes) -> None:
        """Through a ring of staging buffers: the host fills one while the device computes and
        empties the others. `write_buffer` would allocate as much again as it is given."""
        for start in range(0, data.size, STAGING_BYTES):
            piece = data[start : start + STAGING_BYTES]
            staging = self._next_staging(piece.size)
            self._mapper.write(staging, piece)
            encoder = self._gpu.create_command_encoder()
            if isinstance(storage, wgpu.GPUTexture):
                encoder.copy_buffer_to_texture(
                    {"buffer": staging, "bytes_per_row": TEXTURE_ROW_BYTES},
                    {"texture": storage, "origin": (0, start // TEXTURE_ROW_BYTES, 0)},
                    (TEXTURE_WIDTH, piece.size // TEXTURE_ROW_BYTES, 1),
                )
            else:
                encoder.copy_buffer_to_buffer(staging, 0, storage, offset + start, piece.size)
            self._gpu.queue.submit([encoder.finish()])

    def download(self, storage: Any, offset: int, size: int) -> Bytes:
        """Through a buffer that is kept: `read_buffer` makes a new one for each call."""
        data = np.empty(size, np.uint8)
        for start in range(0, size, STAGING_BYTES):
            piece = data[start : start + STAGING_BYTES]
            readback, self._readback = self._readback, None  # It stays mapped if interrupted.
            if readback is None or readback.size < piece.size:
                readback = self._gpu.create_buffer(size=piece.size, usage=READBACK)
            encoder = self._gpu.create_command_encoder()
            encoder.copy_buffer_to_buffer(storage, offset + start, readback, 0, piece.size)
            self._gpu.queue.submit([encoder.finish()])
            self._mapper.read_into(readback, piece)
            self._readback = readback
        return data

    def copy(self, source: Any, target: Any, size: int) -> None:
        encoder = self._gpu.create_command_encoder()
        encoder.copy_buffer_to_buffer(source, 0, target, 0, size)
        self._gpu.queue.submit([encoder.finish()])

    def wait(self) -> None:
        self._mapper.wait()

    def _next_staging(self, size: int) -> Any:
        """They grow with what is sent, as wgpu clears each new one and tiny models are common."""
        staging = self._staging.popleft() if len(self._staging) == STAGING_BUFFERS else None
        if staging is None or staging.size < size:
            staging = self._gpu.create_buffer(size=size, usage=_STAGING)
        self._staging.append(staging)
        return staging
