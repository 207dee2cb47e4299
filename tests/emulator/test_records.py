"""`verify --record` and `--check`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import emulator
from runtime.weights.seeded import SeededWeights
from tests.support import MLA, RACK, write_trace

SAVED = Path(__file__).with_name("records") / "version-1.json"
EXAMPLES = Path(__file__).parents[2] / "examples"
SEEDED = {"provider": "numpy", "random_weights": True} | RACK


@pytest.fixture(scope="module")
def recorded(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "run.json"
    options = {"tp": 2, "ep": 4, "prompt": ["héllo", "hi"], "osl": 4}
    assert emulator.verify(tiny(**MLA), record=path, **options, **SEEDED).recorded == str(path)
    return path


@pytest.fixture
def check_edited(recorded, superchip, tmp_path):
    """Changes the value at a dotted path of the record, and checks against the result."""

    def check(place, change, *options):
        holder = document = json.loads(recorded.read_text())
        *parents, last = (int(key) if key.isdigit() else key for key in place.split("."))
        for key in parents:
            holder = holder[key]
        holder[last] = change(holder[last])
        (path := tmp_path / "edited.json").write_text(json.dumps(document))
        status, out, err = superchip("verify", "--check", path, "--provider", "numpy", *options)
        return status, " ".join((out or err).split())

    return check


def test_a_record_checks_on_either_provider(recorded, provider):
    result = emulator.verify(check=recorded, provider=provider, timing_tolerance=0)
    assert (result.passed, result.timing_changes, result.provider) == (True, [], provider)
    assert result.checks[0].compared_tokens == 8


def test_a_record_holds_what_run_gives(recorded):
    saved = json.loads(recorded.read_text())
    run = emulator.run(**saved["inputs"], provider="numpy")
    assert [o["token_ids"] for o in saved["outputs"]] == [o.token_ids for o in run.outputs]
    assert [row[0] for row in saved["outputs"][0]["top_token_ids"]] == run.outputs[0].token_ids
    assert saved["collective_payload_bytes"] == run.stats.collective_payload_bytes
    assert saved["times"]["duration_s"] == run.metrics.duration_s > 0


def test_a_record_of_the_first_version_still_checks():
    """It was made on wgpu. Never record it again: users hold files like it."""
    result = emulator.verify(check=SAVED, provider="numpy")
    assert result.passed, str(result)
    assert result.checks[0].compared_tokens == 6


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        ("outputs.1.token_ids.3", lambda token: token + 1, "Request 1: output 3 is token"),
        ("outputs.0.token_ids.0", lambda _: 10**9, "Request 0: output 0 is token"),
        ("outputs.0.token_ids", lambda ids: ids[:-1], "4 entries of token_ids, not 3"),
        ("outputs.0.top_logits.2.4", lambda logit: logit + 0.01, "a logit of output 2 is off"),
        ("outputs.0.top_token_ids.1.3", lambda _: 10**9, "a logit of output 1"),
        ("outputs.0.prompt_token_ids.0", lambda token: token + 1, "the prompt has other tokens"),
        ("outputs.0.experts.2", lambda _: "0 0", "position 2 went to other experts"),
        ("outputs.0.experts.2", lambda _: "1|2 3", "position 2 went to other experts"),
        ("outputs", lambda outputs: outputs[:1], "2 requests ran, not 1"),
        ("collective_payload_bytes.dispatch", lambda size: size + 1, "dispatch carried"),
        ("inputs.seed", lambda _: 1, "went to other experts"),
    ],
)
def test_an_edited_value_fails(check_edited, place, change, message):
    status, text = check_edited(place, change)
    assert status == 1
    assert message in text
    assert "FAILED: values changed" in text


@pytest.mark.parametrize(("tolerance", "status"), [(None, 0), (0.25, 0), (0.15, 1)])
def test_changed_timing_fails_only_past_a_given_tolerance(check_edited, tolerance, status):
    options = ("--timing-tolerance", tolerance) if tolerance else ()
    outcome, text = check_edited("times.mean_ttft_ms", lambda ms: ms / 1.2, *options)
    assert outcome == status
    assert "+20%" in text
    assert "values are the same; simulated times changed" in text


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        ("schema", lambda _: "superchip.result/1", "needs superchip.record/1"),
        ("outputs.0.top_logits.0", lambda _: [], "rows of the same lengths"),
        ("outputs.0.experts.0", lambda _: "one", "is not a whole"),
        ("inputs", lambda inputs: inputs | {"save": "x.json"}, "has the input 'save'"),
        ("inputs.tp", lambda _: "two", "cannot be repeated"),
    ],
)
def test_a_broken_record_is_bad_input(check_edited, place, change, message):
    status, text = check_edited(place, change)
    assert status == 2
    assert message in text


def test_check_takes_what_may_vary_and_refuses_what_contradicts(recorded, tiny):
    def check(*model, **options):
        return emulator.verify(*model, check=recorded, provider="numpy", **options)

    slower = check(nvlink_scale=2, tp=2, prompt=["héllo", "hi"], timing_tolerance=0.001)
    assert (slower.checks[0].passed, slower.passed) == (True, False)
    assert min(change.change for change in slower.timing_changes) > 0
    assert check(tiny(**MLA)).passed
    assert not check(tiny(**MLA, routed_scaling_factor=1.01)).passed
    assert emulator.verify(**slower.inputs).timing_changes == slower.timing_changes
    with pytest.raises(emulator.SuperchipError, match="--tp contradicts"):
        check(tensor_parallel_size=4)
    with pytest.raises(emulator.SuperchipError, match="gh200 has 1"):
        check(chip="gh200")  # Named, it counts although it is the default.


def test_a_record_moves_with_the_files_that_it_names(tiny, tmp_path, monkeypatch):
    (tmp_path / "project" / "records").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    shutil.copy(tiny(**MLA), "config.json")
    write_trace(Path("t.jsonl"), [(0, 40, 3, [1]), (50, 45, 2, [1])])  # One shares a prefix.
    emulator.verify(
        "config.json", trace="t.jsonl", draft="ngram", record="records/r.json", **SEEDED
    )
    monkeypatch.chdir(tmp_path)
    Path("project").rename("moved")
    assert emulator.verify(check="moved/records/r.json", provider="numpy").passed
    first, second = json.loads(Path("moved/records/r.json").read_text())["outputs"]
    assert (len(second["experts"]), second["experts"][:40]) == (46, first["experts"][:40])


def test_a_wrong_plan_is_not_recorded(tiny, tmp_path, monkeypatch):
    def shard_0(self, weight, layer, rank, *rows, read=SeededWeights.read):
        return read(self, weight, layer, 0 if "q_proj" in weight.name else rank, *rows)

    monkeypatch.setattr(SeededWeights, "read", shard_0)
    result = emulator.verify(tiny(), tp=2, osl=2, record=tmp_path / "r.json", **SEEDED)
    assert (result.passed, result.recorded, list(tmp_path.iterdir())) == (False, None, [])


@pytest.mark.parametrize(
    ("fields", "noisy_part", "temperature"),
    [({}, "lm_head", 0), ({}, "lm_head", 1), (MLA, "gate.weight", 0)],
)
def test_near_ties_end_a_comparison_and_do_not_fail_it(
    tiny, tmp_path, monkeypatch, fields, noisy_part, temperature
):
    def rounded(self, weight, *where, read=SeededWeights.read):
        values = read(self, weight, *where).astype(np.float32)
        noise = np.random.default_rng(0).normal(1, 0.005, values.shape)
        return values * noise if noisy_part in weight.name else values

    path, options = tmp_path / "r.json", {"requests": 16, "isl": 8, "osl": 20}
    with monkeypatch.context() as patched:
        patched.setattr(SeededWeights, "read", rounded)
        emulator.verify(tiny(**fields), record=path, temperature=temperature, **options, **SEEDED)
    (check,) = emulator.verify(check=path, provider="numpy", tolerance=0.03).checks
    assert check.passed, check.faults
    assert check.near_tie_experts if fields else check.near_tie_tokens
    assert check.compared_tokens < 16 * 20
    assert not emulator.verify(check=path, provider="numpy").passed


def test_an_edited_sample_is_no_near_tie(tiny, tmp_path):
    path = tmp_path / "r.json"
    emulator.verify(tiny(), record=path, temperature=1, isl=4, osl=3, **SEEDED)
    document = json.loads(path.read_text())
    document["outputs"][0]["token_ids"][2] += 1
    path.write_text(json.dumps(document))
    assert not emulator.verify(check=path, provider="numpy").passed


def test_the_example_suite_passes():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_deployment.py"]
    done = subprocess.run(command, cwd=EXAMPLES / "regression", capture_output=True, text=True)
    assert "3 passed" in done.stdout, done.stdout
