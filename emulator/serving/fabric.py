"""Transfers that share links. Each link's bandwidth is divided evenly among those that cross it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import simpy

from emulator.cost.model import CostModel
from emulator.serving.alarm import at
from topologies.cluster import LinkKind

if TYPE_CHECKING:
    from emulator.serving.group import Group


@dataclass(eq=False, slots=True)
class Link:
    group: "Group | None" = None
    """Whose port it is, if it is one."""
    flows: dict["Flow", None] = field(default_factory=dict)


class Flow:
    """A transfer. `demands` are the seconds for which it would occupy each link alone, `carried`
    its bytes, and `done` gets the time of its arrival."""

    __slots__ = (
        "alarm",
        "alone",
        "carried",
        "demands",
        "done",
        "duration",
        "latency",
        "left",
        "since",
        "start",
    )

    def __init__(
        self,
        start: float,
        latency: float,
        demands: dict[Link, float],
        carried: dict[LinkKind, float],
        done: Callable[[float], None] | None,
    ) -> None:
        self.start = self.since = start
        self.latency, self.demands, self.carried, self.done = latency, demands, carried, done
        self.alone = latency + max(demands.values())
        """The seconds that it would take with the links to itself."""
        self.duration = 0.0
        """For all of it, at its present pace."""
        self.left = 1.0
        """The share of it that was still to go at `since`."""
        self.alarm: simpy.Event | None = None


class Fabric:
    def __init__(self, env: simpy.Environment, arrived: Callable[[Flow, float], None]) -> None:
        self._env, self._arrived = env, arrived

    def add(self, flow: Flow) -> None:
        """It goes at the pace of its slowest link. The clock may be an instant past its start."""
        crowded = False
        for link in flow.demands:
            if link.flows:
                crowded = True
            link.flows[flow] = None
        if crowded:
            self._repace(flow.demands, flow.start)
        else:
            self._set_pace(flow, flow.alone, flow.start)

    def _end(self, alarm: simpy.Event) -> None:
        flow = cast(Flow, alarm.value)
        if alarm is flow.alarm:
            now, flow.alarm, crowded = self._env.now, None, False
            for link in flow.demands:
                del link.flows[flow]
                if link.flows:
                    crowded = True
            if crowded:
                self._repace(flow.demands, now)
            self._arrived(flow, now)

    def _repace(self, links: Iterable[Link], now: float) -> None:
        neighbours: dict[Flow, None] = {}
        for link in links:
            neighbours |= link.flows
        for flow in neighbours:
            slowest = 0.0
            for link, alone in flow.demands.items():
                if (shared := alone * len(link.flows)) > slowest:
                    slowest = shared
            if (duration := flow.latency + slowest) != flow.duration:
                self._set_pace(flow, duration, now)

    def _set_pace(self, flow: Flow, duration: float, now: float) -> None:
        if flow.duration:
            flow.left = max(flow.left - (now - flow.since) / flow.duration, 0.0)
        flow.since, flow.duration = now, duration
        flow.alarm = at(self._env, now + flow.left * duration, flow)
        flow.alarm.callbacks.append(self._end)


@dataclass(slots=True)
class LinkUse:
    bytes: float = 0.0
    transfers: int = 0
    seconds: float = 0.0


class Transfers:
    """The transfers that run beside the steps, as the timing mode has them, and their totals."""

    def __init__(self, env: simpy.Environment, cost: CostModel) -> None:
        self.cost = cost
        self.delays = cost.delays(link=True)
        self.use: defaultdict[LinkKind, LinkUse] = defaultdict(LinkUse)
        self.awaited = 0.0
        """Seconds that requests spent waiting for them."""
        self.watcher: Callable[[Flow, float], None] | None = None
        """Gets each transfer, and the time of its arrival."""
        self.shared: defaultdict[tuple[str, int], Link] = defaultdict(Link)
        """The links that are no group's own: each host's memory, and each tray's disks."""
        self._env, self._fabric = env, Fabric(env, self._arrived)

    def start(self, flow: Flow) -> None:
        """A transfer counts from its start, with the time that it would take alone, and with any
        more when it arrives."""
        for kind, size in flow.carried.items():
            use = self.use[kind]
            use.bytes += size
            use.transfers += 1
            use.seconds += flow.alone
        if flow.start > self._env.now:  # The caller's own time is ahead of the clock.
            at(self._env, flow.start).callbacks.append(lambda _: self._launch(flow))
        else:
            self._launch(flow)

    def _launch(self, flow: Flow) -> None:
        if self.delays:
            self._fabric.add(flow)
        else:
            self._env.timeout(0).callbacks.append(lambda _: self._arrived(flow, flow.start))

    def _arrived(self, flow: Flow, now: float) -> None:
        seconds = now - flow.start
        if seconds > flow.alone:
            for kind in flow.carried:
                self.use[kind].seconds += seconds - flow.alone
        if self.watcher:
            self.watcher(flow, now)
        if flow.done:
            self.awaited += seconds
            flow.done(now)
