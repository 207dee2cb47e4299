"""Boiling a finished service down to what its page shows."""

from collections import defaultdict

import numpy as np

from emulator.cost.roofline import Array
from emulator.results.labels import link_label, op_label
from emulator.results.statistics import Books
from emulator.results.steps import typical_steps
from reports.profile import Histogram, LinkLoad, LoadOverTime, OpTime, PoolName, Profile
from reports.records import RequestTable, Stats
from topologies.cluster import Cluster, LinkKind
from topologies.units import GB, MS

BINS = 40
INTERVALS = 100
LOGARITHMIC_SPREAD = 30


def profile(cluster: Cluster, books: list[Books], requests: RequestTable, stats: Stats) -> Profile:
    names = ("measured", "arrival_s", "output_tokens", "ttft_ms", "tpot_ms", "e2el_ms")
    measured, arrival, output, ttft, tpot, e2el = (np.asarray(requests.columns[n]) for n in names)
    served = ~np.isnan(e2el)
    if not served.any():  # All failed, or the clock stood still.
        return Profile(ops={}, steps=[], links=[], latencies={}, load=None)
    arrival = arrival[served]
    first, finished = arrival + ttft[served] * MS, arrival + e2el[served] * MS
    return Profile(
        ops=_ops(books),
        steps=typical_steps(books),
        links=_links(cluster, stats, float(finished.max())),
        latencies={
            name: _histogram(defined)
            for name, values in {"ttft": ttft, "tpot": tpot, "e2el": e2el}.items()
            if (defined := values[measured & (values > 0)]).size
        },
        load=_load(arrival, first, finished, output[served]),
    )


def _ops(books: list[Books]) -> dict[PoolName, list[OpTime]]:
    pools = {}
    for pool in dict.fromkeys(book.pool for book in books):
        own = [book for book in books if book.pool == pool]
        steps = sum(book.replica.ledger.steps() for book in own)
        seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
        for account in (account for book in own for account in book.delaying):
            seconds[op_label(account.term), account.term.category] += account.seconds
        if ops := [OpTime(*key, total / steps / MS) for key, total in seconds.items() if total]:
            pools[pool] = sorted(ops, key=lambda op: -op.ms)
    return pools


def _links(cluster: Cluster, stats: Stats, seconds: float) -> list[LinkLoad]:
    chip = cluster.chip
    carried: dict[LinkKind, int] = {
        "nvlink": stats.nvlink_stats.total_bytes_transferred,
        "network": stats.network_stats.total_bytes_transferred,
        "host": stats.nvlink_c2c_stats.total_bytes_transferred,
        "disk": stats.nvme_stats.total_bytes_transferred,
    }
    disk = chip.tray.nvme_gb_per_s / cluster.tray_sharers
    return [
        LinkLoad(
            link_label(link, chip),
            size,
            size / GB / seconds / cluster.gpus,
            disk if link == "disk" else cluster.link(link).gb_per_s,
        )
        for link, size in carried.items()
        if size
    ]


def _histogram(values: Array) -> Histogram:
    # The margin gives a width to the bins of values that are all alike.
    low, high = float(values.min()) * 0.98, float(values.max()) * 1.02
    logarithmic = high > LOGARITHMIC_SPREAD * low
    scale = np.log if logarithmic else np.asarray
    counts, edges = np.histogram(scale(values), BINS, (float(scale(low)), float(scale(high))))
    return Histogram(_short(np.exp(edges) if logarithmic else edges), logarithmic, counts.tolist())


def _load(arrival: Array, first: Array, finished: Array, output: Array) -> LoadOverTime:
    interval = float(finished.max()) / INTERVALS

    def place(times: Array) -> tuple[Array, Array]:
        """Each time's interval, and the share of that which lies after it."""
        index = np.minimum((times / interval).astype(int), INTERVALS - 1)
        return index, index + 1 - times / interval

    def level(places: tuple[Array, Array], rises: Array) -> Array:
        """Each interval's mean of a level that rises at those times."""
        index, after = places[0].astype(int, copy=False), places[1]
        whole = np.bincount(index, rises, INTERVALS)
        return np.asarray(whole.cumsum() - whole + np.bincount(index, rises * after, INTERVALS))

    arrived, began, ended = map(place, (arrival, first, finished))
    ones = np.ones_like(arrival)
    pace = (output - 1) / np.where(finished > first, finished - first, np.inf)
    first_tokens = np.bincount(began[0].astype(int, copy=False), minlength=INTERVALS) / interval
    begun = level(began, ones)
    return LoadOverTime(
        interval,
        waiting=_short(level(arrived, ones) - begun),
        decoding=_short(begun - level(ended, ones)),
        output_tokens_per_s=_short(first_tokens + level(began, pace) - level(ended, pace)),
    )


def _short(values: Array) -> list[float]:
    """With no more digits than a figure needs, and without rounding's negative zeros."""
    shortened: list[float] = np.abs(values).round(6).tolist()
    return shortened
