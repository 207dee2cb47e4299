import pytest

import emulator
from parallelism.footprint import weigh, weight_bytes
from parallelism.plan import Plan
from parallelism.sharding import shard
from runtime.graph.tensors import Role
from runtime.models.catalog import find_model
from tests.support import DEEPSEEK, LLAMA_70B, WEIGHTS, tiny_graph


def kv_bytes(model, plan):
    return weigh(shard(find_model(model).graph(), plan), 1, 1)[0].cache.per_token


def test_replicated_kv_heads_do_not_shrink_the_cache():
    assert kv_bytes(LLAMA_70B, Plan(tp=8)) == kv_bytes(LLAMA_70B, Plan(tp=16)) == 40_960


def test_every_rank_keeps_the_whole_latent():
    assert kv_bytes(DEEPSEEK, Plan()) == kv_bytes(DEEPSEEK, Plan(tp=8)) == 70_272


def test_with_attention_dp_a_token_lives_on_one_gpu():
    options = {"chip": "gb200-8gpu", "kv_cache_tokens": 1280, "concurrency": 8, "requests": 8}
    spread, shared = (emulator.simulate(DEEPSEEK, **options, **{d: 8}) for d in ("ep", "tp"))
    assert spread.memory.kv_bytes_per_token == shared.memory.kv_bytes_per_token == 70_272
    columns = spread.requests.columns
    assert columns["ttft_ms"].max() < columns["e2el_ms"].min() / 4  # all at once
    assert shared.metrics.p99_ttft_ms > 6 * shared.metrics.mean_tpot_ms * 255  # one after another


def test_weighed_bytes_are_the_elements_that_each_rank_really_holds():
    (stage,) = shard(tiny_graph(intermediate_size=23), Plan(tp=2)).stages
    for rank in (0, 1):
        held = [(w, WEIGHTS.read(w, 0, rank).size * layers) for w, layers in stage.weights()]
        assert weight_bytes(stage, rank) == 2 * sum(elements for _, elements in held)
        assert sum(elements for w, elements in held if w.role is Role.GAIN) == (2 * 2 + 1) * 20
    assert weight_bytes(stage, 0) > weight_bytes(stage, 1)


def test_both_end_stages_are_charged_for_a_tied_matrix():
    graph, matrix = tiny_graph(tie_word_embeddings=True), 37 * 20 * 2
    stages = shard(graph, Plan(pp=2)).stages
    assert sum(weight_bytes(stage, 0) for stage in stages) == weight_bytes(graph, 0) + matrix


def test_the_parts_add_up_and_the_cache_can_be_set():
    for cache in (None, 41_408):
        memory = emulator.simulate("Qwen/Qwen3-32B", requests=1, kv_cache_tokens=cache).memory
        assert memory.kv_cache_bytes == memory.kv_capacity_tokens * memory.kv_bytes_per_token
        used = memory.weights_bytes + memory.activations_bytes + memory.kv_cache_bytes
        assert used + memory.reserve_bytes == memory.hbm_bytes
        assert memory.activations_bytes > 0
        assert used < 0.9 * memory.hbm_bytes - 3.5 * 2**30
    assert memory.kv_capacity_tokens == 41_408


def test_windows_and_recurrent_state_cost_a_fixed_amount_for_each_request():
    (oss,) = weigh(shard(find_model("openai/gpt-oss-20b").graph(), Plan()), 1, 1)
    assert oss.cache.fixed(100_000) == oss.cache.fixed(128) == 12 * 1024 * 2 * 128
    (qwen,) = weigh(shard(find_model("Qwen/Qwen3.5-397B-A17B").graph(), Plan()), 1, 1)
    assert qwen.cache.fixed(1) == pytest.approx(45 * 64 * 128 * 128 * 4, rel=0.03)
