"""Ops that read and write rows once, and the collectives of an attention group."""

from collections.abc import Sequence

from runtime.graph.collectives import AllGather, AllReduce, Collective
from runtime.graph.ops import Activation, Add, Embed, MeanSquare, Norm, Sample, Select
from runtime.providers.webgpu.dispatches import Reads
from runtime.providers.webgpu.layout import padded
from runtime.providers.webgpu.recorder import RESULTS, Recorder
from topologies.units import ceil_div


def embed(r: Recorder, op: Embed) -> None:
    y = r.output(op.outputs, op.table.shards)
    spans = r.weights.spans(r.node, op.table.axes[0])
    for window, table in r.weights.matrices(r.node, (op.table,)):
        reads = {"w": table, "spans": spans}
        r.each(
            "embed", y.copies, y.layout.stride // 8, reads, {"y": y}, window=window, scale=op.scale
        )


def norm(r: Recorder, op: Norm) -> None:
    x, *mean = (r[value] for value in op.inputs)
    y = r.output(op.outputs, max(x.copies, op.gain.shards))
    size = op.gain.axes[0].width
    reads: Reads = {
        "x": x,
        "gain": r.weights.array(r.node, op.gain),
        "mean": mean[0] if mean else None,
    }
    runs = x.layout.width // size
    team = _team(r, size, r.rows(op.outputs[0]) * y.copies * runs, sweeps=2)
    gains = (op.gain.shards, padded(size))
    r.dispatch("norm", reads=reads, writes={"y": y}, runs=runs, eps=op.eps, gains=gains, **team)


def mean_square(r: Recorder, op: MeanSquare) -> None:
    axis, x = op.inputs[0].axis, r[op.inputs[0]]
    y = r.output(op.outputs, x.copies)
    team = _team(r, axis.width, r.shape.rows * y.copies, sweeps=1)
    r.dispatch("norm", reads={"x": x}, writes={"y": y}, runs=1, shards=axis.shards, **team)


def _team(r: Recorder, size: int, teams: int, sweeps: int) -> dict[str, int]:
    """Sizes for a kernel in which a team of lanes sums over a run of elements."""
    lanes = 1 if r.cpu else 32 if size <= 256 else 256
    threads = 8 if r.cpu else lanes
    return {
        "workgroups": ceil_div(teams * lanes, threads),
        "iterations": sweeps * ceil_div(size, lanes),
        "size": size,
        "lanes": lanes,
        "threads": threads,
    }


def add(r: Recorder, op: Add) -> None:
    base, x = (r[value] for value in op.inputs)
    y = r.output(op.outputs, max(base.copies, x.copies))
    r.each("sum", y.copies, y.layout.stride // 4, {"x": x, "base": base}, {"y": y}, scale=op.scale)


def all_reduce(r: Recorder, op: AllReduce, after: Sequence[Add] = ()) -> None:
    base, scale = (r[after[0].inputs[0]], after[0].scale) if after else (None, 1.0)
    y = r.output([op, *after][-1].outputs, base.copies if base else 1)
    reads, tp = {"x": r[op.inputs[0]], "base": base}, r.resources.subgraph.tp
    r.each("sum", y.copies, y.layout.stride // 4, reads, {"y": y}, scale=scale, ranks=tp)


def copy(r: Recorder, op: Collective) -> None:
    x = r[op.inputs[0]]
    y = r.output(op.outputs, x.copies)
    r.each("sum", y.copies, y.layout.stride // 4, {"x": x}, {"y": y}, scale=1.0)


def all_gather(r: Recorder, op: AllGather) -> None:
    axis = op.inputs[0].axis
    reads: Reads = {"x": r[op.inputs[0]], "spans": r.weights.spans(r.node, axis)}
    r.each("all_gather", axis.shards, axis.width, reads, {"y": r.output(op.outputs, 1)})


def activation(r: Recorder, op: Activation) -> None:
    gate, up = (r[value] for value in op.inputs)
    y = r.output(op.outputs, gate.copies)
    reads = {"gate": gate, "up": up}
    r.each("activation", y.copies, y.layout.width, reads, {"y": y}, gating=op.gating)


def select(r: Recorder, op: Select) -> None:
    x = r[op.inputs[0]]
    y = r.output(op.outputs, x.copies)
    r.each("select", y.copies, y.layout.width, {"x": x}, {"y": y})


def sample(r: Recorder, op: Sample) -> None:
    x = r[op.inputs[0]]
    threads = 64 if r.cpu else min(1024, r.resources.target.threads)
    iterations = ceil_div(x.layout.width, 4 * threads)
    writes = {"results": RESULTS}
    r.dispatch("argmax", r.shape.outputs, {"x": x}, writes, iterations=iterations, threads=threads)
