"""Which rank sends which part of a request's cache to which, between two shardings of a model."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from parallelism.sharding import Program
from runtime.graph.attention import Attention, Stateful


class Move(NamedTuple):
    """Stages, and ranks within an attention group."""

    from_stage: int
    from_rank: int
    to_stage: int
    to_rank: int


def cache_moves(source: Program, target: Program) -> dict[Move, list[float]]:
    """Bytes for each token, for each token within the window, and for each request.

    Every receiver gets all of its heads. Senders that hold the same head take turns.
    """
    moves: defaultdict[Move, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    senders, receivers = range(source.plan.tp), range(target.plan.tp)
    layers = Counter(zip(_states(source), _states(target), strict=True))
    for ((from_stage, sent), (to_stage, op)), alike in layers.items():
        windowed = isinstance(op, Attention) and op.window is not None
        heads = op.kv_heads
        for rank in receivers:
            for head in heads.span(rank):
                holders = [other for other in senders if head in sent.kv_heads.span(other)]
                size = moves[Move(from_stage, holders[rank % len(holders)], to_stage, rank)]
                size[windowed] += alike * op.token_bytes / heads.most
                size[2] += alike * op.request_bytes / heads.most
    return moves


def _states(program: Program) -> Iterator[tuple[int, Stateful]]:
    for stage, graph in enumerate(program.stages):
        for _, block in graph.unrolled():
            yield from ((stage, op) for op in block.ops if isinstance(op, Stateful))
