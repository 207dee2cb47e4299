"""Users' kernels. Each gets plain copies of its operands, in the bindings of docs/kernels.md."""

import struct
from dataclasses import dataclass, field
from typing import Any

from runtime.graph.attention import Attention, Rope
from runtime.graph.ops import Add, Linear, Norm, Op, UserKernel
from runtime.graph.tensors import Value
from runtime.providers.webgpu.dispatches import Dispatch
from runtime.providers.webgpu.layout import Scratch, Tensor
from runtime.providers.webgpu.recorder import Recorder
from runtime.providers.webgpu.shaders import Shader
from runtime.store.allocation import Allocation
from topologies.errors import SuperchipError
from topologies.units import ceil_div

THREADS = 64


@dataclass(frozen=True)
class Operands:
    """What differs between kinds of op: the binding `w`, and the last fields of `Shape`."""

    w: Scratch | Allocation
    scalar: float = 0.0
    kv_heads: int = 0
    pairs: int = 0
    keys: int = 0
    constants: dict[str, Any] = field(default_factory=dict)
    """For the template that writes the shape."""


def needs_ours(op: Op) -> bool:
    """Whether users' kernels leave an output or a phase over. Our attention fills the cache."""
    covered = sum(1 if kernel.phase else 2 for kernel in op.kernels)
    return covered < 2 * len(op.outputs) or isinstance(op, Attention) or not op.kernels


def user_kernels(r: Recorder, op: Op) -> None:
    if not needs_ours(op):
        for values in [(value,) for value in op.outputs] if isinstance(op, Rope) else [op.outputs]:
            copies = [r[value].copies for value in op.inputs]
            r.output(values, max(copies + [weight.shards for weight in op.weights]))
    if r.rows(op.outputs[0]):
        for kernel in op.kernels:
            _run(r, op, kernel)


def _run(r: Recorder, op: Op, kernel: UserKernel) -> None:
    source, result = op.inputs[kernel.output * isinstance(op, Rope)], op.outputs[kernel.output]
    rows, ranks, width = r.rows(result), r[result].copies, result.axis.width
    x = _plain_copy(r, "user_x", source, ranks)
    y = r.temporary("user_y", rows, ranks, width)
    own = _operands(r, op, kernel.output, ranks)

    head_size = op.gain.axes[0].width if isinstance(op, Norm) else source.axis.unit
    sizes = (ranks, x.layout.width, width, x.layout.stride, y.layout.stride, head_size)
    scalar = struct.unpack("I", struct.pack("f", own.scalar))
    words = (*sizes, own.kv_heads, own.pairs, own.keys, *scalar)
    shape = r.scratch("user_shape", 1 + len(words) + rows * (own.keys + 1), 1)
    writes = {"shape": shape} | ({"angles": own.w} if own.pairs else {})
    columns = max(own.keys, 2 * own.pairs, 1)
    r.each("user_shape", 1, columns, {}, writes, words=words, keys=own.keys, **own.constants)

    shader = Shader(
        kernel.file,
        ("shape", "x", "w"),
        ("y",),
        frozenset(),
        (),
        text=kernel.source,
        entry=kernel.entry,
        overrides=kernel.overrides,
    )
    buffers = (shape, x.scratch, own.w, y.scratch)
    r.dispatches.append(Dispatch(shader, buffers, ceil_div(rows * ranks * width, THREADS), r.node))

    bias, scale = None, op.scale if isinstance(op, Linear) else 1.0
    if isinstance(op, Linear) and op.biases:
        bias = r.weights.biases(r.node, (op.biases[kernel.output],), source.axis)
    reads = {"x": y, "bias": bias}
    r.each("user_result", ranks, width, reads, {"y": r[result]}, scale=scale, phase=kernel.phase)


def _plain_copy(r: Recorder, name: str, value: Value, ranks: int) -> Tensor:
    """With a copy for every rank, and no other value's columns beside it."""
    copy = r.temporary(name, r.rows(value), ranks, value.axis.width)
    r.each("sum", ranks, copy.layout.stride // 4, {"x": r[value]}, {"y": copy}, scale=1.0)
    return copy


def _operands(r: Recorder, op: Op, output: int, ranks: int) -> Operands:
    match op:
        case Linear():
            return Operands(r.weights.array(r.node, op.matrices[output]))
        case Norm():
            return Operands(r.weights.array(r.node, op.gain), op.eps)
        case Rope():
            pairs = len(op.rotation.frequencies)
            angles = r.scratch("user_angles", r.shape.rows, 2 * pairs)
            return Operands(angles, pairs=pairs, constants={"at": r.rotation_offset(op.rotation)})
        case Attention():
            return _attention_operands(r, op)
    second = _plain_copy(r, "user_w", op.inputs[1], ranks)
    return Operands(second.scratch, op.scale if isinstance(op, Add) else 0.0)


def _attention_operands(r: Recorder, op: Attention) -> Operands:
    window, *more = r.resources.cache.windows[r.node.layer]
    if more:
        raise SuperchipError(
            f"{op.kernels[0].file} gets a layer's KV cache in one binding, and the cache has "
            "outgrown that. Use fewer tokens, or a larger --vram-budget."
        )
    keys, constants = r.shape.context, {"reach": op.window}
    return Operands(window, op.scale, op.kv_heads.most, keys=keys, constants=constants)
