"""The `step` buffer: all that changes from one pass to the next, so that commands need not.

In 32-bit words: the row count, the output count and where the list of output rows starts; a record
for each row; that list; the page tables; the packed masks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from runtime.graph.attention import Rotation
from runtime.providers.base import Chunk
from runtime.providers.rotary import cos_sin

HEADER_WORDS = 4
FIELDS = ("token", "position", "cache_row", "pages", "mask", "mask_start", "turn", "chunk_tokens")
"""A record's first words. `pages` and `mask` are places in the buffer; a mask at 0 is none. `turn`
numbers the rows of an attention group. The cosines and sines of each rotation follow."""
FIRST_TOKEN_BYTE = 4 * (HEADER_WORDS + FIELDS.index("token"))


@dataclass(frozen=True)
class RecordLayout:
    rotation_offsets: tuple[int, ...]
    words: int
    page_size: int
    header = HEADER_WORDS
    fields = FIELDS


@dataclass(slots=True)
class Part:
    """Tokens `first` to `stop` of a chunk."""

    chunk: Chunk
    first: int
    stop: int
    turn: int
    """The rows of its attention group that come before the chunk."""

    @property
    def outputs(self) -> int:
        first_wanted = len(self.chunk.tokens) - self.chunk.outputs
        return max(self.stop - max(self.first, first_wanted), 0)


def passes(chunks: Sequence[Chunk], rows: int) -> Iterator[list[Part]]:
    """The chunks in order, cut into passes of at most that many rows."""
    parts: list[Part] = []
    room, turns = rows, dict.fromkeys((chunk.group for chunk in chunks), 0)
    for chunk in chunks:
        first = 0
        while first < len(chunk.tokens):
            if not room:
                yield parts
                parts, room = [], rows
            taken = min(room, len(chunk.tokens) - first)
            parts.append(Part(chunk, first, first + taken, turns[chunk.group]))
            first, room = first + taken, room - taken
        turns[chunk.group] += first
    yield parts


class StepWriter:
    def __init__(self, rotations: Sequence[Rotation], page_size: int) -> None:
        self.rotations = list(rotations)
        edges = np.cumsum([len(FIELDS), *(2 * len(r.frequencies) for r in rotations)]).tolist()
        self.layout = RecordLayout(tuple(edges[:-1]), edges[-1], page_size)

    def words(self, parts: Sequence[Part]) -> NDArray[np.uint32]:
        rows = sum(part.stop - part.first for part in parts)
        outputs = sum(part.outputs for part in parts)
        outputs_at = HEADER_WORDS + rows * self.layout.words
        tail_at = outputs_at + outputs
        records: list[tuple[int, ...]] = []
        wanted: list[int] = []
        tail: list[int] = []
        for part in parts:
            chunk = part.chunk
            pages_at = tail_at + len(tail)
            tail += chunk.pages
            for i in range(part.first, part.stop):
                mask_at = 0
                if chunk.mask is not None:
                    mask_at = tail_at + len(tail)
                    tail += chunk.mask[i].tolist()
                row = chunk.start + i
                position = row if chunk.positions is None else chunk.positions[i]
                in_chunk = (mask_at, chunk.start, part.turn + i, len(chunk.tokens))
                records.append((chunk.tokens[i], position, row, pages_at, *in_chunk))
            wanted += range(len(records) - part.outputs, len(records))

        words = np.empty(tail_at + len(tail), np.uint32)
        words[:HEADER_WORDS] = rows, outputs, outputs_at, 0
        words[outputs_at:] = wanted + tail
        table = words[HEADER_WORDS:outputs_at].reshape(rows, -1)
        table[:, : len(FIELDS)] = records
        for rotation, at in zip(self.rotations, self.layout.rotation_offsets, strict=True):
            angles = np.concatenate(cos_sin(rotation, table[:, FIELDS.index("position")]), axis=1)
            table[:, at : at + angles.shape[1]] = angles.view(np.uint32)
        return words
