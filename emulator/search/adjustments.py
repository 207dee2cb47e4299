"""What to try next, from how an offer has done so far. None means that it is as good as it gets."""

import math
from dataclasses import replace

from emulator.search.goal import Goal
from emulator.search.screening import Offer

CLOSE_ENOUGH = 0.015
"""Of the throughput that a trial could still gain."""


def next_load(goal: Goal, tried: list[Offer]) -> Offer | None:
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

    if failed is last and last.prefill and last.ttft > goal.ttft and last.tpot <= goal.tpot:
        # The queue for the prefill pool holds the excess requests, by Little's law.
        if met and last.requests_per_second < (1 + 2 * CLOSE_ENOUGH) * met.requests_per_second:
            return None
        decoding = goal.osl * last.tpot
        guess = last.concurrency * (0.6 * goal.ttft + decoding) / (last.ttft + decoding)
        if guess < low * (1 + CLOSE_ENOUGH):
            guess = (2 * low + high) / 3
    elif met and failed:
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
        if last.prefill:  # Its pools were matched to the load, so there is little to gain.
            guess = min(guess, 1.1 * last.concurrency)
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


def next_size(goal: Goal, tried: list[Offer], most_gpus: int) -> Offer | None:
    """The fewest replicas within the limits. The prefill pool grows if requests wait in it."""
    last = tried[-1]
    if met := [offer for offer in tried if offer.strain <= 1]:
        best = met[-1]
        failed = max((offer.plan.dp for offer in tried if offer.strain > 1), default=0)
        by_seats = best.plan.dp * best.concurrency // max(best.most, 1) + 1
        # Down in growing steps, and once one has failed, by halves.
        dp = (failed + best.plan.dp) // 2 if failed else best.plan.dp - 2 ** (len(met) - 1)
        dp = max(dp, by_seats)
        if best.prefill or not failed < dp < best.plan.dp:
            return None
        return _with_replicas(best, dp)
    if last.prefill and last.prefill_bound and last.tpot <= goal.tpot:
        more = replace(last, prefill=replace(last.prefill, dp=math.ceil(last.prefill.dp * 1.05)))
    else:
        more = _with_replicas(last, math.ceil(last.plan.dp * 1.05))
    return more if more.gpus <= most_gpus else None


def _with_replicas(offer: Offer, dp: int) -> Offer:
    return replace(offer, plan=replace(offer.plan, dp=dp), most=offer.most * dp // offer.plan.dp)
