"""Executing a program on a provider."""

from collections.abc import Sequence

import numpy as np

from parallelism.sharding import Program
from runtime.providers.base import Kernel, Node, Progress, Subgraph
from runtime.providers.contract import Provider
from runtime.weights.source import WeightSource


def compile_program(
    program: Program,
    provider: Provider,
    weights: WeightSource,
    page_size: int,
    progress: Progress = lambda *_: None,
) -> Kernel:
    """One kernel for all stages and all replicas.

    The host runs the stages back to back, and the replicas share weights and a pool of pages.
    When each really works, and what it holds, is for the clock and the footprint to say.
    """
    nodes = tuple(
        Node(op, layer, stage)
        for stage, graph in enumerate(program.stages)
        for layer, block in graph.unrolled()
        for op in block.ops
    )
    plan = program.plan
    return provider.compile(
        Subgraph(nodes, plan.attention_dp, plan.tp, page_size), weights, progress
    )


def move_cache(
    source: Kernel, source_pages: Sequence[int], target: Kernel, target_pages: Sequence[int]
) -> None:
    """Copy a sequence's keys and values between two shardings of one model."""
    source_ops = source.subgraph.caches()
    for layer, op in target.subgraph.caches().items():
        shards = source.read_cache(layer, source_pages)
        joined = np.empty((len(shards), op.kv_heads.count, op.entry_size), np.float32)
        for rank in range(source.subgraph.tp):
            joined[:, source_ops[layer].kv_heads.span(rank)] = shards[:, rank]
        spans = [op.kv_heads.span(rank) for rank in range(target.subgraph.tp)]
        target.write_cache(layer, target_pages, joined[:, np.array(spans)])
