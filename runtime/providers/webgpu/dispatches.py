"""What lowering writes into: dispatches, and the scratch buffers that they need."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runtime.graph.collectives import Collective
from runtime.graph.work import Measure
from runtime.providers.base import Node, UnsupportedError
from runtime.providers.webgpu.device import Target
from runtime.providers.webgpu.layout import Scratch, Tensor
from runtime.providers.webgpu.memory import TEXTURE_ROW_BYTES
from runtime.providers.webgpu.shaders import Shader
from runtime.providers.webgpu.step import RecordLayout
from runtime.store.allocation import Allocation
from topologies.units import ceil_div, round_up

Bound = Tensor | Scratch | Allocation
Reads = dict[str, Bound | None]
"""By binding name. What is None is not bound."""

STEP = Scratch("step", 1)


@dataclass(frozen=True)
class Dispatch:
    shader: Shader
    buffers: tuple[Scratch | Allocation, ...]
    workgroups: int
    node: Node

    @property
    def collective(self) -> bool:
        return isinstance(self.node.op, Collective)


class Dispatcher:
    node: Node
    """The one being lowered."""

    def __init__(self, target: Target, record: RecordLayout) -> None:
        self.target, self.cpu, self._record = target, target.cpu, record
        self.dispatches: list[Dispatch] = []
        self.words: dict[Scratch, int] = {}
        self.largest_bytes = 0

    @property
    def lone(self) -> bool:
        """Whether the node's kernels are made for exactly one row."""
        return False

    def size(self, scratch: Scratch) -> int:
        return round_up(4 * self.words[scratch], TEXTURE_ROW_BYTES if scratch.texture else 16)

    def scratch(self, name: str, rows: int, row_words: int, *, texture: bool = False) -> Scratch:
        scratch = Scratch(name, row_words, texture)
        self.words[scratch] = max(self.words.get(scratch, 0), max(rows, 1) * row_words)
        self.largest_bytes = max(self.largest_bytes, 4 * self.words[scratch])
        return scratch

    def mirror(self, source: Bound, words: int, name: str = "mirror") -> Scratch:
        """A texture with the buffer's first words, for the next dispatch to read."""
        mirror = self.scratch(name, words, 1, texture=True)
        buffer = source.scratch if isinstance(source, Tensor) else source
        self.dispatch(
            "mirror", ceil_div(words, 4 * 256), {"source": buffer}, {"mirror": mirror}, threads=256
        )
        return mirror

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
        cap = self.target.loop_cap
        if cap and iterations >= cap:
            raise UnsupportedError(
                f"{self.node.op.name!r} would loop {iterations:,} times, and this CPU adapter "
                f"stops at {cap:,}"
            )
        if not workgroups:
            return
        read = {"step": STEP} | {name: bound for name, bound in reads.items() if bound is not None}
        buffers = []
        for name, bound in (*read.items(), *writes.items()):
            buffers.append(bound.scratch if isinstance(bound, Tensor) else bound)
            if isinstance(bound, Tensor):
                constants[name] = bound.layout
        constants["record"] = self._record
        constants["of_outputs"] = self.node.op.rows is Measure.OUTPUTS
        constants["lone"] = self.lone
        textures = frozenset(
            name for name, b in zip((*read, *writes), buffers, strict=True) if b.texture
        )
        shader = Shader(template, tuple(read), tuple(writes), textures, tuple(constants.items()))
        self.dispatches.append(Dispatch(shader, tuple(buffers), workgroups, self.node))
