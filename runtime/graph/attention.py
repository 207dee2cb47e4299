"""Ops that mix tokens, and what they keep between steps."""

from dataclasses import dataclass
from functools import partial

from runtime.graph.ops import Op
from runtime.graph.tensors import Axis, Value, Weight
from runtime.graph.work import Measure, Work
from topologies.dtypes import BF16, F32, FP8, DType


@dataclass(frozen=True)
class Rotation:
    """A rotary position embedding over the first `2 x len(frequencies)` elements of a head."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    interleaved: bool = False
    """Neighbours are paired, not the two halves."""


@dataclass(frozen=True)
class Rope(Op):
    """Rotates the heads of each input by its token's position."""

    rotation: Rotation


@dataclass(frozen=True)
class Stateful(Op):
    """An op that remembers earlier tokens of the sequence."""

    @property
    def kv_heads(self) -> Axis:
        """The axis along which what it remembers is divided among ranks."""
        return self.inputs[1].axis

    @property
    def token_bytes(self) -> float:
        """Cached on one rank for each token."""
        return 0

    @property
    def read_bytes(self) -> float:
        """Read on one rank for each cached token."""
        return self.token_bytes

    @property
    def request_bytes(self) -> float:
        """Kept on one rank for each request, however long."""
        return 0


@dataclass(frozen=True)
class Attention(Stateful):
    """Appends keys and values to the cache, then attends causally, in groups of query heads.

    The inputs are `parts` pieces of the query, as many of the key, and the value. A head is its
    pieces end to end. Latent attention has no value input: it reads the key's first piece.
    """

    scale: float
    parts: int = 1
    window: int | None = None
    sinks: Weight | None = None
    """A logit for each head that takes part in the softmax and brings no value."""
    prefill_head_size: int | None = None
    """Key plus value size of the expanded heads in which engines prefill latent attention."""
    cache_dtype: DType = BF16

    @property
    def queries(self) -> tuple[Value, ...]:
        return self.inputs[: self.parts]

    @property
    def cached(self) -> tuple[Value, ...]:
        """The pieces of a cache entry: the key's, then the value if there is one."""
        return self.inputs[self.parts :]

    @property
    def heads(self) -> Axis:
        return self.inputs[0].axis

    @property
    def kv_heads(self) -> Axis:
        return self.inputs[self.parts].axis

    @property
    def key_size(self) -> int:
        return sum(value.axis.unit for value in self.queries)

    @property
    def value_size(self) -> int:
        return self.outputs[0].axis.unit

    @property
    def entry_size(self) -> int:
        return sum(value.axis.unit for value in self.cached)

    @property
    def token_bytes(self) -> float:
        return self.kv_heads.most * self.entry_size * self.cache_dtype.bytes

    @property
    def reach(self) -> int | None:
        """The most keys that a query reads."""
        return self.window

    def work(self) -> tuple[Work, ...]:
        head_size = self.key_size + self.value_size
        decode_flops = 2 * self.heads.most * head_size
        prefill_flops = 2 * self.heads.most * (self.prefill_head_size or head_size)
        family = "attention" if self.entry_size > self.key_size else "mla"
        flops = (decode_flops, prefill_flops)
        return _scan(self, family, *flops, self.cache_dtype, self.reach is not None)


@dataclass(frozen=True)
class SharedAttention(Attention):
    """Attention to the cache of an earlier layer. It keeps nothing."""

    @property
    def token_bytes(self) -> float:
        return 0

    @property
    def read_bytes(self) -> float:
        return super().token_bytes


@dataclass(frozen=True)
class SparseAttention(Attention):
    """Attention to the `top_k` keys that an indexer chose, which come as a last input."""

    top_k: int = 0

    @property
    def cached(self) -> tuple[Value, ...]:
        return self.inputs[self.parts : -1]

    @property
    def reach(self) -> int | None:
        return self.top_k


@dataclass(frozen=True)
class Indexer(Stateful):
    """Scores every earlier token with small heads: queries, one key, and the heads' weights."""

    @property
    def token_bytes(self) -> float:
        return self.inputs[1].axis.width * FP8.bytes + F32.bytes

    def work(self) -> tuple[Work, ...]:
        flops = 2 * self.inputs[0].axis.width
        # Rotating and quantising the heads, writing the key, and picking the best scores.
        around = Work("other", Measure.TOKENS, bytes=self.row_bytes, launches=6)
        return (*_scan(self, "attention", flops, flops, FP8, windowed=False), around)


@dataclass(frozen=True)
class LinearAttention(Stateful):
    """The gated delta rule after a short convolution: q, k, v, output gate, decay and beta."""

    convolutions: tuple[Weight, ...]

    @property
    def kv_heads(self) -> Axis:
        return self.inputs[2].axis

    @property
    def _state_elements(self) -> int:
        return self.inputs[1].axis.unit * self.inputs[2].axis.width

    @property
    def request_bytes(self) -> float:
        history = sum(weight.bytes for weight in self.convolutions)
        return self._state_elements * F32.bytes + history

    def work(self) -> tuple[Work, ...]:
        # A token decays the state, reads it with the key, updates it and reads it with the query.
        flops = 7 * self._state_elements
        decode_bytes = self.row_bytes + 2 * self.request_bytes
        return (
            Work("attention", Measure.DECODES, flops, decode_bytes, launches=4),
            Work("attention", Measure.PREFILL, flops, 4 * self.row_bytes, launches=8),
        )


def _scan(
    op: Stateful, family: str, decode_flops: int, prefill_flops: int, dtype: DType, windowed: bool
) -> tuple[Work, ...]:
    """The work of an op that reads its cache for each query; the FLOPs are for one cached token."""
    context = Measure.WINDOW_CONTEXT if windowed else Measure.CONTEXT
    pairs = Measure.WINDOW_PAIRS if windowed else Measure.PAIRS
    new, heads, kv_heads = op.row_bytes + op.token_bytes, op.inputs[0].axis.most, op.kv_heads.most
    # With one query for each key, decoding cannot use tensor cores, and engines have other kernels.
    lone = family == "attention" and heads == kv_heads
    decode = partial(Work, "attention", dtype=dtype, family=f"{'mha' if lone else family}_decode")
    prefill = partial(Work, "attention", dtype=dtype, family=f"{family}_prefill")
    return (
        decode(Measure.DECODES, input_bytes=new, tasks=kv_heads),
        prefill(Measure.PREFILL, input_bytes=new, tasks=heads),
        decode(context, decode_flops, op.read_bytes, launches=0, scores=kv_heads),
        prefill(pairs, prefill_flops, launches=0, scores=heads),
        decode(Measure.PREFIX, bytes=0 if windowed else op.read_bytes, launches=0),
    )
