"""Doppler manifests as models, and what their sessions do."""

import json

import numpy as np
import pytest

import emulator
from runtime.models.catalog import find_model
from tests.support import FIXTURES, tokens_of
from topologies.documents import merged
from topologies.errors import SuperchipError

SAMPLES = {
    "qwen-3-reranker-0-6b-f16-af32": (440401920, 880803840, None),
    "gemma-3-1b-it-q4k-ehf16-af32": (697761792, 421244928, None),
    "gemma-4-31b-it-text-q4k-ehf16-af32": (29286727680, 16473784320, "valueNorm"),
    "gemma-4-e2b-it-q4k-ehf16-af32": (1881931776, 1058586624, "numKvSharedLayers"),
    "qwen-3-5-2b-q4k-ehaf16": (1372717056, 773849088, "linear_attention"),
    "diffusiongemma-26b-a4b-it-q4k-ehf16-af16": (24494243840, 14191964160, "diffusionGemma"),
}
GEMMA = FIXTURES / "families/gemma3_text"
SMALL = {"isl": 100, "osl": 8, "requests": 8, "concurrency": 8}


@pytest.fixture
def manifest(saved):
    """Writes the manifest of the tiny Gemma, with changes."""
    sizes = {"numLayers": 3, "hiddenSize": 20, "intermediateSize": 22, "numAttentionHeads": 4}
    sizes |= {"numKeyValueHeads": 2, "headDim": 6, "vocabSize": 37, "maxSeqLen": 128}
    norms = ("rmsNormWeightOffset", "preFeedforwardNorm", "postFeedforwardNorm")
    rope = {"ropeTheta": 50, "ropeLocalTheta": 20, "ropeScalingType": "linear"}
    flags = {
        "attention": {"queryPreAttnScalar": 9, "slidingWindow": 5, "queryKeyNorm": True},
        "normalization": dict.fromkeys(norms, True),
        "ffn": {"activation": "gelu"},
        "rope": rope | {"ropeScalingFactor": 8},
        "output": {"tieWordEmbeddings": True, "scaleEmbeddings": True},
        "layerPattern": {"type": "alternating", "globalPattern": "odd"},
    }
    graph = emulator.export_graph(GEMMA)
    flags |= {name: graph[name] for name in ("schema", "session", "execution")}
    base = {"modelType": "transformer", "architecture": sizes, "inference": flags}
    base |= {"quantizationInfo": {"weights": "f16"}}
    return lambda top=(), **inference: saved(merged(base, dict(top) | {"inference": inference}))


@pytest.mark.parametrize("name", SAMPLES)
def test_the_samples_size_and_simulate_and_the_dense_ones_execute(doppler, name):
    path, (parameters, size, missing) = doppler / f"manifests/{name}.json", SAMPLES[name]
    (summary,) = emulator.models(path).models
    assert (summary.matrix_parameters, summary.matrix_bytes) == (parameters, size)
    if "e2b" not in name:  # Its total includes vision and audio.
        total = json.loads(path.read_text())["totalSize"]
        assert summary.weights_bytes == pytest.approx(total, rel=0.002)
    for plan in ({}, {"tp": 4, "pp": 3}):
        assert emulator.simulate(path, chip="gb200-nvl72", **plan, **SMALL).metrics.completed == 8
    if missing:
        with pytest.raises(SuperchipError, match=missing):
            emulator.run(path, random_weights=True)
    else:
        ran = emulator.run(path, miniature=True, provider="numpy", isl=20, osl=4)
        assert len(tokens_of(ran)[0]) == 4


def test_the_gemma_sample_has_the_ops_of_the_built_in_shape(doppler, saved):
    document = json.loads((doppler / "manifests/gemma-3-1b-it-q4k-ehf16-af32.json").read_text())
    document["quantizationInfo"]["weights"], document["inference"]["session"] = "f16", None
    assert find_model(saved(document)).graph() == find_model("google/gemma-3-1b-it").graph()


def test_a_real_profile_patches_a_manifest_and_a_lost_kernel_is_refused(doppler, saved, superchip):
    path = doppler / "manifests/qwen-3-reranker-0-6b-f16-af32.json"
    patch = json.loads((doppler / "patches/03-real-profile.json").read_text())["patch"]
    profile = saved({"runtime": {"inference": {"executionPatch": patch}}})
    status, _, err = superchip("simulate", path, "--patch", profile, "--requests=1")
    assert (status, err.count("attention_head128_f16kv.wgsl")) == (0, 1)
    moved = saved(emulator.patch_graph(path, FIXTURES.parents[1] / "examples/swiglu.patch.json"))
    with pytest.raises(SuperchipError, match=r"swiglu\.wgsl, which is not in"):
        emulator.simulate(moved)


def test_a_manifest_describes_the_model_that_transformers_ran(manifest):
    assert find_model(manifest()).graph() == find_model(GEMMA).graph()


def test_session_fields_set_options_unless_flags_do(manifest, superchip):
    session = {"kvcache": {"pageSize": 32, "maxSeqLen": 120, "layout": "contiguous"}}
    session |= {"prefillTokenChunkSize": 64, "decodeLoop": {"batchSize": 4, "ringStop": 1}}
    path = manifest(session=session | {"useWideTileQ4KPrefill": True})
    _, out, err = superchip("simulate", path, "--isl=100", "--osl=8", "--block-size=8", "--json")
    inputs = json.loads(out)["inputs"]
    names = ("block_size", "max_model_len", "max_num_batched_tokens", "no_prefix_caching")
    assert [inputs[name] for name in names] == [8, 120, 64, True]
    assert (
        inputs["step_overhead_ms"] * 4
        == emulator.simulate(GEMMA, **SMALL).inputs["step_overhead_ms"]
    )
    assert err.count("decodeLoop.ringStop") == err.count("useWideTileQ4KPrefill") == 1
    assert emulator.simulate(**inputs).metrics.model_dump() == json.loads(out)["metrics"]


def test_a_manifest_is_verified_on_a_doppler_configs_plan(manifest, saved):
    session = {"kvcache": {"layout": "contiguous", "pageSize": 8}, "decodeLoop": {"batchSize": 4}}
    config = saved({"enabled": True, "targetChip": "gh200-nvl2"})
    result = emulator.verify(
        manifest(session=session), config=config, random_weights=True, provider="numpy"
    )
    assert [(check.plan.tp, check.passed) for check in result.checks] == [(2, True)]


@pytest.mark.parametrize(
    ("session", "figure"),
    [
        ({"compute": {"defaults": {"activationDtype": "f32"}}}, "memory.activations_bytes"),
        ({"compute": {"defaults": {"outputDtype": "f32"}}}, "memory.activations_bytes"),
        ({"compute": {"defaults": {"mathDtype": "f32"}}}, "metrics.mean_ttft_ms"),
        ({"kvcache": {"kvDtype": "f32"}}, "memory.kv_bytes_per_token"),
        ({"prefillChunkSubmitMode": "sync"}, "metrics.mean_ttft_ms"),
    ],
)
def test_a_runtime_profiles_session_costs_time_or_memory(saved, session, figure):
    profile = {"runtime": {"emulation": {"enabled": True}, "inference": {"session": session}}}
    plain, changed = (
        emulator.simulate("Qwen/Qwen3-0.6B", **SMALL, **files).model_dump()
        for files in ({}, {"config": saved(profile)})
    )
    part, name = figure.split(".")
    assert changed[part][name] > plain[part][name]


def test_a_per_layer_table_can_stay_on_the_host(doppler, saved):
    path = doppler / "manifests/gemma-4-e2b-it-q4k-ehf16-af32.json"
    session = {"perLayerInputs": {"materialization": "cpu_resident"}}
    patch = saved({"runtime": {"inference": {"session": session}}})
    memory = emulator.simulate(path, patch=patch, **SMALL).memory
    assert memory.offloaded_weights_bytes == 2 * np.prod([262144, 35, 256])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top": {"modelType": "embedding"}}, "embedding"),
        ({"top": {"architecture": "sana"}}, "architecture.numLayers"),
        ({"top": {"architecture": {"hiddenSize": -1}}}, "hiddenSize"),
        ({"top": {"quantizationInfo": {"weights": "q2k"}}}, "q2k"),
        ({"schema": "v0"}, "inference.schema"),
        ({"attention": {"causal": False}}, "attention.causal"),
        ({"ffn": {"activation": "relu"}}, "relu"),
        ({"layerPattern": {"type": "custom", "layerTypes": ["conv"] * 3}}, "conv"),
        ({"session": {"kvcache": {"layout": "bdpa"}}}, "kvcache.layout"),
        ({"session": {"kvcache": {"tiering": {"mode": "int4"}}}}, "kvcache.tiering.mode"),
        ({"session": {"speculation": {"mode": "medusa"}}}, "medusa"),
        ({"session": {"novelty": 3}}, "session.novelty"),
    ],
)
def test_what_cannot_be_timed_is_refused_by_name(manifest, changes, message):
    with pytest.raises(SuperchipError, match=message):
        emulator.simulate(manifest(**changes), **SMALL)


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ({"rope": {"ropeScalingType": "longrope"}}, "ropeScalingType"),
        ({"attention": {"queryKeyNormWeightLayers": []}}, "queryKeyNormWeightLayers"),
        ({"normalization": {"type": "layernorm"}}, "normalization.type"),
    ],
)
def test_an_unknown_flag_is_timed_with_a_notice_and_not_executed(manifest, superchip, flags, name):
    status, _, err = superchip("simulate", manifest(**flags), "--isl=9", "--osl=2")
    assert (status, err.count(name)) == (0, 1)
    with pytest.raises(SuperchipError, match=name):
        emulator.run(manifest(**flags), random_weights=True)
