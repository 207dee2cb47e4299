"""The price of collectives: latency and bandwidth, by algorithm, over the real route."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from emulator.cost.model import Array, CostModel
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

    phases: list[tuple[LinkKind, float, float, float]] = []  # link, hops, share, copies
    if members > 1:
        phases.append(("nvlink", 1, (members - 1) / members, plan.tp - mean_domains))
    if domains > 1:
        phases.append(("network", rounds * math.log2(domains), nic_share, mean_domains - 1))
    return [
        AffineTerm(
            *(op, layers, link, op.rows),
            latency=hops * cost.latency(link),
            unit_seconds=share * sent / cost.bandwidth(link),
            link=link,
            traffic=Traffic(
                STAGE_WIDE[op.rows], payload / len(phases), {link: copies * sent}, len(groups)
            ),
        )
        for link, hops, share, copies in phases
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
        latency=max(map(cost.latency, routes)),
        unit_seconds=op.row_payload / cost.bandwidth(link),
        link=link,
        traffic=Traffic(Measure.STAGE_TOKENS, sum(wire.values()), wire, routes.total()),
    )


@dataclass(eq=False, kw_only=True)
class AllToAllTerm(AffineTerm, RoutedTerm):
    """NVLink and the network carry their parts at once, and the busiest port sets the time."""

    cost: CostModel
    row_bytes: float
    holdings: Array
    """[expert, rank]: 1 where the rank holds the expert."""
    routes: dict[LinkKind, Array]
    """[sender, receiver]: 1 where that kind of link joins them."""

    def exchange(self, rows: Array) -> tuple[dict[LinkKind, float], Traffic]:
        """Each kind of link's seconds, and the traffic, for rows [sender, receiver]."""
        seconds, wire = {}, {}
        for link, joined in self.routes.items():
            carried = rows * joined * self.row_bytes
            busiest = max(carried.sum(axis=0).max(), carried.sum(axis=1).max())
            seconds[link], wire[link] = busiest / self.cost.bandwidth(link), carried.sum()
        return seconds, Traffic(Measure.STAGE_TOKENS, rows.sum() * self.row_bytes, wire)

    def routed(self, routes: Routes) -> tuple[float, Traffic | None]:
        senders = np.eye(self.holdings.shape[1])[:, routes.senders]
        seconds, total = 0.0, np.zeros((len(senders), len(senders)))
        for chosen in routes.experts.swapaxes(0, 1):
            rows = senders @ self.holdings[chosen].any(axis=1)
            seconds += self.latency + max(self.exchange(rows)[0].values())
            total += rows
        return seconds, self.exchange(total)[1]


def _all_to_all(
    op: AllToAll, layers: tuple[int, ...], cost: CostModel, placement: Placement, stage: int
) -> Term:
    domains = np.array([cost.cluster.domain(gpu) for gpu in placement.stage(stage)])
    ranks = len(domains)
    far = (domains[:, None] != domains).astype(np.float64)
    joined: dict[LinkKind, Array] = {"nvlink": 1 - far - np.eye(ranks), "network": far}
    routes = {link: pairs for link, pairs in joined.items() if pairs.any()}
    holdings = np.zeros((op.experts.count, ranks))
    for rank, span in enumerate(op.experts.spans):
        holdings[span.start : span.stop, rank] = 1
    term = AllToAllTerm(
        *(op, layers, "", Measure.TOKENS),
        latency=max(map(cost.latency, routes)),
        cost=cost,
        row_bytes=op.row_payload,
        holdings=holdings,
        routes=routes,
    )
    # One token in the whole stage, for the traffic; one in every group, for the time.
    seconds, term.traffic = term.exchange(
        np.tile(hit_chances(op.experts, op.top_k), (ranks, 1)) / ranks
    )
    term.category = term.link = max(seconds, key=seconds.__getitem__)
    term.unit_seconds = seconds[term.link] * placement.plan.attention_dp
    return term
