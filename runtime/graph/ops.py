"""The op base class, and the ops that treat each token on its own."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from math import pi, sqrt

from runtime.graph.tensors import Value, Weight
from runtime.graph.work import Measure, Work
from topologies.dtypes import I32


@dataclass(frozen=True)
class UserKernel:
    """WGSL with which wgpu computes one output of an op. The op keeps its meaning and its cost."""

    file: str
    source: str = field(repr=False)
    entry: str
    overrides: tuple[tuple[str, float], ...] = ()
    output: int = 0
    phase: str | None = None
    """`decode` for chunks of one token, `prefill` for longer ones, or None for both."""


@dataclass(frozen=True)
class Op:
    """A node of the graph. What it states about itself holds for the rank with most to do."""

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    kernels: tuple[UserKernel, ...] = field(default=(), kw_only=True)

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        def find(item: object) -> Iterator[Weight]:
            if isinstance(item, Weight):
                yield item
            elif isinstance(item, tuple):
                for part in item:
                    yield from find(part)

        return tuple(find(tuple(getattr(self, own.name) for own in fields(self))))

    @property
    def offloaded_bytes(self) -> float:
        return sum(weight.bytes * weight.offloaded for weight in self.weights)

    @property
    def partial(self) -> bool:
        """Whether each rank's output is only a term of the sum that is wanted."""
        return False

    @property
    def rows(self) -> Measure:
        return self.outputs[0].rows

    @property
    def row_bytes(self) -> float:
        """Activations read and written for one row."""
        return sum(value.row_bytes for value in self.inputs + self.outputs)

    def work(self) -> tuple[Work, ...]:
        """Unless an op says otherwise, it is one kernel that streams its rows."""
        return (Work("other", self.rows, bytes=self.row_bytes),)


@dataclass(frozen=True)
class Embed(Op):
    """The table's row for each token, times `scale`; zero on ranks that lack the row."""

    table: Weight
    scale: float = 1.0
    prefill_waits: int = 0
    """How often the host waits for the GPU during a prompt. Each wait exposes a launch."""

    @property
    def partial(self) -> bool:
        return self.table.shards > 1

    def work(self) -> tuple[Work, ...]:
        waits = Work("other", Measure.PREFILL, launches=self.prefill_waits)
        return (
            Work("host", self.rows, bytes=I32.bytes),
            Work("other", self.rows, bytes=2 * self.row_bytes),
            *([waits] if self.prefill_waits else []),
        )


@dataclass(frozen=True)
class Lookup(Op):
    """Each token's row of a second table, which holds an input for every layer."""

    table: Weight

    @property
    def partial(self) -> bool:
        return self.table.shards > 1


@dataclass(frozen=True)
class Linear(Op):
    """One input times several matrices, in one product: q, k and v, or gate and up."""

    matrices: tuple[Weight, ...]
    biases: tuple[Weight, ...] = ()
    """None, or one for each matrix. A partial output gets it on the first shard only."""
    scale: float = 1.0

    @property
    def partial(self) -> bool:
        return self.inputs[0].axis.shards > 1

    def work(self) -> tuple[Work, ...]:
        columns = sum(value.axis.width for value in self.outputs)
        return (self._product(2 * self.inputs[0].axis.width * columns),)

    def _product(self, flops: int) -> Work:
        (x,) = self.inputs
        return Work(
            *("matmul", self.rows, flops, self.row_bytes),
            weight_bytes=sum(weight.bytes for weight in self.weights),
            dtype=self.matrices[0].dtype,
            family="gemm",
            depth=flops / 2 / sum(value.axis.width for value in self.outputs),
            input_bytes=x.row_bytes,
        )


@dataclass(frozen=True)
class HeadLinear(Linear):
    """Each head times its own block of one matrix: the absorbed projections of latent attention."""

    transposed: bool = False
    """The blocks are stored [inputs, outputs]."""

    @property
    def partial(self) -> bool:
        return False

    def work(self) -> tuple[Work, ...]:
        return (self._product(2 * self.inputs[0].axis.width * self.outputs[0].axis.unit),)


@dataclass(frozen=True)
class Norm(Op):
    """RMS norm over each run of elements as long as the gain: a row, or a head.

    When the run is split over ranks, a second input brings its mean square.
    """

    gain: Weight
    eps: float


@dataclass(frozen=True)
class ValueNorm(Op):
    """RMS norm of each head, with no gain."""


@dataclass(frozen=True)
class MeanSquare(Op):
    """A rank's term of the mean square of a row that is split evenly over ranks."""

    @property
    def partial(self) -> bool:
        return True


@dataclass(frozen=True)
class Add(Op):
    """first + `scale` x second."""

    scale: float = 1.0

    def work(self) -> tuple[Work, ...]:
        # Engines fold the addition into the norm that follows.
        return (Work("other", self.rows, bytes=2 * self.outputs[0].row_bytes, launches=0),)


@dataclass(frozen=True)
class Gating:
    """g x sigmoid(`alpha` (g + `cubic` g^3)) x (u + `shift`), with g at most and u within
    +-`limit`."""

    alpha: float = 1.0
    shift: float = 0.0
    limit: float | None = None
    cubic: float = 0.0


GELU = Gating(alpha=2 * sqrt(2 / pi), cubic=0.044715)
"""In its tanh form, as (1 + tanh z) / 2 is sigmoid 2z."""


@dataclass(frozen=True)
class Activation(Op):
    """Gate and up in, their gated product out. The default gating is SwiGLU."""

    gating: Gating = Gating()


@dataclass(frozen=True)
class SigmoidGate(Op):
    """first x sigmoid(second)."""


@dataclass(frozen=True)
class SoftCap(Op):
    """`cap` x tanh(x / `cap`)."""

    cap: float


@dataclass(frozen=True)
class Select(Op):
    """The rows whose logits are wanted."""


@dataclass(frozen=True)
class Sample(Op):
    """The next token for each row of logits."""

    def work(self) -> tuple[Work, ...]:
        return (*super().work(), Work("host", self.rows, bytes=I32.bytes))
