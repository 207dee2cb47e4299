"""What the GPUs and links did."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from emulator.cost.ledger import Account
from emulator.serving.fabric import LinkUse
from emulator.serving.replica import Replica
from emulator.serving.service import Service
from reports.profile import PoolName
from reports.records import GpuStats, LinkStats, ReplicaStats, Stats, StoreStats
from runtime.graph.collectives import Collective
from topologies.cluster import LinkKind
from topologies.units import MS


@dataclass(frozen=True)
class Books:
    replica: Replica
    pool: PoolName
    accounts: list[Account]

    @property
    def delaying(self) -> list[Account]:
        """The accounts that moved the clock."""
        return [account for account in self.accounts if self.replica.priced.delays(account.term)]


@dataclass(frozen=True)
class HostUse:
    """What executing took on this machine. A simulation takes none of it."""

    store: StoreStats = field(default_factory=StoreStats)
    collective_seconds: float = 0.0
    copy_seconds: float = 0.0


def close_books(service: Service) -> list[Books]:
    decode: PoolName = "decode" if service.prefillers else "aggregated"
    return [
        Books(
            replica, "prefill" if i >= len(service.decoders) else decode, replica.ledger.accounts()
        )
        for i, replica in enumerate(service.replicas)
    ]


def statistics(service: Service, books: list[Books], host: HostUse, wall_seconds: float) -> Stats:
    links: defaultdict[LinkKind, LinkUse] = defaultdict(LinkUse)
    links |= {kind: replace(use) for kind, use in service.transfers.use.items()}
    payloads: defaultdict[str, float] = defaultdict(float)
    for account in (account for book in books for account in book.accounts):
        term = account.term
        if term.link and term.traffic:
            links[term.link].seconds += account.seconds
            for kind, size in account.wire.items():
                links[kind].bytes += size
                links[kind].transfers += account.runs * term.traffic.transfers
        if term.link and isinstance(term.op, Collective):
            payloads[term.op.kind] += account.payload

    # The host does a collective in one go, so its time is split as the bytes are.
    exchanged = links["nvlink"].bytes + links["network"].bytes
    host_seconds: dict[LinkKind, float] = {
        kind: host.collective_seconds * links[kind].bytes / (exchanged or 1)
        for kind in ("nvlink", "network")
    }
    host_seconds["host"] = host.copy_seconds

    def link_stats(kind: LinkKind) -> LinkStats:
        return LinkStats(
            total_bytes_transferred=round(links[kind].bytes),
            transfer_count=links[kind].transfers,
            simulated_time_ms=links[kind].seconds / MS,
            actual_time_ms=host_seconds.get(kind, 0.0) / MS,
        )

    replicas = [_replica_stats(book) for book in books]
    delay_ms = sum(sum(replica.stage_busy_ms) for replica in replicas)
    delay_ms += service.transfers.awaited / MS
    return Stats(
        gpu_stats=[stats for book in books for stats in _gpu_stats(book, host.store)],
        nvlink_stats=link_stats("nvlink"),
        nvlink_c2c_stats=link_stats("host"),
        network_stats=link_stats("network"),
        nvme_stats=link_stats("disk"),
        collective_payload_bytes={kind: round(size) for kind, size in payloads.items()},
        replica_stats=replicas,
        total_injected_delay_ms=delay_ms,
        wall_clock_time_ms=wall_seconds / MS,
        vram_store=host.store,
    )


def _replica_stats(book: Books) -> ReplicaStats:
    replica = book.replica
    busy = [0.0] * replica.placement.plan.pp
    for account in book.delaying:
        busy[account.stage] += account.seconds / MS
    return ReplicaStats(
        pool=book.pool,
        first_gpu=replica.placement.first_gpu,
        steps=replica.ledger.steps(),
        requests_by_group=[group.served for group in replica.groups],
        stage_busy_ms=busy,
        stage_overlap_ms=max(round(replica.overlap / MS, 9), 0),
    )


def _gpu_stats(book: Books, store: StoreStats) -> list[GpuStats]:
    """A stage's GPUs move in lockstep, so each is given the time of the busiest."""
    launches: Counter[int] = Counter()
    seconds: defaultdict[int, float] = defaultdict(float)
    for account in book.accounts:
        if account.term.link is None and account.term.category != "overhead":
            launches[account.stage] += account.runs * account.term.launches
            seconds[account.stage] += account.seconds
    placement, stats = book.replica.placement, []
    for stage in range(placement.plan.pp):
        for gpu in placement.stage(stage):
            partition = store.partition_stats[gpu] if store.partition_stats else None
            stats.append(
                GpuStats(
                    gpu_index=gpu,
                    vram_allocated_bytes=partition.allocated_bytes if partition else 0,
                    vram_used_bytes=partition.vram_used_bytes if partition else 0,
                    allocation_count=partition.chunk_count if partition else 0,
                    compute_ops=launches[stage],
                    compute_time_ms=seconds[stage] / MS,
                )
            )
    return stats
