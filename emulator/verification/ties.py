"""Near-ties: choices that rounding may settle either way."""

from collections.abc import Sequence

import numpy as np

from emulator.values.sampling import Sampler
from emulator.verification.script import Ids
from runtime.graph.experts import Route
from runtime.providers.base import Chunk, Floats, Node, Outputs, Ranked, Subgraph
from runtime.providers.reference import compute
from runtime.weights.source import WeightSource

NUDGES = (1e-3, 1e-2, 1e-1, 1.0)
"""Shares of the tolerance. The least that works is used, so that it disturbs nothing else."""


def relative_error(actual: Floats, expected: Floats, whole: Floats | None = None) -> float:
    """The largest difference, as a share of the largest value in its row of `expected`, or of the
    `whole` from which that was cut. NaN is infinitely wrong."""
    if actual.shape != expected.shape:
        return np.inf
    scale = np.abs(expected if whole is None else whole).max(axis=-1, keepdims=True, initial=0)
    with np.errstate(all="ignore"):
        error = float((np.abs(actual - expected) / np.where(scale, scale, 1)).max(initial=0))
    return error if np.isfinite(error) else np.inf


def nearly_best(logits: Floats, token: int, tolerance: float) -> bool:
    """Whether logits that are each off by the tolerance could make that token the best."""
    reach = 2 * tolerance * np.abs(logits).max()
    return 0 <= token < len(logits) and bool(logits.max() - logits[token] <= reach)


class Draws:
    """Repeats a run's random draws, to say which tokens lay within the tolerance of them."""

    def __init__(self, temperatures: Sequence[float], seed: int, tolerance: float) -> None:
        self._temperatures, self._tolerance = temperatures, tolerance
        self._samplers = (Sampler(temperatures, seed), Sampler(temperatures, seed))

    def could_give(self, request: int, logits: Floats, token: int) -> bool:
        """Ask once for each of a request's tokens, in order."""
        if not self._temperatures[request]:
            return nearly_best(logits, token, self._tolerance)
        # A draw is a point on the cumulative distribution. Stretch the token's part both ways.
        reach, ids = self._tolerance * np.abs(logits).max(), np.arange(len(logits))
        rows = np.stack(
            [logits + np.where(up, reach, -reach) for up in (ids <= token, ids >= token)]
        )
        outputs = Outputs(rows.argmax(axis=1), np.empty((0, 0, 0), int), rows)
        low, high = (s.choose(request, outputs, row, 0) for row, s in enumerate(self._samplers))
        return low <= token <= high


def group_rows(chunks: Sequence[Chunk], group: int, outputs: bool = False) -> Ids:
    """Which of a step's tokens, or of its outputs, an attention group has."""
    counts = [chunk.outputs if outputs else len(chunk.tokens) for chunk in chunks]
    return np.flatnonzero(np.repeat([chunk.group for chunk in chunks], counts) == group)


class Follower:
    """Watches a step on NumPy, and settles each near-tie between experts as another run did.

    It moves the router's logits, in place, by no more than the tolerance. A choice that this
    cannot bring about is no near-tie, and stays as it was.
    """

    def __init__(
        self,
        subgraph: Subgraph,
        weights: WeightSource,
        chunks: Sequence[Chunk],
        routes: Ids,
        tolerance: float,
    ) -> None:
        self.ties = 0
        self._tp, self._weights, self._chunks = subgraph.tp, weights, chunks
        self._tolerance = tolerance
        routers = [(node.layer, node.op) for node in subgraph.nodes if isinstance(node.op, Route)]
        self._wanted = {
            (layer, op.inputs[0].name): (op, np.sort(routes[:, number], axis=1))
            for number, (layer, op) in enumerate(routers)
        }

    def __call__(self, node: Node, outputs: list[Ranked]) -> None:
        if found := self._wanted.get((node.layer, node.op.outputs[0].name)):
            op, wanted = found
            read = self._weights.read
            bias = read(op.bias, node.layer, 0).astype(np.float32) if op.bias else None
            for rank, logits in enumerate(outputs[0]):
                self._settle(op, bias, logits, wanted[group_rows(self._chunks, rank // self._tp)])

    def _settle(self, op: Route, bias: Floats | None, logits: Floats, wanted: Ids) -> None:
        def chosen(rows: Floats) -> Floats:
            return np.sort(compute.route(op, rows, bias)[:, : op.top_k], axis=1)

        own, experts = chosen(logits), np.arange(logits.shape[1])
        for row in np.flatnonzero((own != wanted).any(axis=1)):
            push = np.isin(experts, wanted[row]).astype(np.float32) - np.isin(experts, own[row])
            reach = self._tolerance * np.abs(logits[row]).max()
            trials = (logits[row] + np.outer(NUDGES, reach * push)).astype(np.float32)
            if len(fitting := trials[(chosen(trials) == wanted[row]).all(axis=1)]):
                logits[row] = fitting[0]
                self.ties += 1
