"""The mathematics of each op, on one rank's arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from runtime.graph.attention import Attention, Rotation
from runtime.graph.experts import Experts, Route
from runtime.graph.ops import Gating, HeadLinear
from runtime.providers.base import Chunk, Floats
from runtime.providers.rotary import cos_sin

QUERY_BLOCK = 256
"""Queries scored at once, which bounds the memory of a long prompt."""


def sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(np.float32(0), -x))


def softmax(x: Floats, axes: tuple[int, ...] = (-1,)) -> Floats:
    shifted = np.exp(x - x.max(axes, keepdims=True))
    return np.asarray(shifted / shifted.sum(axes, keepdims=True))


def by_head(x: Floats, size: int) -> Floats:
    return x.reshape(len(x), x.shape[1] // size, size)


def flat(x: Floats) -> Floats:
    return x.reshape(len(x), x.shape[1] * x.shape[2])


def embed(table: Floats, own: range, tokens: NDArray[np.intp]) -> Floats:
    rows = np.zeros((len(tokens), table.shape[1]), np.float32)
    here = (tokens >= own.start) & (tokens < own.stop)
    rows[here] = table[tokens[here] - own.start]
    return rows


def norm(x: Floats, gain: Floats, eps: float, mean_square: Floats | None = None) -> Floats:
    runs = by_head(x, len(gain))
    mean = np.mean(runs**2, axis=2) if mean_square is None else mean_square
    return flat(runs / np.sqrt(mean + np.float32(eps))[:, :, None] * gain)


def head_linear(op: HeadLinear, x: Floats, matrix: Floats) -> Floats:
    heads = by_head(x, op.inputs[0].axis.unit).swapaxes(0, 1)
    blocks = matrix.reshape(len(heads), -1, matrix.shape[1])
    return flat((heads @ (blocks if op.transposed else blocks.swapaxes(1, 2))).swapaxes(0, 1))


def gated(gate: Floats, up: Floats, gating: Gating) -> Floats:
    if gating.limit is not None:
        gate, up = np.minimum(gate, gating.limit), np.clip(up, -gating.limit, gating.limit)
    bent = gate + np.float32(gating.cubic) * gate**3 if gating.cubic else gate
    return np.asarray(gate * sigmoid(np.float32(gating.alpha) * bent) * (up + gating.shift))


def rope(x: Floats, size: int, rotation: Rotation, positions: Sequence[int]) -> Floats:
    cos, sin = (table[:, None] for table in cos_sin(rotation, positions))
    pairs = np.arange(len(rotation.frequencies))
    a, b = (2 * pairs, 2 * pairs + 1) if rotation.interleaved else (pairs, pairs + len(pairs))
    old = by_head(x, size)
    new = old.copy()
    new[:, :, a] = old[:, :, a] * cos - old[:, :, b] * sin
    new[:, :, b] = old[:, :, b] * cos + old[:, :, a] * sin
    return flat(new)


def positions(chunk: Chunk) -> Sequence[int]:
    rows = range(chunk.start, chunk.start + len(chunk.tokens))
    return rows if chunk.positions is None else chunk.positions


def attend(
    op: Attention, chunk: Chunk, queries: Floats, entries: Floats, sinks: Floats | None
) -> Floats:
    """`queries` is [new tokens, heads, key size] and `entries` [all tokens, KV heads, entry]."""
    count, heads, _ = queries.shape
    kv_heads = entries.shape[1]
    keys = entries[:, :, : op.key_size].transpose(1, 2, 0)[:, None]
    value_start = op.key_size if op.entry_size > op.key_size else 0
    values = entries[:, :, value_start : value_start + op.value_size].swapaxes(0, 1)[:, None]
    key_positions = np.concatenate([np.arange(chunk.start), positions(chunk)])

    results = []
    for first in range(0, count, QUERY_BLOCK):
        new = np.arange(first, min(first + QUERY_BLOCK, count))
        visible = np.arange(len(entries)) <= chunk.start + new[:, None]
        if chunk.mask is not None:
            columns = np.arange(count)
            visible[:, chunk.start :] &= chunk.mask[new][:, columns // 32] >> columns % 32 & 1 == 1
        if op.window:
            visible &= key_positions[chunk.start + new, None] - key_positions < op.window
        grouped = queries[new].swapaxes(0, 1).reshape(kv_heads, heads // kv_heads, len(new), -1)
        scores = np.where(visible, grouped @ keys * np.float32(op.scale), np.float32(-np.inf))
        if sinks is not None:
            sink = np.broadcast_to(sinks.reshape(kv_heads, -1, 1, 1), (*scores.shape[:3], 1))
            scores = np.concatenate([scores, sink], axis=3)
        mixed = softmax(scores)[..., : len(entries)] @ values
        results.append(flat(mixed.reshape(heads, len(new), -1).swapaxes(0, 1)))
    return np.concatenate(results)


def route(op: Route, logits: Floats, bias: Floats | None) -> Floats:
    """Ties go to the lower expert id."""
    scores = softmax(logits) if op.scoring == "softmax" else sigmoid(logits)
    merit = logits if op.scoring == "softmax" else scores
    if bias is not None:
        merit = merit + bias
    if op.top_groups < op.groups:
        size = logits.shape[1] // op.groups
        group_merit = np.sort(by_head(merit, size), axis=2)[:, :, -2:].sum(axis=2)
        place = np.argsort(np.argsort(-group_merit, axis=1, kind="stable"), axis=1)
        merit = np.where(np.repeat(place < op.top_groups, size, axis=1), merit, -np.inf)
    ids = np.argsort(-merit, axis=1, kind="stable")[:, : op.top_k]
    weights = np.take_along_axis(scores, ids, axis=1)
    if op.normalise:
        weights = weights / (weights.sum(axis=1, keepdims=True) + 1e-20)
    return np.concatenate([ids, weights * op.scale], axis=1, dtype=np.float32)


def experts(op: Experts, rank: int, x: Floats, routes: Floats, *weights: Floats) -> Floats:
    gate, up, down, *biases = weights
    own = op.experts.span(rank)
    total = np.zeros_like(x)
    for local, expert in enumerate(own):
        rows, choices = np.nonzero(routes[:, : op.top_k] == expert)
        if not len(rows):
            continue
        gate_bias, up_bias, down_bias = (b[local] for b in biases) if biases else (0, 0, 0)
        gates, ups = x[rows] @ gate[local].T + gate_bias, x[rows] @ up[local].T + up_bias
        y = gated(gates, ups, op.gating) @ down[local].T
        if op.ffn.span(rank).start == 0:
            y += down_bias
        total[rows] += y * routes[rows, op.top_k + choices, None]
    return total
