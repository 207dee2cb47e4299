"""Finding the first op, and the first rank, at which a sharding goes wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emulator.verification.reference import on_numpy
from emulator.verification.rig import UNSHARDED, Rig, Sharding, Workbench
from emulator.verification.script import Case, Step
from emulator.verification.ties import Follower, group_rows, nearly_best, relative_error
from reports.verification import Divergence, off_by
from runtime.graph.collectives import Receive, Send
from runtime.graph.experts import Experts, Route
from runtime.graph.graph import OUTSIDE
from runtime.graph.ops import Sample
from runtime.graph.tensors import Axis, Value, Weight
from runtime.graph.work import Measure
from runtime.providers.base import Floats, Node, Ranked, Subgraph, Watch
from runtime.providers.reference.exchange import all_reduce
from runtime.weights.source import ALL, WeightSource

Values = dict[tuple[int, str], Ranked]
"""What a step computed, by layer and name."""


def locate(
    bench: Workbench, sharding: Sharding, cases: Sequence[Case], tolerance: float
) -> Divergence | None:
    """Play the cases with a kernel for each op, until one of them is wrong.

    A value that the unsharded model has is judged by it. A rank's term of a sum has no such
    counterpart, and is judged by a twin: the same plan on NumPy, with weights cut from whole ones.
    """
    plain = on_numpy(bench)
    with (
        bench.rig(sharding, unfused=True) as subject,
        plain.rig(UNSHARDED) as unsharded,
        replace(plain, weights=_CutWeights(bench.weights)).rig(sharding) as twin,
    ):
        for step, whole_step in zip(subject.steps(cases), unsharded.steps(cases), strict=True):
            actual: Values = {}
            routes = subject.execute(step, _keeping(actual)).routes
            whole = _followed(unsharded, whole_step, bench, routes, tolerance)
            terms = _followed(twin, step, bench, routes, tolerance)
            judge = _Judge(subject.kernel(step).subgraph, step, actual, whole, terms, tolerance)
            if divergence := judge.first_divergence():
                return divergence
    return None


def _followed(
    rig: Rig, step: Step, bench: Workbench, routes: NDArray[Any], tolerance: float
) -> Values:
    values: Values = {}
    follower = Follower(rig.kernel(step).subgraph, bench.weights, step.chunks, routes, tolerance)
    rig.execute(step, _keeping(values, follower))
    return values


def _keeping(values: Values, then: Watch | None = None) -> Watch:
    def keep(node: Node, outputs: list[Ranked]) -> None:
        for value, ranked in zip(node.op.outputs, outputs, strict=True):
            values[_key(node, value)] = [_ordered(node, rows) for rows in ranked]
        if then:
            then(node, outputs)

    return keep


def _key(node: Node, value: Value) -> tuple[int, str]:
    between_stages = isinstance(node.op, Send | Receive)
    return node.layer, f"{node.op.name}.{node.stage}" if between_stages else value.name


def _ordered(node: Node, rows: Floats) -> Floats:
    """A copy. Routes are sorted by expert, since rounding may swap equals, and their ids are
    brought to the scale of their weights."""
    if not isinstance(node.op, Route):
        return rows.copy()
    ids, weights = np.hsplit(rows, 2)
    order, experts = np.argsort(ids, axis=1), node.op.inputs[0].axis.width
    return np.hstack([np.take_along_axis(part, order, 1) for part in (ids / experts, weights)])


class _CutWeights:
    """Reads each weight whole and cuts it here, which does not trust the source's slicing."""

    def __init__(self, source: WeightSource) -> None:
        self.dtype, self._read = source.dtype, lru_cache(maxsize=1)(source.read)

    def read(self, weight: Weight, layer: int, rank: int, rows: slice = ALL) -> NDArray[Any]:
        axes = tuple(replace(axis, spans=()) for axis in weight.axes)
        whole = self._read(replace(weight, axes=axes), layer, 0)
        own = whole[tuple(_columns(axis, rank) for axis in weight.axes)]
        return own[..., rows, :] if own.ndim > 1 else own


def _columns(axis: Axis, rank: int) -> slice:
    return slice(axis.span(rank).start * axis.unit, axis.span(rank).stop * axis.unit)


@dataclass(frozen=True)
class _Judge:
    subgraph: Subgraph
    step: Step
    actual: Values
    whole: Values
    terms: Values
    tolerance: float

    def first_divergence(self) -> Divergence | None:
        for node in self.subgraph.nodes:
            for value in node.op.outputs:
                errors, note = self._errors(node, value)
                if ranks := [rank for rank, error in enumerate(errors) if error > self.tolerance]:
                    return Divergence(
                        phase="decode" if self.step.decoding else "prefill",
                        stage=node.stage,
                        layer=None if node.layer == OUTSIDE else node.layer,
                        op=node.op.name,
                        rank=ranks[0],
                        ranks=ranks,
                        note=note or f"{value.name} is {off_by(errors[ranks[0]])}",
                    )
        return None

    def _errors(self, node: Node, value: Value) -> tuple[list[float], str | None]:
        """For each rank, and what they point to if that is known."""
        op, key = node.op, _key(node, value)
        actual = self.actual[key]
        if isinstance(op, Sample):
            logits = self.actual[_key(node, op.inputs[0])]
            wrong = [
                not all(map(nearly_best, rows, map(int, tokens[:, 0]), repeat(self.tolerance)))
                for rows, tokens in zip(logits, actual, strict=True)
            ]
            return list(map(float, wrong)), "the token is not the best of its logits"
        if isinstance(op, Experts) and value.rows is Measure.STAGE_TOKENS:
            inboxes = enumerate(self.actual[_key(node, op.inputs[1])])
            strays = [
                not np.isin(routes[:, : op.top_k], op.experts.span(rank)).any(axis=1).all()
                for rank, routes in inboxes
            ]
            if any(strays):
                return list(map(float, strays)), "it was sent tokens for experts that it lacks"
        if key not in self.whole:
            return list(map(relative_error, actual, self.terms[key])), None

        (whole,), tp = self.whole[key], self.subgraph.tp
        outputs = value.rows is Measure.OUTPUTS
        own = [whole[group_rows(self.step.chunks, r // tp, outputs)] for r in range(len(actual))]
        expected = [rows[:, _columns(value.axis, rank)] for rank, rows in enumerate(own)]
        errors = list(map(relative_error, actual, expected, own))
        if max(errors) > self.tolerance and op.partial and tp > 1:
            summed = map(relative_error, all_reduce(actual, tp), expected)
            if max(summed) <= self.tolerance:
                return errors, "the ranks' values add up to the right one: an all-reduce is missing"
        return errors, None
