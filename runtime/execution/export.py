"""A model's graph in the execution format."""

from pathlib import Path

from runtime.execution.expansion import PHASES, SCHEMA
from runtime.execution.files import COMPLETE
from runtime.execution.policies import POLICIES
from runtime.execution.sources import our_digest
from runtime.execution.steps import steps_of
from runtime.graph.attention import Attention
from runtime.graph.graph import Block, Graph
from runtime.graph.ops import Linear
from topologies.documents import Table
from topologies.dtypes import FP8


def export(name: str, graph: Graph, session: Table | None = None) -> Table:
    """Ops that can only be timed have no kernel, so they stay implied."""
    kernels: Table = {}
    narrow = any(op.cache_dtype == FP8 for op, _ in graph.ops(Attention))
    session = session or {
        "compute": {"defaults": {"activationDtype": "f16"}},
        "kvcache": {"kvDtype": "fp8" if narrow else "f16"},
    }

    def listed(block: Block, phase: str) -> list[list[str]]:
        steps = []
        for step in (step for step in steps_of(block).values() if step.templates):
            many_rows = phase == "prefill" and isinstance(step.op, Linear)
            template = step.templates[-1 if many_rows else 0]
            key = Path(template).stem
            kernels[key] = {"kernel": template, "entry": "main", "digest": our_digest(template)}
            steps.append([step.name, key, *filter(None, [step.weights])])
        return steps

    def layers(phase: str) -> list[list[str]] | list[Table]:
        groups: dict[str, Table] = {}
        for block in graph.body:
            steps = listed(block, phase)
            group = groups.setdefault(str(steps), {"layers": [], "steps": steps})
            group["layers"] = sorted([*group["layers"], *block.layers])
        return steps if len(groups) == 1 else list(groups.values())

    execution: Table = {"kernels": kernels, "preLayer": listed(graph.first, "decode")}
    execution |= {phase: layers(phase) for phase in PHASES}
    execution |= {"postLayer": listed(graph.last, "decode")}
    return {
        "schema": SCHEMA,
        "modelId": name,
        "architecture": {"numLayers": graph.depth},
        "session": session,
        "execution": execution | {"policies": dict(POLICIES), COMPLETE: True},
    }
