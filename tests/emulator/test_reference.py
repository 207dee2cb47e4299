"""Real checkpoints against the tokens that transformers generates."""

import json

import pytest

import emulator
from tests.support import FIXTURES

CASES = json.loads((FIXTURES / "greedy.json").read_text())["cases"]
SMOL, GRANITE = dict.fromkeys(case["model"] for case in CASES)
PLANS = {
    SMOL: {"chip": "gb200-nvl72", "tp": 3, "pp": 4, "dp": 2},
    GRANITE: {"chip": "gb200-8gpu", "tp": 2, "attention_dp": 2, "ep": 4, "pp": 2},
}


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("model", PLANS, ids=["smol", "granite"])
def test_greedy_tokens(download, provider, model, sharded):
    cases = [case for case in CASES if case["model"] == model]
    options = {"provider": provider, "osl": 24, "ignore_eos": True} | (
        PLANS[model] if sharded else {}
    )
    result = emulator.run(download(model), prompt=[case["prompt"] for case in cases], **options)
    for output, case in zip(result.outputs, cases, strict=True):
        assert output.prompt_token_ids == case["prompt_token_ids"]
        assert output.token_ids == case["token_ids"]
        assert output.text == case["text"]
    replicas = result.stats.replica_stats
    assert all(served for replica in replicas for served in replica.requests_by_group)
    assert (replicas[0].stage_overlap_ms > 0) == sharded


def test_a_chat_ends_at_its_end_token(download):
    question = "What is the capital of France?"
    result = emulator.run(download(SMOL), prompt=question, chat=True, provider="numpy")
    (output,) = result.outputs
    assert "Paris" in output.text
    assert output.token_ids[-1] == 2
    assert result.metrics.total_output_tokens == len(output.token_ids) < 64
