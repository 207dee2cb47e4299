"""Which weights and caches are stored in which emulated dtype."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from runtime.graph.attention import Attention
from runtime.graph.graph import Block, Graph, rewrite
from runtime.graph.tensors import Role, Split, Value, Weight
from topologies import dtypes
from topologies.dtypes import BF16, FP8, DType
from topologies.errors import SuperchipError


@dataclass(frozen=True)
class Quantisation:
    """The layers' matrices are quantised; routers, norms and biases never are."""

    matrices: DType = BF16
    experts: DType = BF16
    kv: DType = BF16
    excluded: tuple[str, ...] = ()
    """Modules that stay in bf16: a name, a glob, or `re:` and a regular expression."""
    embeddings: DType = BF16
    head: DType = BF16
    """Unless it is tied to the embeddings."""
    layer_table: DType = BF16
    """Of per-layer inputs."""
    layer_table_on_host: bool = False
    activations: DType = BF16
    logits: DType = BF16
    wide_math: bool = False
    """What would be multiplied in 16 bits is multiplied in 32, at half the rate."""

    def overridden(self, weights: str | None, kv: str | None, *, moe: bool) -> "Quantisation":
        """With the user's formats, applied as in published MoE checkpoints: fp8 has block scales,
        nvfp4 leaves attention alone, and the other 4-bit formats narrow only the experts."""
        result = replace(self, kv=dtypes.FORMATS[kv]) if kv else self
        if weights is None or weights == self.experts.name:
            return result
        dtype = dtypes.FP8_BLOCK if moe and weights == "fp8" else dtypes.FORMATS[weights]
        if moe and weights in ("mxfp4", "int4"):
            return replace(result, experts=dtype)
        wide = ("self_attn", "linear_attn") if moe and weights == "nvfp4" else ()
        return replace(result, matrices=dtype, experts=dtype, excluded=wide)

    def dtype(self, weight: Weight, layer: int) -> DType:
        if weight.role not in (Role.MATRIX, Role.EXPERT):
            return weight.dtype
        module = weight.name.format(layer=layer, expert=0).removesuffix(".weight")
        if self._excludes(module):
            return BF16
        return self.experts if weight.role is Role.EXPERT else self.matrices

    def _excludes(self, module: str) -> bool:
        """A name stands for any run of whole parts of the module's path."""
        names, patterns = self._matchers
        if not names and not patterns:
            return False
        parts = module.split(".")
        runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        return not names.isdisjoint(runs) or any(p.match(module) for p in patterns)

    @cached_property
    def _matchers(self) -> tuple[set[str], list[re.Pattern[str]]]:
        names, patterns = set(), []
        for entry in self.excluded:
            # Multimodal checkpoints nest the language model.
            name = entry.replace("language_model.", "")
            if entry.startswith("re:"):
                patterns.append(entry.removeprefix("re:"))
            elif "*" in name:
                patterns += [fnmatch.translate(name), fnmatch.translate(f"{name}.*")]
            else:
                names.add(name)
        try:
            return names, [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise SuperchipError(f"An excluded module is no valid pattern: {error}.") from error


def quantise(graph: Graph, rule: Quantisation) -> Graph:
    """The graph with its emulated dtypes set. Layers that are treated apart get their own block."""
    body = [_retyped(part, rule) for block in graph.body for part in _alike(block, rule)]
    first, last = (
        rewrite(block, Weight, partial(_table, rule)) for block in (graph.first, graph.last)
    )
    return _widened(Graph(first, tuple(body), last), rule)


def _alike(block: Block, rule: Quantisation) -> Iterable[Block]:
    weights = [weight for op in block.ops for weight in op.weights]
    return block.divided(lambda layer: tuple(rule.dtype(w, layer) for w in weights)).values()


def _table(rule: Quantisation, weight: Weight) -> Weight:
    if weight.role is not Role.EMBEDDING:
        return weight
    if "per_layer" in weight.name:
        return replace(weight, dtype=rule.layer_table, offloaded=float(rule.layer_table_on_host))
    return replace(weight, dtype=rule.head if "lm_head" in weight.name else rule.embeddings)


def _widened(graph: Graph, rule: Quantisation) -> Graph:
    def stored(value: Value) -> Value:
        dtype = rule.logits if value.axis.split is Split.VOCABULARY else rule.activations
        return replace(value, dtype=dtype) if value.dtype == BF16 else value

    def multiplied(dtype: DType) -> DType:
        return replace(dtype, math="tf32") if dtype.math == "bf16" else dtype

    if (rule.activations, rule.logits) != (BF16, BF16):
        graph = rewrite(graph, Value, stored)
    return rewrite(graph, DType, multiplied) if rule.wide_math else graph


def _retyped(block: Block, rule: Quantisation) -> Block:
    block = rewrite(block, Weight, lambda w: replace(w, dtype=rule.dtype(w, block.layers[0])))
    return rewrite(block, Attention, lambda op: replace(op, cache_dtype=rule.kv))


def read_quantisation(described: Mapping[str, Any]) -> Quantisation:
    """From a config's `quantization_config`, or the table in ModelOpt's `hf_quant_config.json`."""
    if not described:
        return Quantisation()
    try:
        dtype = _weight_format(described)
        keys = ("exclude_modules", "modules_to_not_convert", "ignored_layers", "ignore")
        excluded = tuple(str(name) for key in keys for name in described.get(key) or ())
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise SuperchipError(
            f"The model's quantisation settings are damaged: {error!r}."
        ) from error
    narrow_kv = described.get("kv_cache_quant_algo") or described.get("kv_cache_scheme")
    return Quantisation(dtype, dtype, FP8 if narrow_kv else BF16, excluded)


def _weight_format(described: Mapping[str, Any]) -> DType:
    method = str(described.get("quant_algo") or described.get("quant_method")).lower()
    if method == "compressed-tensors":
        scheme, *_ = (group["weights"] for group in described["config_groups"].values())
        group_size = scheme.get("group_size") or 128
        if scheme["num_bits"] == 8:
            return dtypes.FP8_BLOCK if scheme.get("block_structure") else FP8
        if scheme["num_bits"] == 4 and scheme["type"] == "float":
            return dtypes.NVFP4 if group_size == 16 else dtypes.MXFP4
        if scheme["num_bits"] == 4:
            return _int4(group_size)
    elif method in ("awq", "gptq", "w4a16_awq") and described.get("bits", 4) == 4:
        return _int4(described.get("group_size", 128))
    elif method in ("fp8", "fbgemm_fp8"):
        return dtypes.FP8_BLOCK if described.get("weight_block_size") else FP8
    elif method in ("nvfp4", "mxfp4"):
        return dtypes.FORMATS[method]
    raise SuperchipError(
        f"The quantisation {method} is not supported. Use the unquantised model's config, and "
        "choose the format with --weights."
    )


def _int4(group_size: int) -> DType:
    return dtypes.int4(group_size if group_size > 0 else 4096)  # -1 means a scale for each row
