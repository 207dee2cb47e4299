"""The price of collectives: latency and bandwidth, by algorithm, over the real route."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emulator.cost.model import CostModel
from emulator.cost.roofline import Array, Numbers, Parts
from emulator.cost.terms import AffineTerm, RoutedTerm, Routes, Term, Traffic
from parallelism.placement import Placement
from runtime.graph.collectives import AllGather, AllReduce, AllToAll, Collective, Send
from runtime.graph.experts import hit_chances
from runtime.graph.work import Measure
from topologies.cluster import LinkKind

STAGE_WIDE = {Measure.TOKENS: Measure.STAGE_TOKENS, Measure.OUTPUTS: Measure.STAGE_OUTPUTS}


def collective_terms(
    op: Collective, layers: tuple[int, ...], cost: CostModel, placement: Placement, stage: int
) -> list[Term]:
    if isinstance(op, AllReduce | AllGather):
        return _ring(op, layers, cost, placement, stage)
    if isinstance(op, AllToAll):
        return [_all_to_all(op, layers, cost, placement, stage)]
    if isinstance(op, Send):
        return [_send(op, layers, cost, placement, stage)]
    return []  # The sender pays for a Receive.


def _ring(
    op: AllReduce | AllGather,
    layers: tuple[int, ...],
    cost: CostModel,
    placement: Placement,
    stage: int,
) -> list[Term]:
    """A ring inside each NVLink domain, and between domains one over each GPU's own NIC.

    An all-reduce goes round twice and an all-gather once. The slowest group sets the time.
    """
    plan, (value,) = placement.plan, op.inputs
    rounds = 2 if isinstance(op, AllReduce) else 1
    sent = rounds * op.outputs[0].row_bytes
    groups = [
        Counter(map(cost.cluster.domain, placement.group(stage, group))).values()
        for group in range(plan.attention_dp)
    ]
    members, domains = max(map(max, groups)), max(map(len, groups))
    nic_share = max((len(group) - 1) / len(group) / min(group) for group in groups)
    mean_domains = sum(map(len, groups)) / len(groups)
    payload = sum(value.axis.size(rank) for rank in range(plan.tp)) * value.dtype.bytes

    phases: dict[LinkKind, tuple[list[tuple[float, float]], float]] = {}  # lines, and copies sent
    if members > 1:
        lines = cost.protocols(op.kind, members, cost.tuning.overheads.all_reduce_time)
        through_port = sent * (members - 1) / members
        phases["nvlink"] = [(a, b * through_port) for a, b in lines], plan.tp - mean_domains
    if domains > 1:
        latency = rounds * math.log2(domains) * cost.latency("network")
        line = latency, nic_share * sent / cost.bandwidth("network")
        phases["network"] = [line], mean_domains - 1
    return [
        AffineTerm(
            *(op, layers, link, op.rows, lines),
            link=link,
            traffic=Traffic(
                STAGE_WIDE[op.rows], payload / len(phases), {link: copies * sent}, len(groups)
            ),
        )
        for link, (lines, copies) in phases.items()
    ]


def _send(
    op: Send, layers: tuple[int, ...], cost: CostModel, placement: Placement, stage: int
) -> Term:
    routes = Counter(map(cost.cluster.route, placement.stage(stage), placement.stage(stage + 1)))
    link = min(routes, key=cost.bandwidth)
    groups = placement.plan.attention_dp
    wire = {kind: ranks * op.row_payload / groups for kind, ranks in routes.items()}
    return AffineTerm(
        *(op, layers, link, op.rows),
        lines=[(max(map(cost.latency, routes)), op.row_payload / cost.bandwidth(link))],
        link=link,
        traffic=Traffic(Measure.STAGE_TOKENS, sum(wire.values()), wire, routes.total()),
    )


@dataclass(eq=False)
class AllToAllTerm(RoutedTerm):
    """NVLink and the network carry their parts at once, and the busiest port sets the time."""

    op: AllToAll
    groups: int
    routes: dict[LinkKind, Array]
    """[sender, receiver]: 1 where that kind of link joins them."""
    lines: dict[LinkKind, list[tuple[float, float]]]

    def __post_init__(self) -> None:
        ranks = self.op.experts.shards
        one_token = np.tile(hit_chances(self.op.experts, self.op.top_k), (1, ranks, 1)) / ranks
        ports, self.traffic = self._exchange(one_token, np.arange(ranks))
        self._ports = {link: float(sizes[0]) for link, sizes in ports.items()}
        self.category = self.link = max(
            self._ports, key=lambda k: self._ports[k] * self.lines[k][-1][1]
        )

    def parts(self, units: Array) -> Parts:
        """With that many tokens in every group."""
        seconds = self._seconds({link: units * self.groups * b for link, b in self._ports.items()})
        latency = (units > 0) * max(min(lines)[0] for lines in self.lines.values())
        return Parts(latency, np.zeros_like(units), np.where(units > 0, seconds - latency, 0))

    def routed(self, routes: Routes) -> tuple[float, Traffic | None]:
        tokens, layers, _ = routes.experts.shape
        ranks = self.op.experts.shards
        reached = np.zeros((layers, tokens, ranks), bool)
        receivers = self._holders[routes.experts.swapaxes(0, 1)].reshape(layers, tokens, -1)
        np.put_along_axis(reached, receivers, True, axis=2)
        ports, traffic = self._exchange(reached, routes.senders)
        return float(self._seconds(ports).sum()), traffic

    def _exchange(
        self, rows: NDArray[Any], senders: NDArray[np.integer[Any]]
    ) -> tuple[dict[LinkKind, Array], Traffic]:
        """Each layer's bytes through the busiest port of each kind of link, and the traffic of
        them all. `rows` is [layer, token, receiver]."""
        ports, wire, payload = {}, {}, self.op.row_payload
        by_sender = np.eye(rows.shape[2])[senders]
        for link, joined in self.routes.items():
            carried = rows * joined[senders]
            received, sent = carried.sum(axis=1), carried.sum(axis=2) @ by_sender
            ports[link] = np.maximum(received, sent).max(axis=1) * payload
            wire[link] = float(received.sum()) * payload
        return ports, Traffic(Measure.STAGE_TOKENS, float(rows.sum()) * payload, wire)

    @cached_property
    def _holders(self) -> NDArray[np.intp]:
        """[expert, rank that holds a part of it]"""
        spans = self.op.experts.spans
        experts = range(self.op.experts.count)
        return np.array([[r for r, span in enumerate(spans) if e in span] for e in experts])

    def _seconds(self, ports: Mapping[LinkKind, Numbers]) -> Array:
        by_link = [
            np.min([a + b * np.asarray(ports[k]) for a, b in self.lines[k]], axis=0) for k in ports
        ]
        return np.asarray(np.max(by_link, axis=0))


def _all_to_all(
    op: AllToAll, layers: tuple[int, ...], cost: CostModel, placement: Placement, stage: int
) -> Term:
    domains = np.array([cost.cluster.domain(gpu) for gpu in placement.stage(stage)])
    far = (domains[:, None] != domains).astype(np.float64)
    joined: dict[LinkKind, Array] = {"nvlink": 1 - far - np.eye(len(far)), "network": far}
    routes = {link: pairs for link, pairs in joined.items() if pairs.any()}
    near = cost.protocols(op.kind, len(far), cost.tuning.overheads.all_to_all_time)
    across = [(min(near)[0] + cost.latency("network"), 1 / cost.bandwidth("network"))]
    lines = {link: near if link == "nvlink" else across for link in routes}
    return AllToAllTerm(op, layers, "", Measure.TOKENS, placement.plan.attention_dp, routes, lines)
