"""How fast a provider is on this machine, from a few short runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from runtime.graph.arrays.base import Array
from runtime.graph.arrays.graph import ArrayGraph, NodeSpec
from runtime.graph.work import Work
from runtime.providers.arrays import ArrayKernel
from topologies.units import MS, US

SIDES = (64, 256, 1024, 2048)
LONG_ENOUGH = 2 * MS


@dataclass(frozen=True)
class Rates:
    launch_seconds: float
    flops_per_s: float
    bytes_per_s: float

    def seconds(self, work: Iterable[Work], units: int) -> float:
        return sum(
            w.launches * self.launch_seconds
            + max(
                units * w.flops / self.flops_per_s,
                (units * w.bytes + w.weight_bytes) / self.bytes_per_s,
            )
            for w in work
        )


def measure_rates(build: Callable[[ArrayGraph], ArrayKernel], limit: int) -> Rates:
    """With ever larger squares, until a run is long enough to time or memory is short."""

    def timed(op_type: str, side: int) -> float:
        inputs = [Array.of(name, (side, side)) for name in "ab"]
        kernel = build(ArrayGraph.of([NodeSpec(op_type, "ab", "y")], inputs, "y"))
        for index in range(2):
            kernel.write(index, np.ones((side, side), np.float32))
        for _ in range(3):
            kernel.run()
        kernel.release()
        return kernel.performance_stats().min_time_us * US

    def largest(op_type: str) -> tuple[int, float]:
        for side in (side for side in SIDES if side == SIDES[0] or 32 * side**2 <= limit):
            if (seconds := timed(op_type, side)) > LONG_ENOUGH:
                break
        return side, max(seconds - launch, seconds / 4)

    launch = timed("Add", 1)
    (product, product_seconds), (sum_side, sum_seconds) = largest("MatMul"), largest("Add")
    return Rates(launch, 2 * product**3 / product_seconds, 12 * sum_side**2 / sum_seconds)
