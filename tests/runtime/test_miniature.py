import pytest

from parallelism.plan import Legality, Plan
from parallelism.sharding import shard
from runtime.graph.attention import Attention
from runtime.graph.experts import Route
from runtime.graph.tensors import Split
from runtime.models.catalog import built_in_shapes, find_model
from runtime.models.miniature import miniature
from tests.support import DEEPSEEK, FIXTURES

MODELS = [*built_in_shapes(), *sorted((FIXTURES / "families").iterdir())]


def kinds_of_layer(graph):
    return [
        [(type(op), op.name, isinstance(op, Attention) and bool(op.window)) for op in block.ops]
        for block in graph.blocks
    ]


def routing(graph):
    return [(op.top_k, op.groups, op.top_groups) for op, _ in graph.ops(Route)]


@pytest.mark.parametrize("name", MODELS, ids=lambda name: str(name).rsplit("/")[-1])
def test_a_miniature_keeps_what_sharding_depends_on(name):
    model = find_model(name)
    real, small = model.graph(), miniature(model).graph()
    assert small.parameters() <= min(real.parameters(), 150e6)
    assert (kinds_of_layer(small), routing(small)) == (kinds_of_layer(real), routing(real))
    assert all(op.window <= 12 for op, _ in small.ops(Attention) if op.window)
    for split in (Split.HEADS, Split.KV_HEADS, Split.EXPERTS):
        assert small.counts(split) == real.counts(split)

    def remainders(graph, split, parts):
        return {count % parts for count in graph.counts(split)}

    for split in (Split.FFN, Split.VOCABULARY, Split.EXPERT_FFN):
        for tp in Legality(real).tp_sizes:
            assert remainders(small, split, tp) == remainders(real, split, tp)
    for ranks in range(2, 72):
        if any(remainders(real, Split.EXPERT_FFN, ranks)):
            assert any(remainders(small, Split.EXPERT_FFN, ranks))


@pytest.mark.parametrize("name", [DEEPSEEK, "Qwen/Qwen3-30B-A3B", "meta-llama/Llama-3.1-70B"])
def test_every_pipeline_is_legal_and_uneven_ones_stay_uneven(name):
    model = find_model(name)
    layers = model.config.layers
    for pp in range(1, layers + 1):
        small = miniature(model, pp).graph()
        Legality(small).check(Plan(pp=pp))
        assert small.depth % pp or not layers % pp
    assert miniature(model, 9) == miniature(model)
    assert len(shard(miniature(model, layers).graph(), Plan(pp=layers)).stages) == layers
