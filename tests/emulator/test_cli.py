import csv
import json
import subprocess
import sys

import pytest
import wgpu

import emulator
from runtime.providers.webgpu import device as devices
from runtime.providers.webgpu import provider as webgpu

SMALL = "Qwen/Qwen3-0.6B"


@pytest.mark.parametrize(
    "command", ["run", "simulate", "plan", "validate", "calibrate", "report", "chips", "models"]
)
def test_help_has_an_example(superchip, command):
    status, out, _ = superchip(command, "--help")
    assert status == 0
    assert f"Example: superchip {command}" in out


def test_help_imports_nothing_slow():
    code = "import sys, emulator.cli.main; print({'numpy', 'pydantic', 'wgpu'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "arguments",
    [
        "chips",
        "chips gb200-nvl72",
        "models",
        "models zai-org/GLM-5",
        "simulate deepseek-ai/DeepSeek-R1 --chip gb200-nvl72 --ep 32 --prefill-tp 2 --prefill-ep 8",
        f"simulate {SMALL} --mode functional",
        f"simulate {SMALL} --isl 100000",
    ],
)
def test_summaries_fit_100_columns_and_json_stands_alone(superchip, arguments):
    status, out, _ = superchip(*arguments.split())
    assert status == 0
    assert 40 < max(map(len, out.splitlines())) <= 100
    assert json.loads(superchip(*arguments.split(), "--json")[1])["schema"].startswith("superchip.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"simulate {SMALL} --tp 0", "--tp: input should be greater"),
        (f"simulate {SMALL} --tp 1 --tensor-parallel-size 2", "--tp is given twice"),
        (f"simulate {SMALL} --chip gh200 --chip h200-sxm", "--chip takes one value"),
        (f"simulate {SMALL} --draft small.json --save small.json", "already an input"),
        (f"simulate {SMALL} --rate nan", "--rate"),
        (f"simulate {SMALL} --compute-scale inf", "--compute-scale"),
        (f"simulate {SMALL} --mode fast", "'functional', 'timed' or 'hybrid'"),
        (f"simulate {SMALL} --tp 2", "Give --gpus 2"),
        (f"simulate {SMALL} --gpus 2 --tp 2 --dp 2", "takes 4 GPUs, and --gpus is 2"),
        (f"simulate {SMALL} --gpus 2 --ep 2", "needs a model with experts"),
        (f"simulate {SMALL} --micro-batches 2", "needs a pipeline"),
        (f"simulate {SMALL} --rate 1 --concurrency 2", "contradict"),
        (f"simulate {SMALL} --trace t.csv --isl 5", "contradict"),
        (f"simulate {SMALL} --trace nowhere.csv", "Cannot read nowhere.csv"),
        (f"simulate {SMALL} --prompt hello", "No such option"),
        (f"simulate {SMALL} --save nowhere/out.json", "its folder does not exist"),
        (f"simulate {SMALL} --concurrency 20000000", "the limit is"),
        (f"simulate {SMALL} --gpu-memory-utilization 0.001", "No plan fits"),
        ("simulate nothing", "not a file, a folder or a Hugging Face id"),
        (f"run {SMALL} --prompt a --isl 4", "contradict"),
        (f"run {SMALL} --chat", "needs a --prompt"),
        (f"run {SMALL} --random-weights --isl 50000", "longer than --max-model-len"),
    ],
)
def test_bad_input_exits_with_2_and_says_why(superchip, arguments, message):
    status, out, err = superchip(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err


def test_flags_win_over_a_config_file_and_results_are_saved(superchip, tmp_path):
    config, saved, rows = (tmp_path / name for name in ("c.toml", "r.json", "r.csv"))
    config.write_text('chip = "gb200-8gpu"\ntensor-parallel-size = 2\nrequests = 9\nMode = "Timed"')
    options = ("--config", config, "--requests", 5, "--save", saved, "--csv", rows, "--json")
    _, out, _ = superchip("simulate", SMALL, *options)
    result = emulator.SimulationResult.model_validate_json(saved.read_text())
    assert out == saved.read_text()
    assert (result.plan.tp, result.metrics.completed) == (2, 5)
    ttfts = [float(row["ttft_ms"]) for row in csv.DictReader(rows.read_text().splitlines())]
    assert sum(ttfts) / 5 == pytest.approx(result.metrics.mean_ttft_ms)

    assert superchip("simulate", SMALL, "--config", config, "--save", config)[0] == 2
    config.write_text("concurency = 3")
    assert "Did you mean --concurrency?" in superchip("simulate", SMALL, "--config", config)[2]


def test_a_prompt_stays_text(superchip, tiny):
    options = ("--random-weights", "--provider", "numpy", "--osl", 1)
    _, out, _ = superchip("run", tiny(), "--prompt", "[bold]a[/x] \x1b[2J :smile:", *options)
    assert out.startswith(r"[bold]a[/x] \x1b[2J :smile:")
    assert "numpy on NumPy" in out


def test_with_no_adapter_only_the_default_falls_to_numpy(superchip, tiny, monkeypatch):
    monkeypatch.setattr(wgpu.gpu, "enumerate_adapters_sync", list)
    monkeypatch.setattr(webgpu, "open_device", devices.open_device.__wrapped__)
    command = ("run", tiny(), "--random-weights", "--osl", 2, "--json")
    status, out, err = superchip(*command)
    assert (status, json.loads(out)["provider"]["name"]) == (0, "numpy")
    assert "mesa-vulkan-drivers" in err
    status, _, err = superchip(*command, "--provider", "wgpu")
    assert (status, err.count("\n")) == (2, 1)
