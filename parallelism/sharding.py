"""The sharding pass: from a graph and a plan to the program that is executed, priced and weighed.

No other code divides a model by a plan's degrees.
"""

from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise

from parallelism.plan import Plan
from runtime.graph.collectives import AllGather, AllReduce, Combine, Dispatch, Receive, Send
from runtime.graph.experts import Experts
from runtime.graph.graph import Block, Graph, rewrite
from runtime.graph.ops import Add, MeanSquare, Norm, Op, Sample, SigmoidGate
from runtime.graph.tensors import Axis, Split, Value, whole
from runtime.graph.work import Measure
from topologies.dtypes import F32, FP8, NVFP4


@dataclass(frozen=True)
class Program:
    """What one replica runs. All ranks of a stage run its graph, each on its own slices."""

    plan: Plan
    stages: tuple[Graph, ...]


def shard(graph: Graph, plan: Plan) -> Program:
    """The plan must be legal for the graph."""
    sliced = rewrite(graph, Axis, cache(partial(_split, plan=plan)))
    first, *body, last = (replace(b, ops=_connect(b.ops, plan)) for b in sliced.blocks)

    hidden = next(value for op in first.ops for value in op.outputs if value.name == "hidden")
    wire = replace(hidden, name="wire")
    receive = Block((Receive("receive", (wire,), (hidden,)),))
    send = Block((Send("send", (hidden,), (wire,)),))
    stages = []
    for stage, layers in enumerate(even_spans(graph.depth, plan.pp)):
        own = (Block(b.ops, tuple(layer for layer in b.layers if layer in layers)) for b in body)
        stages.append(
            Graph(
                first if stage == 0 else receive,
                tuple(block for block in own if block.layers),
                last if stage == plan.pp - 1 else send,
            )
        )
    return Program(plan, tuple(stages))


def even_spans(count: int, parts: int) -> tuple[range, ...]:
    """Consecutive ranges whose lengths differ by at most one, the longer ones first."""
    size, longer = divmod(count, parts)
    edges = [part * size + min(part, longer) for part in range(parts + 1)]
    return tuple(range(start, stop) for start, stop in pairwise(edges))


def _split(axis: Axis, plan: Plan) -> Axis:
    expert_tp = plan.stage_gpus // plan.ep
    match axis.split:
        case Split.NEVER:
            return axis
        case Split.KV_HEADS if axis.count < plan.tp:
            parts, holders = axis.count, plan.tp // axis.count
        case Split.EXPERTS:
            parts, holders = plan.ep, expert_tp
        case Split.EXPERT_FFN:
            parts, holders = expert_tp, 1
        case _:
            parts, holders = plan.tp, 1
    spans = even_spans(axis.count, parts)
    return replace(axis, spans=tuple(span for span in spans for _ in range(holders)))


def _connect(ops: tuple[Op, ...], plan: Plan) -> tuple[Op, ...]:
    """Insert the collectives. A partial sum is reduced as late as it can be, so only once."""
    connected: list[Op] = []
    pending: dict[Value, Value] = {}  # a value that is wanted, and its terms on the ranks

    def reduce(value: Value) -> None:
        connected.append(AllReduce(f"{value.name}.all_reduce", (pending.pop(value),), (value,)))

    for op in (part for whole_op in ops for part in _expand(whole_op, plan)):
        linear_in = {Add: op.inputs, SigmoidGate: op.inputs[:1]}.get(type(op), ())
        carried = bool(linear_in) and all(value in pending for value in linear_in)
        if carried:
            op = replace(op, inputs=tuple(pending.pop(value, value) for value in op.inputs))
        for value in op.inputs:
            if value in pending:
                reduce(value)
        # What the experts of several attention groups leave partial, Combine adds up.
        if carried or (op.partial and plan.tp > 1 and op.rows is not Measure.STAGE_TOKENS):
            (output,) = op.outputs
            pending[output] = replace(output, name=f"{output.name}.partial")
            op = replace(op, outputs=(pending[output],))
        connected.append(op)
    for value in list(pending):
        reduce(value)
    return tuple(connected)


def _expand(op: Op, plan: Plan) -> tuple[Op, ...]:
    """The op, with what it needs around it to see beyond its rank."""
    if isinstance(op, Experts) and plan.attention_dp > 1:
        # Tokens travel in the format in which the experts multiply them.
        x, routes = op.inputs
        narrow = {"fp8": FP8, "nvfp4": NVFP4, "mxfp4": FP8}.get(op.matrices[0].dtype.name, x.dtype)
        sent = (replace(x, dtype=narrow), routes)
        inbox, outbox = (
            tuple(replace(v, name=f"{v.name}.routed", rows=Measure.STAGE_TOKENS) for v in values)
            for values in (sent, op.outputs)
        )
        return (
            Dispatch("dispatch", sent, inbox, op.experts, op.top_k),
            replace(op, inputs=inbox, outputs=outbox),
            Combine("combine", outbox, op.outputs, op.experts, op.top_k),
        )
    if isinstance(op, Norm) and op.gain.shards > 1:
        mean = (Value(f"{op.name}.mean", whole(1), dtype=F32),)
        return MeanSquare(mean[0].name, op.inputs, mean), replace(op, inputs=op.inputs + mean)
    if isinstance(op, Sample) and plan.tp > 1:
        (shards,) = op.inputs
        logits = (replace(shards, name="logits", axis=whole(shards.axis.count)),)
        return AllGather("logits.all_gather", op.inputs, logits), replace(op, inputs=logits)
    return (op,)
