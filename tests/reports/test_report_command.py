import json

import pytest

import emulator
from tests.reports.samples import search_of, validation_of

SIMULATE = "simulate Qwen/Qwen3-0.6B"


@pytest.fixture(autouse=True)
def saved(one_gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = {"result": one_gpu, "plan": search_of(one_gpu), "validation": validation_of()}
    for name, record in records.items():
        (tmp_path / f"{name}.json").write_text(record.model_dump_json())
    (tmp_path / "chips.json").write_text(emulator.chips().model_dump_json())
    (tmp_path / "list.json").write_text("[]")
    (tmp_path / "cut.json").write_text('{"schema": ')
    (tmp_path / "bare.json").write_text('{"schema": "superchip.plan/1"}')


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ("result.json", "Bottleneck"),
        ("plan.json", "\nsuperchip simulate model --tp 1\n"),
        ("validation.json", "Absolute errors by chip"),
        ("result.json plan.json", "B (plan)"),
    ],
)
def test_saved_records_print_in_100_columns(superchip, files, said):
    status, out, _ = superchip("report", *files.split())
    assert status == 0
    assert said in out
    assert max(map(len, out.splitlines())) <= 100


@pytest.mark.parametrize("name", ["result.json", "plan.json", "validation.json"])
def test_a_record_comes_back_as_it_was_saved(superchip, tmp_path, name):
    out = superchip("report", name, "--json")[1]
    assert json.loads(out) == json.loads((tmp_path / name).read_text())


def test_a_saved_run_keeps_its_outputs(tiny):
    ran = emulator.run(tiny(), random_weights=True, provider="numpy", osl=2, save="run.json")
    assert emulator.report("run.json").outputs == ran.outputs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report nowhere.json", "Cannot read nowhere.json"),
        ("report cut.json", "not valid JSON"),
        ("report list.json", "has no schema"),
        ("report chips.json", "has the schema 'superchip.chips/1'"),
        ("report bare.json", "inputs: field required"),
        ("report result.json validation.json", "Report on it alone"),
        ("report" + " result.json" * 9, "The limit is 8"),
        ("report result.json --html result.json", "already an input"),
        ("report result.json --figures plan.json", "it is not a folder"),
        (f"{SIMULATE} --html out --figures out", "already an input or an output"),
        (f"{SIMULATE} --figures no/where", "its folder does not exist"),
        (f"{SIMULATE} --timeline no/where.json", "its folder does not exist"),
        (f"{SIMULATE} --timeline-window 0:5", "needs a --timeline"),
        (f"{SIMULATE} --timeline t.json --mode functional", "a clock that moves"),
        *(
            (f"{SIMULATE} --timeline t.json --timeline-window {window}", "is not START:END")
            for window in ("5", "5:5", "-1:5", "a:b", "nan:", "1:2:3")
        ),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(superchip, tmp_path, arguments, message):
    before = set(tmp_path.iterdir())
    status, out, err = superchip(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err
    assert set(tmp_path.iterdir()) == before
