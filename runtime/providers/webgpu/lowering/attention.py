"""Attention: prepare the heads and fill the cache, attend, and merge if the keys were split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from runtime.graph.attention import Attention, Rope
from runtime.graph.ops import Norm
from runtime.graph.tensors import Value
from runtime.providers.webgpu.cache import EntryLayout
from runtime.providers.webgpu.dispatches import Bound
from runtime.providers.webgpu.layout import Layout
from runtime.providers.webgpu.recorder import Recorder
from topologies.units import ceil_div

GPU_KEYS = 256
"""Keys that a workgroup scores at once, one for each thread."""
WIDE_WORDS, WIDE_KEYS = 256, 64
"""With entries this wide, even a short context repays the dispatch that merges its splits."""
CPU_KEYS = 32_768
"""The most keys that one thread walks, which keeps it under the loop cap."""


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


class Heads:
    """Collects the pieces of one `heads.wgsl` dispatch."""

    def __init__(self, r: Recorder, earlier: Sequence[Norm | Rope]) -> None:
        self._r = r
        self._makers = {
            made.name: (op, source)
            for op in earlier
            for source, made in zip(op.inputs, op.outputs, strict=True)
        }
        self._pieces: list[Piece] = []
        self._reads: dict[str, Bound] = {}

    def add(self, value: Value, offset: int, pitch: int, *, cached: bool = False) -> None:
        r, index, axis = self._r, len(self._pieces), value.axis
        piece = Piece(Layout(0, 0, 0), axis.most, axis.unit, offset, pitch, cached)
        while value.name in self._makers:
            op, value = self._makers[value.name]
            if isinstance(op, Norm):
                piece = replace(piece, eps=op.eps)
                self._reads[f"gain{index}"] = r.weights.array(r.node, op.gain)
            else:
                turn = op.rotation
                piece = replace(piece, angles=r.rotation_offset(turn), interleaved=turn.interleaved)
                piece = replace(piece, pairs=len(turn.frequencies))
        self._reads[f"x{index}"] = r[value]
        self._pieces.append(replace(piece, source=r[value].layout))

    @property
    def copies(self) -> int:
        return max(piece.source.copies for piece in self._pieces)

    def dispatch(self, writes: dict[str, Bound], **constants: Any) -> None:
        longest = max(piece.size for piece in self._pieces)
        lanes = 1 if self._r.cpu else min(longest, 64)
        columns = lanes * sum(piece.heads for piece in self._pieces)
        constants |= {"pieces": tuple(self._pieces), "lanes": lanes}
        iterations = 2 * sum(piece.size for piece in self._pieces)
        self._r.each("heads", self.copies, columns, self._reads, writes, iterations, **constants)


def rope(r: Recorder, op: Rope) -> None:
    for value in op.outputs:
        heads = Heads(r, [op])
        heads.add(value, 0, value.axis.unit)
        heads.dispatch({"y": r.output((value,), heads.copies)})


def attention(r: Recorder, op: Attention, before: Sequence[Norm | Rope] = ()) -> None:
    entry, cache = EntryLayout.of(op), r.resources.cache
    count, rows = op.heads.most, r.shape.rows

    heads = Heads(r, before)
    offset = 0
    for query, key in zip(op.queries, op.cached, strict=False):
        heads.add(query, offset, entry.key_words)
        heads.add(key, offset, entry.words, cached=True)
        offset += key.axis.unit
    for value in op.cached[op.parts :]:
        heads.add(value, entry.value_offset, entry.words, cached=True)
    copies = heads.copies
    q = r.temporary(f"queries/{op.key_size}", rows, copies, count * entry.key_words)
    y = r.output(op.outputs, copies)

    # Query heads of one KV head share its loads, unless that would leave a GPU idle.
    group = count // entry.heads
    most = 4 if r.cpu or rows * copies * count >= 1024 else 1
    together = max(n for n in range(1, most + 1) if group % n == 0)
    teams = rows * copies * count // together
    keys = min(r.shape.context, op.window + r.shape.context // 8) if op.window else r.shape.context
    if r.cpu:
        splits = ceil_div(r.shape.context, CPU_KEYS)
    elif entry.words >= WIDE_WORDS:
        splits = max(min(keys // WIDE_KEYS, 512 // teams), 1)
    else:
        splits = 1 if keys <= 2 * GPU_KEYS else max(min(keys // GPU_KEYS, 512 // teams), 1)

    windows = cache.windows[r.node.layer]
    parts = splits * len(windows)
    sinks = r.weights.array(r.node, op.sinks) if op.sinks else None
    shared: dict[str, Any] = {"entry": entry, "window_pages": cache.window_pages}
    finish: dict[str, Any] = {"heads": count, "value_size": op.value_size, "parts": parts}
    finish |= {"entry": entry, "sink_copies": op.heads.shards}
    writes: dict[str, Bound] = {"y": y}
    if parts > 1:
        words = copies * count * parts * (entry.value_words + 4)
        writes = {"partials": r.scratch("attention", rows, words)}
    for index, window in enumerate(windows):
        heads.dispatch({"y": q, "cache": window}, cache_window=index, **shared)
        reread = (
            r.cpu and rows * keys * count // together * 4 * entry.words * copies > 8 * window.size
        )
        readable = r.mirror(window, window.size // 4) if reread else window
        threads = 8 if r.cpu else GPU_KEYS
        r.dispatch(
            "attention_serial" if r.cpu else "attention_tiled",
            ceil_div(teams * splits, threads) if r.cpu else teams * splits,
            {"q": q, "cache": readable, "sinks": sinks if parts == 1 else None},
            writes,
            threads=threads,
            cache_window=index,
            together=together,
            splits=splits,
            scale=op.scale,
            reach=op.window,
            **(shared | finish),
        )
    if parts > 1:
        reads = {**writes, "sinks": sinks}
        r.each("attention_merge", copies, y.layout.width, reads, {"y": y}, 2 * parts, **finish)
