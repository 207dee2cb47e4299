"""From a Doppler manifest's architecture and flags to a model's config."""

from typing import Any, NamedTuple

from runtime.models.config import MAX_LAYERS, ModelConfig
from runtime.models.quantisation import Quantisation
from topologies import dtypes
from topologies.documents import dotted, naming, validating
from topologies.errors import SuperchipError

_REQUIRED = {
    "layers": "numLayers",
    "hidden": "hiddenSize",
    "heads": "numAttentionHeads",
    "vocabulary": "vocabSize",
    "max_length": "maxSeqLen",
}
_SIZES = {
    "ffn": "intermediateSize",
    "kv_heads": "numKeyValueHeads",
    "head_size": "headDim",
    "linear_key_heads": "linearNumKeyHeads",
    "linear_value_heads": "linearNumValueHeads",
    "linear_key_size": "linearKeyHeadDim",
    "linear_value_size": "linearValueHeadDim",
    "linear_kernel": "linearConvKernelDim",
    "traits.global_head_size": "globalHeadDim",
    "traits.global_kv_heads": "numGlobalKeyValueHeads",
    "traits.shared_cache_layers": "numKvSharedLayers",
    "traits.layer_input_size": "hiddenSizePerLayerInput",
    "traits.layer_input_vocabulary": "vocabSizePerLayerInput",
}
_SOURCES = {ours: f"architecture.{theirs}" for ours, theirs in (_REQUIRED | _SIZES).items()} | {
    "eos": "eos_token_id",
    "experts": "moeConfig.numExperts",
    "top_k": "moeConfig.numExpertsPerToken",
    "expert_ffn": "moeConfig.expertIntermediateSize",
    "query_scalar": "attention.queryPreAttnScalar",
    "window": "attention.slidingWindow",
    "attention_bias": "attention.attentionBias",
    "traits.qk_norm": "attention.queryKeyNorm",
    "traits.value_norm": "attention.valueNorm",
    "traits.output_gate": "attention.attentionOutputGate",
    "eps": "normalization.rmsNormEps",
    "traits.gain_shift": "normalization.rmsNormWeightOffset",
    "traits.double_ffn": "ffn.useDoubleWideMlp",
    "rope_theta": "rope.ropeTheta",
    "local_rope_theta": "rope.ropeLocalTheta",
    "partial_rotary_factor": "rope.partialRotaryFactor",
    "traits.local_rotary_factor": "rope.ropeLocalPartialRotaryFactor",
    "traits.interleaved_rope": "rope.ropeInterleaved",
    "traits.unrotated_layers": "rope.disabledLayers",
    "tied": "output.tieWordEmbeddings",
    "logit_cap": "output.finalLogitSoftcapping",
    "embedding_multiplier": "output.embeddingScale",
    "residual_multiplier": "layerPattern.residualBranchScale",
}
"""The config's fields that are one of the manifest's, which may be absent, null or 0."""
_TIMED_ONLY = (
    *("architecture.numKvSharedLayers", "architecture.hiddenSizePerLayerInput"),
    *("moeConfig.numExperts", "attention.valueNorm", "attention.attentionOutputGate"),
    "output.finalLogitSoftcapping",
)
_FLAGS = ("attention", "normalization", "ffn", "rope", "output", "layerPattern")
_PLAIN = (False, 1, "rmsnorm", "head", "sigmoid")
"""Values with which a flag that we do not know asks for nothing."""
_ACTIVATIONS = {"silu": "silu", "swiglu": "silu", "gelu": "gelu_new", "geglu": "gelu_new"}
_FORMATS = {"f16": dtypes.BF16, "bf16": dtypes.BF16, "q4k": dtypes.Q4K, "mxfp4": dtypes.MXFP4}
_FORMATS |= {"w4a16": dtypes.int4(32), "q4_0": dtypes.int4(32), "int4_per_row": dtypes.int4(8192)}


class Manifest(NamedTuple):
    config: ModelConfig
    quantisation: Quantisation
    timed_only: tuple[str, ...]
    """Features that are timed, but have no kernels."""
    ignored: tuple[str, ...]
    """Features that are neither timed nor executed."""


def is_manifest(document: dict[str, Any]) -> bool:
    return "model_type" not in document and ("modelType" in document or "inference" in document)


def read_manifest(name: str, document: dict[str, Any]) -> Manifest:
    with naming(name):
        reader = _Reader(document)
        try:
            fields, quantisation = reader.config(), reader.quantisation()
        except (TypeError, ValueError, ArithmeticError) as error:
            raise SuperchipError(f"A flag has the wrong type: {error}.") from error
    if quantisation.head != quantisation.embeddings:
        fields["tied"] = False
    with validating(name, lambda field: _SOURCES.get(field, field)):
        config = ModelConfig.model_validate(fields)
    timed_only = [field for field in _TIMED_ONLY if reader.all.get(field)]
    timed_only += {"linear_attention"} & set(config.layer_types)
    return Manifest(config, quantisation, tuple(timed_only), reader.ignored())


class _Reader:
    """Takes fields by their dotted names, so that the flags that are left over can be named."""

    def __init__(self, document: dict[str, Any]) -> None:
        names = ("modelType", "architecture", "moeConfig", "quantizationInfo", "eos_token_id")
        inference = document.get("inference")
        flags = inference if isinstance(inference, dict) else {}
        self.all = dotted({n: document.get(n) for n in names} | {n: flags.get(n) for n in _FLAGS})
        self._left = {
            name: value
            for name, value in self.all.items()
            if name.startswith(_FLAGS) and not isinstance(value, dict)
        }
        self._diffuses = bool(flags.get("diffusionGemma"))

    def config(self) -> dict[str, Any]:
        kind = self._take("modelType")
        for size in (f"architecture.{name}" for name in _REQUIRED.values()):
            if not self.all.get(size):
                raise SuperchipError(f"This model (modelType {kind}) has no {size}.")
        if kind == "embedding":
            raise SuperchipError(
                "modelType is embedding, and only models with an lm_head are served."
            )
        self._choice("attention.causal", {True: None}, True)
        self._choice("ffn.gatedActivation", {True: None}, True)

        fields: dict[str, Any] = {"family": "doppler", "traits": {}}
        for ours, theirs in _SOURCES.items():
            if value := self._take(theirs):
                *block, field = ours.split(".")
                (fields["traits"] if block else fields)[field] = value
        fields["activation"] = self._choice("ffn.activation", _ACTIVATIONS, "silu")
        fields["layer_types"] = self._layer_types(fields["layers"])
        fields["rope_scaling"] = self._scaling("rope", "yarn")
        fields["local_rope_scaling"] = self._scaling("ropeLocal", "ropeLocalYarn")
        if self._take("output.scaleEmbeddings"):
            fields.setdefault("embedding_multiplier", fields["hidden"] ** 0.5)
        scales = [self._take(f"output.logit{side}Scale") or 1 for side in ("Input", "Output")]
        fields["logits_scaling"] = 1 / scales[0] / scales[1]

        modes = {"auto": False, "dense": False, "moe": False, "dense_plus_moe": True}
        fields["traits"]["dense_beside_experts"] = self._choice("ffn.branchMode", modes, "auto")
        sandwich = [f"normalization.{side}FeedforwardNorm" for side in ("pre", "post")]
        if all(map(self.all.get, sandwich)):
            fields["traits"]["sandwich_norms"] = all([*map(self._take, sandwich)])
        # For text, multimodal RoPE is plain RoPE; and every layer has a second norm.
        for same in (
            "rope.mropeInterleaved",
            "rope.mropeSection",
            "normalization.postAttentionNorm",
        ):
            self._take(same)
        if self.all.get("output.embeddingVocabSize") == fields["vocabulary"]:
            self._take("output.embeddingVocabSize")
        return fields

    def quantisation(self) -> Quantisation:
        def stored(name: str, otherwise: str) -> dtypes.DType:
            dtype: dtypes.DType = self._choice(f"quantizationInfo.{name}", _FORMATS, otherwise)
            return dtype

        weights, table = (self._take(f"quantizationInfo.{n}") for n in ("weights", "embeddings"))
        if not weights:
            raise SuperchipError("The manifest has no quantizationInfo.weights.")
        table = table or weights
        return Quantisation(
            stored("weights", weights),
            stored("experts", weights),
            excluded=("in_proj_a", "in_proj_b"),
            embeddings=stored("embeddings", table),
            head=stored("lmHead", table),
            layer_table=stored("perLayerEmbeddings", table),
        )

    def ignored(self) -> tuple[str, ...]:
        asked = [name for name, value in self._left.items() if not _is_plain(value)]
        diffusion = ["diffusionGemma (it is timed token by token)"] if self._diffuses else []
        return (*diffusion, *asked)

    def _take(self, name: str) -> Any:
        self._left.pop(name, None)
        return self.all.get(name)

    def _choice(self, name: str, known: dict[Any, Any], otherwise: object = None) -> Any:
        given = self._take(name)
        value = otherwise if given is None else given
        value = value.lower() if isinstance(value, str) else value
        if not isinstance(value, str | bool) or value not in known:
            names = ", ".join(map(str, known)).lower()
            raise SuperchipError(
                f"{name} is {given!r:.60}, which is not supported. Known: {names}."
            )
        return known[value]

    def _layer_types(self, count: int) -> list[str]:
        kinds = {"uniform": "uniform", "every_n": "n", "alternating": "two", "custom": "custom"}
        kind = self._choice("layerPattern.type", kinds, "uniform")
        listed, period, offset, _ = (
            self._take(f"layerPattern.{name}")
            for name in ("layerTypes", "period", "offset", "globalPattern")
        )
        if kind == "custom":
            known = ("full_attention", "sliding_attention", "linear_attention")
            for other in (layer for layer in listed or [None] if layer not in known):
                raise SuperchipError(
                    f"layerPattern.layerTypes has {other!r:.60} layers, which are not supported. "
                    f"Known: {', '.join(known)}."
                )
            return list(listed)
        if kind == "two":
            period, offset = 2, self._choice("layerPattern.globalPattern", {"even": 0, "odd": 1})
        elif kind == "n" and not period:
            raise SuperchipError("layerPattern is every_n, and has no period.")
        if kind == "uniform" or count > MAX_LAYERS:
            return []
        full = ((layer - (offset or 0)) % period == 0 for layer in range(count))
        return ["full_attention" if is_full else "sliding_attention" for is_full in full]

    def _scaling(self, rope: str, yarn: str) -> dict[str, Any] | None:
        kind = self.all.get(f"rope.{rope}ScalingType") or "linear"
        if kind not in ("linear", "yarn"):
            return None
        self._take(f"rope.{rope}ScalingType")
        names = {"factor": f"{rope}ScalingFactor", "original_length": f"{yarn}OriginalMaxPos"}
        names |= {"beta_fast": f"{yarn}BetaFast", "beta_slow": f"{yarn}BetaSlow"}
        given = {ours: self._take(f"rope.{theirs}") for ours, theirs in names.items()}
        return {"kind": kind} | {name: value for name, value in given.items() if value}


def _is_plain(value: object) -> bool:
    return value is not True and value in _PLAIN
