"""A row of a kernel table, as the work of the op that a model's graph would have for it."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from parallelism.sharding import even_spans
from runtime.graph.attention import Attention
from runtime.graph.experts import Experts, hit_chances
from runtime.graph.ops import Linear
from runtime.graph.tensors import Axis, Value, Weight, whole
from runtime.graph.work import Work
from topologies import dtypes
from topologies.errors import SuperchipError
from topologies.units import ceil_div

Fields = dict[str, Any]
Piece = tuple[Work, float, float]
"""Some work, its units, and how many times its weights are read."""

FORMATS = dtypes.FORMATS | {"fp8_block": dtypes.FP8_BLOCK, "int4_wo": dtypes.FORMATS["int4"]}
FORMATS |= dict.fromkeys(["w4a16_mxfp4", "w4a8_mxfp4_mxfp8"], dtypes.MXFP4)


def _format(name: str) -> dtypes.DType:
    if name not in FORMATS:
        raise SuperchipError(f"A kernel table has the unknown dtype {name}.")
    return FORMATS[name]


def gemm(row: Fields) -> list[Piece]:
    return [(_linear(row["n"], row["k"], row["dtype"]), row["m"], 1)]


@cache
def _linear(n: int, k: int, dtype: str) -> Work:
    x, y = Value("x", whole(k)), Value("y", whole(n))
    return Linear("", (x,), (y,), (Weight("", (y.axis, x.axis), dtype=_format(dtype)),)).work()[0]


def attention(row: Fields) -> list[Piece]:
    window = row.get("window") or None
    works = _attention(
        row["q_heads"], row.get("kv_heads"), row.get("head_dim"), window, row["kv_dtype"]
    )
    decoding, prefilling, reading, scoring, _ = works
    if "kv_len" in row:
        context = min(row["kv_len"], window or row["kv_len"])
        return [(decoding, row["batch"], 1), (reading, row["batch"] * context, 1)]
    length = row["seq_len"]
    reach = min(length, window or length)
    pairs = reach * (reach + 1) / 2 + (length - reach) * reach
    return [(prefilling, row["batch"] * length, 1), (scoring, row["batch"] * pairs, 1)]


@cache
def _attention(
    heads: int, kv_heads: int | None, size: int | None, window: int | None, dtype: str
) -> tuple[Work, ...]:
    """With no KV heads, it is latent attention in DeepSeek's geometry."""
    if kv_heads and size:
        axes, latent = [Axis(heads, size), Axis(kv_heads, size), Axis(kv_heads, size)], False
    else:
        axes, latent = [Axis(heads, 512), Axis(heads, 64), whole(512), whole(64)], True
    inputs = tuple(Value("", axis) for axis in axes)
    expanded = 192 + 128 if latent else None
    return Attention(
        "", inputs, inputs[:1], 1, 1 + latent, window, None, expanded, _format(dtype)
    ).work()


def moe(row: Fields) -> list[Piece]:
    width = ceil_div(row["inter"], row["tp"])
    products, sorting = _experts(row["hidden"], width, row["topk"], row["dtype"])
    rows, woken = _busiest(row["experts"], row["topk"], row["tokens"], row["ep"], row["routing"])
    return [(products, rows, woken), (sorting, row["tokens"], 1)]


@cache
def _experts(hidden: int, width: int, top_k: int, dtype: str) -> tuple[Work, ...]:
    x = Value("x", whole(hidden))
    matrix = Weight("", (Axis(1), Axis(width), x.axis), dtype=_format(dtype))
    return Experts("", (x, Value("routes", whole(2 * top_k))), (x,), (matrix,) * 3).work()


@cache
def _busiest(experts: int, top_k: int, tokens: int, ep: int, routing: str) -> tuple[float, float]:
    """Rows and woken experts on the timed GPU, under the table's own synthetic routing."""
    choices = tokens * top_k
    if not routing.startswith("power_law_"):
        return max(choices / ep, 1), min(max(choices / ep, 1), experts / ep)
    power = 1 - float(routing.removeprefix("power_law_"))
    low, high = (1, 0.8 * tokens) if choices > experts else (0.01, 2)
    uniform = np.random.default_rng(0).random((16, experts))
    popularity = (low**power + uniform * (high**power - low**power)) ** (1 / power)
    edges = np.rint(popularity.cumsum(axis=1) / popularity.sum(axis=1, keepdims=True) * choices)
    counts = np.minimum(np.diff(edges, prepend=0), tokens)
    starts = [span.start for span in even_spans(experts, ep)]
    rows, woken = (np.add.reduceat(c, starts, axis=1, dtype=float) for c in (counts, counts > 0))
    return rows.max(axis=1).mean(), woken[np.arange(len(rows)), rows.argmax(axis=1)].mean()


FAMILIES: dict[str, Callable[[Fields], list[Piece]]] = {
    "gemm": gemm,
    "attention_decode": attention,
    "attention_prefill": attention,
    "mla_decode": attention,
    "mla_prefill": attention,
    "moe": moe,
}


def rings(rows: list[Fields]) -> Iterator[Fields]:
    """All-reduces as a CUDA graph runs them, and NCCL's all-gathers."""
    for row in rows:
        rounds = {("all_reduce", "graph"): 2, ("all_gather", "eager"): 1}.get(
            (row["op"], row["launch"])
        )
        if rounds:
            yield row | {"port_bytes": rounds * row["bytes"] * (row["gpus"] - 1) / row["gpus"]}


def exchanges(rows: list[Fields]) -> Iterator[Fields]:
    """Dispatches with their preparation, and combines, of the kernels that span trays."""

    def shape(row: Fields) -> tuple[object, ...]:
        return row["chip"], row["dtype"], row["shape"]

    preparing = {shape(row): row["seconds"] for row in rows if row["phase"] == "prepare"}
    for row in rows:
        if row["kernel"] == "one_sided" or row["phase"] not in ("dispatch", "combine"):
            continue
        dispatch, ep = row["phase"] == "dispatch", row["ep"]
        experts = Axis(row["experts"], spans=even_spans(row["experts"], ep))
        copies = sum(hit_chances(experts, row["topk"])) * (ep - 1) / ep
        size = row["hidden"] * _format(row["dtype"] if dispatch else "bf16").bytes
        prepared = preparing.get(shape(row), 0) if dispatch and row["kernel"] == "two_sided" else 0
        yield row | {
            "op": row["phase"],
            "gpus": ep,
            "port_bytes": row["tokens_per_gpu"] * copies * size,
            "seconds": row["seconds"] + prepared,
        }
