"""The fields of a Hugging Face `config.json` that shape the computation, under short names."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

MAX_LAYERS = 1024

Size = Annotated[int, Field(gt=0, le=2**24)]
Count = Annotated[int, Field(ge=0, le=2**24)]
Positive = Annotated[float, Field(gt=0)]
LayerType = Literal["full_attention", "sliding_attention", "linear_attention"]


def _spelt(*names: str, default: Any = ...) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class Fields(BaseModel):
    model_config = ConfigDict(
        frozen=True, populate_by_name=True, allow_inf_nan=False, defer_build=True
    )


class RopeScaling(Fields):
    kind: Literal["default", "linear", "llama3", "yarn"] = _spelt(
        "rope_type", "type", default="default"
    )
    factor: Positive = 1.0
    original_length: Size | None = _spelt("original_max_position_embeddings", default=None)
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


class Traits(Fields):
    """How a decoder departs from Llama's. A family implies them; a Doppler manifest states them."""

    qk_norm: bool = False
    value_norm: bool = False
    output_gate: bool = False
    sandwich_norms: bool = False
    """Each sublayer's result is normalised too."""
    gain_shift: float = 0.0
    interleaved_rope: bool = False
    local_rotary_factor: Annotated[float, Field(gt=0, le=1)] | None = None
    unrotated_layers: tuple[int, ...] = ()
    global_head_size: Size | None = None
    global_kv_heads: Size | None = None
    """If given, the layers without a window also take their keys for values."""
    shared_cache_layers: Count = 0
    """The last layers, which read earlier ones' caches."""
    double_ffn: bool = False
    """In those layers."""
    layer_input_size: Count = 0
    layer_input_vocabulary: Count = 0
    dense_beside_experts: bool = False


class ModelConfig(Fields):
    family: str = _spelt("model_type")
    layers: int = Field(gt=0, le=MAX_LAYERS, validation_alias="num_hidden_layers")
    hidden: Size = _spelt("hidden_size")
    ffn: Count = _spelt("intermediate_size", default=0)
    vocabulary: Size = _spelt("vocab_size")
    max_length: int = Field(gt=0, le=2**30, validation_alias="max_position_embeddings")
    tied: bool = _spelt("tie_word_embeddings", default=False)
    eps: Positive = _spelt("rms_norm_eps", default=1e-6)
    activation: Literal["silu", "swish", "gelu_pytorch_tanh", "gelu_new"] = _spelt(
        "hidden_activation", "hidden_act", default="silu"
    )
    mtp_layers: Count = _spelt(
        "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", default=0
    )
    eos: int | tuple[int, ...] = _spelt("eos_token_id", default=())

    heads: Size = _spelt("num_attention_heads")
    given_kv_heads: Size | None = _spelt("num_key_value_heads", "kv_heads", default=None)
    given_head_size: Size | None = _spelt("head_dim", "head_size", default=None)
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: tuple[LayerType, ...] = ()
    window: Size | None = _spelt("sliding_window", default=None)
    use_sliding_window: bool = False
    max_window_layers: Count = 28
    window_period: Size = _spelt("sliding_window_pattern", "_sliding_window_pattern", default=6)
    query_scalar: Positive | None = _spelt("query_pre_attn_scalar", default=None)

    rope_theta: Annotated[float, Field(gt=1)] = 10_000.0
    rope_scaling: RopeScaling | None = _spelt("rope_parameters", default=None)
    rotary_dim: Size | None = None
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    rope_interleave: bool = True
    local_rope_theta: Annotated[float, Field(gt=1)] | None = _spelt(
        "rope_local_base_freq", default=None
    )
    """This and the next are for the layers with a window."""
    local_rope_scaling: RopeScaling | None = None

    experts: Count = _spelt("num_local_experts", "num_experts", "n_routed_experts", default=0)
    top_k: Count = _spelt("num_experts_per_tok", default=0)
    expert_ffn: Count = _spelt("moe_intermediate_size", default=0)
    shared_experts: Count = _spelt("n_shared_experts", default=0)
    shared_ffn: Count = _spelt("shared_expert_intermediate_size", default=0)
    dense_layers: Count = _spelt("first_k_dense_replace", default=0)
    mlp_only_layers: tuple[int, ...] = ()
    decoder_sparse_step: Size = 1
    norm_topk_prob: bool = False
    routed_scale: Positive = _spelt("routed_scaling_factor", default=1.0)
    expert_groups: Size = _spelt("n_group", default=1)
    top_groups: Size = _spelt("topk_group", default=1)
    swiglu_limit: Positive = 7.0

    q_rank: Size | None = _spelt("q_lora_rank", default=None)
    kv_rank: Count = _spelt("kv_lora_rank", default=0)
    nope_size: Count = _spelt("qk_nope_head_dim", default=0)
    rope_size: Count = _spelt("qk_rope_head_dim", default=0)
    value_size: Count = _spelt("v_head_dim", default=0)

    index_heads: Count = _spelt("index_n_heads", default=0)
    index_size: Count = _spelt("index_head_dim", default=0)
    index_topk: Count = 0

    full_attention_interval: Size = 4
    linear_key_heads: Count = _spelt("linear_num_key_heads", default=0)
    linear_value_heads: Count = _spelt("linear_num_value_heads", default=0)
    linear_key_size: Count = _spelt("linear_key_head_dim", default=0)
    linear_value_size: Count = _spelt("linear_value_head_dim", default=0)
    linear_kernel: Size = _spelt("linear_conv_kernel_dim", default=4)

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0
    logit_cap: Positive | None = _spelt("final_logit_softcapping", default=None)

    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] = False
    traits: Traits = Traits()

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Null means absent, and newer files keep the RoPE base among the scaling fields."""
        fields = {key: value for key, value in given.items() if value is not None}
        by_kind = fields.get("rope_parameters")
        if isinstance(by_kind, dict) and isinstance(by_kind.get("sliding_attention"), dict):
            local = fields["local_rope_scaling"] = by_kind["sliding_attention"]
            fields["rope_local_base_freq"] = local.get("rope_theta")
            fields["rope_parameters"] = by_kind.get("full_attention")
        for name in ("rope_scaling", "rope_parameters"):
            if isinstance(fields.get(name), dict):
                rope = fields[name] = {k: v for k, v in fields[name].items() if v is not None}
                fields |= {k: rope[k] for k in ("rope_theta", "partial_rotary_factor") if k in rope}
        return fields

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} KV heads do not divide {self.heads} query heads")
        if self.layer_types and len(self.layer_types) != self.layers:
            raise ValueError(f"layer_types lists {len(self.layer_types)} of {self.layers} layers")
        if self.experts % self.expert_groups:
            raise ValueError(f"{self.expert_groups} groups do not divide {self.experts} experts")
        eligible = self.experts // self.expert_groups * min(self.top_groups, self.expert_groups)
        if self.experts and not 1 <= self.top_k <= eligible:
            raise ValueError(f"num_experts_per_tok must be 1 to {eligible}, not {self.top_k}")
        return self

    @property
    def kv_heads(self) -> int:
        return self.given_kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.given_head_size or self.hidden // self.heads
