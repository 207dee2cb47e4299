"""A graph's `session`: each field takes effect, is refused, or is listed as unused."""

from dataclasses import dataclass
from typing import Any

from runtime.execution.expansion import require
from topologies.documents import Table, dotted
from topologies.dtypes import BF16, F32, FP8, DType

_FLOATS = {"f16": BF16, "bf16": BF16, "f32": F32}
_PLACES = ("auto", "gpu_resident", "gpu_split_tables", "cpu_resident", "range_backed")
_ONLY: dict[str, tuple[object, ...]] = {
    "kvcache.tiering.mode": ("off",),
    "kvcache.quantization.mode": ("none",),
    "kvcache.windowSize": (1024,),
    "speculation.mode": ("none", "self"),
    "skipEmbeddingKVCacheWrites": (False,),
    "useGreedyLmHeadArgmaxFusion": (False,),
}
"""Fields whose other values would change something that is not emulated."""
_UNUSED = (
    *("compute.defaults.accumDtype", "kvcache.tiering", "kvcache.quantization"),
    *("kvcache.forceF32Softcap", "kvcache.gpuPagedFallbackMaxSeqLen", "kvcache.bdpaVocabSize"),
    *("decodeLoop.stopCheckMode", "decodeLoop.ringTokens", "decodeLoop.ringStop"),
    *("decodeLoop.ringStaging", "speculation", "retainQ4KMaterialization", "fusedFfnQ4K"),
    *("lmHeadArgmaxQ4K", "attentionDecodeOnline", "perLayerInputs.rowCache"),
    *("perLayerInputs.prefetch", "perLayerInputs.gpuUpload", "perLayerInputs.hotCache"),
)


@dataclass(frozen=True)
class DecodeLoop:
    steps: int = 1
    """Between the host's waits."""
    overlaps_above_ms: float | None = None
    """The host's time is hidden if it is longer than this."""

    def overhead_ms(self, usual: float) -> float:
        """The host's time in each step, given what it is with a wait after each."""
        hidden = self.overlaps_above_ms is not None and usual > self.overlaps_above_ms
        return 0.0 if hidden else usual / self.steps


class Session:
    """Only what is written counts: Doppler's defaults suit a browser."""

    def __init__(self, written: Table) -> None:
        self.written = written
        self._left = {k: v for k, v in dotted(written).items() if not isinstance(v, dict)}
        self.formats = self._read_formats()
        """By the name of the field in `Quantisation`."""
        self.options = {
            "max_model_len": self._count("kvcache.maxSeqLen"),
            "block_size": self._count("kvcache.pageSize"),
            "max_num_batched_tokens": self._count("prefillTokenChunkSize"),
            # Without pages, requests have nothing to share.
            "no_prefix_caching": self._choice("kvcache.layout", "contiguous", "paged")
            == "contiguous"
            or None,
        }
        """By the name of our option; None where the session is silent."""
        self.decode_loop = self._read_loop()
        self.waits_in_prefill = self._choice("prefillChunkSubmitMode", "sync", "async") == "sync"
        for name, allowed in _ONLY.items():
            self._choice(name, *allowed)
        self.unused = list(dict.fromkeys(map(self._unused, self._left)))

    def _read_formats(self) -> dict[str, Any]:
        def dtype(name: str, known: dict[str, DType] = _FLOATS) -> DType | None:
            return known.get(self._choice(name, *known))

        math = dtype("compute.defaults.mathDtype")
        place = self._choice("perLayerInputs.materialization", *_PLACES)
        formats = {
            "activations": dtype("compute.defaults.activationDtype"),
            "logits": dtype("compute.defaults.outputDtype"),
            "wide_math": math and math is F32,
            "kv": dtype("kvcache.kvDtype", _FLOATS | {"fp8": FP8}),
            "layer_table_on_host": place and place in _PLACES[3:],
        }
        return {name: value for name, value in formats.items() if value is not None}

    def _read_loop(self) -> DecodeLoop:
        batch, interval, most = (
            self._count(f"decodeLoop.{name}")
            for name in ("batchSize", "readbackInterval", "maxBatchDecodeTokens")
        )
        steps = (batch or 1) * (interval or 1)
        if self._choice("decodeLoop.disableCommandBatching", False, True):
            steps = 1
        name = "decodeLoop.submitLatencyThresholdMs"
        threshold = self._left.pop(name, None)
        require(isinstance(threshold, int | float | None), f"session.{name}", "must be a number")
        mode = self._choice("decodeLoop.readbackMode", "sequential", "overlapped", "auto")
        return DecodeLoop(min(steps, most or steps), {"overlapped": 0, "auto": threshold}.get(mode))

    def _choice(self, name: str, *allowed: object) -> Any:
        given = self._left.pop(name, None)
        value = given.strip().lower() if isinstance(given, str) else given
        names = " or ".join(str(choice).lower() for choice in allowed)
        rule = f"is {given!r:.60}, and only {names} is emulated"
        require(value is None or value in allowed, f"session.{name}", rule)
        return value

    def _count(self, name: str) -> int | None:
        value: int | None = self._left.pop(name, None)
        whole = value is None or (type(value) is int and 0 < value <= 10**8)
        require(whole, f"session.{name}", "must be a positive integer")
        return value

    def _unused(self, name: str) -> str:
        """The field, or the block of fields, under which it is listed."""
        known = next((u for u in _UNUSED if name == u or name.startswith(f"{u}.")), None)
        harmless = known or name.startswith("use") or self._left[name] is False
        require(harmless, f"session.{name}", "is not emulated. Remove it")
        return known or name
