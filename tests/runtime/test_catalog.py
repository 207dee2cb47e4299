import csv

import pytest

import emulator
from runtime.graph.tensors import Role
from runtime.models.catalog import find_model
from tests.support import DEEPSEEK, LLAMA_70B, MOE
from topologies.errors import SuperchipError

# Billions of parameters, all and active, and cached elements for a token.
PUBLISHED = {
    "meta-llama/Meta-Llama-3.1-8B": (8.03, 8.03, 65_536),
    "meta-llama/Meta-Llama-3.1-70B": (70.55, 70.55, 163_840),
    "nvidia/Llama-3.1-70B-Instruct-FP8": (70.55, 70.55, 163_840),
    "meta-llama/Meta-Llama-3.1-405B": (405.85, 405.85, 258_048),
    "Qwen/Qwen3-0.6B": (0.60, 0.60, 57_344),
    "Qwen/Qwen3-32B": (32.76, 32.76, 131_072),
    "Qwen/Qwen3-32B-FP8": (32.76, 32.76, 131_072),
    "Qwen/Qwen3-30B-A3B": (30.53, 3.35, 49_152),
    "mistralai/Mixtral-8x7B-v0.1": (46.70, 12.88, 65_536),
    "deepseek-ai/DeepSeek-V3": (671.03, 37.55, 35_136),
    "deepseek-ai/DeepSeek-R1": (671.03, 37.55, 35_136),
    "nvidia/DeepSeek-V3.1-NVFP4": (671.03, 37.55, 35_136),
    "moonshotai/Kimi-K2.5": (1026.41, 32.86, 35_136),
    "openai/gpt-oss-120b": (116.79, 5.71, 18_432),
    "openai/gpt-oss-20b": (20.91, 4.19, 12_288),
    "MiniMaxAI/MiniMax-M2.5": (228.69, 11.03, 126_976),
    "Qwen/Qwen3.5-397B-A17B": (396.35, 17.35, 15_360),
    "zai-org/GLM-5": (743.91, 41.78, 44_928),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameters_and_cache_sizes(name):
    total, active, cached = PUBLISHED[name]
    (summary,) = emulator.models(name).models
    # The published counts leave out norms and biases.
    assert summary.parameters / 1e9 == pytest.approx(total, abs=0.05)
    assert summary.active_parameters / 1e9 == pytest.approx(active, abs=0.05)
    indexer = 78 * (128 + 4) if "GLM" in name else 0
    assert summary.kv_bytes_per_token == cached * {"bf16": 2, "fp8": 1}[summary.kv] + indexer


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_shape_simulates_on_its_smallest_plan(name):
    result = emulator.simulate(name, chip="gb200-nvl72", isl=3000, osl=8, requests=4)
    assert result.metrics.completed == 4
    assert result.metrics.mean_tpot_ms > 0


def test_built_in_shapes_equal_the_real_configs(shared_data):
    folders = [path for path in (shared_data / "models").iterdir() if path.is_dir()]
    assert len(folders) == len(PUBLISHED)
    for folder in folders:
        real, built_in = find_model(folder), find_model(folder.name.replace("--", "/"))
        assert real.graph() == built_in.graph(), folder.name
        assert real.config.max_length == built_in.config.max_length
        assert real.config.mtp_layers == built_in.config.mtp_layers


def test_every_measured_model_is_built_in(shared_data):
    with (shared_data / "serving" / "measurements.csv").open() as file:
        names = {row["model"] for row in csv.DictReader(file)}
    assert all(find_model(name).folder is None for name in names)


def bits(graph, part):
    return {w.dtype.bits for w, _ in graph.weights() if part in w.name and w.role is not Role.BIAS}


def test_scales_are_weighed_and_excluded_modules_stay_wide():
    kimi = find_model("moonshotai/Kimi-K2.5").graph()
    assert (bits(kimi, "{expert}"), bits(kimi, "shared"), bits(kimi, "o_proj")) == (
        {4.5},
        {16},
        {16},
    )
    nvfp4 = find_model("nvidia/DeepSeek-V3.1-NVFP4").graph()
    assert (bits(nvfp4, "o_proj"), bits(nvfp4, "q_b_proj"), bits(nvfp4, "head")) == (
        {4.5},
        {16},
        {16},
    )
    assert bits(find_model("openai/gpt-oss-20b").graph(), "experts") == {4.25}
    narrowed = find_model(DEEPSEEK).graph(weights="nvfp4")
    assert (bits(narrowed, "{expert}"), bits(narrowed, "o_proj")) == ({4.5}, {16})
    assert bits(find_model(LLAMA_70B).graph(weights="int4"), "proj") == {4.5}


def test_an_excluded_layer_gets_its_own_block(tiny):
    quantisation = {"quant_method": "fp8", "ignored_layers": ["model.layers.1"]}
    graph = find_model(tiny(num_hidden_layers=12, quantization_config=quantisation)).graph()
    assert [block.layers for block in graph.body] == [(0, *range(2, 12)), (1,)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mamba"}, "architecture mamba"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"num_key_value_heads": 3}, "3 KV heads do not divide 4"),
        ({"hidden_size": 0}, "hidden_size"),
        ({"intermediate_size": None}, "no size for gate_up_proj"),
        (MOE | {"num_experts_per_tok": 9}, "1 to 8"),
        (MOE | {"num_local_experts": None}, "no size for router"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tiny, fields, message):
    with pytest.raises(SuperchipError, match=message):
        emulator.simulate(tiny(**fields))


@pytest.mark.parametrize("method", ["gptq", "compressed-tensors"])
def test_a_group_size_of_minus_one_is_a_scale_for_each_row(tiny, method):
    scheme = {"num_bits": 4, "type": "int", "group_size": -1}
    described = {"quant_method": method, "group_size": -1}
    described |= {"config_groups": {"group_0": {"weights": scheme}}}
    (stored,) = bits(find_model(tiny(quantization_config=described)).graph(), "proj")
    assert 4 < stored < 4.01
