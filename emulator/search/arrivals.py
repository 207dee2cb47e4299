"""Trials at a given rate: how long they must be, and whether the deployment kept up."""

from collections.abc import Sequence

import numpy as np

from emulator.serving.request import Request


def wave(in_flight: int) -> int:
    """Requests. Near its capacity, a deployment takes many turnovers to settle."""
    return 200 + min(8 * in_flight, 4000 + 2 * in_flight)


def shortfall(requests: Sequence[Request]) -> float:
    """Arrivals over departures if the backlog grew by more than chance, and otherwise 0.

    Latencies alone would not show it: a backlog can hide for long in a growing batch.
    """
    arrivals = np.array([request.arrival for request in requests])
    departures = np.sort([request.finished for request in requests])
    backlog = np.arange(len(requests)) - np.searchsorted(departures, arrivals)
    measured = backlog[[request.measured for request in requests]]
    early, *_, late = (float(part.mean()) for part in np.array_split(measured, 4))
    if late - early <= 0.2 * early + 3 * early**0.5 + 2:
        return 0.0
    return 1 / max(1 - (late - early) / (0.75 * len(measured)), 0.01)
