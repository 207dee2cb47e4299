"""Matrix products: choosing a kernel and its tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from runtime.graph.collectives import AllReduce
from runtime.graph.ops import Activation, Add, HeadLinear, Linear, Norm, Op
from runtime.providers.webgpu.dispatches import Bound, Dispatcher, Reads
from runtime.providers.webgpu.layout import Tensor, padded
from runtime.providers.webgpu.lowering import rowwise
from runtime.providers.webgpu.recorder import Recorder
from runtime.providers.webgpu.weights import Window
from topologies.units import ceil_div, power_of_two

PROCESSORS = 132
"""An H100's, for which the tiles are tuned. WebGPU does not tell a GPU's own number."""
SMALL_WEIGHTS = 2**17
"""A CPU takes longer to compile a large tile, or a second shader for one row, than they would ever
save on a product with so few weights, unless it has very many rows."""


@dataclass(frozen=True)
class Tile:
    """A workgroup multiplies `rows` rows of activations by `weight_rows` rows of weights."""

    template: str
    rows: int
    weight_rows: int
    threads: int = 128
    lanes: int = 1
    """In `matmul_direct`, the threads that share a weight row."""
    depth: int = 0
    """In `matmul_shared`, the inputs that are staged at once."""
    each: tuple[int, int] = (4, 4)
    """In `matmul_shared`, a thread's rows and weight rows."""


def choose_tile(
    r: Dispatcher, rows: int, inputs: int, weight_rows: int, large: bool = True
) -> Tile:
    """For a product that is repeated over `weight_rows` in all, counting every rank's."""
    if r.cpu and rows <= 256 and inputs * weight_rows <= SMALL_WEIGHTS:
        return Tile("matmul_direct", 4, weight_rows=2 * 8, threads=8)
    if r.cpu:
        return Tile("matmul_direct", 4 if rows > 1 else 1, weight_rows=8 * 8, threads=8)
    # A few rows may as well read small weights again from the L2 cache, with no new shader.
    if rows > 16 or (rows > 4 and inputs * weight_rows > 2**22):
        return _shared_tile(rows, inputs, weight_rows, large)
    # Each lane gets a few 16-byte loads of a row; fewer where the rows alone leave the GPU idle.
    loads = padded(inputs) // 8
    per_thread = 4 if weight_rows >= 4096 and (rows > 1 or loads < 256) else 2
    per_lane = 4 if weight_rows * loads >= 2**20 else min(rows, 2)
    # Adding up the lanes costs more with each row.
    most_lanes = 32 if rows > 1 and weight_rows > 4096 else 128
    lanes = min(max(power_of_two(ceil_div(loads, per_lane)), 8), most_lanes)
    return Tile("matmul_direct", min(rows, 4), 128 // lanes * per_thread, lanes=lanes)


def _shared_tile(rows: int, inputs: int, weight_rows: int, large: bool) -> Tile:
    """The largest that fills the GPU. Smaller ones divide the inputs among teams of threads."""
    shared, outputs = partial(Tile, "matmul_shared"), rows * weight_rows
    if rows <= 16:
        return shared(8, 32, depth=128) if rows <= 8 else shared(16, 32, 256, depth=128)
    if large and rows >= 64 and outputs >= 64 * 128 * PROCESSORS:
        return shared(64, 128, depth=16, each=(8, 8))
    if inputs < 512 or outputs >= 32 * 64 * 4 * PROCESSORS:
        return shared(32, 64, depth=32)
    threads = 128 if outputs >= 32 * 32 * 4 * PROCESSORS else 256
    return shared(32, 32, threads, depth=64, each=(8, 4))


def multiply(
    r: Dispatcher,
    tile: Tile,
    jobs: int,
    windows: Sequence[tuple[Window, Bound]],
    x: Tensor,
    x_rows: int,
    reads: Reads,
    y: Tensor,
    summed: int = 1,
    **constants: Any,
) -> None:
    """A job is a tile's worth of rows for one matrix, on one rank or on `summed` in turn."""
    if r.cpu and jobs:
        x = Tensor(r.mirror(x, x_rows * x.scratch.row_words), x.layout)
    for window, weights in windows:
        tiles = ceil_div(window.rows * window.halves, tile.weight_rows)
        r.dispatch(
            tile.template,
            jobs * tiles,
            {"w": weights, "x": x, **reads},
            {"y": y},
            iterations=summed * window.inputs // 8 + tile.rows * tile.weight_rows,
            summed=summed,
            tile=tile,
            tiles=tiles,
            window=window,
            **constants,
        )


def linear(r: Recorder, op: Linear, before: Sequence[Norm] = (), after: Sequence[Op] = ()) -> None:
    """With an all-reduce after it, a workgroup goes through every rank's inputs and weights in
    turn, and the ranks' terms are added in registers."""
    rows, inputs = r.rows(op.outputs[0]), op.inputs[0].axis
    gated = any(isinstance(later, Activation) for later in after)
    summed = inputs.shards if any(isinstance(later, AllReduce) for later in after) else 1
    windows = r.weights.matrices(r.node, op.matrices, gated=gated)
    shards = windows[0][0].copies // summed
    weight_rows = shards * sum(value.axis.width for value in op.outputs)
    tile = choose_tile(r, max(rows, 1), summed * padded(inputs.width), weight_rows)

    reads: Reads = {}
    constants: dict[str, Any] = {"scale": op.scale}
    if before and (r.cpu or tile.template == "matmul_shared"):
        rowwise.norm(r, before[0])  # Cheaper than normalising again in every tile.
        before = ()
    for norm in before:
        reads["gain"], constants["eps"] = r.weights.array(r.node, norm.gain), norm.eps
    x = r[(before[0] if before else op).inputs[0]]
    copies = max(x.copies // summed, shards)
    if op.biases:
        reads["bias"] = r.weights.biases(r.node, op.biases, inputs)
    for later in after:
        if isinstance(later, Activation):
            constants["gating"] = later.gating
        elif isinstance(later, Add):
            base = reads["base"] = r[later.inputs[0]]
            constants["base_scale"], copies = later.scale, max(copies, base.copies)
    y = r.output([op, *after][-1].outputs, copies)
    jobs = ceil_div(rows, tile.rows) * copies
    multiply(r, tile, jobs, windows, x, rows, reads, y, summed, **constants)


def head_linear(r: Recorder, op: HeadLinear) -> None:
    (matrix,), x = op.matrices, r[op.inputs[0]]
    y = r.output(op.outputs, max(x.copies, matrix.shards))
    inputs = op.inputs[0].axis.unit
    r.each(
        "head_linear",
        y.copies,
        y.layout.width,
        {"x": x, "w": r.weights.array(r.node, matrix)},
        {"y": y},
        iterations=inputs,
        inputs=inputs,
        outputs=op.outputs[0].axis.unit,
        transposed=op.transposed,
        matrix=(matrix.shards, matrix.axes[0].width, padded(matrix.axes[1].width)),
    )
