"""What a run took on this machine, attributed to the virtual GPUs."""

from collections import Counter

from emulator.results.statistics import HostUse
from emulator.serving.service import Pool
from reports.records import PartitionStats, StoreStats
from runtime.providers.base import Kernel, Provider


def host_use(provider: Provider, kernels: list[tuple[Pool, Kernel]]) -> HostUse:
    """A buffer serves all GPUs of its stage, in every replica, and is divided evenly among them."""
    partitions = []
    for pool, kernel in kernels:
        plan = pool.program.plan
        sizes: Counter[int] = Counter()
        counts: Counter[int] = Counter()
        for allocation in kernel.allocator.live:
            sizes[allocation.stage] += allocation.size
            counts[allocation.stage] += 1
        for gpu in range(plan.gpus):
            replica, within = divmod(gpu, plan.replica_gpus)
            stage, rank = divmod(within, plan.stage_gpus)
            share, spare = divmod(sizes[stage], plan.stage_gpus * plan.dp)
            partitions.append(
                PartitionStats(
                    name=f"gpu{pool.first_gpu + gpu}",
                    allocated_bytes=share + (spare if replica == rank == 0 else 0),
                    chunk_count=counts[stage],
                )
            )
    total = sum(partition.allocated_bytes for partition in partitions)
    store = StoreStats(
        total_chunks=sum(len(kernel.allocator.live) for _, kernel in kernels),
        total_allocated_bytes=total,
        vram_used_bytes=total if provider.on_device else 0,
        ram_used_bytes=0 if provider.on_device else total,
        partition_stats=partitions,
    )
    return HostUse(
        store,
        sum(kernel.collective_seconds for _, kernel in kernels),
        sum(kernel.copy_seconds for _, kernel in kernels),
    )
