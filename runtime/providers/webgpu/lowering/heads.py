"""Heads on their way into attention: normalised, rotated and put into place."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Any

from runtime.graph.attention import Rope
from runtime.graph.ops import Norm
from runtime.graph.tensors import Value
from runtime.providers.webgpu.dispatches import Bound
from runtime.providers.webgpu.layout import Layout
from runtime.providers.webgpu.recorder import Recorder


@dataclass(frozen=True)
class Piece:
    """Heads that are read from one input, normalised, rotated and put into place."""

    source: Layout
    heads: int
    size: int
    offset: int
    """In the head that it is a piece of."""
    pitch: int
    """From one such head to the next."""
    cached: bool = False
    eps: float | None = None
    angles: int = 0
    """Where its cosines start in a row's record."""
    pairs: int = 0
    interleaved: bool = False

    @property
    def run(self) -> int:
        """The loads that its norm has in flight."""
        return gcd(self.size, 32)


class Heads:
    """Collects the pieces of one dispatch that includes `pieces.wgsl`."""

    def __init__(self, r: Recorder, earlier: Sequence[Norm | Rope]) -> None:
        self._r = r
        self._makers = {
            made.name: (op, source)
            for op in earlier
            for source, made in zip(op.inputs, op.outputs, strict=True)
        }
        self.pieces: list[Piece] = []
        self.reads: dict[str, Bound] = {}

    def add(self, value: Value, offset: int, pitch: int, *, cached: bool = False) -> None:
        r, index, axis = self._r, len(self.pieces), value.axis
        piece = Piece(Layout(0, 0, 0), axis.most, axis.unit, offset, pitch, cached)
        while value.name in self._makers:
            op, value = self._makers[value.name]
            if isinstance(op, Norm):
                piece = replace(piece, eps=op.eps)
                self.reads[f"gain{index}"] = r.weights.array(r.node, op.gain)
            else:
                turn = op.rotation
                piece = replace(piece, angles=r.rotation_offset(turn), interleaved=turn.interleaved)
                piece = replace(piece, pairs=len(turn.frequencies))
        self.reads[f"x{index}"] = r[value]
        self.pieces.append(replace(piece, source=r[value].layout))

    @property
    def copies(self) -> int:
        return max(piece.source.copies for piece in self.pieces)

    def dispatch(self, writes: dict[str, Bound], **constants: Any) -> None:
        longest = max(piece.size for piece in self.pieces)
        lanes = 1 if self._r.cpu else min(longest, 64)
        columns = lanes * sum(piece.heads for piece in self.pieces)
        constants |= {"pieces": tuple(self.pieces), "lanes": lanes}
        iterations = 2 * sum(piece.size for piece in self.pieces)
        self._r.each("heads", self.copies, columns, self.reads, writes, iterations, **constants)


def rope(r: Recorder, op: Rope) -> None:
    for value in op.outputs:
        heads = Heads(r, [op])
        heads.add(value, 0, value.axis.unit)
        heads.dispatch({"y": r.output((value,), heads.copies)})
