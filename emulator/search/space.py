"""The layouts that a chip and the user's fixed options leave open, screened."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from emulator.cost.calibration import Calibration
from emulator.options import SimulateOptions
from emulator.search import screening
from emulator.search.curves import Curve, Job, Outcome, stage_curves
from emulator.search.goal import Goal
from emulator.search.screening import Budget, Family
from emulator.setup import MAX_REPLICA_GPUS, cost_model, engine_of
from emulator.sizing import Sizer
from emulator.speculation.choice import speculation_of
from emulator.workers import Workers
from parallelism.plan import Legality, Plan
from runtime.models.catalog import Model
from topologies.chip import MAX_GPUS
from topologies.cluster import Cluster
from topologies.errors import SuperchipError
from topologies.profiles import load_chip

LAYOUT = ("tp", "pp", "ep", "attention_dp")
WIDEST_REPLICA = 144
"""GPUs in a replica, unless the options ask for more."""


@dataclass
class Screened:
    families: list[Family] = field(default_factory=list)
    impossible: list[tuple[str, Plan, str]] = field(default_factory=list)
    """The chip, the layout and the reason."""


def screen(
    pool: Workers, goal: Goal, model: Model, options: SimulateOptions, calibration: Calibration
) -> Screened:
    """`options` has one chip, and the plan options that are held fixed."""
    chip, name = load_chip(options.chip), str(options.chip)
    graph = model.graph(options.weights, options.kv)
    speculation = speculation_of(options, model)
    sizer = Sizer(graph, chip, engine_of(options), True, options.cpu_offload_gb, speculation)
    fixed, fixed_prefill = (_fixed(options, prefix) for prefix in ("", "prefill_"))

    gpus = widest = options.gpus or chip.gpus
    if goal.rate and not options.gpus:  # The profile repeats as often as the load needs.
        smallest = sizer.smallest(goal.longest)
        gpus, widest = (
            MAX_GPUS,
            max(chip.gpus, 8, 2 * smallest.program.plan.gpus if smallest else 0),
        )
    asked = max(Plan(**(f | {"ep": 1})).gpus * f.get("ep", 1) for f in (fixed, fixed_prefill))
    widest = min(max(min(widest, WIDEST_REPLICA), asked), gpus, MAX_REPLICA_GPUS)

    legality = Legality(graph)
    layouts = [plan for size in range(1, widest + 1) for plan in legality.layouts(size)]
    decoders = {plan for plan in layouts if _matches(plan, fixed)}
    prefillers = {plan for plan in layouts if _matches(plan, fixed_prefill)}
    for prefix, held, found in (("", fixed, decoders), ("prefill-", fixed_prefill, prefillers)):
        if not found:
            tp, ep = held.get("tp", 1), held.get("ep", 1)
            legality.check(Plan(**({"attention_dp": max(ep // tp, 1)} | held)), prefix)
            raise SuperchipError(
                f"No layout with those options fits {gpus} GPUs of {name}. Raise --gpus."
            )

    depths: defaultdict[Plan, list[int]] = defaultdict(list)
    for plan in (plan for plan in layouts if plan in decoders or plan in prefillers):
        depths[replace(plan, pp=1)].append(plan.pp)
    cost = cost_model(
        options, Cluster(chip, min(gpus, max(widest, options.gpus or 0))), calibration
    )
    jobs = [(goal, sizer, cost, stage, pps) for stage, pps in depths.items()]
    batches = [jobs[first::16] for first in range(min(16, len(jobs)))]
    results = pool.map(f"Screening {chip.name}", _curves, batches, [0.01 * len(b) for b in batches])

    screened, curves = Screened(), []
    for outcome in (outcome for batch in results for outcome in batch):
        if isinstance(outcome, Curve):
            curves.append(outcome)
        elif outcome[0] in decoders:
            screened.impossible.append((name, outcome[0], outcome[1]))

    budget = Budget(name, gpus, options.dp, options.prefill_dp)
    serving = [curve for curve in curves if curve.plan in decoders]
    if not (fixed_prefill or options.prefill_dp):
        screened.families += [screening.aggregated(goal, budget, curve) for curve in serving]
    # Both pools get the same offload, so only layouts that need none of their own are paired.
    plain = [curve for curve in curves if curve.offload_gb == options.cpu_offload_gb]
    if prefilling := [curve for curve in plain if curve.plan in prefillers]:
        leaders = screening.prefill_leaders(goal, prefilling)
        screened.families += [
            screening.separate(goal, budget, decode, prefill)
            for decode in plain
            for prefill in leaders
            if decode.plan in decoders and decode.plan.gpus + prefill.plan.gpus <= gpus
        ]
    return screened


def _curves(jobs: list[Job]) -> list[Outcome]:
    """Jobs travel in batches, so that the graph that they share is sent once."""
    return [outcome for job in jobs for outcome in stage_curves(job)]


def _fixed(options: SimulateOptions, prefix: str) -> dict[str, int]:
    return {name: degree for name in LAYOUT if (degree := getattr(options, prefix + name))}


def _matches(plan: Plan, fixed: dict[str, int]) -> bool:
    return all(getattr(plan, name) == degree for name, degree in fixed.items())
