"""The emulated tiers: weights and KV blocks in Grace memory and on NVMe."""

import re
from dataclasses import replace

import pytest

import emulator
from emulator.serving.engines import ENGINES
from emulator.sizing import Sizer
from parallelism.plan import Plan
from runtime.models.catalog import find_model
from tests.support import DEEPSEEK, LLAMA_70B, MOE, write_trace
from topologies.errors import SuperchipError
from topologies.profiles import load_chip

SMALL = "meta-llama/Llama-3.1-8B"
ONE = {"isl": 256, "osl": 64, "requests": 1}


def chip_file(tmp_path, base, *lines):
    (tmp_path / "chip.toml").write_text("\n".join([f'extends = "{base}"', *lines]))
    return tmp_path / "chip.toml"


def test_llama_70b_with_60_gb_in_grace_decodes_as_measured():
    result = emulator.simulate(LLAMA_70B, chip="gh200-96gb", cpu_offload_gb=60, **ONE)
    assert result.metrics.mean_tpot_ms > 60e9 / 450e9 * 1e3
    assert result.metrics.output_throughput_per_user == pytest.approx(4.6, rel=0.25)
    assert result.bottleneck.startswith("NVLink-C2C bandwidth")
    assert result.memory.offloaded_weights_bytes == 60e9
    assert result.stats.nvlink_c2c_stats.total_bytes_transferred == pytest.approx(64 * 60e9)

    over_pcie = emulator.simulate(LLAMA_70B, chip="h100-sxm", tp=1, cpu_offload_gb=72, **ONE)
    assert over_pcie.metrics.mean_tpot_ms > 5 * result.metrics.mean_tpot_ms
    assert over_pcie.bottleneck.startswith("PCIe")


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (LLAMA_70B, {"chip": "gh200-96gb"}),
        (LLAMA_70B, {"chip": "h100-sxm", "tp": 1}),
        (DEEPSEEK, {"chip": "gh200-nvl2", "pp": 2}),
    ],
)
def test_the_refusal_gives_the_exact_offload(model, options):
    with pytest.raises(SuperchipError) as refusal:
        emulator.simulate(model, **options, **ONE)
    gigabytes = float(re.search(r"--cpu-offload-gb ([\d.]+)", str(refusal.value))[1])
    assert emulator.simulate(model, cpu_offload_gb=gigabytes, **options, **ONE).metrics.completed
    with pytest.raises(SuperchipError, match="does not fit"):
        emulator.simulate(model, cpu_offload_gb=gigabytes - 0.3, **options, **ONE)


@pytest.mark.parametrize(("spare", "expected"), [(-9.99e9, 10), (10e9, 0)])
def test_the_shortfall_is_in_gigabytes(spare, expected):
    sizer = Sizer(find_model(LLAMA_70B).graph(), load_chip("gb300-nvl72"), ENGINES["vllm"])
    share = (sizer.size(Plan()).fullest.occupied + spare) / sizer.chip.gpu.hbm_bytes
    sizer = replace(sizer, engine=replace(sizer.engine, gpu_memory_utilization=share))
    assert sizer.least_offload(Plan(), 1) == expected


def test_experts_go_first_and_only_those_touched_are_read(tiny):
    options = {"isl": 1, "osl": 10, "requests": 1}
    result = emulator.simulate("Qwen/Qwen3-30B-A3B", cpu_offload_gb=32, **options)
    read = result.stats.nvlink_c2c_stats.total_bytes_transferred
    assert read == pytest.approx(10 * 32e9 * 8 / 128)
    options |= {"random_weights": True, "provider": "numpy", "cpu_offload_gb": 8e-6}
    ran = emulator.run(tiny(**MOE), **options).stats.nvlink_c2c_stats.total_bytes_transferred
    assert ran == pytest.approx(10 * (8000 * 2 / 8 + 4 + 4))  # with a token each way


def test_two_gpus_share_a_graces_capacity_and_bandwidth(tmp_path):
    chip = chip_file(tmp_path, "gb200-8gpu", "host.memory_gb_per_s = 200")

    def reading_ms(dp):
        result = emulator.simulate(SMALL, chip=chip, dp=dp, cpu_offload_gb=10, **ONE)
        return result.step_time[0].by_category_ms["offload"]

    assert reading_ms(1) == pytest.approx(10e3 / (225 * 0.838))
    assert reading_ms(2) == pytest.approx(10e3 / 100)
    assert emulator.simulate(SMALL, chip=chip, kv_offload_gb=300, **ONE).metrics.completed
    with pytest.raises(SuperchipError, match="at most 240 GB"):
        emulator.simulate(SMALL, chip=chip, dp=2, kv_offload_gb=235, cpu_offload_gb=10, **ONE)
    with pytest.raises(SuperchipError, match="NVMe"):
        emulator.simulate(SMALL, disk_offload_gb=2001, **ONE)


def test_an_incoherent_link_stages_copies(tmp_path):
    chip = chip_file(tmp_path, "gh200", "host_link.coherent = false")
    in_place, staged = (
        emulator.simulate(SMALL, chip=c, cpu_offload_gb=10, **ONE) for c in ("gh200", chip)
    )
    copies_ms, rereading_ms = 32 * 4 * 6e-3, 10e9 / 4.9e12 * 1e3
    assert (
        staged.metrics.mean_tpot_ms > in_place.metrics.mean_tpot_ms + copies_ms + rereading_ms / 2
    )
    assert staged.memory.activations_bytes > in_place.memory.activations_bytes


def revisit(tmp_path, model=SMALL, **options):
    """A prompt of 4,096 tokens, one that pushes it out of HBM, and the first again."""
    rows = [(0, 4096, 1, list(range(start, start + 8))) for start in (0, 8, 0)]
    trace = write_trace(tmp_path / "trace", rows)
    return emulator.simulate(
        model, trace=trace, concurrency=1, **{"kv_cache_tokens": 4096} | options
    )


def test_evicted_prefixes_come_back_at_the_measured_rates(tmp_path):
    size, copies_ms = 4096 * 131_072, 32 * 6e-3
    plain, offloaded = revisit(tmp_path), revisit(tmp_path, kv_offload_gb=10)
    roomy = revisit(tmp_path, kv_cache_tokens=8192 + 64)
    assert [r.requests.columns["cached_tokens"][2] for r in (plain, offloaded)] == [0, 4080]
    hit, in_hbm = (r.requests.columns["ttft_ms"][2] for r in (offloaded, roomy))
    assert size / 377e6 < hit - in_hbm < 2 * size / 297e6 + 2 * copies_ms
    assert hit < plain.metrics.mean_ttft_ms / 2
    moved = offloaded.stats.nvlink_c2c_stats
    assert moved.total_bytes_transferred == pytest.approx(3 * size, rel=1e-3)  # out, out and in
    assert moved.simulated_time_ms > size / 377e6 + 2 * size / 297e6 + 3 * copies_ms


def test_a_tier_holds_no_more_than_its_capacity_and_spills_to_disk(tmp_path):
    half = 2048 * 131_072 / 1e9
    small = revisit(tmp_path, kv_offload_gb=half)
    assert (small.kv_tiers[0].peak_tokens, small.kv_tiers[0].restored_tokens) == (2048, 2048)
    chip = chip_file(tmp_path, "gh200", "tray.nvme_gb_per_s = 50")
    both = revisit(tmp_path, chip=chip, kv_offload_gb=half, disk_offload_gb=10)
    assert [tier.restored_tokens for tier in both.kv_tiers] == [2048, 2048]
    assert both.stats.nvme_stats.total_bytes_transferred > 0


def test_a_prefix_is_recomputed_when_that_is_quicker(tmp_path):
    chip = chip_file(tmp_path, "gh200", "tray.nvme_gb_per_s = 1")
    result = revisit(tmp_path, chip=chip, disk_offload_gb=10)
    assert result.kv_tiers[0].peak_tokens > 0 == result.kv_tiers[0].restored_tokens


def test_preempted_requests_are_swapped_not_recomputed():
    options = {"isl": 2000, "osl": 2000, "requests": 32, "kv_cache_tokens": 70_000}
    plain, swapped = (
        emulator.simulate(SMALL, no_prefix_caching=True, kv_offload_gb=gb, **options)
        for gb in (0, 50)
    )
    assert swapped.metrics.preemptions > 0 < swapped.kv_tiers[0].restored_tokens
    assert swapped.metrics.duration_s < plain.metrics.duration_s


def test_offload_helps_the_mooncake_conversations(shared_data):
    options = {"trace": shared_data / "traces" / "mooncake_conversation.jsonl"}
    options |= {"chip": "gh200-nvl2", "tp": 2, "kv_cache_tokens": 400_000}
    plain, offloaded = (
        emulator.simulate(SMALL, kv_offload_gb=gb, **options).metrics for gb in (0, 400)
    )
    assert offloaded.prefix_hit_rate > 2 * plain.prefix_hit_rate
    assert offloaded.mean_ttft_ms < plain.mean_ttft_ms


@pytest.mark.parametrize(
    ("model", "plan", "draft", "all_gpus", "fullest_gpu"),
    [
        (SMALL, {"tp": 1}, SMALL, 2, 2),
        (SMALL, {"tp": 2}, SMALL, 2, 3),  # Another model lies whole on the first GPU.
        (SMALL, {"pp": 2}, SMALL, 2, 3),
        (DEEPSEEK, {"tp": 8}, "mtp", 62 / 61, 62 / 61),
    ],
)
def test_a_drafters_cache_is_offloaded_too(tmp_path, model, plan, draft, all_gpus, fullest_gpu):
    """The last two are the factors by which it grows the cache."""
    chip = chip_file(tmp_path, "gb200-nvl72", "host.memory_gb_per_s = 5000")
    options = {"chip": chip, "kv_offload_gb": 10} | plan
    plain = revisit(tmp_path, model, **options)
    drafted = revisit(tmp_path, model, draft=draft, kv_cache_tokens=4096 + 16, **options)
    assert drafted.kv_tiers[0].restored_tokens == plain.kv_tiers[0].restored_tokens == 4096
    assert drafted.kv_tiers[0].capacity_tokens == pytest.approx(
        plain.kv_tiers[0].capacity_tokens / fullest_gpu, rel=1e-3
    )
    before, after = (result.stats.nvlink_c2c_stats for result in (plain, drafted))
    moved = after.total_bytes_transferred / before.total_bytes_transferred
    assert moved == pytest.approx(all_gpus, rel=5e-3)
    assert after.simulated_time_ms / before.simulated_time_ms == pytest.approx(fullest_gpu, 0.05)


def test_a_tier_is_as_full_as_the_stage_with_most_layers(tmp_path):
    """That has 16 of the 61 here, and is not the stage with least room in HBM."""
    result = revisit(tmp_path, DEEPSEEK, chip="gb200-nvl72", tp=2, ep=2, pp=4, kv_offload_gb=10)
    token_bytes = 16 * (512 + 64) * 2
    assert result.kv_tiers[0].capacity_tokens == pytest.approx(10e9 / token_bytes, abs=16)
