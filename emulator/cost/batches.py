"""The price of an array graph whose batch is dealt out.

The batch starts and ends in the first GPU's host. That GPU takes it over its host link, deals it
out through its own NVLink and network ports, and gathers the results. Weights are in place.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from emulator.cost.model import CostModel
from parallelism.batches import BatchSplit
from runtime.graph.arrays.base import Array, ArrayOp
from topologies.cluster import LinkKind


@dataclass(frozen=True)
class BatchPrice:
    phases: dict[str, float]
    """The seconds of each, in order."""
    link_bytes: dict[LinkKind, int]
    ops: list[tuple[ArrayOp, float]]
    """On the GPU with most samples."""


def price_batch(split: BatchSplit, given: Sequence[str], cost: CostModel) -> BatchPrice:
    shards = {samples: split.shard(samples) for samples in set(split.samples)}
    carried: Counter[LinkKind] = Counter()

    def over_host(arrays: Iterable[Array], *, to_gpu: bool) -> float:
        carried["host"] += (size := sum(array.nbytes for array in arrays))
        return cost.latency("host") + size / cost.host_port(to_gpu=to_gpu)

    def among_gpus(sizes: dict[int, int]) -> float:
        """The two kinds of port work at once."""
        ports: Counter[LinkKind] = Counter()
        for gpu, samples in enumerate(split.samples[1:], 1):
            ports[cost.cluster.route(0, gpu)] += sizes[samples]
        carried.update(ports)
        return max(
            (cost.latency(k) + size / cost.bandwidth(k) for k, size in ports.items()), default=0
        )

    sent = {n: sum(x.nbytes for x in g.inputs if x.name in given) for n, g in shards.items()}
    back = {n: sum(y.nbytes for y in g.outputs if y.name in split.axes) for n, g in shards.items()}
    ops = [(op, _seconds(op, cost)) for op in shards[max(shards)].ops]
    phases = {
        "upload": over_host((x for x in split.graph.inputs if x.name in given), to_gpu=True),
        "scatter": among_gpus(sent),
        "compute": sum(seconds for _, seconds in ops),
        "gather": among_gpus(back),
        "download": over_host(split.graph.outputs, to_gpu=False),
    }
    return BatchPrice(phases, dict(carried), ops)


def _seconds(op: ArrayOp, cost: CostModel) -> float:
    """Chip files have no peak for wide formats. TF32's is half of bf16's, and so it goes on."""
    slower = max(op.inputs[0].dtype.bits / 16, 1)
    works = (replace(work, flops=work.flops * slower) for work in op.work())
    return sum(float(cost.kernel(work)(np.ones(()), 1.0).seconds) for work in works)
