"""Axes, activations and weights. Sharding changes nothing in them but the axes' spans."""

from dataclasses import dataclass
from enum import Enum, auto
from math import prod

from runtime.graph.work import Measure
from topologies.dtypes import BF16, DType
from topologies.units import round_up


class Split(Enum):
    """What an axis counts, which decides how a plan may cut it."""

    NEVER = auto()
    HEADS = auto()
    KV_HEADS = auto()
    FFN = auto()
    VOCABULARY = auto()
    EXPERTS = auto()
    EXPERT_FFN = auto()


@dataclass(frozen=True)
class Axis:
    """`count` indivisible items, such as heads, of `unit` elements each."""

    count: int
    unit: int = 1
    split: Split = Split.NEVER
    spans: tuple[range, ...] = ()
    """The items that each rank holds, repeating over the ranks; empty when all hold all."""

    def span(self, rank: int) -> range:
        return self.spans[rank % len(self.spans)] if self.spans else range(self.count)

    def size(self, rank: int) -> int:
        return len(self.span(rank)) * self.unit

    @property
    def most(self) -> int:
        """Items on the rank that has most, which is the first."""
        return len(self.spans[0]) if self.spans else self.count

    @property
    def width(self) -> int:
        """Elements on the rank that has most."""
        return self.most * self.unit

    @property
    def shards(self) -> int:
        return len(self.spans) or 1


def whole(size: int) -> Axis:
    return Axis(1, size)


@dataclass(frozen=True)
class Value:
    """An activation: on each rank, a matrix with a row for each token."""

    name: str
    axis: Axis
    rows: Measure = Measure.TOKENS
    dtype: DType = BF16

    @property
    def row_bytes(self) -> float:
        return self.axis.width * self.dtype.bytes


@dataclass(frozen=True)
class Stored:
    """Where an axis lies in a checkpoint tensor that is transposed or packs several weights."""

    dim: int
    length: int
    """Of that dimension in the checkpoint."""
    offset: int = 0
    pitch: int = 0
    """From one item's start to the next; 0 when they touch."""


class Role(Enum):
    """What a weight is for, which decides whether it is quantised and how it is seeded."""

    MATRIX = auto()
    EXPERT = auto()
    EMBEDDING = auto()
    ROUTER = auto()
    GAIN = auto()
    BIAS = auto()


@dataclass(frozen=True)
class Weight:
    """A parameter. Matrices are [outputs, inputs], after an experts axis if they have one."""

    name: str
    """In the checkpoint; may hold `{layer}` and, with a tensor for each expert, `{expert}`."""
    axes: tuple[Axis, ...]
    role: Role = Role.MATRIX
    dtype: DType = BF16
    stored: tuple[Stored, ...] = ()
    offloaded: float = 0.0
    """The share of it that lies in the emulated host's memory."""
    shift: float = 0.0
    """Added to what the checkpoint holds: Gemma stores each gain less one."""

    def elements(self, rank: int) -> int:
        return prod(axis.size(rank) for axis in self.axes)

    @property
    def bytes(self) -> float:
        """On the rank that holds most."""
        return self._stored_bytes([axis.width for axis in self.axes])

    def bytes_on(self, rank: int) -> float:
        return self._stored_bytes([axis.size(rank) for axis in self.axes])

    def _stored_bytes(self, sizes: list[int]) -> float:
        return prod(sizes[:-1]) * round_up(sizes[-1], self.dtype.block) * self.dtype.bytes

    @property
    def shards(self) -> int:
        """Ranks `r` and `r + shards` hold the same slice."""
        return max(axis.shards for axis in self.axes)
