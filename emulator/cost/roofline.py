"""The two formulas that are fitted to kernel tables. They take arrays as well as numbers."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from emulator.cost.calibration import KernelFit, LinkFit
from runtime.graph.work import Work
from topologies.units import US

Array = NDArray[np.floating[Any]]
Numbers = Array | float


class Parts(NamedTuple):
    """Seconds: a fixed delay, then arithmetic and data movement that partly hide each other."""

    latency: Array
    compute: Array
    movement: Array
    sharpness: float = 1.0
    handling: Numbers = 0.0
    """What comes on top: passes over the activations, and the start of each task."""

    @property
    def seconds(self) -> Array:
        return (
            self.latency + self.handling + _smooth_max(self.compute, self.movement, self.sharpness)
        )


def _smooth_max(first: Array, second: Array, sharpness: float) -> Array:
    return np.asarray((first**sharpness + second**sharpness) ** (1 / sharpness))


def kernel_parts(
    work: Work, fit: KernelFit, peak: Numbers, bandwidth: Numbers, units: Array, reads: Numbers
) -> Parts:
    """`reads` is how many times the work's weights are read. No units, no kernel."""
    runs = (units > 0) * 1.0
    flops = (units + runs * reads * fit.padding_rows * (work.weight_bytes > 0)) * work.flops
    arithmetic = flops / (peak * fit.compute) + units * work.scores * fit.score_ps * 1e-12
    moved = units * work.bytes + runs * reads * work.weight_bytes
    each = work.tasks * fit.task_ns * 1e-9 + work.input_bytes * fit.extra_passes / bandwidth
    return Parts(
        latency=runs * (work.launches > 0) * fit.floor_us * US,
        compute=_smooth_max(arithmetic, runs * work.depth * fit.serial_ns * 1e-9, fit.sharpness),
        movement=moved / (bandwidth * fit.memory),
        sharpness=fit.sharpness,
        handling=units * each,
    )


def protocols(
    fit: LinkFit, latency: Numbers, bandwidth: Numbers, ranks: Numbers
) -> list[tuple[Numbers, Numbers]]:
    """For each protocol: its latency, and its seconds for each byte through the busiest port."""
    latency = latency * (1 + fit.growth * np.log2(np.maximum(ranks, 2) / 2))
    return [
        (latency * fit.low_latency, 1 / (bandwidth * fit.low_rate)),
        (latency * fit.bulk_latency, 1 / (bandwidth * fit.bulk_rate)),
    ]
