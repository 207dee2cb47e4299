"""Weighing a program: the emulated bytes on each GPU, from shapes and dtypes alone."""

from dataclasses import dataclass

from parallelism.sharding import Program
from runtime.graph.attention import Attention, Stateful
from runtime.graph.collectives import Dispatch
from runtime.graph.experts import Experts, hit_chances
from runtime.graph.graph import Block, Graph
from runtime.graph.ops import Op
from runtime.graph.tensors import Value
from runtime.graph.work import Measure
from topologies.units import MIB

# What the CUDA runtime and NCCL keep for themselves, as NVIDIA's aiconfigurator budgets them.
RUNTIME_BYTES = 3584 * MIB
NCCL_BYTES = 392 * MIB


@dataclass(frozen=True)
class CacheBytes:
    """What one rank keeps for a request."""

    per_token: float
    per_window_token: float
    """In the layers that keep only the last `window` tokens."""
    window: int
    per_request: float

    def fixed(self, length: int) -> float:
        """The part that does not grow with each token, for a request that gets this long."""
        return self.per_request + self.per_window_token * min(length, self.window)

    def total(self, length: int) -> float:
        return self.per_token * length + self.fixed(length)


@dataclass(frozen=True)
class Footprint:
    """The fullest rank of a stage."""

    weights: int
    """In HBM."""
    offloaded: int
    activations: int
    reserve: int
    cache: CacheBytes

    @property
    def occupied(self) -> int:
        return self.weights + self.activations + self.reserve


def weigh(
    program: Program, max_tokens: int, max_outputs: int, *, coherent: bool = True
) -> list[Footprint]:
    """Each stage's footprint, with room for a step of that size in each attention group.

    Without a coherent link, an op's offloaded weights need room in HBM while it runs.
    """
    reserve = RUNTIME_BYTES + (NCCL_BYTES if program.plan.replica_gpus > 1 else 0)
    footprints = []
    for stage, cache in zip(program.stages, cache_bytes(program.stages), strict=True):
        offloaded = round(sum(op.offloaded_bytes * layers for op, layers in stage.ops(Op)))
        staging = 0 if coherent else round(max(op.offloaded_bytes for op, _ in stage.ops(Op)))
        peak = max(_peak(block, program, max_tokens, max_outputs) for block in stage.blocks)
        # Rank 0 takes the longer part of every uneven split.
        in_hbm = weight_bytes(stage, 0) - offloaded
        footprints.append(Footprint(in_hbm, offloaded, peak + staging, reserve, cache))
    return footprints


def weight_bytes(stage: Graph, rank: int) -> int:
    return round(sum(w.bytes_on(rank) * layers for w, layers in stage.weights()))


def cache_bytes(stages: tuple[Graph, ...]) -> list[CacheBytes]:
    """A model with a window in every layer is paged, and charged, as if it had none."""

    def window(op: Stateful) -> int:
        return (op.window or 0) if isinstance(op, Attention) else 0

    hybrid = any(op.token_bytes and not window(op) for s in stages for op, _ in s.ops(Stateful))
    result = []
    for stage in stages:
        ops = list(stage.ops(Stateful))
        windowed = sum(op.token_bytes * layers for op, layers in ops if hybrid and window(op))
        result.append(
            CacheBytes(
                per_token=sum(op.token_bytes * layers for op, layers in ops) - windowed,
                per_window_token=windowed,
                window=max(window(op) for op, _ in ops),
                per_request=sum(op.request_bytes * layers for op, layers in ops),
            )
        )
    return result


def _peak(block: Block, program: Program, tokens: int, outputs: int) -> int:
    """The most bytes of activations that are alive at once."""
    plan = program.plan
    rows = {Measure.TOKENS: float(tokens), Measure.OUTPUTS: float(outputs)}
    last_use = {value.name: i for i, op in enumerate(block.ops) for value in op.inputs}
    alive: set[Value] = set(block.ops[0].inputs)
    peak = 0.0
    for i, op in enumerate(block.ops):
        scratch = 0.0
        if isinstance(op, Dispatch):
            rows[Measure.STAGE_TOKENS] = tokens * sum(hit_chances(op.experts, op.top_k)) / plan.tp
        if isinstance(op, Experts):
            scratch = tokens * plan.attention_dp * op.top_k / plan.ep * op.work()[0].bytes / 2
        alive.update(op.outputs)
        peak = max(peak, scratch + sum(value.row_bytes * rows[value.rows] for value in alive))
        alive = {value for value in alive if last_use.get(value.name, i) > i}
    return round(peak)
