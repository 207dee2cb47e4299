"""Where a step's time goes, and the one thing that most holds a deployment back."""

from collections import defaultdict

from emulator.results.statistics import Books
from emulator.serving.service import Service
from reports.profile import PoolName
from reports.records import Metrics, StepTime
from topologies.units import MS

_WORK = {"matmul": "matrix products", "attention": "attention", "experts": "the experts"}
_WORK |= {"draft": "the drafter"}
_READS = {"matmul": "weights", "attention": "the KV cache", "experts": "expert weights"}
_READS |= {"draft": "the drafter's weights and cache"}
_LINKS = {"nvlink": "NVLink", "network": "the network between NVLink domains"}


def step_times(books: list[Books]) -> list[StepTime]:
    times = []
    for pool in dict.fromkeys(book.pool for book in books):
        own = [book for book in books if book.pool == pool]
        steps = sum(book.replica.ledger.steps() for book in own)
        by_category: defaultdict[str, float] = defaultdict(float)
        for account in (account for book in own for account in book.delaying):
            by_category[account.term.category] += account.seconds / steps / MS
        if by_category:
            ranked = dict(sorted(by_category.items(), key=lambda item: -item[1]))
            times.append(StepTime(pool=pool, mean_ms=sum(ranked.values()), by_category_ms=ranked))
    return times


def bottleneck(service: Service, books: list[Books], metrics: Metrics) -> str | None:
    if not metrics.output_throughput:
        return None
    if metrics.preemptions * 20 > metrics.completed:
        return (
            f"KV cache capacity: requests were preempted {metrics.preemptions:,} times, and "
            "computed again."
        )
    sent, host_link = service.transfers, service.deployment.cost.cluster.chip.host_link.name
    if sent.awaited / len(service.requests) / MS > (metrics.mean_e2el_ms or 0) / 3:
        links = _LINKS | {"host": host_link, "disk": "NVMe"}
        link = links[max(sent.use, key=lambda kind: sent.use[kind].seconds)]
        return f"KV cache transfers over {link} take over a third of a request's time."

    pool = _limiting_pool(service, books)
    causes: defaultdict[tuple[str, str], float] = defaultdict(float)
    for account in (account for book in books if book.pool == pool for account in book.delaying):
        category = account.term.category
        for limit, seconds in account.limits.items():
            on_gpu = account.term.link is None and category != "overhead"
            key = ("launch", "") if on_gpu and limit == "latency" else (category, limit * on_gpu)
            causes[key] += seconds
    cause = max(causes, key=causes.__getitem__)
    step = "a step" if pool == "aggregated" else f"a step in the {pool} pool"
    share = causes[cause] / sum(causes.values())
    return f"{_describe(*cause, host_link)} takes {share:.0%} of {step}."


def _limiting_pool(service: Service, books: list[Books]) -> PoolName:
    """The one in which requests spend longer."""
    if not service.prefillers:
        return "aggregated"
    served = [request for request in service.requests if not request.failure]
    return (
        "prefill"
        if service.prefill_seconds * 2 > sum(r.finished - r.arrival for r in served)
        else "decode"
    )


def _describe(category: str, limit: str, host_link: str) -> str:
    if category in _LINKS:
        return f"Communication over {_LINKS[category]}"
    if limit == "compute":
        return f"Compute: the arithmetic of {_WORK.get(category, 'small kernels')}"
    if limit == "movement":
        return f"HBM bandwidth: reading {_READS.get(category, 'activations')}"
    return {
        "launch": "Kernel launches: the fixed cost of each small kernel",
        "overhead": "The engine's host code",
        "offload": f"{host_link} bandwidth: reading offloaded weights",
        "host": "Copying tokens to and from the host",
    }[category]
