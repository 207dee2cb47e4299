"""Each family against the logits that transformers gave for a tiny checkpoint."""

import numpy as np
import pytest

from parallelism.plan import Plan
from parallelism.sharding import shard
from runtime.models.catalog import find_model
from runtime.providers.base import Chunk
from runtime.weights.checkpoint import Checkpoint
from tests.support import FIXTURES, compiled, same

FOLDERS = sorted((FIXTURES / "families").iterdir())


def check(folder, provider, sharded):
    model, expected = find_model(folder), np.load(folder / "expected.npz")
    plan = Plan(tp=4, pp=2) if sharded else Plan()
    if sharded and model.config.experts:
        plan = Plan(tp=4, pp=2, attention_dp=2, ep=4)
    kernel = compiled(shard(model.graph(), plan), provider, Checkpoint(folder))
    tokens, pages, group = expected["tokens"].tolist(), [7, 2, 5, 0, 9], plan.attention_dp - 1
    chunks = [Chunk(tokens[a:b], a, pages, group, outputs=b - a) for a, b in ((0, 10), (10, 19))]
    actual = np.concatenate([kernel.execute([chunk], logits=True).logits for chunk in chunks])
    assert same(actual, expected["logits"])


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_numpy_matches_transformers(folder, sharded):
    check(folder, "numpy", sharded)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_sharded_wgpu_matches_transformers(folder):
    check(folder, "wgpu", sharded=True)


def test_gemma_in_the_older_spelling_is_the_same_model(tiny):
    fields = {"model_type": "gemma3_text", "num_hidden_layers": 3, "query_pre_attn_scalar": 9}
    fields |= {"sliding_window": 5, "sliding_window_pattern": 2, "rope_local_base_freq": 20}
    fields |= {"rope_theta": 50, "rope_scaling": {"rope_type": "linear", "factor": 8}}
    assert find_model(tiny(**fields)).graph() == find_model(FIXTURES / "families/gemma3").graph()
