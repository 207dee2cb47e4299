"""A replica as a SimPy process: it forms steps, and lets their time pass."""

from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from math import inf
from typing import Any, Protocol

import simpy

from emulator.cost.ledger import Ledger
from emulator.cost.playback import Step
from emulator.cost.pricing import Load, PricedProgram, decode_load
from emulator.cost.terms import Routes
from emulator.serving.alarm import INSTANT, Alarm, at
from emulator.serving.batch import MicroBatch
from emulator.serving.cache import CacheShape
from emulator.serving.engines import Engine
from emulator.serving.fabric import Transfers
from emulator.serving.group import Cohort, Group
from emulator.serving.inbox import Inbox, steps_begun
from emulator.serving.recorder import Tape
from emulator.serving.request import Request
from emulator.serving.sample import LoadSample
from emulator.serving.speculative import SpeculativeBatch
from emulator.serving.swapping import Swapper
from parallelism.placement import Placement

Process = Generator[simpy.Event, Any, None]


class Values(Protocol):
    """What `run` adds to `simulate`."""

    def execute(self, batch: MicroBatch, load: Load) -> tuple[Load, Routes | None]:
        """Compute the step that the batch has just formed. Returns what it came to."""


@dataclass(frozen=True)
class Hooks:
    finished: Callable[[Request], None]
    fetch: Callable[[Cohort, Request], None]
    """Starts the transfer of a request's cache from the prefill pool."""
    transfers: Transfers
    values: Values | None = None
    stepwise: bool = False


class Replica:
    """It waits for the shared clock only if it is `coupled`, so that others can send it something
    that is not in its inbox from the start, and if one of them acts first. Otherwise its own time,
    `now`, runs ahead of the clock."""

    def __init__(
        self,
        env: simpy.Environment,
        priced: PricedProgram,
        placement: Placement,
        engine: Engine,
        cache: CacheShape,
        micro_batches: int,
        hooks: Hooks,
        coupled: bool,
    ) -> None:
        self.env, self.priced, self.placement, self.engine = env, priced, placement, engine
        self.finished, self.fetch = hooks.finished, hooks.fetch
        self.window = max(stage.window or 0 for stage in priced.program.stages)
        self.groups = [Group(self, index, cache) for index in range(placement.plan.attention_dp)]
        speculation = priced.speculation
        self.width = speculation.width if speculation else 1
        """Rows of a step for each decoding request."""
        self.batches = [
            SpeculativeBatch(self, micro_batches, speculation.tokens_per_step)
            if speculation
            else MicroBatch(self, micro_batches)
            for _ in range(micro_batches)
        ]
        for group in self.groups:
            group.cohorts += [batch.cohorts[group.index] for batch in self.batches]
            group.swapper = Swapper(group, hooks.transfers) if cache.tiers else None
        self.ledger = Ledger(priced)
        self.sample = LoadSample()
        self.tape: Tape | None = None
        self.now = 0.0
        self.admitting_until = 0.0
        self.overlap = 0.0
        """Seconds that stages worked beside an earlier one."""
        self._values = hooks.values
        self._jumps = not (hooks.values or hooks.stepwise)
        self._coupled = coupled
        self._inbox = Inbox(round(priced.cost.tuning.overheads.queue_steps))
        self._alarm = Alarm(env)
        self._jump: tuple[float, float, float] | None = None
        """While it sleeps through steps: their start, the first's time, and the growth."""
        self._steps = 0
        env.process(self._serve() if micro_batches == 1 else self._serve_pipelined())

    def post(self, request: Request, group: Group, time: float) -> None:
        """The request reaches that group's queue at that time."""
        request.group = group
        group.in_flight += 1
        if self._coupled and time < self._inbox.due:
            self.wake(time, self._inbox.lag)
        self._inbox.post(time, request)

    def wake(self, time: float, lag: int = 0) -> None:
        """Have it form a step at that time or, if it is running steps, `lag` after that time's."""
        if time > self._alarm.time:
            return
        if self._jump:
            start, first, growth = self._jump
            steps = steps_begun(time - start, first, growth) + lag or 1
            if steps >= self._steps:
                return
            self._steps = steps
            time = start + steps * (first + growth * (steps - 1) / 2)
        self._alarm.advance(time)

    def prefill_seconds(self, start: int, stop: int) -> float:
        """About what computing those tokens of a prompt adds to the steps that run anyway."""
        price, tokens = self.priced.whole, stop - start
        chunk = max(min(tokens, self.engine.max_num_batched_tokens), 1)
        pairs, near_pairs = chunk * (start + stop) / 2, chunk * min((start + stop) / 2, self.window)
        busy = price.seconds((chunk + 1, 1, chunk + 1, 1, chunk, 0, 0, pairs, near_pairs, start, 1))
        return (busy - price.seconds(decode_load(1, 1, 0, 0))) * tokens / chunk

    def _serve(self) -> Process:
        """With one micro-batch. While it only decodes, its step times form an arithmetic series,
        and the replica jumps to where that ends."""
        (batch,), inbox, env, coupled = self.batches, self._inbox, self.env, self._coupled
        price, ledger, alarm, tape = self.priced.whole, self.ledger, self._alarm, self.tape
        context_slope, near_slope = price.slopes[:2]
        now, lag, until_sample, surplus = 0.0, inbox.lag, 1, 0.0
        extra: list[float] = []
        while True:
            self.now, soon = now, now + INSTANT
            if coupled and env.peek() <= soon:
                yield at(env, soon)
            if inbox.overlooked or inbox.due <= soon:
                inbox.deliver(soon, lag)
            load = batch.schedule() if batch.decodes or batch.ready or batch.fetched else None

            if load:  # One step, with prompts.
                if self._values:
                    load, extra = self._execute(self._values, batch, load)
                    surplus = sum(extra)
                seconds = surplus + price.seconds(load)
                end = now + seconds
                if coupled and env.peek() <= end + INSTANT:
                    yield at(env, end)
                if tape:
                    tape.note_run(Step(now, load, extra), seconds, 1, 0.0, (0, 0))
                ledger.loads.append(load)
                if not (until_sample := until_sample - 1):
                    until_sample = self._take_stock(load, 1)
                if inbox.overlooked:
                    inbox.reveal()
                batch.complete(end, end, 0.0, 0.0, 1)
                now, lag = end, 0

            elif batch.decodes:  # Steps until the batch changes, or a request is seen.
                rows, all_rows, context, near = batch.decode_sizes()
                steps, context_growth, near_growth = batch.steady() if self._jumps else (1, 0, 0)
                if self._values:
                    load = decode_load(rows, all_rows, context, near)
                    load, extra = self._execute(self._values, batch, load)
                    rows, all_rows, surplus = load[0], load[2], sum(extra)
                alike = ledger.decodes[rows, all_rows]
                seconds = surplus + alike.seconds + context_slope * context
                growth = context_slope * context_growth
                if near:
                    seconds += near_slope * near
                    growth += near_slope * near_growth
                steps = inbox.limit(steps, now, seconds, growth)
                half = 0.5 * (steps - 1)
                end = now + (seconds + growth * half) * steps
                if coupled and env.peek() <= end + INSTANT:
                    self._jump, self._steps = (now, seconds, growth), steps
                    yield alarm.set(end)
                    self._jump, steps, end = None, self._steps, alarm.time
                    half = 0.5 * (steps - 1)
                if tape:
                    first = Step(now, decode_load(rows, all_rows, context, near), extra)
                    tape.note_run(first, seconds, steps, growth, (context_growth, near_growth))
                context += half * context_growth
                alike.steps += steps
                alike.context += context * steps
                if near:
                    near += half * near_growth
                    alike.near += near * steps
                if not (until_sample := until_sample - 1):
                    mean = decode_load(rows, all_rows, context, near)
                    until_sample = self._take_stock(mean, steps)
                inbox.pass_run(steps, now, seconds, growth, end)
                batch.complete(end, now + seconds, seconds + growth, growth, steps)
                now, lag = end, inbox.lag

            elif inbox.overlooked:
                inbox.reveal()
                lag = inbox.lag
            else:
                until = inbox.due
                if until == inf or (coupled and env.peek() <= until):
                    yield alarm.set(until)
                    until = alarm.time
                now, lag = until if until > now else now, inbox.lag

    def _serve_pipelined(self) -> Process:
        """With several micro-batches. Each stage takes their steps in the order of issue."""
        inbox, env, coupled = self._inbox, self.env, self._coupled
        prices = self.priced.stages
        free_at = [0.0] * len(prices)
        extra = [0.0] * len(prices)
        tape, until_sample = self.tape, 1
        idle = list(self.batches)
        flying: deque[tuple[float, MicroBatch]] = deque()
        unseen = 0.0  # The lag in seconds, as micro-batches have no count of steps in common.
        while True:
            now = self.now
            if coupled and env.peek() <= now + INSTANT:
                yield at(env, now + INSTANT)
            if not flying and not any(batch.decodes for batch in idle):
                unseen = 0.0
            while inbox.due + unseen <= now + INSTANT:
                request = inbox.take()
                request.group.enqueue(request)
            # Forming one step can free room for a micro-batch that was passed over.
            while batch := next((b for b in idle if b.decodes or b.ready or b.fetched), None):
                if (load := batch.schedule()) or batch.decodes:
                    load = load or decode_load(*batch.decode_sizes())
                    if self._values:
                        load, extra = self._execute(self._values, batch, load)
                    self.ledger.loads.append(load)
                    end, busy_from, worked = now, max(now, free_at[-1]), 0.0
                    for stage, price in enumerate(prices):
                        seconds = price.seconds(load) + extra[stage]
                        end = free_at[stage] = max(end, free_at[stage]) + seconds
                        worked += seconds
                    self.overlap += worked - (end - busy_from)
                    unseen = 0.0 if batch.chunks else inbox.lag * worked
                    if tape:
                        tape.note_pipelined(Step(now, load, extra), free_at)
                    if not (until_sample := until_sample - 1):
                        until_sample = self._take_stock(load, 1)
                    idle.remove(batch)
                    flying.append((end, batch))

            until = landing = flying[0][0] if flying else inf
            if idle:
                until = min(until, inbox.due + unseen)
            if until == inf or (coupled and env.peek() <= until + INSTANT):
                yield self._alarm.set(until) if idle else at(env, until)
                until = self._alarm.time if idle else until
            if until < landing - INSTANT:
                self.now = max(now, until)
            else:
                _, batch = flying.popleft()
                unseen = 0.0 if batch.chunks else unseen
                batch.complete(landing, landing, 0.0, 0.0, 1)
                self.now = landing
                idle.append(batch)

    def _take_stock(self, load: Load, steps: int) -> int:
        """Returns after how many more steps or runs to do so again."""
        self.ledger.tidy()
        return self.sample.take(load, steps)

    def _execute(self, values: Values, batch: MicroBatch, load: Load) -> tuple[Load, list[float]]:
        """Returns the real load, and what the real routing adds to each stage's expected time."""
        load, routes = values.execute(batch, load)
        stages = len(self.priced.terms)
        return load, self.ledger.note_routes(load, routes) if routes else [0.0] * stages
