from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emulator
from emulator.cost.calibration import Calibration, LinkFit, Overheads, Tuning, load_calibration
from emulator.cost.experts import ExpertsTerm, expected_busiest
from emulator.cost.model import CostModel
from emulator.cost.playback import Step, spans, visits
from emulator.cost.pricing import PricedProgram
from emulator.cost.terms import Routes
from parallelism.placement import Placement
from parallelism.plan import Legality, Plan
from parallelism.sharding import shard
from runtime.graph.collectives import AllReduce, Receive
from runtime.graph.graph import rewrite
from runtime.graph.tensors import whole
from runtime.models.catalog import find_model
from tests.support import DEEPSEEK, LLAMA_70B, tiny_graph
from topologies.cluster import Cluster
from topologies.errors import SuperchipError
from topologies.profiles import load_chip

MODELS = [LLAMA_70B, DEEPSEEK, "openai/gpt-oss-20b", "zai-org/GLM-5", "Qwen/Qwen3.5-397B-A17B"]
GRAPHS = {name: find_model(name).graph() for name in MODELS}


def play(costs, placement, steps):
    """Each step is issued at its time. The spans are in the order in which they end."""
    stays = visits(costs, placement, [Step(*step) for step in steps])
    return sorted((span for stay in stays for span in spans(costs, stay)), key=lambda s: s.end)


def priced(program, chip="gb200-nvl72", calibration=None):
    chip = load_chip(chip) if isinstance(chip, str) else chip
    placement = Placement(Cluster(chip, program.plan.gpus), program.plan)
    tuning = Tuning.of(calibration or load_calibration(None), chip.gpu.architecture, "vllm")
    return PricedProgram(program, placement, CostModel(placement.cluster, tuning)), placement


def load(decodes=0, prefill=0, context=1000, groups=1):
    tokens, outputs, pairs = decodes + prefill, decodes + bool(prefill), prefill**2 // 2
    contexts = (decodes * context, decodes * min(context, 128), pairs, pairs // 2, prefill)
    return (tokens, outputs, tokens * groups, decodes, prefill, *contexts, outputs * groups)


def with_link(chip, link, **figures):
    return chip.model_copy(update={link: getattr(chip, link).model_copy(update=figures)})


@st.composite
def steps(draw):
    graph = GRAPHS[draw(st.sampled_from(MODELS))]
    plan = draw(st.sampled_from(list(Legality(graph).layouts(draw(st.sampled_from([4, 12, 16]))))))
    sizes = draw(st.tuples(st.integers(0, 300), st.integers(0, 4000)).filter(any))
    return shard(graph, plan), load(*sizes, groups=plan.attention_dp)


@settings(max_examples=40)
@given(steps())
def test_the_two_grains_agree(step):
    program, sizes = step
    costs, placement = priced(program, "h200-sxm")
    played = play(costs, placement, [(0.0, sizes)])
    assert played[-1].end == pytest.approx(costs.whole.seconds(sizes), rel=1e-6)
    assert sum(stage.seconds(sizes) for stage in costs.stages) == pytest.approx(played[-1].end)


@settings(max_examples=60)
@given(steps(), st.sampled_from(["nvlink", "network", "host_link"]), st.floats(1.01, 50))
def test_a_faster_link_never_lengthens_a_step(step, link, factor):
    (program, sizes), chip = step, load_chip("h200-sxm")
    faster = with_link(chip, link, gb_per_s=getattr(chip, link).gb_per_s * factor)
    assert priced(program, faster)[0].whole.seconds(sizes) <= priced(program, chip)[
        0
    ].whole.seconds(sizes)


def test_micro_batches_overlap_in_the_timeline():
    costs, placement = priced(shard(GRAPHS[LLAMA_70B], Plan(pp=2)))
    spans = play(costs, placement, [(0.0, load(8))] * 2)
    assert spans[-1].end == pytest.approx(1.5 * costs.whole.seconds(load(8)), rel=0.02)


def test_a_mismatched_exchange_names_the_waiting_ranks():
    def widen(op):
        return replace(op, inputs=(replace(op.inputs[0], axis=whole(21)),))

    program = rewrite(shard(tiny_graph(), Plan(tp=2, pp=2)), Receive, widen)
    with pytest.raises(SuperchipError, match="GPUs 2 to 3 wait for 42 bytes a token from stage 0"):
        play(*priced(program), [(0.0, load(1))])


@pytest.mark.parametrize(("chip", "link"), [("h100-sxm", "nvlink"), ("gh200", "network")])
def test_an_all_reduce_takes_a_rings_time(chip, link):
    chip = with_link(load_chip(chip), link, gb_per_s=50, latency_us=0)
    program = shard(tiny_graph(hidden_size=5000, num_attention_heads=8), Plan(tp=8))
    ideal = Calibration(links={"all_reduce/hopper/vllm": LinkFit(bulk_rate=1)})
    costs, _ = priced(program, chip, ideal)
    term = next(term for term in costs.terms[0] if isinstance(term.op, AllReduce))
    reached = 0.95 if link == "network" else 1
    assert term.parts(np.array(10_000.0)).seconds == pytest.approx(3.5e-3 / reached)  # of 100 MB
    fitted = next(t for t in priced(program, chip)[0].terms[0] if isinstance(t.op, AllReduce))
    assert fitted.parts(np.array(10_000.0)).seconds >= 3.5e-3
    assert term.traffic.wire == {link: 2 * 7 * 10_000}


def experts_term(plan):
    uniform = {"overheads": {"blackwell/vllm": Overheads(imbalance=0)}}
    calibration = load_calibration(None).model_copy(update=uniform)
    costs, _ = priced(shard(GRAPHS[DEEPSEEK], plan), calibration=calibration)
    return next(term for term in costs.terms[0] if isinstance(term, ExpertsTerm))


def test_one_token_reads_only_its_own_experts():
    assert expected_busiest(experts_term(Plan()).op, np.array(1.0), 2.0) == pytest.approx((8, 8))


@pytest.mark.parametrize("ep", [1, 8, 72])
@pytest.mark.parametrize("tokens", [1, 8, 64, 2000])
def test_expected_routing_costs_what_random_routing_does(ep, tokens):
    term = experts_term(Plan(attention_dp=ep, ep=ep))
    chosen = np.random.default_rng(0).random((tokens, 58, 256)).argsort(axis=2)[:, :, :8]
    real, _ = term.routed(Routes(chosen, np.zeros(tokens, int)))
    assert 58 * term.parts(np.array(float(tokens))).seconds == pytest.approx(real, rel=0.15)


def test_a_batch_sent_to_one_ranks_experts_is_slower():
    term, senders = experts_term(Plan(attention_dp=8, ep=8)), np.zeros(8000, int)
    spread = np.arange(8000 * 58 * 8).reshape(58, 8000, 8).swapaxes(0, 1) % 256
    assert (
        term.routed(Routes(spread % 32, senders))[0] > 4 * term.routed(Routes(spread, senders))[0]
    )


def test_one_token_costs_the_weight_read_and_an_adjustable_overhead():
    options = {"isl": 1, "osl": 1, "requests": 1}
    bare, slow = (
        emulator.simulate("Qwen/Qwen3-32B", step_overhead_ms=ms, **options) for ms in (0, 5)
    )
    assert bare.metrics.mean_ttft_ms > 64e9 / 4.9e12 * 1e3
    assert slow.metrics.mean_ttft_ms - bare.metrics.mean_ttft_ms == pytest.approx(5)
    assert slow.step_time[0].by_category_ms["overhead"] > 5


def test_each_scale_lengthens_its_part_and_all_three_the_whole():
    def duration(**scales):
        return emulator.simulate(
            LLAMA_70B, chip="h200-sxm", tp=4, requests=32, **scales
        ).metrics.duration_s

    names, plain = ("compute_scale", "memory_scale", "nvlink_scale"), duration()
    assert all(1.03 * plain < duration(**{name: 2}) < 1.9 * plain for name in names)
    assert duration(**dict.fromkeys(names, 2)) == pytest.approx(2 * plain)


def test_a_chip_with_half_the_bandwidth_takes_twice_as_long_and_is_marked(tmp_path):
    (tmp_path / "half.toml").write_text('extends = "gh200"\ngpu.hbm_gb_per_s = 2450')
    options = {"isl": 16, "osl": 500, "requests": 1}
    full, half = (
        emulator.simulate("Qwen/Qwen3-32B", chip=c, **options)
        for c in ("gh200", tmp_path / "half.toml")
    )
    matmuls = [result.step_time[0].by_category_ms["matmul"] for result in (full, half)]
    assert matmuls[1] == pytest.approx(2 * matmuls[0], rel=0.08)
    assert half.timing_basis.startswith("Uncalibrated: data sheet only")
    assert full.timing_basis.startswith("Carried over from h100-sxm and h200-sxm")
    measured = emulator.simulate("Qwen/Qwen3-32B", chip="gb200-8gpu", **options).timing_basis
    assert measured.startswith("Measured on this chip: the median error is")
