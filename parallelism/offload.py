"""Putting some of each GPU's weights into its host's memory."""

from dataclasses import replace

from parallelism.sharding import Program
from runtime.graph.graph import Graph, rewrite
from runtime.graph.tensors import Role, Weight

ORDER = (Role.EXPERT, Role.MATRIX)
"""Routed experts go first, since a step reads only some of them. As in engines, embeddings stay."""


def offload(program: Program, size: float) -> Program:
    """That many bytes on each GPU, or all that can go, taken evenly from every layer."""
    if not size:
        return program
    return replace(program, stages=tuple(_offload(stage, size) for stage in program.stages))


def _offload(stage: Graph, size: float) -> Graph:
    shares = {}
    for role in ORDER:
        held = sum(w.bytes * layers for w, layers in stage.weights() if w.role is role)
        shares[role] = min(size / held, 1.0) if held else 0.0
        size = max(size - held, 0)
    return rewrite(stage, Weight, lambda w: replace(w, offloaded=shares.get(w.role, w.offloaded)))
