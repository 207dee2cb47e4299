from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parallelism.plan import Legality, Plan
from parallelism.sharding import even_spans, shard
from runtime.graph.attention import Attention
from runtime.graph.collectives import AllReduce, Send
from runtime.graph.experts import Experts
from runtime.graph.graph import rewrite
from runtime.graph.tensors import Axis, Role, Split
from runtime.weights.seeded import SeededWeights
from tests.support import MLA, MOE, WINDOWED, logits, same, tiny_graph, unsharded_logits
from topologies.errors import SuperchipError

FAMILIES = [{}, {"model_type": "qwen2"}, {"model_type": "qwen3"}, MOE, MLA, WINDOWED]
FAMILIES += [MOE | {"model_type": "granitemoe"}, MOE | {"model_type": "minimax_m2"}]


@st.composite
def shapes(draw):
    kv_heads = draw(st.sampled_from([1, 2, 3, 4]))
    fields = draw(st.sampled_from(FAMILIES)) | {
        "num_hidden_layers": draw(st.integers(1, 5)),
        "hidden_size": draw(st.integers(5, 19)),
        "intermediate_size": draw(st.integers(1, 13)),
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * draw(st.sampled_from([1, 2, 3])),
        "vocab_size": draw(st.integers(10, 23)),
        "tie_word_embeddings": draw(st.booleans()),
    }
    if "num_local_experts" in fields:
        fields["num_local_experts"] = draw(st.integers(2, 9))
    return fields


def is_legal(fields, plan):
    """The rule as the manual gives it."""
    heads, kv_heads = fields["num_attention_heads"], fields["num_key_value_heads"]
    experts, latent = fields.get("num_local_experts", 0), "kv_lora_rank" in fields
    if latent and fields["num_hidden_layers"] == 1:
        experts = 0  # its one layer is dense
    return (
        heads % plan.tp == 0
        and (latent or kv_heads % plan.tp == 0 or plan.tp % kv_heads == 0)
        and plan.pp <= fields["num_hidden_layers"]
        and plan.stage_gpus % plan.ep == 0
        and (plan.ep <= experts if experts else plan.ep == plan.attention_dp == 1)
    )


degrees = st.integers(1, 6)


@settings(max_examples=300)
@given(shapes(), st.builds(Plan, tp=degrees, pp=degrees, ep=degrees, attention_dp=degrees))
def test_exactly_the_illegal_plans_are_refused(fields, plan):
    legality = Legality(tiny_graph(**fields))
    if is_legal(fields, plan):
        assert plan in legality.layouts(plan.gpus)
        legality.check(plan)
    else:
        with pytest.raises(SuperchipError, match=r"--[a-z-]+ \d+ .* Legal sizes: 1"):
            legality.check(plan)


@st.composite
def sharded_shapes(draw):
    graph = tiny_graph(**draw(shapes()))
    plans = [plan for gpus in range(12, 0, -1) for plan in Legality(graph).layouts(gpus)]
    return graph, draw(st.sampled_from(plans))


@settings(max_examples=150)
@given(sharded_shapes())
def test_any_legal_plan_gives_the_unsharded_logits(case):
    graph, plan = case
    assert same(logits(shard(graph, plan)), unsharded_logits(graph))


@pytest.mark.usefixtures("device")
@settings(max_examples=8)
@given(sharded_shapes())
def test_any_legal_plan_gives_the_unsharded_logits_on_wgpu(case):
    graph, plan = case
    assert same(
        logits(shard(graph, plan), "wgpu", (2, 1, 1)), unsharded_logits(graph, lengths=(2, 1, 1))
    )


@pytest.mark.parametrize("name", ["hidden", "o_proj.0", "down_proj.0"])
def test_removing_one_collective_is_noticed(provider, name):
    graph = tiny_graph()

    def drop(op):
        return Send(op.name, op.inputs, op.outputs) if op.outputs[0].name == name else op

    faulty = rewrite(shard(graph, Plan(tp=2)), AllReduce, drop)
    assert not same(logits(faulty, provider, [1]), unsharded_logits(graph, lengths=[1]))


@pytest.mark.parametrize("split", [Split.HEADS, Split.KV_HEADS, Split.EXPERT_FFN])
def test_giving_two_ranks_the_same_shard_is_noticed(provider, split):
    graph = tiny_graph(**MOE)
    program = shard(graph, Plan(tp=2))

    def repeat(axis):
        return replace(axis, spans=axis.spans[:1] * 2) if axis.split is split else axis

    expected = unsharded_logits(graph, lengths=[1])
    assert same(logits(program, provider, [1]), expected)
    assert not same(logits(rewrite(program, Axis, repeat), provider, [1]), expected)


def test_kv_heads_are_replicated_when_there_are_fewer_than_ranks():
    graph = tiny_graph(model_type="qwen3", num_attention_heads=8)
    program = shard(graph, Plan(tp=4))
    ((attention, _),) = program.stages[0].ops(Attention)
    assert [list(span) for span in attention.kv_heads.spans] == [[0], [0], [1], [1]]
    assert same(logits(program), unsharded_logits(graph))


def test_a_refusal_names_the_heads_and_the_sizes_that_they_allow():
    legality = Legality(tiny_graph(num_attention_heads=28, num_key_value_heads=4))
    with pytest.raises(SuperchipError, match=r"tp 8 .* 28 query heads and 4 KV .* 1, 2, 4, 28\.$"):
        legality.check(Plan(tp=8))


class NegativeLogits(SeededWeights):
    """The stream is large and positive throughout, and the head negative."""

    def read(self, weight, *where):
        shard = super().read(weight, *where)
        if weight.role is not Role.EMBEDDING:
            return shard
        return (abs(shard) * (-1 if "head" in weight.name else 1000)).astype(shard.dtype)


def test_padding_is_never_chosen_when_every_real_logit_is_negative(provider):
    program = shard(tiny_graph(vocab_size=10), Plan(tp=4))
    actual = logits(program, provider, [1], NegativeLogits(0))
    assert actual.shape == (2, 10)
    assert (actual < 0).all()


def test_experts_split_unevenly_and_each_has_one_owner():
    graph = tiny_graph(**MOE | {"num_local_experts": 30})
    program = shard(graph, Plan(attention_dp=8, ep=8))
    ((experts, _),) = program.stages[0].ops(Experts)
    assert [len(span) for span in experts.experts.spans] == [4, 4, 4, 4, 4, 4, 3, 3]
    assert [expert for span in experts.experts.spans for expert in span] == list(range(30))
    assert same(logits(program), unsharded_logits(graph))
    assert [len(span) for span in even_spans(256, 72)] == [4] * 40 + [3] * 32


def test_layers_split_unevenly():
    stages = shard(tiny_graph(num_hidden_layers=61), Plan(pp=8)).stages
    assert [stage.depth for stage in stages] == [8] * 5 + [7] * 3
    graph = tiny_graph(num_hidden_layers=5)
    assert same(logits(shard(graph, Plan(pp=3))), unsharded_logits(graph))
    with pytest.raises(SuperchipError, match="5 layers"):
        Legality(graph).check(Plan(pp=6))


def test_ranks_that_receive_nothing_still_join_the_exchange(provider):
    graph = tiny_graph(**MOE)
    actual = logits(shard(graph, Plan(attention_dp=8, ep=8)), provider, [1])
    assert same(actual, unsharded_logits(graph, lengths=[1]))
    assert np.isfinite(actual).all()
