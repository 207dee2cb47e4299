"""From every layout's curve to its best deployment, in one pool or in two."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from emulator.cost.roofline import Array, Numbers
from emulator.search.curves import Curve
from emulator.search.goal import Goal
from parallelism.plan import Plan

MOST_PREFILL_LOAD = 0.95
"""Of a prefill pool's capacity. Nearer to it, the queue has no steady length."""


@dataclass(frozen=True)
class Offer:
    """A deployment under a load, with its estimated figures in seconds."""

    chip: str
    plan: Plan
    prefill: Plan | None
    offload_gb: float
    concurrency: int
    most: int
    """The concurrency past which requests only queue."""
    ttft: float
    tpot: float
    requests_per_second: float
    strain: float
    """At most 1 if it is within the limits and keeps up."""
    prefill_bound: bool = False
    """Whether a simulation spent most of the TTFT in the prefill pool."""

    @property
    def gpus(self) -> int:
        return self.plan.gpus + (self.prefill.gpus if self.prefill else 0)

    @property
    def groups(self) -> int:
        return self.plan.dp * self.plan.attention_dp

    @property
    def identity(self) -> tuple[str, Plan, bool]:
        """What stays as it is while its load and its numbers of replicas are adjusted."""
        return self.chip, replace(self.plan, dp=1), self.prefill is None

    def rank(self, goal: Goal) -> tuple[float, ...]:
        """Lower is better: within the limits, then by output per GPU or by fewest GPUs."""
        merit = self.gpus if goal.rate else -self.requests_per_second / self.gpus
        return (float(_miss(self.strain)), merit, self.strain, self.plan.replica_gpus)


@dataclass(frozen=True)
class Budget:
    chip: str
    gpus: int
    dp: int | None
    """This and the next, if they are held fixed."""
    prefill_dp: int | None


@dataclass(frozen=True)
class Family:
    """One layout at every load and ratio of pools. Each array has an element for each."""

    budget: Budget
    decode: Curve
    prefill: Curve | None
    dp: Array
    prefill_dp: Array
    concurrency: Array
    ttft: Array
    tpot: Array
    requests_per_second: Array

    @property
    def gpus(self) -> Array:
        prefill_gpus = self.prefill.plan.gpus if self.prefill else 0
        return self.dp * self.decode.plan.gpus + self.prefill_dp * prefill_gpus

    @property
    def possible(self) -> NDArray[np.bool_]:
        return (self.gpus <= self.budget.gpus) & (self.dp >= 1) & np.isfinite(self.ttft)

    def best(self, goal: Goal) -> Offer | None:
        gpus, possible = self.gpus, self.possible
        if not possible.any():
            return None
        strain = goal.strain(self.ttft, self.tpot)
        # Of ratios that are as good, the one that uses more of the cluster.
        merit = gpus if goal.rate else -np.round(np.log(self.requests_per_second / gpus), 3)
        order = np.lexsort((strain if goal.rate else -gpus, merit, _miss(strain), ~possible))
        return self.offer(goal, int(order[0]))

    def offer(self, goal: Goal, i: int) -> Offer:
        plan = replace(self.decode.plan, dp=int(self.dp[i]))
        prefill = replace(self.prefill.plan, dp=int(self.prefill_dp[i])) if self.prefill else None
        concurrency = goal.concurrency or max(round(float(self.concurrency[i])), 1)
        seats = int(self.decode.batch[-1]) * plan.dp * plan.attention_dp
        return Offer(
            *(self.budget.chip, plan, prefill, self.decode.offload_gb, concurrency),
            most=round(seats * (1.25 if prefill else 1)),
            ttft=float(self.ttft[i]),
            tpot=float(self.tpot[i]),
            requests_per_second=float(self.requests_per_second[i]),
            strain=float(goal.strain(self.ttft[i], self.tpot[i])),
        )


def _miss(strain: Numbers) -> Array:
    """Zero within the limits. Misses that are within 2% of each other count as alike."""
    return np.asarray(np.ceil(np.log(np.maximum(strain, 1)) / 0.02))


def aggregated(goal: Goal, budget: Budget, curve: Curve) -> Family:
    concurrency: Array
    rate: Array
    groups, one = curve.plan.attention_dp, np.ones_like(curve.batch)
    each = curve.requests_per_second(goal.osl)
    dp: Array = one * (budget.dp or budget.gpus // curve.plan.gpus)
    ttft, tpot, concurrency, rate = curve.tail, curve.tpot, curve.batch * groups * dp, each * dp
    if goal.rate:
        dp = dp if budget.dp else np.ceil(goal.rate / each)
        carried = np.maximum.accumulate(each)
        ttft, tpot = (np.interp(goal.rate / dp, carried, y) for y in (curve.tail, curve.tpot))
        ttft = np.where(goal.rate / dp <= carried[-1], ttft, np.inf)
        concurrency = goal.rate * (curve.ttft + goal.osl * tpot)
        if not budget.dp:  # So many replicas that each has ended one request before its next.
            busy = goal.rate * (curve.idle_ttft + goal.osl * curve.tpot[0])
            idle = (np.ceil(busy + 1.5 * busy**0.5), curve.idle_ttft, curve.tpot[0], busy)
            dp, ttft, tpot, concurrency = map(np.append, (dp, ttft, tpot, concurrency), idle)
        one = np.ones_like(dp)
        rate = one * goal.rate
    elif goal.concurrency:
        if dp[0] and not budget.dp:
            dp = np.unique(np.geomspace(1, dp[0], 72).round())
            one = np.ones_like(dp)
        concurrency, batch = one * goal.concurrency, goal.concurrency / groups / np.maximum(dp, 1)
        ttft, tpot = (np.interp(batch, curve.batch, y) for y in (curve.tail, curve.tpot))
        ttft = ttft + np.maximum(batch / curve.batch[-1] - 1, 0) * goal.osl * tpot
        rate = dp * np.interp(batch, curve.batch, each) * np.minimum(batch, 1)
    rate = _as_measured(goal, rate, prefill_load=rate / np.maximum(dp, 1) / curve.prefill_rate)
    return Family(budget, curve, None, dp, 0 * one, concurrency, ttft, tpot, rate)


def separate(goal: Goal, budget: Budget, decode: Curve, prefill: Curve) -> Family:
    """Each number of decode replicas at each batch, with the prefill replicas to keep up."""
    each = decode.batch * decode.plan.attention_dp / (goal.osl * decode.decode_tpot)
    if goal.rate and not budget.dp:
        counts = np.unique(np.ceil(goal.rate / each))
    else:
        most = max((budget.gpus - prefill.plan.gpus) // decode.plan.gpus, 1)
        counts = (
            np.array([budget.dp]) if budget.dp else np.unique(np.geomspace(1, most, 24).round())
        )
    dp, spare = np.repeat(counts, len(each))[:, None], np.array([0.0, 1.0, -1.0])
    wanted = dp * np.tile(each, len(counts))[:, None]
    if goal.rate:
        wanted = np.minimum(wanted, goal.rate)
    elif goal.concurrency:
        tpot = np.interp(
            goal.concurrency / decode.plan.attention_dp / dp, decode.batch, decode.decode_tpot
        )
        wanted = np.minimum(
            dp * each[-1], goal.concurrency / (prefill.prefill_seconds + goal.osl * tpot)
        )

    capacity = prefill.prefill_rate * MOST_PREFILL_LOAD
    room = (budget.gpus - dp * decode.plan.gpus) // prefill.plan.gpus
    prefill_dp = np.maximum(np.minimum(np.ceil(wanted / capacity) + spare, room), 1)
    prefill_dp = np.full_like(prefill_dp, budget.prefill_dp) if budget.prefill_dp else prefill_dp
    rate = np.minimum(wanted, prefill_dp * capacity)
    tpot = np.interp(rate / dp, np.maximum.accumulate(each), decode.decode_tpot)
    load = rate / (prefill_dp * prefill.prefill_rate)
    queue = load / (1 - load) / (prefill_dp * prefill.prefill_rate) / 2
    ttft = prefill.prefill_seconds * (1 + load / 2) + queue
    if goal.rate:
        ttft = np.where(rate >= goal.rate, ttft, np.inf)
    elif goal.concurrency:
        ttft = np.maximum(ttft, goal.concurrency / rate - goal.osl * tpot)
    concurrency, rate = rate * (ttft + goal.osl * tpot), _as_measured(goal, rate, load)
    arrays = np.broadcast_arrays(dp, prefill_dp, concurrency, ttft, tpot, rate)
    return Family(budget, decode, prefill, *(array.ravel() for array in arrays))


def _as_measured(goal: Goal, rate: Array, prefill_load: Array) -> Array:
    """Two waves take two cycles, and on top the time over which a wave's prompts are spread."""
    return rate if goal.rate else rate * 2 / (2 + np.minimum(prefill_load, 1))


def prefill_leaders(goal: Goal, curves: Sequence[Curve]) -> list[Curve]:
    """Those that no other beats in both rate per GPU and size, among those quick enough."""
    quickest = min(curve.prefill_seconds for curve in curves)
    usable = [c for c in curves if c.prefill_seconds <= max(goal.ttft / 1.5, quickest)]
    leaders: list[Curve] = []
    for curve in sorted(usable, key=lambda c: (c.plan.gpus, -c.prefill_rate)):
        if not leaders or _prefill_merit(curve) > 1.02 * _prefill_merit(leaders[-1]):
            leaders.append(curve)
    return leaders[-4:]


def _prefill_merit(curve: Curve) -> float:
    return curve.prefill_rate / curve.plan.gpus


def pareto(goal: Goal, families: Sequence[Family]) -> list[Offer]:
    """Tokens a second per GPU against per user, within the TTFT limit, slowest user first."""
    valid = [np.flatnonzero(family.possible & (family.ttft <= goal.ttft)) for family in families]
    owners = np.repeat(np.arange(len(families)), [len(points) for points in valid])
    tpot = np.concatenate([f.tpot[points] for f, points in zip(families, valid, strict=True)])
    merit = np.concatenate(
        [
            (f.requests_per_second / f.gpus)[points]
            for f, points in zip(families, valid, strict=True)
        ]
    )
    order, points = np.lexsort((-merit, tpot)), np.concatenate(valid)
    front: list[Offer] = []
    reached = 0.0
    for i in order[merit[order] >= np.maximum.accumulate(merit[order])]:
        if merit[i] > 1.02 * reached:
            front.append(families[owners[i]].offer(goal, int(points[i])))
            reached = merit[i]
    return front[::-1]
