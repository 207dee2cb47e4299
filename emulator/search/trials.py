"""Simulating an offer, and moving its load until it just meets the limits."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emulator.commands.simulate import simulation
from emulator.cost.calibration import Calibration
from emulator.options import SimulateOptions
from emulator.search.goal import Goal
from emulator.search.screening import Offer
from emulator.setup import DEGREES
from reports.records import SimulationResult
from topologies.errors import SuperchipError
from topologies.units import MS

MOST_TRIALS = 7
CLOSE_ENOUGH = 0.015
"""Of the throughput that a trial could still gain."""
FEWEST_ARRIVALS = 200
"""In a wave at a given rate, so that a percentile means something."""


@dataclass(frozen=True)
class Trial:
    offer: Offer
    """With the simulated figures in place of the estimates."""
    given: dict[str, Any]
    result: SimulationResult


@dataclass(frozen=True)
class Finalist:
    goal: Goal
    offer: Offer
    common: dict[str, Any]
    """The options that all trials share."""
    calibration: Calibration
    most_gpus: int
    fixed: bool
    """Whether the user has left nothing to adjust."""


def tune(finalist: Finalist) -> Trial | str:
    """The best trial, or why there is none."""
    try:
        trials = [_simulate(finalist, finalist.offer)]
        adjust = _next_size if finalist.goal.rate else _next_load
        while not finalist.fixed and len(trials) < MOST_TRIALS:
            offer = adjust(finalist, [trial.offer for trial in trials])
            if offer is None:
                break
            trials.append(_simulate(finalist, offer))
    except SuperchipError as error:
        return str(error)
    return min(trials, key=lambda trial: trial.offer.rank(finalist.goal))


def _simulate(finalist: Finalist, offer: Offer) -> Trial:
    """One wave of requests to warm up, and two to measure."""
    goal = finalist.goal
    given = finalist.common | {"chip": offer.chip, "gpus": offer.gpus}
    for prefix, plan in (("", offer.plan), ("prefill_", offer.prefill)):
        for name in DEGREES if plan else ():
            if (degree := getattr(plan, name)) > 1 or name in ("tp", "dp"):
                given[prefix + name] = degree
    if offer.offload_gb:
        given["cpu_offload_gb"] = offer.offload_gb
    wave = (
        max(offer.concurrency, FEWEST_ARRIVALS)
        if goal.rate
        else goal.concurrency or offer.concurrency
    )
    given |= {"rate": goal.rate} if goal.rate else {"concurrency": wave}
    given |= {"warmup_requests": wave, "requests": 2 * wave}

    result = simulation(SimulateOptions(**given), finalist.calibration)
    if result.failures or not result.requests:
        raise SuperchipError(f"A request {result.failures[0].reason}.")
    ttft, tpot = (
        float(np.percentile(np.nan_to_num(result.requests.columns[name][wave:]), goal.percentile))
        * MS
        for name in ("ttft_ms", "tpot_ms")
    )
    rate = result.metrics.request_throughput or 0.0
    simulated = replace(offer, concurrency=wave, ttft=ttft, tpot=tpot, requests_per_second=rate)
    return Trial(replace(simulated, strain=float(goal.strain(ttft, tpot))), given, result)


def _next_load(finalist: Finalist, tried: list[Offer]) -> Offer | None:
    """Towards the highest concurrency within the limits, in whole requests for each group."""
    last = tried[-1]
    step = 1 if last.prefill else last.groups
    failed = min((o for o in tried if o.strain > 1), key=_load, default=None)
    met = max(
        (o for o in tried if o.strain <= 1 and (not failed or _load(o) < _load(failed))),
        key=_load,
        default=None,
    )
    low, high = met.concurrency if met else 0, failed.concurrency if failed else last.most + step

    if met and failed:
        if failed.requests_per_second < (1 + CLOSE_ENOUGH) * met.requests_per_second:
            return None
        reach = (1 - met.strain) / (failed.strain - met.strain)
        gain = reach * (failed.requests_per_second / met.requests_per_second - 1)
        if gain < CLOSE_ENOUGH / 2 and failed.strain < 1.5:  # unless a queue builds up in between
            return None
        guess = low + (high - low) * min(max(reach, 0.2), 0.8)
    else:
        # Strain grows less than in proportion to the load.
        guess = last.concurrency * min(max(last.strain, 0.25) ** -1.5, 2.0)
        guess = max(guess, last.concurrency * (0.5 if len(tried) < 3 else 0.2))
        if (
            met
            and len(tried) > 1
            and last.requests_per_second < 1.005 * tried[-2].requests_per_second
        ):
            return None
    concurrency = min(max(round(guess / step) * step, low + step), high - step)
    return replace(last, concurrency=concurrency) if low < concurrency < high else None


def _load(offer: Offer) -> int:
    return offer.concurrency


def _next_size(finalist: Finalist, tried: list[Offer]) -> Offer | None:
    """More replicas until the limits are met: in the prefill pool for TTFT, if there is one."""
    goal, last = finalist.goal, tried[-1]
    if last.strain <= 1:
        fewer = replace(last, plan=replace(last.plan, dp=last.plan.dp - 1))
        # Only a limit can show, in three waves, that a smaller pool falls behind.
        shows = (
            math.isfinite(goal.ttft)
            and fewer.most * fewer.plan.dp > last.plan.dp * last.concurrency
        )
        known = any(o.plan.dp == fewer.plan.dp for o in tried)
        return fewer if fewer.plan.dp and shows and not known and not last.prefill else None
    if any(o.strain <= 1 for o in tried):
        return None
    if last.prefill and last.ttft > goal.ttft:
        more = replace(last, prefill=replace(last.prefill, dp=math.ceil(last.prefill.dp * 1.05)))
    else:
        more = replace(last, plan=replace(last.plan, dp=math.ceil(last.plan.dp * 1.05)))
    return more if more.gpus <= finalist.most_gpus else None
