"""What a report is made of. All text is plain: each renderer escapes it in its own way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Pairs = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Block:
    title: str
    note: str = field(default="", kw_only=True)

    @property
    def empty(self) -> bool:
        return False


@dataclass(frozen=True)
class Chart(Block):
    name: str
    """Of its files."""
    draw: Callable[["Figure"], None]
    tall: bool = False
    """The next two charts are stacked beside it."""


@dataclass(frozen=True)
class Grid(Block):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Sequence[int] = (0,)
    """The columns that hold words and not numbers."""
    marked: frozenset[tuple[int, int]] = frozenset()
    """Cells that stand out, by row and column."""

    @property
    def empty(self) -> bool:
        return not self.rows


@dataclass(frozen=True)
class Facts(Block):
    pairs: Pairs
    folded: bool = False


@dataclass(frozen=True)
class Commands(Block):
    pairs: Pairs


@dataclass(frozen=True)
class Outputs(Block):
    pairs: Pairs
    """Prompts, and what the model added."""


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    unit: str


@dataclass(frozen=True)
class Opening:
    command: str
    title: str
    subtitle: str
    answer: str
    bottleneck: str | None = None
    tiles: Sequence[Tile] = ()
    failed: bool = False


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
