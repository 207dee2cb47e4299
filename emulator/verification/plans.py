"""Which plans to prove. Whether they fit is judged on the real shape."""

from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from emulator.setup import MAX_REPLICA_GPUS, engine_of, set_up
from emulator.sizing import Sizer
from emulator.verification.options import VerifyOptions
from emulator.verification.rig import Sharding
from emulator.verification.scope import PLAN
from parallelism.plan import Legality
from reports.records import PlanRecord, PoolPlan
from runtime.models.catalog import Model
from topologies.errors import SuperchipError
from topologies.profiles import load_chip

MAX_PLANS = 5000
NO_PLAN: dict[str, Any] = dict.fromkeys(PLAN)


def plans_to_prove(
    options: VerifyOptions, model: Model, longest: int
) -> tuple[dict[Sharding, PlanRecord], int]:
    """And the number of legal ones that do not fit."""
    if options.all_plans:
        options = replace(options, **NO_PLAN)
    # This also refuses, with the way out, a cluster on which nothing fits.
    pools = set_up(options, model, longest).deployment.pools
    if any(getattr(options, name) for name in PLAN):
        sharding = Sharding(*(pool.program.plan for pool in pools))
        return {sharding: _record(sharding, options)}, 0

    chip, graph = load_chip(options.chip), model.graph(options.weights, options.kv)
    legality, gpus = Legality(graph), min(options.gpus or chip.gpus, MAX_REPLICA_GPUS)
    replicas = (plan for size in range(1, gpus + 1) for plan in legality.layouts(size))
    legal = list(islice(replicas, MAX_PLANS + 1))
    if len(legal) > MAX_PLANS:
        raise SuperchipError(
            f"{model.name} has more than {MAX_PLANS:,} legal plans on {gpus:,} GPUs. Give a plan, "
            "or fewer --gpus."
        )
    sizer = Sizer(graph, chip, engine_of(options), offload_gb=options.cpu_offload_gb)
    fitting = [Sharding(plan) for plan in legal if sizer.size(plan).holds(1)]
    return {each: _record(each, options) for each in fitting}, len(legal) - len(fitting)


def _record(sharding: Sharding, options: VerifyOptions) -> PlanRecord:
    batches = (options.micro_batches, options.prefill_micro_batches)
    decode, *prefill = (
        PoolPlan(**asdict(plan), micro_batches=given or plan.pp, gpus=plan.gpus)
        for plan, given in zip(sharding.plans, batches, strict=False)
    )
    gpus = sum(plan.gpus for plan in sharding.plans)
    return PlanRecord(**(dict(decode) | {"gpus": gpus}), prefill=next(iter(prefill), None))
