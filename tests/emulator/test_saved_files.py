"""Files that version 1 of each format wrote. They are never written again."""

import json
from pathlib import Path

import pytest

import emulator
from emulator.cost.calibration import load_calibration

SAVED = Path(__file__).parent / "records"


def holds(whole, part):
    """Later versions may add fields."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("kind", ["simulate", "run", "plan", "validation"])
def test_a_saved_result_opens_whole(kind, superchip):
    file = SAVED / f"{kind}-1.json"
    opened = json.loads(emulator.report(file).model_dump_json())
    assert holds(opened, json.loads(file.read_text()))
    assert superchip("report", file)[0] == 0


def test_a_saved_calibration_opens_whole():
    file = SAVED / "calibration-1.json"
    assert holds(json.loads(load_calibration(file).text()), json.loads(file.read_text()))
    result = emulator.simulate("Qwen/Qwen3-32B", calibration=file, requests=1)
    assert (
        result.inputs["step_overhead_ms"]
        == json.loads(file.read_text())["overheads"]["hopper/vllm"]["step_ms"]
    )
