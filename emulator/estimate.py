"""A closed loop's steady state, estimated from four step prices and Little's law.

It screens plans and guides the calibration. Everything works on arrays, one element for each case.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emulator.cost.model import CostModel
from emulator.cost.pricing import PricedProgram
from emulator.cost.roofline import Array, Numbers
from emulator.serving.service import Deployment, Pool
from parallelism.placement import Placement


class Regime(NamedTuple):
    """How a deployment is loaded. Batches are those of one attention group."""

    concurrency: Array
    isl: Array
    osl: Array
    burst: Array
    """The share of the measured requests that start together."""
    groups: Array
    running: Array
    """The decode batch, if nothing but the limits holds it down."""
    disturbance: Array
    """How much of the extra time of a step with prompts an average token waits for."""
    mixes: Array
    chunks: Array
    """Steps that a prompt takes."""
    separate: Array
    prefill_groups: Array
    prefill_batch: Array
    """Prompts in a full step of each group."""
    entrances: Array
    """Replicas that take in requests."""
    pace: Array
    """Tokens that a step makes for a request."""


class Times(NamedTuple):
    """Seconds."""

    decode: Array
    half_decode: Array
    """With half the batch."""
    prompt: Array
    """The typical step that has prompts."""
    full: Array
    """Between steps that are full of prompts."""
    intake: Array
    admit: Array


class Estimate(NamedTuple):
    ttft: Array
    tpot: Array
    throughput: Array
    """Output tokens a second."""


def estimate(regime: Regime, times: Times) -> Estimate:
    r, t = regime._replace(osl=regime.osl / regime.pace), times  # in steps, as is `tpot` below
    unhindered = t.intake + t.admit + r.chunks * t.prompt
    prefill_rate = r.prefill_groups * r.prefill_batch / t.full

    # In one pool, prompts lengthen steps. In two, the batch is what the slower pool leaves it.
    shared_tpot = t.decode + r.disturbance * (t.prompt - r.mixes * t.decode)
    tpot = np.where(r.separate, t.decode, shared_tpot)
    for _ in range(8):
        rate = r.concurrency / (unhindered + r.osl * tpot)
        rate = np.minimum(rate, r.groups * r.running / (r.osl * tpot))
        rate = np.where(r.separate, np.minimum(rate, prefill_rate), rate)
        batch = np.maximum(rate * r.osl * tpot / r.groups, np.minimum(r.running, 1))
        lighter = t.decode - (t.decode - t.half_decode) * 2 * (1 - batch / r.running)
        tpot = np.where(r.separate, lighter, tpot)

    waiting = r.concurrency / rate - r.osl * tpot
    crowding = np.minimum(rate / prefill_rate, 0.9)
    step_ahead = np.where(r.separate, t.prompt * crowding / (1 - crowding), tpot) / 2
    opening = np.maximum(r.concurrency / prefill_rate, r.concurrency * t.admit / r.entrances) / 2
    ttft = np.maximum(waiting, unhindered + step_ahead) + r.burst * opening
    return Estimate(ttft, tpot / r.pace, r.concurrency * regime.osl / (ttft + r.osl * tpot))


@dataclass(frozen=True)
class SteadyState:
    """Of a deployment whose replicas take one step at a time; see `pipelined` for the others."""

    deployment: Deployment
    regime: Regime
    decode_loads: Array
    """[measure, step, case] for the decode pool: full and half batches."""
    prompt_loads: Array
    """The same for the pool that prefills: the typical step and the full one."""

    @classmethod
    def of(
        cls,
        deployment: Deployment,
        concurrency: Numbers,
        isl: Numbers,
        osl: Numbers,
        burst: Numbers,
        step_tokens: Array | None = None,
    ) -> "SteadyState":
        """`isl` and `osl` are mean lengths. A full step has `step_tokens`, or the limit."""
        c, isl, osl, burst = np.broadcast_arrays(
            *map(np.atleast_1d, (concurrency, isl, osl, burst))
        )
        engine, decode = deployment.engine, deployment.decode
        prefill = deployment.prefill or decode
        plan, prefill_plan = decode.program.plan, prefill.program.plan
        groups, budget = plan.dp * plan.attention_dp, engine.max_num_batched_tokens
        step_tokens = budget + 0 * c if step_tokens is None else step_tokens
        chunks = np.ceil(isl / budget)

        held = isl + osl / (2 if engine.preempts else 1)
        seats = decode.cache.blocks / (
            held / engine.block_size + decode.cache.state_blocks(int(held.max()))
        )
        running = np.minimum(c / groups, np.minimum(seats, engine.most_decodes(decode.width)))
        batch = np.maximum(running, 1)
        share = np.minimum(running, 1)  # of the groups that have a request at all
        decodes = [
            _load(decode, n, isl + osl / 2, 0 * n, isl, share)
            for n in (batch, np.maximum(batch / 2, 1))
        ]

        # Chunks of prompts come at random: how many a step, in a group and in all that share it.
        pace = decode.speculation.tokens_per_step if decode.speculation else 1.0
        own = running * pace / osl * chunks
        together = own * plan.attention_dp
        chance = -np.expm1(-together)
        # After a step with none they wait to be seen, and so come fewer times and more at a time.
        chance /= 1 + deployment.cost.tuning.overheads.queue_steps * chance * (1 - chance)
        busiest = np.maximum(own / chance + np.sqrt(2 * own * np.log(plan.attention_dp)), 1)
        mixes = engine.mixes or plan.attention_dp > 1
        if deployment.prefill:
            typical = _load(prefill, 0 * c, isl, isl / chunks, isl, 1 / prefill_plan.attention_dp)
        else:
            tokens = isl / chunks * busiest
            typical = _load(
                decode,
                batch * mixes,
                isl + osl / 2,
                tokens,
                isl,
                together / chance / busiest / plan.attention_dp,
            )
        full = _load(prefill, 0 * c, isl, step_tokens, isl, 1.0)

        regime = Regime(
            *np.broadcast_arrays(
                *(c, isl, osl, burst, groups, running, chance, mixes, chunks),
                *(bool(deployment.prefill), prefill_plan.dp * prefill_plan.attention_dp),
                *(step_tokens / isl, prefill_plan.dp, pace),
            )
        )
        return cls(deployment, regime, np.stack(decodes, axis=1), np.stack([typical, full], axis=1))

    def times(self, cost: CostModel) -> Times:
        decode, prefill = self.deployment.decode, self.deployment.prefill
        priced = _priced(decode, cost)
        if prefill:
            steps = (
                *priced.seconds(self.decode_loads),
                *_priced(prefill, cost).seconds(self.prompt_loads),
            )
        else:
            steps = tuple(
                priced.seconds(np.concatenate([self.decode_loads, self.prompt_loads], axis=1))
            )
        step, half_step, prompt, full = steps
        front, lag = cost.front, cost.tuning.overheads.queue_steps
        intake = front.intake + lag * half_step + (front.handoff if prefill else 0)
        admit = front.admit + front.each_token * self.regime.isl
        return Times(step, half_step, prompt, full, intake, admit)


def pipelined(
    regime: Regime, times: Times, pp: int, share: float, send: float
) -> tuple[Regime, Times]:
    """The same steps in `pp` micro-batches, the longest stage having `share` of the layers.

    The micro-batches divide the token limit, so the cases' full steps must go up in size to it.
    """
    one = np.ones_like(times.full)
    sizes, batch = regime.prefill_batch, regime.prefill_batch[-1] / pp
    chunks = np.ceil(1 / batch)
    full, chunk, undivided = np.interp([batch, 1 / chunks, 1 / regime.chunks[0]], sizes, times.full)
    costlier = chunks * chunk / (regime.chunks * undivided)
    # Every micro-batch queues behind a prompt, unless prompts come often enough to overlap.
    queued = pp / (1 + (pp - 1) * regime.disturbance)
    prompt = times.prompt + (costlier - 1) * (times.prompt - regime.mixes * times.decode)
    decode, half, prompt = (
        (t + send) * pp * share for t in (times.decode, times.half_decode, prompt)
    )
    regime = regime._replace(
        concurrency=regime.concurrency * pp,
        running=regime.running * pp,
        disturbance=regime.disturbance * queued,
        prefill_batch=batch * one,
    )
    return regime, times._replace(
        decode=decode, half_decode=half, prompt=prompt, full=full * share * one
    )


def _priced(pool: Pool, cost: CostModel) -> PricedProgram:
    placement = Placement(cost.cluster, pool.program.plan, pool.first_gpu)
    return PricedProgram(pool.program, placement, cost, pool.speculation)


def _load(
    pool: Pool, decodes: Array, context: Array, prefill: Array, isl: Array, share: Numbers
) -> Array:
    """The measures of a step. The other groups have, on average, `share` of its prompt tokens if
    it has any, and otherwise of its decodes."""
    groups = pool.program.plan.attention_dp
    window = max(stage.window or 0 for stage in pool.program.stages)
    peers = np.maximum(groups * share, 1)
    rows = decodes * pool.width
    outputs = rows + np.ceil(prefill / isl)
    in_all = np.where(prefill > 0, rows * groups + prefill * peers, rows * peers)
    reach = np.minimum(isl, window)
    return np.array(
        [
            *(rows + prefill, outputs, in_all, rows, prefill),
            *(decodes * context, decodes * np.minimum(context, window)),
            *(
                prefill * isl / 2,
                prefill * reach * (1 - reach / isl / 2),
                0 * prefill,
                outputs * groups,
            ),
        ]
    )
