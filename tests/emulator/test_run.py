import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emulator
from emulator.values.sampling import Sampler
from runtime.providers.base import Outputs
from runtime.weights.seeded import SeededWeights
from tests.support import DEEPSEEK, FIXTURES, LLAMA_70B, MLA, MOE, RACK, WINDOWED, run, tokens_of
from topologies.errors import SuperchipError

LOAD = {"isl": 12, "osl": 9, "min_length_ratio": 0.3, "requests": 6}


def test_modes_change_the_time_and_never_the_tokens(tiny):
    model, load = tiny(**MOE), LOAD | {"requests": 1}
    functional, hybrid, timed = results = [
        run(model, tp=2, ep=4, mode=mode, **load) for mode in ("functional", "hybrid", "timed")
    ]
    assert tokens_of(functional) == tokens_of(hybrid) == tokens_of(timed)
    assert functional.metrics.duration_s == functional.stats.total_injected_delay_ms == 0
    assert functional.metrics.mean_ttft_ms is functional.metrics.output_throughput is None
    for result in results:
        assert (
            result.stats.nvlink_stats.simulated_time_ms
            == timed.stats.nvlink_stats.simulated_time_ms
        )

    compute = hybrid.stats.gpu_stats[0].compute_time_ms
    host = hybrid.step_time[0].by_category_ms["overhead"] * hybrid.stats.replica_stats[0].steps
    links = (
        timed.stats.nvlink_stats.simulated_time_ms + timed.stats.nvlink_c2c_stats.simulated_time_ms
    )
    assert min(compute, links) > 0
    for result, delay in ((hybrid, compute + host), (timed, compute + host + links)):
        assert result.stats.total_injected_delay_ms == pytest.approx(delay)
    assert timed.metrics.duration_s - hybrid.metrics.duration_s == pytest.approx(links / 1e3)


@pytest.mark.parametrize(
    "plan",
    [
        {"tp": 4, "pp": 2},
        {"tp": 2, "attention_dp": 3, "ep": 3, "pp": 2, "dp": 2},
        {"tp": 1, "attention_dp": 4},
        {"tp": 4, "ep": 8, "chip": "gh200-nvl2", "gpus": 8},
    ],
)
def test_the_payload_priced_is_the_payload_exchanged(tiny, kernels, plan):
    priced = run(tiny(**MLA), **plan, **LOAD).stats.collective_payload_bytes
    assert priced == kernels[0].handed
    assert len(priced) >= 2
    assert all(priced.values())


@settings(max_examples=30)
@given(
    st.sampled_from([{}, {"tp": 2, "dp": 2}, {"tp": 2, "pp": 2}, {"tp": 4, "prefill_tp": 2}]),
    st.sampled_from([{"concurrency": 3}, {"rate": 900}, {"rate": float("inf")}]),
    st.sampled_from([{}, {"kv_cache_tokens": 32, "block_size": 4}, {"max_num_batched_tokens": 6}]),
    st.integers(0, 99),
)
def test_run_and_simulate_agree_on_a_dense_model(tiny, plan, load, limits, seed):
    model, options = tiny(), plan | load | limits | LOAD | {"seed": seed}
    ran, simulated = run(model, **options), emulator.simulate(model, **RACK, **options)
    assert ran.metrics.model_dump() == pytest.approx(simulated.metrics.model_dump(), rel=1e-9)
    assert [len(output.token_ids) for output in ran.outputs] == list(
        simulated.requests.columns["output_tokens"]
    )


PROMPTS = ["a shared beginning, one", "a shared beginning, two", "a shared", "other", "a shared"]
FEATURES = {
    "prefix hits": {"no_prefix_caching": False},
    "chunks": {"no_prefix_caching": False, "max_num_batched_tokens": 5, "pp": 2},
    "preemption": {"kv_cache_tokens": 56},
    "preemption with hits": {"kv_cache_tokens": 48, "no_prefix_caching": False},
    "preemption to the host": {"kv_cache_tokens": 56, "kv_offload_gb": 1, "mode": "hybrid"},
    "offloaded weights": {"cpu_offload_gb": 5e-6},
    "pools": {"tp": 4, "prefill_tp": 2, "prefill_pp": 2, "no_prefix_caching": False},
}


@pytest.mark.parametrize("fields", [{}, MLA, WINDOWED], ids=["dense", "latent", "windowed"])
@pytest.mark.parametrize("feature", FEATURES)
def test_serving_features_leave_the_tokens_alone(tiny, fields, feature):
    model = tiny(**fields)
    options = {"prompt": PROMPTS, "osl": 14, "block_size": 4, "no_prefix_caching": True}
    options["temperature"] = 0.7
    result = run(model, **options | FEATURES[feature])
    assert tokens_of(result) == tokens_of(run(model, **options))
    assert (result.metrics.preemptions > 0) == ("preemption" in feature)
    assert (result.metrics.prefix_hit_rate > 0) == ("no_prefix_caching" in FEATURES[feature])


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("fields", [{}, MLA], ids=["dense", "latent"])
def test_wgpu_serves_with_every_feature_at_once(tiny, fields):
    model, options = tiny(**fields), {"prompt": PROMPTS, "osl": 14, "temperature": 0.7}
    limits = {"block_size": 4, "kv_cache_tokens": 56, "max_num_batched_tokens": 4}
    limits["mode"] = "functional"  # so that the requests meet, whatever the calibration
    result = run(model, provider="wgpu", tp=2, prefill_tp=1, **limits, **options)
    assert tokens_of(result) == tokens_of(run(model, **options))
    assert result.metrics.preemptions > 0
    assert result.metrics.prefix_hit_rate > 0
    store = result.stats.vram_store
    assert store.vram_used_bytes == sum(gpu.vram_used_bytes for gpu in result.stats.gpu_stats) > 0


def test_a_prefix_is_reused_only_on_the_replica_that_has_it(tiny):
    model = tiny(vocab_size=256)
    options = {"prompt": ["p" * 48 + "a" * 16, "p" * 48 + "b" * 16], "concurrency": 1, "osl": 4}
    apart = run(model, dp=2, **options)
    assert list(apart.requests.columns["cached_tokens"]) == [0, 0]
    for together in (run(model, **options), run(model, dp=2, router="cache-aware", **options)):
        assert list(together.requests.columns["cached_tokens"]) == [0, 48]
        assert tokens_of(together) == tokens_of(apart)


def test_idle_attention_groups_serve_experts_and_nothing_else(tiny, kernels):
    model, options = tiny(**MOE), {"isl": 5, "osl": 4, "block_size": 16}
    result = run(model, ep=4, **options)
    assert tokens_of(result) == tokens_of(run(model, **options))
    assert result.stats.replica_stats[0].requests_by_group == [1, 0, 0, 0]
    assert all(gpu.compute_ops for gpu in result.stats.gpu_stats)
    assert kernels[0].handed["dispatch"] > 0


@pytest.mark.parametrize("options", [{}, {"pp": 2}, {"prefill_tp": 1}, {"kv_cache_tokens": 48}])
def test_requests_end_at_their_first_end_token(tmp_path, options):
    folder = shutil.copytree(FIXTURES / "families" / "qwen2", tmp_path / "model")
    load = {"random_weights": False, "isl": 9, "osl": 12, "requests": 8, "block_size": 4} | options
    endless = tokens_of(run(folder, ignore_eos=True, **load))
    ends = [endless[0][0], endless[1][5]]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    lengths = [next((i for i, t in enumerate(own, 1) if t in ends), 12) for own in endless]
    result = run(folder, **load)
    assert tokens_of(result) == [own[:n] for own, n in zip(endless, lengths, strict=True)]
    assert result.metrics.total_output_tokens == sum(lengths) < 96


def test_sampling_is_seeded_and_ignores_the_plan():
    folder = FIXTURES / "families" / "qwen2"
    options = {"random_weights": False, "isl": 3, "osl": 20, "temperature": 2, "ignore_eos": True}
    first = tokens_of(run(folder, requests=2, **options))
    assert first == tokens_of(run(folder, requests=2, tp=2, dp=2, **options))
    assert first != tokens_of(run(folder, requests=2, **options | {"temperature": 0}))


def test_samples_follow_the_softmax():
    logits = np.log(np.array([[0.5, 0.3, 0.2]], np.float32)) * 2
    sampler, outputs = Sampler([2], 0), Outputs(np.zeros(1), np.zeros(0), logits)
    drawn = np.bincount([sampler.choose(0, outputs, 0, 0) for _ in range(4000)]) / 4000
    assert drawn == pytest.approx([0.5, 0.3, 0.2], abs=0.025)


def test_formats_change_time_and_memory_only(tiny, caplog):
    model = tiny()
    wide, narrow = run(model, **LOAD), run(model, weights="fp8", kv="fp8", **LOAD)
    assert tokens_of(narrow) == tokens_of(wide)
    assert narrow.memory.weights_bytes < wide.memory.weights_bytes
    assert "never the values" in caplog.text


def test_a_model_that_does_not_fit_is_refused_before_weights_load(monkeypatch):
    monkeypatch.setattr(SeededWeights, "read", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(
        SuperchipError,
        match=r"141\.1 GB for weights.*fit: --cpu-offload-gb [0-9.]+, or --gpus 2 --tp 2$",
    ):
        run(LLAMA_70B, chip="gh200")
    with pytest.raises(SuperchipError, match=r", or --tp 4 --ep 4$"):
        emulator.run(DEEPSEEK, tp=2, **RACK)
    monkeypatch.setattr("runtime.store.budgets.available_ram", lambda: 32 * 10**9)
    with pytest.raises(SuperchipError, match=r"One op needs 45\.1 GB of RAM.*superchip simulate"):
        run(DEEPSEEK, ep=72)


@pytest.mark.parametrize(
    ("model", "missing"),
    [("zai-org/GLM-5", "SparseAttention"), ("Qwen/Qwen3.5-397B-A17B", "LinearAttention")],
)
def test_run_says_what_it_cannot_execute(model, missing):
    with pytest.raises(SuperchipError, match=f"no kernel for .*{missing}"):
        run(model)
