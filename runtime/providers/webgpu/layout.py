"""How activations lie in buffers.

A buffer is [row, copy, column], in f32. The rows of all attention groups lie end to end, as no op
but attention lets rows meet. The copies are the ranks that hold different values for a row; what
is provably equal on them all, such as the result of an all-reduce, is stored and computed once.
"""

from dataclasses import dataclass

from topologies.units import round_up

ALIGNMENT = 8
"""Columns are padded with zeros to whole 16-byte loads of 16-bit weights."""


def padded(width: int) -> int:
    return round_up(max(width, 1), ALIGNMENT)


@dataclass(frozen=True)
class Layout:
    """Some columns of a buffer."""

    copies: int
    stride: int
    width: int
    offset: int = 0

    def at(self, row: str, copy: str = "copy") -> str:
        """WGSL for the index of the first column that a rank sees."""
        if self.copies > 1:
            row = f"({row}) * {self.copies}u + ({copy}) % {self.copies}u"
        return f"(({row}) * {self.stride}u + {self.offset}u)"


@dataclass(frozen=True)
class Scratch:
    """A buffer that every layer and every step uses again."""

    name: str
    row_words: int
    texture: bool = False


@dataclass(frozen=True)
class Tensor:
    scratch: Scratch
    layout: Layout

    @property
    def copies(self) -> int:
        return self.layout.copies
