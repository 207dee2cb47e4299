"""A search's offers and trials as records, each with why it won or lost."""

from dataclasses import asdict
from functools import cache
from typing import Any

from emulator.search.goal import Goal
from emulator.search.launch import launch_commands, simulate_command
from emulator.search.screening import Offer
from emulator.search.trials import Trial
from parallelism.plan import Plan
from reports.records import PlanRecord, PoolPlan
from reports.search import Candidate, Estimate
from topologies.profiles import load_chip
from topologies.units import MS


@cache
def chip_label(chip: str) -> str:
    """As it was given, unless that was as JSON."""
    return load_chip(chip).name if chip.startswith("{") else chip


def layout(offer: Offer) -> str:
    return offer.plan.flags() + (f" {offer.prefill.flags('prefill-')}" if offer.prefill else "")


def verdict(goal: Goal, offer: Offer, best: Offer) -> str:
    if offer.strain > 1 >= goal.strain(offer.ttft, offer.tpot):
        return "Falls behind at that rate."
    if offer.strain > 1:
        name, value, limit = max(
            ("TTFT", offer.ttft, goal.ttft),
            ("TPOT", offer.tpot, goal.tpot),
            key=lambda x: x[1] / x[2],
        )
        return f"Misses the {name} limit: {value / MS:,.1f} ms at best, against {limit / MS:g}."
    if offer is best:
        return "Best."
    if goal.rate:
        return f"Takes {offer.gpus} GPUs, against {best.gpus}."
    share = offer.requests_per_second / offer.gpus / (best.requests_per_second / best.gpus)
    held = None
    if offer.concurrency >= 0.9 * offer.most:
        held = "its cache and batch limits"
    elif offer.strain > (0.8 if offer.prefill else 0.5):
        held = f"the {'TTFT' if offer.ttft / goal.ttft > offer.tpot / goal.tpot else 'TPOT'} limit"
    elif offer.prefill:
        held = "the ratio of its pools"
    cause = f", with its load held down by {held}" if held and not goal.concurrency else ""
    return f"{share:.0%} of the best's output per GPU{cause}."


def estimated(goal: Goal, offer: Offer, best: Offer) -> Estimate:
    return Estimate(**_point(goal, offer, best))


def candidate(goal: Goal, trial: Trial, best: Offer, gpu_hour_price: float | None) -> Candidate:
    offer, result = trial.offer, trial.result
    metrics, chip = result.metrics, result.hardware
    per_gpu = metrics.output_throughput_per_gpu or 0.0
    figures: dict[str, Any] = {
        "plan": result.plan,
        "tokens_per_s_per_gpu": per_gpu,
        "tokens_per_s_per_user": metrics.output_throughput_per_user or 0.0,
    }
    return Candidate(
        **(_point(goal, offer, best) | figures),
        metrics=metrics,
        tokens_per_joule=per_gpu / chip.gpu.power_w,
        cost_per_million_tokens=gpu_hour_price and gpu_hour_price / 3600 / per_gpu * 1e6,
        command=simulate_command(trial.given),
        launch={} if offer.prefill else launch_commands(offer.plan, result.inputs, chip.tray.gpus),
    )


def answer(goal: Goal, best: Candidate, offer: Offer) -> str:
    load = f"{goal.rate:g} requests/s" if goal.rate else f"concurrency {best.concurrency:,}"
    offload = f" --cpu-offload-gb {offer.offload_gb:g}" if offer.offload_gb else ""
    text = (
        f"{layout(offer)}{offload} on {offer.gpus:,} x {chip_label(offer.chip)} GPU at {load}: "
        f"{best.tokens_per_s_per_gpu:,.0f} tokens/s per GPU, with a p{goal.percentile:g} TTFT of "
        f"{best.ttft_ms:,.0f} ms and TPOT of {best.tpot_ms:.1f} ms."
    )
    return (
        f"Use {text}" if best.meets_limits else f"No plan meets the limits. The closest is {text}"
    )


def _point(goal: Goal, offer: Offer, best: Offer) -> dict[str, Any]:
    def pool(plan: Plan) -> dict[str, Any]:
        return asdict(plan) | {"micro_batches": plan.pp, "gpus": plan.gpus}

    prefill = PoolPlan(**pool(offer.prefill)) if offer.prefill else None
    return {
        "chip": chip_label(offer.chip),
        "plan": PlanRecord(**(pool(offer.plan) | {"gpus": offer.gpus}), prefill=prefill),
        "concurrency": None if goal.rate else offer.concurrency,
        "cpu_offload_gb": offer.offload_gb,
        "ttft_ms": offer.ttft / MS,
        "tpot_ms": offer.tpot / MS,
        "tokens_per_s_per_gpu": offer.requests_per_second * goal.osl / offer.gpus,
        "tokens_per_s_per_user": 1 / offer.tpot if offer.tpot else 0.0,
        "meets_limits": offer.strain <= 1,
        "verdict": verdict(goal, offer, best),
    }
