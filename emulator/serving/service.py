"""A whole deployment under load: the client, the routers, and one or two pools of replicas."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Protocol

import numpy as np
import simpy

from emulator.cost.model import CostModel
from emulator.cost.pricing import PricedProgram
from emulator.serving.cache import CacheShape
from emulator.serving.engines import Engine
from emulator.serving.fabric import Transfers
from emulator.serving.group import Cohort, Group
from emulator.serving.handoff import Handoff
from emulator.serving.recorder import recording
from emulator.serving.replica import Hooks, Process, Replica, Values
from emulator.serving.request import Request
from emulator.serving.router import ROUTERS
from emulator.workloads.traces import Trace
from emulator.workloads.workload import Workload
from parallelism.placement import place
from parallelism.sharding import Program
from parallelism.speculation import Speculation
from topologies.errors import SuperchipError

PROGRESS_STRIDE = 1024


@dataclass(frozen=True)
class Pool:
    """Replicas of one program."""

    program: Program
    cache: CacheShape
    micro_batches: int
    speculation: Speculation | None = None
    first_gpu: int = 0
    prices: dict[tuple[int, ...], PricedProgram] = field(
        default_factory=dict, init=False, compare=False
    )
    """By how a replica falls across NVLink domains. They are kept for the next workload."""

    @property
    def width(self) -> int:
        """Rows of a step for each decoding request."""
        return self.speculation.width if self.speculation else 1


@dataclass(frozen=True)
class Deployment:
    cost: CostModel
    engine: Engine
    decode: Pool
    """It also prefills, unless there is a pool for that."""
    prefill: Pool | None
    router: str
    max_model_len: int

    @property
    def pools(self) -> list[Pool]:
        return [pool for pool in (self.decode, self.prefill) if pool]

    def obstacle(self, prompt: int, output: int) -> str | None:
        """Why such a request can never be served."""
        if not prompt or not output:
            return "has no prompt tokens" if output else "asks for no output tokens"
        if prompt + output > self.max_model_len:
            return f"is longer than --max-model-len ({self.max_model_len:,} tokens)"
        for pool, length in ((self.decode, prompt + output - 1), (self.prefill, prompt)):
            if pool and pool.cache.blocks_for(length) > pool.cache.blocks:
                tokens = pool.cache.blocks * pool.cache.block_size
                fixed = pool.cache.state_blocks(self.max_model_len) * pool.cache.block_size
                less = f", less up to {fixed:,} for its windows, state or drafts" if fixed else ""
                return f"does not fit the KV cache ({tokens:,} tokens{less})"
        return None


class Session(Values, Protocol):
    """The values of a whole deployment."""

    def move_cache(self, source: Request, target: Request) -> None: ...

    def release(self, request: Request) -> None: ...

    def has_ended(self, request: Request) -> bool:
        """Whether its last token was an end token."""


class Service:
    def __init__(
        self,
        deployment: Deployment,
        workload: Workload,
        *,
        session: Session | None = None,
        stepwise: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """With `stepwise`, or a session, every step is taken on its own."""
        self.deployment, concurrency = deployment, workload.concurrency
        self.prompts, self.measured = workload.trace.prompts, workload.measured
        cache = deployment.decode.cache
        self.requests = workload.requests(
            cache.block_size,
            prefix_caching=cache.prefix_caching,
            timeless=deployment.cost.mode == "functional",
        )
        self.prefill_seconds = 0.0
        """That requests spent in the prefill pool, in all."""
        self._concurrency, self._session, self._progress = concurrency, session, progress
        self._env = simpy.Environment()
        self._all_ended = self._env.event()
        self.failed: list[Request] = []
        servable = self._servable(workload.trace)
        self._left, self._unsent = len(servable), iter(servable)
        self.transfers = Transfers(self._env, deployment.cost)
        self._front = deployment.cost.front
        self._handoff = Handoff(self.transfers)

        entrance = (deployment.prefill or deployment.decode).program.plan
        self._blind = deployment.router == "round-robin" or entrance.dp * entrance.attention_dp == 1
        """Whether routing is the same whatever the replicas do."""
        self._coupled = bool(deployment.prefill or cache.tiers) or (
            entrance.dp > 1 if concurrency else not self._blind
        )
        hooks = partial(
            Hooks, transfers=self.transfers, fetch=self._fetch, values=session, stepwise=stepwise
        )
        self.decoders = self._start(deployment.decode, hooks(self._finished))
        self.prefillers = self._start(deployment.prefill, hooks(self._prefilled))
        self._route = ROUTERS[deployment.router](_groups(self.prefillers or self.decoders))
        self._route_decode = ROUTERS[deployment.router](_groups(self.decoders))
        if recorder := recording.get():
            recorder.attach((self.decoders, self.prefillers), self.transfers)

    def run(self) -> None:
        if not self._left:
            return
        if self._concurrency:
            for request in islice(self._unsent, self._concurrency):
                self._submit(request, 0.0)
        elif not self._blind:
            self._env.process(self._arrivals())
        else:
            for request in self._unsent:
                self._submit(request, request.arrival)
        try:
            self._env.run(until=self._all_ended)
        except RuntimeError as error:
            if self._env.peek() < float("inf") or error.__cause__:
                raise
            stuck = [r.placement.gpus for r in self.replicas if any(g.in_flight for g in r.groups)]
            ranks = ", ".join(f"{gpus[0]} to {gpus[-1]}" for gpus in stuck)
            raise SuperchipError(f"Deadlock: GPUs {ranks} wait with requests unserved.") from error

    @property
    def replicas(self) -> list[Replica]:
        return self.decoders + self.prefillers

    def _start(self, pool: Pool | None, hooks: Hooks) -> list[Replica]:
        if pool is None:
            return []
        cost, engine = self.deployment.cost, self.deployment.engine
        prices, replicas = pool.prices, []
        for placement in place(cost.cluster, pool.program.plan, pool.first_gpu):
            if (domains := placement.domains) not in prices:
                prices[domains] = PricedProgram(pool.program, placement, cost, pool.speculation)
            shape = (engine, pool.cache, pool.micro_batches)
            replicas.append(
                Replica(self._env, prices[domains], placement, *shape, hooks, self._coupled)
            )
        return replicas

    def _servable(self, trace: Trace) -> list[Request]:
        """The others fail on the spot."""
        obstacle, lengths = self.deployment.obstacle, trace.prompts + trace.outputs
        # No request is in trouble if one with a prompt as long as its whole length is not.
        tried = range(2, int(lengths.max()) + 1)
        safe = 1 + bisect_left(tried, True, key=lambda length: bool(obstacle(length - 1, 1)))
        for number in np.flatnonzero((lengths > safe) | (trace.prompts * trace.outputs == 0)):
            request = self.requests[number]
            request.failure = obstacle(request.prompt, request.output)
            if request.failure:
                self.failed.append(request)
        return [r for r in self.requests if not r.failure] if self.failed else self.requests

    def _arrivals(self) -> Process:
        for request in self._unsent:
            if request.arrival > self._env.now:
                yield self._env.timeout(request.arrival - self._env.now)
            self._submit(request, request.arrival)

    def _submit(self, request: Request, now: float) -> None:
        request.arrival = now
        if self.prefillers:
            request.source = Request(request.id, request.prompt, 1, request.path, False)
            request.path = ()
            request = request.source
        group = self._route(request)
        replica, front = group.replica, self._front
        start = now if now > replica.admitting_until else replica.admitting_until
        until = replica.admitting_until = start + front.admit + front.each_token * request.prompt
        replica.post(request, group, until + front.intake)

    def _finished(self, request: Request) -> None:
        group = request.group
        group.in_flight -= 1
        group.served += 1
        group.release(request)
        if self._session:
            self._session.release(request)
        self._left -= 1
        if not self._left % PROGRESS_STRIDE:
            self._report()
        if self._concurrency and (following := next(self._unsent, None)):
            self._submit(following, request.finished)

    def _prefilled(self, twin: Request) -> None:
        """The twin keeps its blocks until the decode pool has fetched them."""
        request = self.requests[twin.id]
        self.prefill_seconds += twin.finished - request.arrival
        request.cached, request.preemptions, request.generated = twin.cached, twin.preemptions, 1
        if request.output == 1 or (self._session and self._session.has_ended(twin)):
            request.first_token = request.finished = twin.finished
            request.group, request.source = twin.group, None
            self._finished(twin)
        else:
            twin.group.in_flight -= 1
            twin.group.served += 1
            if twin.group.waiting:
                twin.group.reconsider()
            group = self._route_decode(request)
            group.replica.post(request, group, twin.finished + self._front.handoff)

    def _fetch(self, cohort: Cohort, request: Request) -> None:
        twin, request.source = request.source, None
        assert twin
        source, target = twin.group, cohort.group

        def arrived(now: float) -> None:
            # As through a real proxy, the client sees the first token once the decoder has it.
            request.first_token = request.last_token = now
            if self._session:
                self._session.move_cache(twin, request)
                self._session.release(twin)
            source.release(twin)
            if source.waiting:
                source.replica.wake(now)
            cohort.receive(request, now)

        self._handoff.start(source, target, request.prompt, arrived)

    def _report(self) -> None:
        if self._progress:
            self._progress(len(self.requests) - self._left, len(self.requests))
        if not self._left:
            self._all_ended.succeed()


def _groups(replicas: list[Replica]) -> list[Group]:
    """In an order that reaches every replica before it comes back to one."""
    return [group for peers in zip(*(r.groups for r in replicas), strict=True) for group in peers]
