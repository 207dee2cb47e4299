"""`superchip plan`."""

import json
import math
from dataclasses import fields
from functools import partial
from typing import Any

from emulator.commands import common
from emulator.commands.simulate import DEFAULTS
from emulator.cost.calibration import Calibration, load_calibration
from emulator.options import FILE_OPTIONS, PlanOptions, SimulateOptions
from emulator.search import verdicts
from emulator.search.finals import run_finals
from emulator.search.goal import Goal
from emulator.search.screening import Offer, pareto
from emulator.search.space import screen
from emulator.search.trials import Finalist
from emulator.setup import set_up
from emulator.subject import model_of
from emulator.workers import workers
from emulator.workloads.workload import refuse_together
from reports.search import Impossible, PlanResult
from topologies.chip import MAX_GPUS
from topologies.errors import SuperchipError
from topologies.profiles import load_chip
from topologies.units import MS

MAX_RATE = 10_000


@common.takes(PlanOptions)
def plan(options: PlanOptions) -> PlanResult:
    """Search parallelism plans for the most output per GPU within latency limits."""
    common.check_outputs(options)
    refuse_together(options, "concurrency", "rate")
    if (options.rate or 0) > MAX_RATE:
        raise SuperchipError(
            f"A search takes a --rate of up to {MAX_RATE:,} requests a second. Plan for a part of "
            "the load, or leave --rate out for the most output per GPU."
        )
    model, calibration = model_of(options), load_calibration(options.calibration)
    goal, shared = _goal(options), _shared(options)
    if goal.longest > (limit := options.max_model_len or model.config.max_length):
        raise SuperchipError(f"--isl and --osl add up to more than --max-model-len ({limit:,}).")
    names = options.chip if isinstance(options.chip, list) else [options.chip]
    # As a command line can give them.
    chips = [json.dumps(name) if isinstance(name, dict) else str(name) for name in names]
    by_chip = [SimulateOptions(**shared, chip=chip) for chip in dict.fromkeys(chips)]

    with workers(options.scheduler) as pool:
        screened = [screen(pool, goal, model, each, calibration) for each in by_chip]
        families = [family for chip in screened for family in chip.families]
        offers = _one_for_each_layout(goal, [family.best(goal) for family in families])
        if not offers:
            set_up(by_chip[0], model, goal.longest)  # It says what would fit.
            raise SuperchipError("No layout can carry that load on those GPUs. Raise --gpus.")
        finalist = partial(_finalist, options, goal, shared, calibration)
        trials, taken = run_finals(pool, goal, offers, finalist)
    if not trials:
        raise SuperchipError(str(next(iter(taken.values()))))

    best = trials[0].offer
    candidates = [verdicts.candidate(goal, t, best, options.gpu_hour_price) for t in trials]
    # Estimates are judged against the winner's own estimate, as simulation counts the ramps too.
    leader = next(offer for offer in taken if offer.identity == best.identity)
    impossible = [
        (chip, plan.flags(), why) for each in screened for chip, plan, why in each.impossible
    ]
    impossible += [(o.chip, verdicts.layout(o), why) for o, why in taken.items() if why]
    result = PlanResult(
        inputs=common.inputs_of(options) | {"isl": shared["isl"], "osl": shared["osl"]},
        answer=verdicts.answer(goal, candidates[0], best),
        meets_limits=candidates[0].meets_limits,
        layouts=len(offers) + sum(len(each.impossible) for each in screened),
        candidates=candidates,
        estimates=[verdicts.estimated(goal, o, leader) for o in offers if o not in taken],
        pareto=[verdicts.estimated(goal, offer, leader) for offer in pareto(goal, families)],
        impossible=[
            Impossible(chip=verdicts.chip_label(c), layout=flags, reason=why)
            for c, flags, why in impossible
        ],
        best=trials[0].result,
    )
    common.write_outputs(options, result)
    return result


def _goal(options: PlanOptions) -> Goal:
    isl, osl = options.isl or DEFAULTS.isl, options.osl or DEFAULTS.osl
    mean = (1 + (options.min_length_ratio or 1)) / 2
    ttft, tpot = (limit * MS if limit else math.inf for limit in (options.ttft, options.tpot))
    return Goal(
        isl * mean,
        osl * mean,
        isl + osl,
        ttft,
        tpot,
        options.percentile,
        options.rate,
        options.concurrency,
    )


def _shared(options: PlanOptions) -> dict[str, Any]:
    """The options that every simulation gets, where they are not the defaults."""
    defaults = {field.name: field.default for field in fields(SimulateOptions)}
    own = (*FILE_OPTIONS, "chip", "rate", "concurrency")
    given = {
        name: value for name, value in vars(options).items() if name in defaults and name not in own
    }
    shared = {name: value for name, value in given.items() if value != defaults[name]}
    return shared | {"isl": options.isl or DEFAULTS.isl, "osl": options.osl or DEFAULTS.osl}


def _one_for_each_layout(goal: Goal, found: list[Offer | None]) -> list[Offer]:
    """Best first. A decode layout keeps only its best prefill pool, and any its best offload."""
    best: dict[object, Offer] = {}
    for offer in sorted(filter(None, found), key=lambda offer: offer.rank(goal)):
        best.setdefault(offer.identity, offer)
    return list(best.values())


def _finalist(
    options: PlanOptions, goal: Goal, shared: dict[str, Any], calibration: Calibration, offer: Offer
) -> Finalist:
    fixed = bool(goal.load_is_given and (options.dp or options.prefill_dp))
    most_gpus = options.gpus or (MAX_GPUS if goal.rate else load_chip(offer.chip).gpus)
    return Finalist(goal, offer, shared, calibration, most_gpus, fixed)
