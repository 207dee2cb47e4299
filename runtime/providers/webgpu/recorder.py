"""The dispatches of one pass of a model, and where its values lie."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from runtime.graph.attention import Rotation
from runtime.graph.tensors import Value
from runtime.graph.work import Measure
from runtime.providers.base import Subgraph
from runtime.providers.webgpu.cache import DeviceCache
from runtime.providers.webgpu.device import Target
from runtime.providers.webgpu.dispatches import STEP, Bound, Dispatcher
from runtime.providers.webgpu.layout import Layout, Scratch, Tensor, padded
from runtime.providers.webgpu.step import StepWriter
from runtime.providers.webgpu.weights import DeviceWeights
from runtime.store.allocation import Allocation
from topologies.units import ceil_div

RESULTS = Scratch("results", 1)
"""What the host reads back: a token for each output, then the experts that each row chose."""


@dataclass(frozen=True)
class Shape:
    """Upper bounds for a pass. Kernels read the true counts from the step buffer."""

    rows: int
    outputs: int
    context: int
    cache_pages: int
    """Read by no one: it makes a cache that has grown get a pass of its own."""
    step_words: int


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


class Recorder(Dispatcher):
    def __init__(self, resources: Resources, shape: Shape) -> None:
        super().__init__(resources.target, resources.step.layout)
        self.resources = resources
        self.shape = shape
        self.weights = resources.weights
        self.tensors: dict[str, Tensor] = {}
        self.made: dict[tuple[int, str], Tensor] = {}
        """By the identity of the node and the name of its output."""
        results = shape.rows * (1 + len(resources.routed_layers) * resources.top_k)
        self.words = {RESULTS: results, STEP: shape.step_words}
        self.largest_bytes = 4 * results

    def __getitem__(self, value: Value) -> Tensor:
        return self.tensors[value.name]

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

    @property
    def lone(self) -> bool:
        """On a GPU, such a kernel is so short that waiting to read the row count shows."""
        return not self.cpu and self.rows(self.node.op.outputs[0]) == 1

    def rotation_offset(self, rotation: Rotation) -> int:
        step = self.resources.step
        return step.layout.rotation_offsets[step.rotations.index(rotation)]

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
