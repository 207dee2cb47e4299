"""The process's one wgpu device, and the pipelines compiled on it."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import wgpu

from runtime.providers.base import UnsupportedError
from runtime.providers.webgpu.memory import (
    READBACK,
    TEXTURE_ROW_BYTES,
    WgpuMemory,
    is_out_of_memory,
)
from runtime.providers.webgpu.native import LOST, Command, Mapper, record
from runtime.providers.webgpu.shaders import GRID_WIDTH, Shader
from topologies.errors import SuperchipError
from topologies.units import ceil_div, format_bytes

LOOP_CAP = 65_535
"""Mesa's CPU drivers silently stop a thread after this many iterations, summed over its loops."""
DRIVER_ADVICE = (
    "Install your GPU's Vulkan driver, or Mesa's for the CPU (apt install mesa-vulkan-drivers)."
)


class NoAdapterError(SuperchipError):
    pass


@dataclass(frozen=True)
class Target:
    """What kernels are generated for."""

    cpu: bool
    """Selects the family for CPU adapters. There barriers and shared memory are slow, and what is
    read often is kept in textures: Mesa gathers texels ten times as fast as it reads buffers."""
    binding_bytes: int
    loop_cap: int | None
    threads: int
    """The most in a workgroup."""

    def check_binding(self, user: str, size: int) -> None:
        if size > self.binding_bytes:
            raise UnsupportedError(
                f"{user} needs {format_bytes(size)} in one binding, and this adapter stops at "
                f"{format_bytes(self.binding_bytes)}"
            )


class Device:
    def __init__(self, adapter: Any) -> None:
        info = adapter.info
        self.name = f"{info['device']} ({info['adapter_type']}, {info['backend_type']})"
        cpu = info["adapter_type"] == "CPU"
        limits = adapter.limits
        binding = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31)
        if cpu:
            binding = min(binding, limits["max-texture-dimension-2d"] * TEXTURE_ROW_BYTES)
        threads = limits["max-compute-invocations-per-workgroup"]
        self.target = Target(cpu, binding, LOOP_CAP if cpu else None, threads)
        self.gpu: Any = adapter.request_device_sync()
        self.queue: Any = self.gpu.queue
        self.mapper = Mapper(self.gpu, spin=not cpu)
        self.shares_ram = info["adapter_type"] in ("CPU", "IntegratedGPU")
        self.pipelines: dict[Shader, tuple[Any, Any]] = {}

    def memory(self) -> WgpuMemory:
        """One for each store, so that an interrupted upload leaves nothing mapped for the next."""
        return WgpuMemory(self.gpu, self.mapper, shares_ram=self.shares_ram)

    def readback_buffer(self, size: int) -> Any:
        return self.gpu.create_buffer(size=size, usage=READBACK)

    def pipeline(self, shader: Shader) -> tuple[Any, Any]:
        """Compiled on first use, with its bind group layout."""
        if shader not in self.pipelines:
            self.pipelines[shader] = self._compile(shader)
        return self.pipelines[shader]

    def command(
        self, shader: Shader, buffers: Sequence[Any], workgroups: int, *, timed: bool = False
    ) -> Command:
        """A dispatch of the shader on those buffers."""
        pipeline, layout = self.pipeline(shader)
        resources = (b.create_view() if isinstance(b, wgpu.GPUTexture) else b for b in buffers)
        entries = [{"binding": i, "resource": resource} for i, resource in enumerate(resources)]
        group = self.gpu.create_bind_group(layout=layout, entries=entries)
        width, height = min(workgroups, GRID_WIDTH), ceil_div(workgroups, GRID_WIDTH)
        return Command(pipeline, group, width, height, timed)

    def encode(self, commands: list[Command]) -> tuple[Any, float]:
        """An encoder that holds them, and the seconds spent on those that are timed."""
        encoder = self.gpu.create_command_encoder()
        compute = encoder.begin_compute_pass()
        seconds = record(compute, commands)
        compute.end()
        return encoder, seconds

    def submit(self, commands: list[Command]) -> None:
        if commands:
            self.queue.submit([self.encode(commands)[0].finish()])

    def _compile(self, shader: Shader) -> tuple[Any, Any]:
        def kind(name: str) -> dict[str, Any]:
            written = name in shader.writes
            if name in shader.textures:
                access = "write-only" if written else "read-only"
                return {"storage_texture": {"access": access, "format": "rgba32uint"}}
            return {"buffer": {"type": "storage" if written else "read-only-storage"}}

        layout = self.gpu.create_bind_group_layout(
            entries=[
                {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, **kind(name)}
                for i, name in enumerate(shader.reads + shader.writes)
            ]
        )
        stage = {"entry_point": shader.entry, "constants": dict(shader.overrides)}
        try:
            module = self.gpu.create_shader_module(code=shader.source(), label=shader.template)
            pipeline = self.gpu.create_compute_pipeline(
                layout=self.gpu.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": module, **stage},
            )
        except wgpu.GPUError as error:
            if shader.text is None:
                raise
            reason = str(error).strip()
            raise SuperchipError(f"{shader.template} does not compile: {reason}") from error
        return pipeline, layout

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Report a full or lost device as the user's problem, not as a crash."""
        try:
            yield
        except wgpu.GPUError as error:
            if "device is lost" in str(error):
                raise SuperchipError(LOST) from error
            if not is_out_of_memory(error):
                raise
            raise SuperchipError(
                f"{self.name} ran out of memory. Leave it more room with --vram-budget, or use "
                "`superchip simulate`, which times a model of any size."
            ) from error


@cache
def open_device(backend: str | None = None) -> Device:
    """The best adapter, or the best on one back end such as Vulkan or OpenGL.

    Devices leak when dropped, so each is opened once. `WGPU_BACKEND_TYPE` also names a back end.
    """
    if sys.platform == "linux":  # Mesa complains on stderr when this is unset.
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())
    backend = backend or os.environ.get("WGPU_BACKEND_TYPE")
    adapters = [
        adapter
        for adapter in wgpu.gpu.enumerate_adapters_sync()
        if not backend or adapter.info["backend_type"].lower() == backend.lower()
    ]
    if not adapters:
        raise NoAdapterError(f"wgpu found no {backend or 'graphics'} adapter. {DRIVER_ADVICE}")
    speed = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}

    def order(adapter: Any) -> tuple[int, bool]:
        return speed.get(adapter.info["adapter_type"], 2), adapter.info["backend_type"] == "OpenGL"

    best = min(adapters, key=order)
    try:
        return Device(best)
    except RuntimeError as error:
        raise NoAdapterError(
            f"wgpu cannot compute on {best.info['device']} by way of {best.info['backend_type']}. "
            f"{DRIVER_ADVICE}"
        ) from error
