"""Doppler emulation configs: the merge, and what each field does to a result."""

import json
import math
import shlex

import pytest

import emulator
from tests.support import FIXTURES, LLAMA_70B
from topologies.doppler.merge import PROFILES, merge
from topologies.errors import SuperchipError
from topologies.profiles import load_chip
from topologies.units import format_bytes

SMALL = {"isl": 64, "osl": 8, "requests": 16, "concurrency": 16}
MODEL = "Qwen/Qwen3-32B"


@pytest.fixture
def config(tmp_path):
    def write(wrap=lambda fields: fields, **fields):
        path = tmp_path / "emulation.json"
        path.write_text(json.dumps(wrap({"enabled": True} | fields)))
        return path

    return write


@pytest.fixture
def doppler(shared_data):
    return shared_data.parent / "specs/doppler"


def test_dopplers_own_merges_and_sizes(doppler):
    cases = json.loads((doppler / "emulation-cases.json").read_text())
    for case in cases["configs"]:
        if "error" in case:
            with pytest.raises(SuperchipError, match=", ".join(PROFILES)):
                merge(case["overrides"])
        else:
            assert merge(case["overrides"]) == case["result"]
    assert [[size, format_bytes(size)] for size, _ in cases["formatBytes"]] == cases["formatBytes"]
    assert format_bytes(math.nan) == "NaN"


@pytest.mark.parametrize(
    ("chip", "tp", "pp"),
    [("gh200", 1, 1), ("gh200-nvl2", 2, 1), ("gb200-8gpu", 8, 1), ("gb200-nvl72", 8, 9)],
)
def test_a_stock_file_times_as_our_profile(doppler, chip, tp, pp):
    theirs = emulator.simulate(MODEL, config=doppler / f"platforms/nvidia-{chip}.json", **SMALL)
    ours = emulator.simulate(MODEL, chip=chip, tp=tp, pp=pp, **SMALL)
    assert (theirs.metrics, theirs.plan, theirs.hardware) == (
        ours.metrics,
        ours.plan,
        ours.hardware,
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda c: c,
        lambda c: {"name": "mine", "emulation": c},
        lambda c: {"runtime": {"emulation": c}},
    ],
)
def test_each_placement_is_read(config, wrap):
    path = config(wrap, targetChip="gh200-nvl2", timingScaling={"nvlinkScale": 2}, nvlink=None)
    inputs = emulator.simulate(MODEL, config=path, **SMALL).inputs
    assert (inputs["chip"], inputs["tp"], inputs["nvlink_scale"]) == ("gh200-nvl2", 2, 2)


def test_rates_scale_ours_and_the_rest_is_as_written(config):
    path = config(
        targetChip="gb200-8gpu",
        gpuSpec={"vramBytes": 10**11, "hbmBandwidthBytesPerSec": 4e12, "fp16Tflops": 9000},
        cpuSpec={"memoryBytes": 2e11, "memoryBandwidthBytesPerSec": 273e9},
        nvlink={"bandwidthBytesPerSec": 0.9e12, "latencyUs": 3},
        nvlinkC2C={"bandwidthBytesPerSec": 450e9, "coherent": False},
    )
    result = emulator.simulate(MODEL, config=path, **SMALL)
    chip, ours = result.hardware, load_chip("gb200-8gpu")
    assert (chip.gpu.hbm_bytes, chip.host.memory_gb, chip.nvlink.latency_us) == (10**11, 200, 3)
    assert (chip.gpu.hbm_gb_per_s, chip.gpu.bf16_tflops, chip.gpu.fp8_tflops) == (4000, 5000, 5000)
    assert (chip.nvlink.gb_per_s, chip.host_link.gb_per_s) == (450, 225)
    assert chip.host.memory_gb_per_s == ours.host.memory_gb_per_s / 2
    assert chip.host_link.latency_us == ours.host_link.latency_us
    assert not chip.host_link.coherent
    assert load_chip(path).gpu == chip.gpu
    path.unlink()
    assert emulator.simulate(**result.inputs).metrics == result.metrics


@pytest.mark.parametrize(
    ("chip", "topology", "expected"),
    [
        ("gh200", {"gpuCount": 4, "nodeCount": 4}, (4, 1, 1, 1)),
        ("gh200", {"gpuCount": 4, "gpusPerNode": 4, "cpuCount": 2}, (4, 4, 2, 4)),
        ("gb200-8gpu", {"gpuCount": 16, "nodeCount": 2}, (16, 8, 2, 8)),
        ("gb200-nvl72", {"gpuCount": 144, "nodeCount": 18, "cpuCount": 36}, (144, 8, 4, 72)),
    ],
)
def test_a_changed_topology_is_as_written(config, chip, topology, expected):
    found = load_chip(config(targetChip=chip, topology=topology))
    assert (found.gpus, found.tray.gpus, found.host.gpus, found.nvlink.domain_gpus) == expected


def test_flags_win_and_a_disabled_block_is_one(config):
    blocks = {"tensorParallel": {"enabled": False}, "pipelineParallel": {"microBatches": 4}}
    path = config(targetChip="gb200-nvl72", parallelism=blocks)
    plan = emulator.simulate(MODEL, config=path, **SMALL).plan
    assert (plan.tp, plan.pp, plan.micro_batches) == (1, 9, 4)
    result = emulator.simulate(MODEL, config=path, chip="h200-sxm", tp=2, pp=1, **SMALL)
    assert (result.hardware.name, result.plan.gpus) == ("h200-sxm", 2)


def test_functional_mode_from_a_file_stops_only_runs_clock(config, superchip, tiny):
    path = config(gpuSpec={"name": "mine"}, localResources={"tier2Ram": {"maxBytes": 10**8}})
    status, out, err = superchip("simulate", MODEL, "--config", path, "--requests", 2, "--json")
    assert (status, json.loads(out)["inputs"]["mode"]) == (0, "timed")
    assert "using timed mode" in err
    assert "989 dense bf16 TFLOP/s" in err
    assert err.count("gpuSpec.name") == err.count("localResources") == 1
    assert not emulator.simulate(MODEL, config=path, mode="functional", **SMALL).metrics.duration_s
    ran = emulator.run(tiny(), config=path, random_weights=True, provider="numpy", isl=3, osl=2)
    assert ran.metrics.duration_s == 0
    assert ran.stats.vram_store.ram_budget_bytes == 10**8


def test_a_plans_command_repeats_it_on_the_changed_chip(config, superchip):
    path = config(targetChip="gh200-nvl2", gpuSpec={"hbmBandwidthBytesPerSec": 2.4e12})
    best = emulator.plan(LLAMA_70B, config=path, isl=64, osl=8, concurrency=4).candidates[0]
    _, out, _ = superchip(*shlex.split(best.command)[1:], "--json")
    again = json.loads(out)
    assert again["hardware"]["gpu"]["hbm_gb_per_s"] == 2450
    assert again["metrics"] == best.metrics.model_dump()


def test_the_example_halves_nvlink():
    result = emulator.simulate(
        MODEL, config=FIXTURES.parents[1] / "examples/emulation.json", **SMALL
    )
    assert (result.hardware.nvlink.gb_per_s, result.plan.tp, result.plan.dp) == (450, 4, 2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"enabled": False}, "disabled"),
        ({"targetChip": ["gh200"]}, "gb200-8gpu"),
        ({"timingMode": "fast"}, "timingMode"),
        ({"gpuSpec": {"vramByte": 1}}, "gpuSpec.vramByte: no such field"),
        ({"gpuSpec": 3}, "gpuSpec"),
        ({"nvlink": {"latencyUs": -1}}, "nvlink.latencyUs"),
        ({"targetChip": "gb200-nvl72", "topology": {"gpuCount": 16}}, "8 x 9"),
        ({"topology": {"cpuCount": 3}}, "cpuCount"),
        ({"parallelism": {"dataParallel": {"enabled": True, "degree": 2}}}, "1 x 1 x 2"),
    ],
)
def test_a_bad_config_is_refused_by_name(config, fields, message):
    with pytest.raises(SuperchipError, match=message):
        emulator.simulate(MODEL, config=config(**fields))
