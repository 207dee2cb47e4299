"""The shape of speculative decoding, and where its drafter runs and what that takes."""

from dataclasses import dataclass, replace

from parallelism.footprint import CacheBytes, Footprint, weigh
from parallelism.plan import Plan
from parallelism.resharding import Move, cache_moves
from parallelism.sharding import Program, shard
from runtime.graph.graph import Graph
from runtime.graph.tensors import Role


@dataclass(frozen=True)
class Speculation:
    depth: int
    """Draft tokens on each path."""
    paths: int
    acceptance: float | None
    """The chance at each depth that some draft is accepted; None if values decide."""
    graph: Graph | None = None
    """The drafter, if it is more than a lookup."""
    own_layer: bool = False
    """It follows the model's last stage, sharded like it. Another model runs whole on each
    attention group's first GPU."""
    program: Program | None = None
    """This and the next, once it is `placed`."""
    stage: int = 0

    @property
    def width(self) -> int:
        """The most nodes in a tree, its root included."""
        return self.paths * self.depth + 1

    @property
    def tokens_per_step(self) -> float:
        """Expected: the model's own token, and each depth's if all before it were accepted."""
        return sum((self.acceptance or 0.0) ** depth for depth in range(self.depth + 1))

    def placed(self, plan: Plan) -> "Speculation":
        if self.graph is None:
            return self
        if not self.own_layer:
            return replace(self, program=shard(self.graph, Plan()))
        return replace(self, program=shard(self.graph, replace(plan, pp=1)), stage=plan.pp - 1)

    def burdened(self, stages: list[Footprint], max_tokens: int, seats: int) -> list[Footprint]:
        """With the drafter's weights and cache, and rows for each request's tree."""
        stages = list(stages)
        if self.program:
            (own,) = weigh(self.program, max_tokens, min(seats * self.paths, max_tokens))
            weights = self.program.stages[0].weights()
            shared = self.own_layer * sum(w.bytes for w, _ in weights if w.role is Role.EMBEDDING)
            host = stages[self.stage]
            stages[self.stage] = replace(
                host,
                weights=host.weights + own.weights - round(shared),
                activations=max(host.activations, own.activations),
                cache=_together(host.cache, own.cache),
            )
        return [replace(stage, cache=self._with_spare_rows(stage.cache)) for stage in stages]

    def cache_moves(self, target: "Speculation") -> dict[Move, list[float]]:
        """Of the drafter's cache, to the same drafter as another pool has placed it."""
        moves = cache_moves(self.program, target.program) if self.program and target.program else {}
        return {
            move._replace(from_stage=self.stage, to_stage=target.stage): sizes
            for move, sizes in moves.items()
        }

    def _with_spare_rows(self, cache: CacheBytes) -> CacheBytes:
        spare = (self.width - 1) * (cache.per_token + cache.per_window_token)
        return replace(cache, per_request=cache.per_request + spare)


def _together(first: CacheBytes, second: CacheBytes) -> CacheBytes:
    return CacheBytes(
        first.per_token + second.per_token,
        first.per_window_token + second.per_window_token,
        max(first.window, second.window),
        first.per_request + second.per_request,
    )
