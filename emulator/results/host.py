"""What a run took on this machine, attributed to the virtual GPUs."""

from emulator.results.statistics import HostUse
from emulator.serving.service import Pool
from reports.records import PartitionStats, StoreStats
from runtime.providers.base import Kernel
from runtime.store.allocation import Allocation, Tier
from runtime.store.store import Store


def host_use(
    store: Store, kernels: list[tuple[Pool, Kernel]], drafter: Kernel | None = None
) -> HostUse:
    """A draft model is charged to the first stage of the first pool."""
    every = [kernel for _, kernel in kernels] + ([drafter] if drafter else [])
    held = [allocation for allocation in store.live if allocation.tier is not None]
    stats = StoreStats(
        total_chunks=len(held),
        total_allocated_bytes=_bytes(held, *Tier),
        vram_used_bytes=_bytes(held, Tier.VRAM),
        ram_used_bytes=_bytes(held, Tier.RAM),
        disk_used_bytes=_bytes(held, Tier.DISK),
        vram_budget_bytes=store.budgets.vram,
        ram_budget_bytes=store.budgets.ram,
        vram_peak_bytes=store.peaks[Tier.VRAM],
        ram_peak_bytes=store.peaks[Tier.RAM],
        spill_peak_bytes=store.peaks[Tier.DISK],
        eviction_count=store.evictions,
        total_bytes_evicted=store.evicted_bytes,
        partition_stats=[
            part
            for index, (pool, kernel) in enumerate(kernels)
            for part in _partitions(pool, kernel, None if index else drafter)
        ],
    )
    return HostUse(
        stats,
        sum(kernel.collective_seconds for kernel in every),
        sum(kernel.copy_seconds for kernel in every),
    )


def _partitions(pool: Pool, kernel: Kernel, drafter: Kernel | None) -> list[PartitionStats]:
    """A buffer serves all GPUs of its stage, in every replica, and is divided evenly among them."""
    plan, stages = pool.program.plan, []
    for stage in range(plan.pp):
        own = [a for a in kernel.allocator.live if a.stage == stage]
        own += drafter.allocator.live if drafter and stage == 0 else []
        held = [a for a in own if a.tier is not None]
        stages.append((_bytes(held, Tier.VRAM), _bytes(held, Tier.RAM, Tier.DISK), len(held)))
    partitions = []
    for gpu in range(plan.gpus):
        replica, within = divmod(gpu, plan.replica_gpus)
        stage, rank = divmod(within, plan.stage_gpus)
        *sizes, count = stages[stage]
        shares = (divmod(size, plan.stage_gpus * plan.dp) for size in sizes)
        vram, rest = (share + (spare if replica == rank == 0 else 0) for share, spare in shares)
        partitions.append(
            PartitionStats(
                name=f"gpu{pool.first_gpu + gpu}",
                allocated_bytes=vram + rest,
                vram_used_bytes=vram,
                chunk_count=count,
            )
        )
    return partitions


def _bytes(allocations: list[Allocation], *tiers: Tier) -> int:
    return sum(allocation.size for allocation in allocations if allocation.tier in tiers)
