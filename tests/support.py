import json
from pathlib import Path

import numpy as np

import emulator
from parallelism.execution import compile_program
from parallelism.plan import Plan
from parallelism.sharding import shard
from runtime.models.catalog import Model
from runtime.models.config import ModelConfig
from runtime.models.quantisation import Quantisation
from runtime.providers.base import Chunk
from runtime.providers.choice import open_provider
from runtime.weights.seeded import SeededWeights

FIXTURES = Path(__file__).parent / "fixtures"
LLAMA_70B = "meta-llama/Llama-3.1-70B"
DEEPSEEK = "deepseek-ai/DeepSeek-R1"
RACK = {"chip": "gb200-nvl72"}

TINY = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 20,
    "intermediate_size": 22,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "vocab_size": 37,
    "max_position_embeddings": 100_000,
}
MOE = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
MLA = MOE | {"model_type": "deepseek_v3", "moe_intermediate_size": 7, "n_shared_experts": 1}
MLA |= {"first_k_dense_replace": 1, "q_lora_rank": 9, "kv_lora_rank": 10, "v_head_dim": 7}
MLA |= {"qk_nope_head_dim": 5, "qk_rope_head_dim": 6}
WINDOWED = MOE | {"model_type": "gpt_oss", "sliding_window": 5, "attention_bias": True}

WEIGHTS = SeededWeights(0)


def tiny_graph(**fields):
    return Model("tiny", ModelConfig.model_validate(TINY | fields), Quantisation()).graph()


def compiled(program, provider="numpy", weights=WEIGHTS, page_size=4):
    provider = open_provider(provider) if isinstance(provider, str) else provider
    return compile_program(program, provider, weights, page_size)


def logits(program, provider="numpy", lengths=(7, 2, 5), weights=WEIGHTS, vocabulary=10):
    """Of prompts of unequal length, dealt out to the attention groups, and then one decode step."""
    kernel = compiled(program, provider, weights)
    rng, groups = np.random.default_rng(0), program.plan.attention_dp
    prompts = [rng.integers(vocabulary, size=length + 1).tolist() for length in lengths]
    pages = [range(i, len(lengths) * (n // 4 + 1), len(lengths)) for i, n in enumerate(lengths)]
    prefill = [Chunk(p[:-1], 0, list(pages[i]), i % groups) for i, p in enumerate(prompts)]
    decode = [Chunk(p[-1:], len(p) - 1, list(pages[i]), i % groups) for i, p in enumerate(prompts)]
    outputs = [kernel.execute(step, logits=True) for step in (prefill, decode)]
    for step in outputs:
        assert step.tokens.tolist() == step.logits.argmax(axis=1).tolist()
    return np.concatenate([step.logits for step in outputs])


def unsharded_logits(graph, **options):
    return logits(shard(graph, Plan()), **options)


def same(actual, expected):
    """Equal to within a ten-thousandth of the values' scale."""
    return actual.shape == expected.shape and np.allclose(
        actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max()
    )


def run(model, **options):
    return emulator.run(model, **{"provider": "numpy", "random_weights": True} | RACK | options)


def tokens_of(result):
    return [output.token_ids for output in result.outputs]


def write_trace(path, rows):
    """Rows of milliseconds, tokens in, tokens out and, optionally, prefix ids."""
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    path.write_text("".join(json.dumps(dict(zip(names, row, strict=False))) + "\n" for row in rows))
    return path
