"""Transfers that share links. Each link's bandwidth is divided evenly among those that cross it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial

import simpy

from emulator.cost.model import CostModel
from topologies.cluster import LinkKind


@dataclass(eq=False, slots=True)
class Flow:
    demands: dict[Hashable, float]
    """The seconds for which it would occupy each link alone."""
    latency: float
    done: Callable[[], None]
    since: float
    left: float = 1.0
    """The share of it that was still to go at `since`."""
    duration: float = 0.0
    """For all of it, at its present pace."""
    alarm: simpy.Event | None = None


class Fabric:
    def __init__(self, env: simpy.Environment) -> None:
        self._env = env
        self._flows: defaultdict[Hashable, dict[Flow, None]] = defaultdict(dict)

    def transfer(
        self, now: float, latency: float, demands: dict[Hashable, float], done: Callable[[], None]
    ) -> None:
        """It goes at the pace of its slowest link. The clock may be an instant past `now`."""
        flow = Flow(demands, latency, done, now)
        neighbours: dict[Flow, None] = {}
        for link in demands:
            self._flows[link][flow] = None
            neighbours |= self._flows[link]
        self._repace(neighbours, now)

    def _end(self, flow: Flow, alarm: simpy.Event) -> None:
        if alarm is flow.alarm:
            neighbours: dict[Flow, None] = {}
            for link in flow.demands:
                del self._flows[link][flow]
                neighbours |= self._flows[link]
            self._repace(neighbours, self._env.now)
            flow.done()

    def _repace(self, flows: Iterable[Flow], now: float) -> None:
        for flow in flows:
            slowest = 0.0
            for link, alone in flow.demands.items():
                if (shared := alone * len(self._flows[link])) > slowest:
                    slowest = shared
            if (duration := flow.latency + slowest) != flow.duration:
                if flow.duration:
                    flow.left = max(flow.left - (now - flow.since) / flow.duration, 0.0)
                flow.since, flow.duration = now, duration
                delay = now + flow.left * duration - self._env.now
                flow.alarm = simpy.Timeout(self._env, max(delay, 0))
                flow.alarm.callbacks.append(partial(self._end, flow))


@dataclass
class LinkUse:
    bytes: float = 0.0
    transfers: int = 0
    seconds: float = 0.0


Watcher = Callable[[float, float, dict[LinkKind, float], Iterable[Hashable]], None]
"""Gets a transfer's start, its end, its bytes and the links that it crossed."""


class Transfers:
    """The transfers that run beside the steps, as the timing mode has them, and their totals."""

    def __init__(self, env: simpy.Environment, cost: CostModel) -> None:
        self.cost = cost
        self.delays = cost.delays(link=True)
        self.use: defaultdict[LinkKind, LinkUse] = defaultdict(LinkUse)
        self.awaited = 0.0
        """Seconds that requests spent waiting for them."""
        self.watcher: Watcher | None = None
        self._env, self._fabric = env, Fabric(env)

    def start(
        self,
        now: float,
        latency: float,
        demands: dict[Hashable, float],
        carried: dict[LinkKind, float],
        done: Callable[[float], None] | None,
    ) -> None:
        """`done` gets the time of arrival. A transfer counts from its start, with the time that it
        would take alone, and with any more when it arrives."""
        env, alone = self._env, latency + max(demands.values())
        uses = [self.use[link] for link in carried]
        for use, size in zip(uses, carried.values(), strict=True):
            use.bytes += size
            use.transfers += 1
            use.seconds += alone

        def arrive(_: object = None) -> None:
            arrival = env.now if self.delays else now
            if (crowding := arrival - now - alone) > 0:
                for use in uses:
                    use.seconds += crowding
            if self.watcher:
                self.watcher(now, arrival, carried, demands)
            if done:
                self.awaited += arrival - now
                done(arrival)

        def launch(_: object = None) -> None:
            if self.delays:
                self._fabric.transfer(now, latency, demands, arrive)
            else:
                env.timeout(0).callbacks.append(arrive)

        if now > env.now:  # The caller's own time is ahead of the clock.
            env.timeout(now - env.now).callbacks.append(launch)
        else:
            launch()
