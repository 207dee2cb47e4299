"""Attention: prepare the heads and fill the cache, attend, and merge if the keys were split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runtime.graph.attention import Attention, Rope
from runtime.graph.ops import Norm
from runtime.providers.webgpu.cache import EntryLayout
from runtime.providers.webgpu.dispatches import Bound, Reads
from runtime.providers.webgpu.lowering.heads import Heads
from runtime.providers.webgpu.recorder import Recorder
from topologies.units import ceil_div, power_of_two

CPU_KEYS = 32_768
"""The most keys that one thread walks, which keeps it under the loop cap."""
GPU_THREADS = 128
SPLIT_WORDS = 16_384
"""What a GPU's workgroup reads of the cache at once. A split gets no less."""
BUSY = 256
"""So many workgroups keep an H100 busy."""


@dataclass(frozen=True)
class Tasks:
    """How attention is dealt out. A task is some query heads of one row, and some of its keys."""

    together: int
    """The heads of a task. They have one KV head, and share its loads."""
    splits: int
    """The tasks among which a head's keys are divided."""
    threads: int
    lanes: int = 1
    """On a GPU, the threads that share an entry."""
    abreast: int = 1
    """On a GPU, the tasks of a workgroup, which are neighbouring rows."""


def attention(r: Recorder, op: Attention, before: Sequence[Norm | Rope] = ()) -> None:
    entry, cache = EntryLayout.of(op), r.resources.cache
    heads = _heads(r, op, entry, before)
    rows, copies, count = r.shape.rows, heads.copies, op.heads.most
    y = r.output(op.outputs, copies)
    keys = min(r.shape.context, op.window + r.shape.context // 8) if op.window else r.shape.context
    tasks = _deal_out(r, entry, copies * count, count // entry.heads, keys)
    row_tasks = copies * count // tasks.together * tasks.splits

    windows = cache.windows[r.node.layer]
    parts = tasks.splits * len(windows)
    sinks = r.weights.array(r.node, op.sinks) if op.sinks else None
    finish: dict[str, Any] = {"heads": count, "value_size": op.value_size, "parts": parts}
    finish |= {"entry": entry, "sink_copies": op.heads.shards}
    results: dict[str, Bound] = {"y": y}
    if parts > 1:
        words = copies * count * parts * (entry.value_words + 4)
        results = {"partials": r.scratch("attention", rows, words)}
    for index, window in enumerate(windows):
        place: dict[str, Any] = {"cache_window": index, "window_pages": cache.window_pages}
        reads: Reads = {"sinks": sinks if parts == 1 else None}
        if r.lone:
            reads |= heads.reads
            place["pieces"] = tuple(heads.pieces)
        else:
            q = r.temporary(f"queries/{op.key_size}", rows, copies, count * entry.key_words)
            heads.dispatch({"y": q, "cache": window}, entry=entry, **place)
            read_bytes = rows * row_tasks * keys // tasks.splits * 4 * entry.words
            mirrored = r.cpu and read_bytes > 8 * window.size
            reads |= {"q": q, "cache": r.mirror(window, window.size // 4) if mirrored else window}
        r.dispatch(
            "attention_serial" if r.cpu else "attention_tiled",
            ceil_div(rows * row_tasks, tasks.threads if r.cpu else tasks.abreast),
            reads,
            results | {"cache": window} if r.lone else results,
            tasks=tasks,
            copies=copies,
            scale=op.scale,
            reach=op.window,
            **(place | finish),
        )
    if parts > 1:
        reads = {**results, "sinks": sinks}
        r.each("attention_merge", copies, y.layout.width, reads, {"y": y}, 2 * parts, **finish)


def _heads(r: Recorder, op: Attention, entry: EntryLayout, before: Sequence[Norm | Rope]) -> Heads:
    heads, offset = Heads(r, before), 0
    for query, key in zip(op.queries, op.cached, strict=False):
        heads.add(query, offset, entry.key_words)
        heads.add(key, offset, entry.words, cached=True)
        offset += key.axis.unit
    for value in op.cached[op.parts :]:
        heads.add(value, entry.value_offset, entry.words, cached=True)
    return heads


def _deal_out(r: Recorder, entry: EntryLayout, heads: int, group: int, keys: int) -> Tasks:
    """For that many query heads on all ranks, in groups that have one KV head."""
    together = max(n for n in range(1, 5) if group % n == 0)
    if r.cpu:
        return Tasks(together, ceil_div(r.shape.context, CPU_KEYS), threads=8)
    rows, most_splits = r.shape.rows, max(keys * entry.words // SPLIT_WORDS, 1)
    if rows * heads * most_splits < 8 * BUSY:
        together = 1
    unsplit = rows * heads // together
    splits = max(min(most_splits, BUSY // unsplit, 32), 1)
    # Up to five vec4s of a key for each lane.
    quads = max(entry.key_words, entry.value_words) // 4
    lanes = min(max(power_of_two(ceil_div(quads, 5)), 4), GPU_THREADS)
    abreast = min(GPU_THREADS // lanes, 4) if rows >= 64 and unsplit >= 4 * BUSY else 1
    return Tasks(together, splits, GPU_THREADS, lanes, abreast)
