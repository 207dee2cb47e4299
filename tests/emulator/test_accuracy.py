import csv
import json
from pathlib import Path

import numpy as np
import pytest

import emulator
from emulator.accuracy.kernel_fit import fit_kernels
from emulator.accuracy.kernel_tables import read_kernels
from emulator.commands.simulate import DEFAULTS
from emulator.cost.calibration import SHIPPED, load_calibration
from emulator.estimate import SteadyState, estimate
from emulator.options import SimulateOptions
from emulator.setup import set_up
from emulator.workers import workers
from runtime.models.catalog import find_model
from tests.support import DEEPSEEK, LLAMA_70B
from topologies.errors import SuperchipError

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = "meta-llama/Llama-3.1-8B"


def overall(result):
    return next(part.errors for part in result.slices if part.by == "all")


def test_gh200_throughput_is_predicted_without_having_been_fitted():
    result = emulator.validate(EXAMPLES / "gh200.csv")
    assert result.coverage == 1
    assert overall(result)["output_throughput"].median <= 0.12
    assert not any(chip.startswith("gh200") for chip in load_calibration(None).errors)


def test_the_error_on_a_fixed_sample_does_not_grow(shared_data, tmp_path):
    header, *lines = (shared_data / "serving" / "measurements.csv").read_text().splitlines()
    sample = [line for line in lines if int(line.split(",")[10]) <= 256][::12]
    (tmp_path / "sample.csv").write_text("\n".join([header, *sample]))
    result = emulator.validate(tmp_path / "sample.csv")
    errors = overall(result)
    assert (result.coverage, len(sample) > 120) == (1, True)
    # A little above what the shipped calibration scores on these rows.
    assert errors["tpot_ms"].median <= 0.057
    assert errors["tpot_ms"].mean <= 0.083
    assert errors["ttft_ms"].median <= 0.183


def test_kernel_shapes_left_out_of_the_fit(shared_data):
    with workers() as pool:
        fits, errors = fit_kernels(pool, read_kernels(shared_data / "kernels"))
    assert len(errors) == 11
    assert all(family.median <= 0.12 for family in errors.values())
    shipped = load_calibration(None)
    assert fits.keys() == shipped.kernels.keys() | shipped.links.keys()


def test_a_row_is_the_very_simulation_and_bad_rows_count_against_coverage(superchip, tmp_path):
    table, predictions = tmp_path / "rows.csv", tmp_path / "out.csv"
    table.write_text(
        "My runs\n\nID;Chip;Model;TP;isl;osl;Concurrency;max-num-seqs;TPOT_ms;Notes\n"
        f"=1+1;H200-SXM;{SMALL};2;100;20;4;2;5,5;fine\n"
        f"b;h200-sxm;{SMALL};3;100;20;4;;5;no such plan\n"
        f"c;h200-sxm;{LLAMA_70B};1;100;20;4;;30;needs more memory\n"
    )
    status, out, err = superchip("validate", table, "--predictions", predictions, "--json")
    first, illegal, tight = json.loads(out)["predictions"]
    options = {"chip": "h200-sxm", "tp": 2, "isl": 100, "osl": 20, "concurrency": 4}
    expected = emulator.simulate(SMALL, max_num_seqs=2, **options).metrics.mean_tpot_ms
    assert (status, first["measured"], first["predicted"]["tpot_ms"]) == (
        0,
        {"tpot_ms": 5.5},
        expected,
    )
    assert (illegal["predicted"], "Legal sizes" in illegal["note"]) == ({}, True)
    assert tight["note"] == "Memory use raised to 0.98."
    assert json.loads(out)["coverage"] == 2 / 3
    assert "ignored: Notes" in err
    rows = list(csv.reader(predictions.read_text().splitlines()))
    assert rows[0] == ["id", "ttft_ms", "tpot_ms", "output_throughput"]
    assert (rows[1][0], rows[2]) == ("'=1+1", ["b", "", "", ""])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model,concurency,tpot_ms\nm,4,5", "Did you mean concurrency"),
        ("model,tpot_ms\nm,0", "line 2: tpot_ms is '0', but must be above zero"),
        ("model,isl,tpot_ms\nm,long,5", "line 2: isl"),
        ("chip,tpot_ms\ngh200,5", "no column model"),
        ("model,latency\nm,5", "one of ttft_ms"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, text, message):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(SuperchipError, match=message):
        emulator.validate(tmp_path / "rows.csv")


def test_a_handful_of_measurements_refit_the_overheads(tmp_path):
    table, saved = tmp_path / "mine.csv", tmp_path / "mine.json"
    lines = ["model,isl,osl,min_length_ratio,concurrency,ttft_ms,tpot_ms"]
    for users in (1, 2, 4, 8, 16, 32):
        options = {"isl": 500, "osl": 100, "min_length_ratio": 0.5, "concurrency": users}
        slow = emulator.simulate(SMALL, step_overhead_ms=2.5, **options).metrics
        lines.append(f"{SMALL},500,100,0.5,{users},{slow.mean_ttft_ms},{slow.mean_tpot_ms}")
    table.write_text("\n".join(lines))
    emulator.calibrate(table, save=saved)
    before, after = (
        overall(emulator.validate(table, calibration=c))["tpot_ms"] for c in (None, saved)
    )
    assert after.median < 0.05 < 0.2 < before.median

    mine, shipped = load_calibration(saved), load_calibration(None)
    assert mine.kernels == shipped.kernels
    assert mine.overheads["blackwell/vllm"] == shipped.overheads["blackwell/vllm"]
    assert "6 fitted runs" in emulator.simulate(SMALL, calibration=saved, requests=1).timing_basis


def test_a_calibration_file_is_checked(tmp_path):
    assert load_calibration(None).text() == SHIPPED.read_text()
    file = tmp_path / "calibration.json"
    for content, message in (
        ({}, "schema"),
        ({"schema": "superchip.calibration/1", "overheads": {"a": {"step_ms": -1}}}, "step_ms"),
    ):
        file.write_text(json.dumps(content))
        with pytest.raises(SuperchipError, match=message):
            emulator.simulate(SMALL, calibration=file)


@pytest.mark.parametrize(
    ("model", "plan"),
    [(LLAMA_70B, {"tp": 4}), (DEEPSEEK, {"ep": 16}), (LLAMA_70B, {"tp": 4, "prefill_tp": 4})],
)
@pytest.mark.parametrize("users", [16, 128])
def test_the_steady_state_estimate_is_near_the_simulation(model, plan, users):
    options = {"chip": "gb200-nvl72", "min_length_ratio": 0.5, "concurrency": users} | plan
    deployment = set_up(SimulateOptions(model, **options), find_model(model), 2000).deployment
    state = SteadyState.of(deployment, users, 0.75 * DEFAULTS.isl, 0.75 * DEFAULTS.osl, 0.1)
    estimated = estimate(state.regime, state.times(deployment.cost))
    simulated = emulator.simulate(model, **options).metrics
    assert estimated.tpot * 1e3 == pytest.approx(np.array([simulated.mean_tpot_ms]), rel=0.15)
