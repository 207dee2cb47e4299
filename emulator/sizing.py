"""Whether a plan fits a GPU's memory, and the smallest that does."""

from dataclasses import dataclass, replace
from itertools import islice
from math import ceil

from emulator.serving.cache import CacheShape
from emulator.serving.engines import Engine
from parallelism.footprint import Footprint, weigh, weight_bytes
from parallelism.offload import offload
from parallelism.plan import Legality, Plan
from parallelism.sharding import Program, shard
from parallelism.speculation import Speculation
from runtime.graph.graph import Graph
from topologies.chip import Chip
from topologies.units import GB

REPLICA_SIZES = (*range(1, 33), *range(40, 513, 8))
"""The numbers of GPUs that the search for a plan tries."""
MOST_TRIES = 200


@dataclass(frozen=True)
class Sized:
    program: Program
    fullest: Footprint
    """Of the stage that has room for the fewest tokens."""
    cache: CacheShape
    token_bytes: float
    """Of cache, on the GPU that keeps most for a token. That need not be the fullest."""
    speculation: Speculation | None = None

    def holds(self, length: int) -> bool:
        return self.cache.blocks_for(length) <= self.cache.blocks


@dataclass(frozen=True)
class Sizer:
    graph: Graph
    chip: Chip
    engine: Engine
    prefix_caching: bool = True
    offload_gb: float = 0.0
    speculation: Speculation | None = None

    @property
    def usable_bytes(self) -> int:
        return int(self.chip.gpu.hbm_bytes * self.engine.gpu_memory_utilization)

    def size(self, plan: Plan) -> Sized:
        """The cache gets what is left, which may be less than nothing."""
        program, engine = offload(shard(self.graph, plan), self.offload_gb * GB), self.engine
        speculation = self.speculation and self.speculation.placed(plan)
        tokens, seats = engine.max_num_batched_tokens, engine.max_num_seqs
        outputs = min(seats * (speculation.width if speculation else 1), tokens)
        stages = weigh(program, tokens, outputs, coherent=self.chip.host_link.coherent)
        if speculation:
            stages = speculation.burdened(stages, tokens, seats)

        def capacity(stage: Footprint) -> float:
            return (self.usable_bytes - stage.occupied) / max(stage.cache.per_token, 1e-3)

        fullest, widest = min(stages, key=capacity), max(stages, key=_per_token)
        # Blocks are counted in the unit of a stage that has some.
        unit = (fullest if fullest.cache.per_token else widest).cache
        blocks = int(capacity(fullest) // engine.block_size)
        cache = CacheShape(blocks, engine.block_size, unit, self.prefix_caching)
        return Sized(program, fullest, cache, widest.cache.per_token, speculation)

    def smallest(self, length: int) -> Sized | None:
        """The replica of fewest GPUs that has room for a request of that length."""
        legality, total = Legality(self.graph), weight_bytes(self.graph, 0)
        plans = (
            plan
            for gpus in REPLICA_SIZES
            if total / gpus < self.usable_bytes + self.offload_gb * GB
            for plan in legality.layouts(gpus)
            if plan.ep == legality.ep_sizes(plan.stage_gpus)[-1]
        )
        sized = map(self.size, islice(plans, MOST_TRIES))
        return next((candidate for candidate in sized if candidate.holds(length)), None)

    def least_offload(self, plan: Plan, length: int) -> float | None:
        """The `--cpu-offload-gb`, in tenths, that makes room for a request of that length."""
        gigabytes = 0.0
        while not (sized := replace(self, offload_gb=gigabytes).size(plan)).holds(length):
            fullest, cache = sized.fullest, sized.cache
            if fullest.offloaded < gigabytes * GB - 1:
                return None  # Nothing more can go.
            needed = cache.blocks_for(length) * cache.block_size * cache.bytes.per_token
            short = fullest.occupied + needed - self.usable_bytes
            gigabytes = round(gigabytes + max(ceil(short / GB * 10), 1) / 10, 1)
        return gigabytes


def _per_token(stage: Footprint) -> float:
    return stage.cache.per_token
