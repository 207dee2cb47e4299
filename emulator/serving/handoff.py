"""Moving a request's KV cache from the prefill pool to the decode pool."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from emulator.cost.pricing import PricedProgram
from emulator.cost.roofline import Array
from emulator.serving.fabric import Flow, Link, Transfers
from emulator.serving.group import Group
from parallelism.resharding import Move, cache_moves
from topologies.cluster import LinkKind

Key = TypeVar("Key")
Size = list[float]
"""Bytes for each token, for each token within the window, and for each request."""


@dataclass
class Route:
    """From one attention group to another."""

    ports: dict[Link, Size]
    """The seconds on the busiest GPU's port, for each side and kind of link. A group's ports are
    used by the same transfers, so the busiest stands for them all."""
    totals: dict[LinkKind, Size]
    latency: float
    window: int


class Handoff:
    def __init__(self, transfers: Transfers) -> None:
        self._transfers, self.cost = transfers, transfers.cost
        self._routes: dict[tuple[Group, Group], Route] = {}
        self._ports: dict[tuple[Group, LinkKind], Link] = {}
        self._moves: list[tuple[Move, Size]] = []

    def start(
        self, source: Group, target: Group, tokens: int, done: Callable[[float], None]
    ) -> None:
        """`done` gets the time of arrival."""
        route = self._routes.get((source, target)) or self._find_route(source, target)
        near = tokens if tokens < route.window else route.window
        demands, carried = _scaled(route.ports, tokens, near), _scaled(route.totals, tokens, near)
        self._transfers.start(Flow(target.replica.now, route.latency, demands, carried, done))

    def _find_route(self, source: Group, target: Group) -> Route:
        sender, receiver = source.replica, target.replica
        self._moves = self._moves or _moves(sender.priced, receiver.priced)
        carried: defaultdict[tuple[Group, LinkKind], dict[int, Array]] = defaultdict(dict)
        for move, size in self._moves:
            from_gpu = sender.placement.group(move.from_stage, source.index)[move.from_rank]
            to_gpu = receiver.placement.group(move.to_stage, target.index)[move.to_rank]
            link = self.cost.cluster.route(from_gpu, to_gpu)
            for group, gpu in ((source, from_gpu), (target, to_gpu)):
                by_gpu = carried[group, link]
                by_gpu[gpu] = by_gpu.get(gpu, 0) + np.array(size)

        ports: dict[Link, Size] = {}
        totals: dict[LinkKind, Size] = {}
        for (group, link), by_gpu in carried.items():
            sizes = np.array(list(by_gpu.values()))
            port = self._ports.setdefault((group, link), Link(group))
            ports[port] = (sizes.max(axis=0) / self.cost.bandwidth(link)).tolist()
            totals[link] = sizes.sum(axis=0).tolist()
        latency = max(map(self.cost.latency, totals))
        route = self._routes[source, target] = Route(ports, totals, latency, sender.window)
        return route


def _scaled(sizes: dict[Key, Size], tokens: int, near: int) -> dict[Key, float]:
    scaled = {}  # A comprehension takes twice as long for so few.
    for key, (a, b, c) in sizes.items():
        scaled[key] = a * tokens + b * near + c
    return scaled


def _moves(source: PricedProgram, target: PricedProgram) -> list[tuple[Move, Size]]:
    moves = list(cache_moves(source.program, target.program).items())
    if source.speculation and target.speculation:
        moves += source.speculation.cache_moves(target.speculation).items()
    return moves
