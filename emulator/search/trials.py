"""Simulating an offer again and again, until it just meets the limits."""

from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from emulator.commands.common import collector_paused
from emulator.commands.simulate import DEFAULTS
from emulator.cost.calibration import Calibration
from emulator.options import SimulateOptions
from emulator.results.record import build_result
from emulator.results.statistics import HostUse
from emulator.search.adjustments import CLOSE_ENOUGH, next_load, next_size
from emulator.search.arrivals import shortfall, wave
from emulator.search.goal import Goal
from emulator.search.screening import Offer
from emulator.serving.service import Service
from emulator.setup import DEGREES, Setup, set_up
from emulator.subject import model_of
from emulator.workloads.workload import Workload, build_workload
from reports.records import SimulationResult
from topologies.errors import SuperchipError

MOST_TRIALS = 7
SCAN_EFFORT = 1000
"""The concurrencies of a scan's trials add up to no more than this."""
SCAN_HOPE = 1.25
"""What a scan may gain over the highest throughput seen before it."""


@dataclass(frozen=True)
class Trial:
    offer: Offer
    """With the simulated figures in place of the estimates."""
    given: dict[str, Any]
    result: SimulationResult
    tried: list[Offer]
    """All that were simulated to find it."""

    @property
    def effort(self) -> int:
        """In requests."""
        return len(self.tried) * 3 * int(self.given["warmup_requests"])

    def could_beat(self, goal: Goal, best: Offer) -> bool:
        """If some load had luck with the tail of TTFT."""
        hopes = [self.offer, *(offer for offer in self.tried if offer.tpot <= goal.tpot)]
        most = max(offer.requests_per_second for offer in hopes) * SCAN_HOPE / self.offer.gpus
        return best.strain > 1 or most > best.requests_per_second / best.gpus


@dataclass(frozen=True)
class Finalist:
    goal: Goal
    offer: Offer
    common: dict[str, Any]
    """The options that all trials share."""
    calibration: Calibration
    most_gpus: int
    fixed: bool
    """Whether the user has left nothing to adjust."""


def tune(finalist: Finalist) -> Trial | str:
    """The best trial, or why there is none."""
    goal, bench = finalist.goal, _Bench(finalist)
    try:
        with collector_paused():
            bench.simulate(finalist.offer)
            adjust = (
                partial(next_size, most_gpus=finalist.most_gpus)
                if goal.load_is_given
                else next_load
            )
            while not finalist.fixed and len(bench.tried) < MOST_TRIALS:
                if (offer := adjust(goal, bench.tried)) is None:
                    break
                bench.simulate(offer)
            return bench.best_trial()
    except SuperchipError as error:
        return str(error)


class _Bench:
    """Simulates offers. Prices are worked out once for each deployment, and one record is made."""

    def __init__(self, finalist: Finalist, earlier: Trial | None = None) -> None:
        self.tried = list(earlier.tried) if earlier else []
        self._earlier = earlier
        self._finalist, self._started = finalist, perf_counter()
        self._model = model_of(SimulateOptions(**finalist.common))
        self._setups: dict[object, Setup] = {}
        self._kept: tuple[dict[str, Any], Setup, Workload, Service]

    @property
    def best(self) -> Offer:
        return min(self.tried, key=lambda offer: offer.rank(self._finalist.goal))

    def simulate(self, offer: Offer, retries: int = 2) -> Offer:
        """At a given rate, it is repeated with longer waves if those were too short to settle."""
        goal, given = self._finalist.goal, _options(self._finalist, offer)
        options = SimulateOptions(**given)
        workload = build_workload(options, DEFAULTS)
        if (plans := (offer.plan, offer.prefill)) not in self._setups:
            self._setups[plans] = set_up(
                options, self._model, goal.longest, self._finalist.calibration
            )
        service = Service(self._setups[plans].deployment, workload)
        service.run()
        if failure := next(
            (request.failure for request in service.requests if request.failure), None
        ):
            raise SuperchipError(f"A request {failure}.")

        times = [
            (r.arrival, r.first_token, r.finished, r.output) for r in service.requests if r.measured
        ]
        arrival, first, finished, output = np.array(times).T
        latencies = (first - arrival, (finished - first) / np.maximum(output - 1, 1))
        ttft, tpot = np.percentile(latencies, goal.percentile, axis=1).tolist()
        rate = output.sum() / goal.osl / (finished.max() - arrival.min())
        simulated = replace(offer, ttft=ttft, tpot=tpot, requests_per_second=float(rate))
        strain = float(goal.strain(ttft, tpot))
        if goal.rate:
            in_flight = round(goal.rate * float(np.mean(finished - arrival)))
            if strain <= 1 and retries and wave(in_flight) > 1.3 * wave(offer.concurrency):
                return self.simulate(replace(offer, concurrency=in_flight), retries - 1)
            strain = max(strain, shortfall(service.requests))
        in_prefill = service.prefill_seconds / len(service.requests) > np.mean(first - arrival) / 2
        self.tried.append(replace(simulated, strain=strain, prefill_bound=bool(in_prefill)))
        if self.best is self.tried[-1]:
            self._kept = (given, self._setups[plans], workload, service)
        return self.tried[-1]

    def best_trial(self) -> Trial:
        if self._earlier and self.best == self._earlier.offer:
            return replace(self._earlier, tried=self.tried)
        given, seconds = self._kept[0], perf_counter() - self._started
        result = build_result(
            SimulationResult, SimulateOptions(**given), *self._kept[1:], seconds, HostUse()
        )
        return Trial(self.best, given, result, self.tried)


def _options(finalist: Finalist, offer: Offer) -> dict[str, Any]:
    """One wave of requests to warm up, and two to measure."""
    given: dict[str, Any] = finalist.common | {"chip": offer.chip, "gpus": offer.gpus}
    for prefix, plan in (("", offer.plan), ("prefill_", offer.prefill)):
        for name in DEGREES if plan else ():
            if (degree := getattr(plan, name)) > 1 or name in ("tp", "dp"):
                given[prefix + name] = degree
    if offer.offload_gb:
        given["cpu_offload_gb"] = offer.offload_gb
    rate = finalist.goal.rate
    size = wave(offer.concurrency) if rate else offer.concurrency
    given |= {"rate": rate} if rate else {"concurrency": size}
    return given | {"warmup_requests": size, "requests": 2 * size}


def scan(job: tuple[Finalist, Trial]) -> Trial:
    """Go up from the best load in small steps, as far as is cheap. The tail of TTFT is not
    monotonic: one more request can break up a wave of prompts that came together."""
    goal, bench = job[0].goal, _Bench(*job)
    known = {offer.concurrency: offer for offer in bench.tried}
    start = bench.best
    concurrency, spent, hopeless = start.concurrency, 0, 0
    while hopeless < 3 and spent + concurrency < SCAN_EFFORT and concurrency <= start.most:
        concurrency += max(round(concurrency * CLOSE_ENOUGH), 1)
        with collector_paused():
            offer = known.get(concurrency) or bench.simulate(
                replace(start, concurrency=concurrency)
            )
        spent += concurrency * offer.plan.pp
        hopeless = hopeless + 1 if offer.tpot > goal.tpot or offer.ttft > 2 * goal.ttft else 0
    return bench.best_trial()
