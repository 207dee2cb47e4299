"""The terms of one pipeline stage: its ops' own, and what the engine adds around them."""

from dataclasses import replace

from emulator.cost.experts import ExpertsTerm
from emulator.cost.links import STAGE_WIDE, collective_terms
from emulator.cost.model import CostModel
from emulator.cost.offload import OffloadedExpertsTerm, OffloadTerm
from emulator.cost.stall import StallTerm
from emulator.cost.terms import AffineTerm, KernelTerm, Term, Traffic
from parallelism.placement import Placement
from parallelism.plan import Plan
from runtime.graph.collectives import Collective
from runtime.graph.experts import Experts, Route
from runtime.graph.graph import OUTSIDE, Graph
from runtime.graph.ops import Embed, Op, Sample
from runtime.graph.work import Measure, Work
from topologies.cluster import LinkKind
from topologies.units import MS, US

Layers = tuple[int, ...]
CONTEXTS = (Measure.CONTEXT, Measure.WINDOW_CONTEXT)


def stage_terms(
    graph: Graph, cost: CostModel, placement: Placement, stage: int, queries: int = 1
) -> list[Term]:
    """A decoding request has `queries` rows, which share one reading of its cache."""
    terms: list[Term] = []
    for block in graph.blocks:
        for op in block.ops:
            terms += _overheads(op, block.layers, cost, queries, opens=op is block.ops[0])
            if isinstance(op, Collective):
                terms += collective_terms(op, block.layers, cost, placement, stage)
            for work in op.work():
                if queries > 1 and work.per in CONTEXTS:
                    work = replace(work, flops=work.flops * queries)
                price = _host_copy if work.category == "host" else _kernel
                terms += price(op, block.layers, work, cost, placement.plan)
    stall = StallTerm(
        *(graph.first.ops[0], (OUTSIDE,), "overhead", Measure.PREFILL),
        *(cost.tuning.overheads, cost.compute_scale, terms),
    )
    return [stall, *terms]


def _overheads(op: Op, layers: Layers, cost: CostModel, queries: int, *, opens: bool) -> list[Term]:
    engine = cost.tuning.overheads
    if isinstance(op, Embed):
        category, delay, slope = "overhead", engine.step_ms * MS, 0.0
    elif isinstance(op, Sample):
        category, delay, slope = "overhead", 0.0, engine.request_us * US / queries
    elif isinstance(op, Route):
        category, delay, slope = "other", engine.routing_us * US, 0.0
    elif opens and layers != (OUTSIDE,):
        category, delay, slope = "other", engine.layer_us * US, 0.0
    else:
        return []
    line = (delay * cost.compute_scale, slope * cost.compute_scale)
    return [AffineTerm(op, layers, category, op.rows, [line])]


def _host_copy(op: Op, layers: Layers, work: Work, cost: CostModel, plan: Plan) -> list[Term]:
    wire: dict[LinkKind, float] = {"host": work.bytes * plan.tp}
    traffic = Traffic(STAGE_WIDE[work.per], 0, wire, plan.stage_gpus)
    line = (cost.latency("host"), work.bytes / cost.bandwidth("host"))
    return [AffineTerm(op, layers, "host", work.per, [line], link="host", traffic=traffic)]


def _kernel(op: Op, layers: Layers, work: Work, cost: CostModel, plan: Plan) -> list[Term]:
    """The kernel, after the reading of its weights if some are offloaded."""
    offloaded = work.weight_bytes and op.offloaded_bytes
    if isinstance(op, Experts):
        offloaded /= op.experts.most
    if offloaded and cost.cluster.chip.host_link.coherent:
        work = replace(work, weight_bytes=max(work.weight_bytes - offloaded, 1))
    fields = (layers, work.category, work.per, work, cost.kernel(work))
    read = (op, layers, "offload", work.per, cost, offloaded, plan.stage_gpus)
    traffic = Traffic(Measure.STAGE_TOKENS, transfers=plan.stage_gpus)
    terms: list[Term]
    if isinstance(op, Experts) and work.weight_bytes:
        kernel = ExpertsTerm(op, *fields, cost.tuning.overheads.imbalance, launches=work.launches)
        terms = [OffloadedExpertsTerm(*read, kernel, link="host", traffic=traffic), kernel]
    else:
        terms = [OffloadTerm(*read, link="host", traffic=traffic)]
        terms.append(KernelTerm(op, *fields, launches=work.launches))
    return terms if offloaded else terms[1:]
