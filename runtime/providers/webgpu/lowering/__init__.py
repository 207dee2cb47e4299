"""From fused ops to dispatches."""

from collections.abc import Callable, Sequence
from typing import Any

from runtime.graph import collectives, ops
from runtime.graph.attention import Attention, Rope
from runtime.graph.experts import Experts, Route
from runtime.providers.webgpu.fusion import Fused
from runtime.providers.webgpu.lowering import attention, custom, experts, heads, matmul, rowwise
from runtime.providers.webgpu.recorder import Recorder, Resources, Shape

LOWERINGS: dict[type[ops.Op], Callable[..., Any]] = {
    ops.Embed: rowwise.embed,
    ops.Norm: rowwise.norm,
    ops.MeanSquare: rowwise.mean_square,
    ops.Add: rowwise.add,
    ops.Activation: rowwise.activation,
    ops.Select: rowwise.select,
    ops.Sample: rowwise.sample,
    ops.Linear: matmul.linear,
    ops.HeadLinear: matmul.head_linear,
    Rope: heads.rope,
    Attention: attention.attention,
    Route: experts.route,
    Experts: experts.experts,
    collectives.Dispatch: experts.dispatch,
    collectives.Combine: experts.combine,
    collectives.AllReduce: rowwise.all_reduce,
    collectives.AllGather: rowwise.all_gather,
    collectives.Send: rowwise.copy,
    collectives.Receive: rowwise.copy,
}


def lower(program: Sequence[Fused], resources: Resources, shape: Shape) -> Recorder:
    recorder = Recorder(resources, shape)
    for fused in program:
        lower_one(recorder, fused)
    return recorder


def lower_one(recorder: Recorder, fused: Fused) -> None:
    recorder.node = fused.node
    neighbours = {"before": fused.before, "after": fused.after}
    given = {side: neighbour for side, neighbour in neighbours.items() if neighbour}
    op = fused.node.op
    if custom.needs_ours(op):
        LOWERINGS[type(op)](recorder, op, **given)
    if op.kernels:
        custom.user_kernels(recorder, op)
