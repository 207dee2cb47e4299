"""Moving KV blocks between an attention group's HBM and its lower tiers, in the background."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from emulator.serving.fabric import Flow, Link, Transfers
from emulator.serving.request import Request
from emulator.serving.tiers import Tier
from parallelism.footprint import cache_bytes
from topologies.cluster import LinkKind

if TYPE_CHECKING:
    from emulator.serving.group import Group


class Swapper:
    def __init__(self, group: "Group", transfers: Transfers) -> None:
        self._group, self._transfers = group, transfers
        cost = transfers.cost
        self._ports = {to_gpu: Link(group) for to_gpu in (False, True)}
        layers, sizes = Counter[int](), defaultdict[int, float](float)
        for gpu, depth, token_bytes in _caches(group):
            layers[gpu] += depth
            sizes[gpu] += token_bytes * group.cache.block_size
        # An engine gathers a layer's blocks into one copy.
        self._latency = cost.latency("host") * max(layers.values())

        # Bytes for each block, through the busiest GPU's port, each host's memory and each disk.
        self._port, self._total = max(sizes.values()), sum(sizes.values())
        self._memories: defaultdict[Link, float] = defaultdict(float)
        self._disks: defaultdict[Link, float] = defaultdict(float)
        for gpu, size in sizes.items():
            self._memories[transfers.shared["memory", cost.cluster.host(gpu)]] += size
            self._disks[transfers.shared["disk", cost.cluster.tray(gpu)]] += size

    def admitted(self, request: Request, loaded: Callable[[float], None]) -> bool:
        """Returns whether the request has to wait until it is `loaded`."""
        wanted = self._worth_loading(request)
        cache, now = self._group.cache, self._group.replica.now
        for tier, blocks in wanted.items():
            tier.restored += blocks
        if wanted:
            self._transfers.start(Flow(now, self._latency, *self._inward(wanted), loaded))

        cache.evict(cache.used())
        if out := cache.tiers[0].written:
            on_disk = sum(tier.written for tier in cache.tiers if tier.name == "disk")
            outward = self._path(out, on_disk, to_gpu=False)
            self._transfers.start(Flow(now, self._latency, *outward, None))
            for tier in cache.tiers:
                tier.written = 0
        return bool(wanted)

    def _worth_loading(self, request: Request) -> Counter[Tier]:
        """Lengthen the request's hit as far as loading beats computing. Returns the blocks."""
        cache, start = self._group.cache, request.computed
        last = (request.prompt + request.generated - 1) // cache.block_size
        most_gain, best, wanted = 0.0, Counter[Tier](), Counter[Tier]()
        for tier, blocks, reach in cache.below(request):
            wanted[tier] += blocks
            stop = min(reach, last) * cache.block_size
            gain = self._group.replica.prefill_seconds(start, stop) - self._alone(wanted)
            if stop > start and gain >= most_gain:
                most_gain, best, request.computed = gain, wanted.copy(), stop
        return best

    def _alone(self, wanted: Counter[Tier]) -> float:
        seconds = self._latency + max(self._inward(wanted)[0].values())
        return seconds if self._transfers.delays else 0.0

    def _inward(self, wanted: Counter[Tier]) -> tuple[dict[Link, float], dict[LinkKind, float]]:
        on_disk = sum(blocks for tier, blocks in wanted.items() if tier.name == "disk")
        return self._path(wanted.total(), on_disk, to_gpu=True)

    def _path(
        self, blocks: int, on_disk: int, *, to_gpu: bool
    ) -> tuple[dict[Link, float], dict[LinkKind, float]]:
        """The seconds on each link, and the bytes on each kind. A link has two directions, while
        a memory's or a disk's reads and writes share its bandwidth."""
        cost = self._transfers.cost
        demands = {self._ports[to_gpu]: blocks * self._port / cost.host_port(to_gpu=to_gpu)}
        for memory, size in self._memories.items():
            demands[memory] = blocks * size / cost.host_memory
        carried: dict[LinkKind, float] = {"host": blocks * self._total}
        if on_disk:
            for disk, size in self._disks.items():
                demands[disk] = on_disk * size / cost.disk
            carried["disk"] = on_disk * self._total
        return demands, carried


def _caches(group: "Group") -> Iterator[tuple[int, int, float]]:
    """The GPU, layers and bytes for each token of every part of the model's and its drafter's."""
    priced, placement = group.replica.priced, group.replica.placement
    programs = [(priced.program, 0)]
    if priced.speculation and priced.speculation.program:
        programs.append((priced.speculation.program, priced.speculation.stage))
    for program, first_stage in programs:
        stages = zip(program.stages, cache_bytes(program.stages), strict=True)
        for stage, (graph, sizes) in enumerate(stages, first_stage):
            for gpu in placement.group(stage, group.index)[: program.plan.tp]:
                yield gpu, graph.depth, sizes.per_token
