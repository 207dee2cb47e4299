import numpy as np
import pytest

import emulator
from topologies.units import GB, MS, TERA


def test_ops_add_up_to_the_mean_step(rack):
    for step in rack.step_time:
        assert sum(op.ms for op in rack.profile.ops[step.pool]) == pytest.approx(step.mean_ms)


def test_typical_steps_are_those_that_the_request_waited_for():
    result = emulator.simulate("Qwen/Qwen3-32B", gpus=4, tp=2, pp=2, isl=500, osl=2, requests=1)
    prefill, decode = result.profile.steps
    assert (prefill.prompt_tokens, decode.decodes, decode.context_tokens) == (500, 1, 501)
    assert decode.ms == pytest.approx(result.metrics.mean_tpot_ms)
    assert prefill.ms + decode.ms == pytest.approx(2 * result.step_time[0].mean_ms)
    first, second = (sum(op.ms for b in s.blocks for op in decode.blocks[b]) for s in decode.stages)
    assert decode.stages[1].starts_ms == pytest.approx([first, first + max(first, second)])


def test_a_long_runs_typical_step_is_from_its_steady_state():
    result = emulator.simulate(
        "Qwen/Qwen3-0.6B", concurrency=64, requests=4000, min_length_ratio=0.2
    )
    decode = result.profile.steps[1]
    assert 60 < decode.decodes <= 64
    assert decode.ms == pytest.approx(result.metrics.median_itl_ms, rel=0.05)
    assert len(result.profile.load.waiting) == 100
    assert len(result.model_dump_json()) < 30_000


def test_kernels_lie_under_the_roofline_and_count_the_models_flops(one_gpu, rack):
    for result in (one_gpu, rack):
        gpu = result.hardware.gpu
        for kernel in (kernel for step in result.profile.steps for kernel in step.kernels):
            assert kernel.flops / (kernel.ms * MS) < gpu.fp8_tflops * TERA
            assert kernel.hbm_bytes / (kernel.ms * MS) < gpu.hbm_gb_per_s * GB
    decode = one_gpu.profile.steps[1]
    flops = sum(kernel.flops for kernel in decode.kernels if kernel.category == "matmul")
    assert flops == pytest.approx(2 * 32e9 * decode.decodes, rel=0.01)


def test_histograms_and_load_account_for_every_request(one_gpu):
    columns, profile = one_gpu.requests.columns, one_gpu.profile
    for name, histogram in profile.latencies.items():
        values = columns[f"{name}_ms"][columns["measured"]]
        assert histogram.requests == np.histogram(values, histogram.edges_ms)[0].tolist()
    load = profile.load
    areas = [
        sum(s) * load.interval_s for s in (load.waiting, load.decoding, load.output_tokens_per_s)
    ]
    ttft, e2el = (columns[name].sum() * MS for name in ("ttft_ms", "e2el_ms"))
    assert areas == pytest.approx([ttft, e2el - ttft, columns["output_tokens"].sum()], rel=1e-5)
    assert load.waiting[50] + load.decoding[50] == pytest.approx(32, abs=1e-4)
