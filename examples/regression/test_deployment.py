"""Guarding a deployment from your own pytest suite. Run `pytest` in this folder.

To make the record, or to accept a change:

    superchip verify --config deployment.toml --isl 16 --osl 8 --record record.json
"""

from pathlib import Path

import pytest

import emulator

HERE = Path(__file__).parent


def test_the_plan_computes_what_the_unsharded_model_does():
    result = emulator.verify(config=HERE / "deployment.toml")
    assert result.passed, str(result)


@pytest.fixture(scope="module")
def repeated():
    return emulator.verify(check=HERE / "record.json", timing_tolerance=0.25)


def test_tokens_logits_and_traffic_are_as_recorded(repeated):
    assert repeated.checks[0].passed, str(repeated)


def test_simulated_times_are_within_a_quarter_of_those_recorded(repeated):
    assert repeated.timing_passed, str(repeated)
