"""A layout's estimated latency and throughput at every load, in each role that it can have."""

from dataclasses import dataclass, replace

import numpy as np

from emulator.cost.model import CostModel
from emulator.cost.roofline import Array
from emulator.estimate import SteadyState, Times, estimate, pipelined
from emulator.search.goal import Goal
from emulator.serving.service import Deployment, Pool
from emulator.sizing import Sized, Sizer
from parallelism.plan import Plan
from topologies.units import GB, ceil_div, format_bytes

LOADS = 40
"""Points on a curve, from one request in each attention group to the most that the engine runs."""
OFFLOAD_ROOM = (1, 16, 128)
"""A layout that does not fit is tried with just enough offload for this many requests."""


@dataclass(frozen=True)
class Curve:
    """One replica. Arrays go by the requests in each attention group, in seconds and tokens."""

    plan: Plan
    offload_gb: float
    batch: Array
    ttft: Array
    tail: Array
    """TTFT at the goal's percentile."""
    tpot: Array
    decode_tpot: Array
    """When it only decodes."""
    prefill_rate: float
    """Prompts a second, when it only prefills."""
    prefill_seconds: float
    """For one prompt, from the client to the decode pool."""
    idle_ttft: float
    """If it has nothing else to do, and so sees a request at once."""

    def requests_per_second(self, osl: float) -> Array:
        return self.batch * self.plan.attention_dp / (self.ttft + osl * self.tpot)


Job = tuple[Goal, Sizer, CostModel, Plan, list[int]]
Outcome = Curve | tuple[Plan, str]
"""A curve, or why the layout is impossible."""


def stage_curves(job: Job) -> list[Outcome]:
    """For one layout of a stage, at each pipeline depth.

    The program is priced once, as a single stage. A deeper pipeline has the same steps, with each
    GPU holding, and taking the time of, its share of the layers.
    """
    goal, sizer, cost, stage, depths = job
    sized, layers = sizer.size(stage), sizer.graph.depth
    priced: dict[float, tuple[SteadyState, Times]] = {}
    outcomes: list[Outcome] = []
    for pp in depths:
        plan, share = replace(stage, pp=pp), ceil_div(layers, pp) / layers
        fitting = [
            (
                sizer.offload_gb,
                sizer.size(plan) if sizer.offload_gb else _shared(sizer, sized, share),
            )
        ]
        if not fitting[0][1].holds(goal.longest):
            open_to_offload = not sizer.offload_gb and pp == depths[0]
            fitting = _with_offload(goal, sizer, plan, cost) if open_to_offload else []
        if not fitting:
            needed = format_bytes(sized.fullest.weights * share)
            outcomes.append((plan, f"Its weights, {needed} a GPU, leave no room for a request."))
        for gigabytes, room in fitting:
            whole_gb = gigabytes / share
            if whole_gb not in priced:
                one_stage = replace(sizer, offload_gb=whole_gb).size(stage) if whole_gb else sized
                priced[whole_gb] = _price(goal, sizer, cost, one_stage)
            outcomes.append(
                _curve(goal, sizer, cost, plan, gigabytes, room, share, *priced[whole_gb])
            )
    return outcomes


def _shared(sizer: Sizer, sized: Sized, share: float) -> Sized:
    """With room for the cache of a stage that has that share of the layers."""
    fullest, cache = sized.fullest, sized.cache
    spare = sizer.usable_bytes - fullest.occupied + fullest.weights * (1 - share)
    blocks = spare / (share * cache.bytes.per_token * cache.block_size)
    return replace(sized, cache=replace(cache, blocks=int(blocks)))


def _with_offload(
    goal: Goal, sizer: Sizer, plan: Plan, cost: CostModel
) -> list[tuple[float, Sized]]:
    most = sizer.chip.host.memory_gb / cost.cluster.host_sharers
    if sizer.size(plan).fullest.occupied - sizer.usable_bytes > most * GB:
        return []
    amounts = (sizer.least_offload(plan, goal.longest * requests) for requests in OFFLOAD_ROOM)
    allowed = sorted({gb for gb in amounts if gb is not None and gb <= most})
    return [(gb, replace(sizer, offload_gb=gb).size(plan)) for gb in allowed]


def _price(goal: Goal, sizer: Sizer, cost: CostModel, sized: Sized) -> tuple[SteadyState, Times]:
    roomy = Pool(sized.program, replace(sized.cache, blocks=10**15), 1, sized.speculation)
    deployment = Deployment(cost, sizer.engine, roomy, None, "", goal.longest)
    batches = np.geomspace(1, sizer.engine.most_decodes(roomy.width) + 1, LOADS)
    steps = sizer.engine.max_num_batched_tokens * np.geomspace(1 / sizer.graph.depth, 1, LOADS)
    state = SteadyState.of(
        deployment, batches * sized.program.plan.attention_dp, goal.isl, goal.osl, 0.0, steps
    )
    return state, state.times(cost)


def _curve(
    goal: Goal,
    sizer: Sizer,
    cost: CostModel,
    plan: Plan,
    offload_gb: float,
    room: Sized,
    share: float,
    state: SteadyState,
    times: Times,
) -> Curve:
    send = (plan.pp - 1) * cost.latency(cost.cluster.route(0, plan.gpus - 1))
    regime, times = pipelined(state.regime, times, plan.pp, share, send)
    found = estimate(regime, times)

    engine, cache = sizer.engine, room.cache
    most = engine.most_decodes(state.deployment.decode.width)
    held = goal.isl + goal.osl / (2 if engine.preempts else 1)
    seats = int(max(min(cache.blocks / cache.blocks_for(int(held)), most), 1))
    batch = np.unique(np.geomspace(1, seats, LOADS).round())
    ttft, tpot, decode = (
        np.interp(batch, regime.running, y)
        for y in (found.ttft, found.tpot, times.decode / regime.pace)
    )

    # In the tail, a request finds other prompts ahead of it. Requests of equal lengths that start
    # together stay together, and keep two full steps between them and their first tokens.
    busy = np.clip(1 - decode / tpot, 1e-9, 0.9)
    ahead = np.floor(np.log(max(1 - goal.percentile / 100, 1e-3)) / np.log(busy))
    if goal.in_waves:
        ahead = np.maximum(ahead, 2 * max(regime.prefill_batch[0], 1) - 1)
    tail = ttft + np.minimum(ahead, batch - 1) * times.full[0] / regime.prefill_batch[0]

    link = cost.cluster.route(0, cost.cluster.gpus - 1)
    transfer = cache.bytes.total(int(goal.isl)) * share / cost.bandwidth(link)
    rate = float(plan.attention_dp * min(regime.prefill_batch[0] / times.full[0], 1 / transfer))
    alone = float(
        times.intake[0]
        + times.admit[0]
        + cost.front.handoff
        + regime.chunks[0] * times.prompt[0]
        + transfer
    )
    idle = float(cost.front.intake + times.admit[0] + regime.chunks[0] * times.prompt[0])
    return Curve(plan, offload_gb, batch, ttft, tail, tpot, decode, rate, alone, idle)
