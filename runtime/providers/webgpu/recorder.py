"""What lowering writes into: the dispatches of one pass, and the scratch buffers that they need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from runtime.graph.attention import Rotation
from runtime.graph.collectives import Collective
from runtime.graph.tensors import Value
from runtime.graph.work import Measure
from runtime.providers.base import Node, Subgraph
from runtime.providers.webgpu.cache import DeviceCache
from runtime.providers.webgpu.device import Target
from runtime.providers.webgpu.layout import Layout, Scratch, Tensor, padded
from runtime.providers.webgpu.memory import TEXTURE_ROW_BYTES
from runtime.providers.webgpu.shaders import Shader
from runtime.providers.webgpu.step import StepWriter
from runtime.providers.webgpu.weights import DeviceWeights
from runtime.store.allocation import Allocation
from topologies.errors import SuperchipError
from topologies.units import ceil_div, round_up

Bound = Tensor | Scratch | Allocation
Reads = dict[str, Bound | None]
"""By binding name. What is None is not bound."""

STEP = Scratch("step", 1)
RESULTS = Scratch("results", 1)
"""What the host reads back: a token for each output, then the experts that each row chose."""


@dataclass(frozen=True)
class Shape:
    """Upper bounds for a pass. Kernels read the true counts from the step buffer."""

    rows: int
    outputs: int
    context: int
    cache_pages: int
    step_words: int


@dataclass(frozen=True)
class Dispatch:
    shader: Shader
    buffers: tuple[Scratch | Allocation, ...]
    workgroups: int
    node: Node

    @property
    def collective(self) -> bool:
        return isinstance(self.node.op, Collective)


@dataclass(frozen=True)
class Resources:
    """What all passes of a kernel share."""

    target: Target
    subgraph: Subgraph
    weights: DeviceWeights
    cache: DeviceCache
    step: StepWriter
    routed_layers: list[int]
    top_k: int


class Recorder:
    def __init__(self, resources: Resources, shape: Shape) -> None:
        self.resources = resources
        self.shape = shape
        self.cpu = resources.target.cpu
        self.weights = resources.weights
        self.node: Node = resources.subgraph.nodes[0]
        """The one being lowered."""
        self.tensors: dict[str, Tensor] = {}
        self.made: dict[tuple[int, str], Tensor] = {}
        """By the identity of the node and the name of its output."""
        self.dispatches: list[Dispatch] = []
        results = shape.rows * (1 + len(resources.routed_layers) * resources.top_k)
        self.words: dict[Scratch, int] = {RESULTS: results, STEP: shape.step_words}
        self.largest_bytes = 4 * results

    def __getitem__(self, value: Value) -> Tensor:
        return self.tensors[value.name]

    def size(self, scratch: Scratch) -> int:
        return round_up(4 * self.words[scratch], TEXTURE_ROW_BYTES if scratch.texture else 16)

    @cached_property
    def scratch_bytes(self) -> int:
        """Of the finished pass."""
        return sum(map(self.size, self.words))

    @cached_property
    def operand_bytes(self) -> int:
        """The most weights and cache that one dispatch of the finished pass binds."""
        return max(
            (sum(b.size for b in d.buffers if isinstance(b, Allocation)) for d in self.dispatches),
            default=0,
        )

    def rows(self, value: Value) -> int:
        return self.shape.outputs if value.rows is Measure.OUTPUTS else self.shape.rows

    def rotation_offset(self, rotation: Rotation) -> int:
        step = self.resources.step
        return step.layout.rotation_offsets[step.rotations.index(rotation)]

    def scratch(self, name: str, rows: int, row_words: int, *, texture: bool = False) -> Scratch:
        scratch = Scratch(name, row_words, texture)
        self.words[scratch] = max(self.words.get(scratch, 0), max(rows, 1) * row_words)
        self.largest_bytes = max(self.largest_bytes, 4 * self.words[scratch])
        return scratch

    def mirror(self, source: Bound, words: int) -> Scratch:
        """A texture with the buffer's first words, for the next dispatch to read."""
        mirror = self.scratch("mirror", words, 1, texture=True)
        buffer = source.scratch if isinstance(source, Tensor) else source
        self.dispatch(
            "mirror", ceil_div(words, 4 * 256), {"source": buffer}, {"mirror": mirror}, threads=256
        )
        return mirror

    def temporary(self, name: str, rows: int, copies: int, width: int) -> Tensor:
        # The width is part of the name, so that no other user dirties the padding.
        scratch = self.scratch(f"{name}/{width}", rows, copies * padded(width))
        return Tensor(scratch, Layout(copies, padded(width), width))

    def output(self, values: Sequence[Value], copies: int) -> Tensor:
        """One buffer for the values, each padded, side by side."""
        *leading, last = (value.axis.width for value in values)
        width = sum(map(padded, leading)) + last
        tensor = self.temporary(values[0].name, self.rows(values[0]), copies, width)
        offset = 0
        for value in values:
            layout = replace(tensor.layout, offset=offset, width=value.axis.width)
            self.tensors[value.name] = Tensor(tensor.scratch, layout)
            self.made[id(self.node), value.name] = self[value]
            offset += padded(value.axis.width)
        return tensor

    def dispatch(
        self,
        template: str,
        workgroups: int,
        reads: Mapping[str, Bound | None],
        writes: Mapping[str, Bound],
        *,
        iterations: int = 0,
        **constants: Any,
    ) -> None:
        """A tensor's layout becomes a constant under its binding's name. `iterations` is the most
        that one thread loops."""
        cap = self.resources.target.loop_cap
        if cap and iterations >= cap:
            raise SuperchipError(
                f"{self.node.op.name} would loop {iterations:,} times, and this CPU adapter stops "
                f"at {cap:,}. Use a GPU or --provider numpy."
            )
        if not workgroups:
            return
        read = {"step": STEP} | {name: bound for name, bound in reads.items() if bound is not None}
        buffers = []
        for name, bound in (*read.items(), *writes.items()):
            buffers.append(bound.scratch if isinstance(bound, Tensor) else bound)
            if isinstance(bound, Tensor):
                constants[name] = bound.layout
        constants["record"] = self.resources.step.layout
        constants["of_outputs"] = self.node.op.rows is Measure.OUTPUTS
        textures = frozenset(
            name for name, b in zip((*read, *writes), buffers, strict=True) if b.texture
        )
        shader = Shader(template, tuple(read), tuple(writes), textures, tuple(constants.items()))
        self.dispatches.append(Dispatch(shader, tuple(buffers), workgroups, self.node))

    def each(
        self,
        template: str,
        copies: int,
        columns: int,
        reads: Mapping[str, Bound | None],
        writes: Mapping[str, Bound],
        iterations: int = 0,
        **constants: Any,
    ) -> None:
        """Dispatch a template that extends `each.wgsl`: a thread for each row, copy and column."""
        threads = 64
        workgroups = ceil_div(self.rows(self.node.op.outputs[0]) * copies * columns, threads)
        constants |= {"copies": copies, "columns": columns, "threads": threads}
        self.dispatch(template, workgroups, reads, writes, iterations=iterations, **constants)
