"""The collectives, on a list with each rank's array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph.collectives import AllToAll
from runtime.providers.base import Ranked


def all_reduce(terms: Ranked, tp: int) -> Ranked:
    sums = [np.sum(terms[first : first + tp], axis=0) for first in range(0, len(terms), tp)]
    return [total for total in sums for _ in range(tp)]


def all_gather(parts: Ranked, tp: int) -> Ranked:
    joined = [np.hstack(parts[first : first + tp]) for first in range(0, len(parts), tp)]
    return [row for row in joined for _ in range(tp)]


class Exchange:
    """One layer's traffic to the experts and back."""

    def __init__(self, op: AllToAll, routes: Ranked, tp: int) -> None:
        self._row_counts = [len(rows) for rows in routes]
        self._senders = [rank for rank, rows in enumerate(routes) if len(rows) > rank % tp]
        self._sent: dict[tuple[int, int], NDArray[np.intp]] = {}
        for source in self._senders:
            turn = np.arange(source % tp, len(routes[source]), tp)
            ids = routes[source][turn, : op.top_k]
            for target in range(len(routes)):
                own = op.experts.span(target)
                self._sent[source, target] = turn[((ids >= own.start) & (ids < own.stop)).any(1)]

    def dispatch(self, rows: list[NDArray[Any]]) -> list[NDArray[Any]]:
        return [
            np.concatenate([rows[source][self._sent[source, target]] for source in self._senders])
            for target in range(len(rows))
        ]

    def combine(self, results: Ranked) -> Ranked:
        totals = [np.zeros((count, results[0].shape[1]), np.float32) for count in self._row_counts]
        for target, remaining in enumerate(results):
            for source in self._senders:
                rows = self._sent[source, target]
                totals[source][rows] += remaining[: len(rows)]
                remaining = remaining[len(rows) :]
        return totals
