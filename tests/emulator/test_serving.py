import json

import numpy as np
import pytest
import simpy
from hypothesis import given, settings
from hypothesis import strategies as st

import emulator
from emulator.commands.simulate import DEFAULTS
from emulator.options import SimulateOptions
from emulator.results.gaps import Gaps
from emulator.results.metrics import measure, token_gaps
from emulator.serving.batch import MicroBatch
from emulator.serving.fabric import Fabric, Flow, Link
from emulator.serving.race import Race
from emulator.serving.service import Service
from emulator.setup import set_up
from emulator.workloads.workload import build_workload
from parallelism.plan import Legality
from runtime.models.catalog import find_model
from tests.support import DEEPSEEK, LLAMA_70B, MOE, write_trace
from topologies.errors import SuperchipError

SMALL = "meta-llama/Llama-3.1-8B"


def serve(model, stepwise=False, **given):
    options = SimulateOptions(model, **given)
    workload = build_workload(options, DEFAULTS)
    setup = set_up(options, find_model(model), workload.longest)
    service = Service(setup.deployment, workload, stepwise=stepwise)
    service.run()
    return service


def conversations(seed, count=50):
    """Prompts that often continue, or branch from, earlier ones."""
    rng, rows, fresh = np.random.default_rng(seed), [], iter(range(10**6))
    for time in np.cumsum(rng.exponential(rng.choice([5, 60]), count)):
        ids = rows[rng.integers(len(rows))][3][: rng.integers(4)] if rows else []
        ids = ids + [next(fresh) for _ in range(rng.integers(0 if ids else 1, 3))]
        length = 512 * len(ids) - int(rng.integers(512))
        rows.append((time, length, int(rng.integers(1, 200)), ids))
    return rows


DEPLOYMENTS = [
    (SMALL, {"tp": 1}),
    (SMALL, {"tp": 2, "dp": 3}),
    (SMALL, {"pp": 2, "dp": 2}),
    (SMALL, {"pp": 3, "micro_batches": 1}),
    (SMALL, {"tp": 2, "dp": 2, "prefill_tp": 1, "prefill_dp": 2}),
    (SMALL, {"pp": 2, "prefill_pp": 2, "chip": "gh200", "gpus": 4}),
    ("openai/gpt-oss-20b", {"ep": 4, "dp": 2}),
    ("openai/gpt-oss-20b", {"ep": 3, "prefill_ep": 2}),
    ("zai-org/GLM-5", {"tp": 4, "ep": 16}),
    ("Qwen/Qwen3-30B-A3B", {"ep": 4}),
    (SMALL, {"tp": 2, "draft": "ngram", "draft_paths": 2, "acceptance_rate": 0.63}),
    (SMALL, {"pp": 2, "prefill_tp": 1, "draft": SMALL, "acceptance_rate": 1}),
    ("openai/gpt-oss-20b", {"ep": 4, "draft": "ngram", "draft_tokens": 5}),
    ("zai-org/GLM-5", {"tp": 4, "ep": 16, "draft": "mtp"}),
]
LIMITS = st.fixed_dictionaries(
    {"router": st.sampled_from(["round-robin", "least-loaded", "cache-aware"])},
    optional={
        "kv_cache_tokens": st.integers(2000, 6000),
        "max_num_seqs": st.integers(1, 8),
        "max_num_batched_tokens": st.integers(200, 2000),
        "block_size": st.sampled_from([1, 7, 64]),
        "concurrency": st.integers(1, 30),
        "engine": st.sampled_from(["sglang", "trtllm"]),
        "warmup_requests": st.integers(1, 10),
        "no_prefix_caching": st.booleans(),
        "kv_offload_gb": st.sampled_from([0.05, 0.3]),
        "disk_offload_gb": st.just(0.5),
        "cpu_offload_gb": st.just(1),
    },
)


@settings(max_examples=150)
@given(st.sampled_from(DEPLOYMENTS), LIMITS, st.integers(0, 10**6))
def test_jumping_matches_stepping_and_nothing_is_lost(tmp_path_factory, deployment, limits, seed):
    trace = write_trace(tmp_path_factory.mktemp("trace") / "t.jsonl", conversations(seed))
    model, plan = deployment
    options = {"chip": "gb200-nvl72", "trace": trace} | plan | limits
    jumped, stepped = serve(model, **options), serve(model, stepwise=True, **options)

    (metrics, table), (expected, expected_table) = measure(jumped, 1), measure(stepped, 1)
    for name, column in table.columns.items():
        assert list(column) == pytest.approx(list(expected_table.columns[name]), nan_ok=True), name
    assert metrics.model_dump() == pytest.approx(expected.model_dump())
    for ours, theirs in zip(jumped.replicas, stepped.replicas, strict=True):
        seconds = [account.seconds for account in theirs.ledger.accounts()]
        assert [account.seconds for account in ours.ledger.accounts()] == pytest.approx(seconds)

    served = [request for request in jumped.requests if not request.failure]
    assert all(request.generated == request.output for request in served)
    entrances = jumped.prefillers or jumped.decoders
    assert sum(group.served for replica in entrances for group in replica.groups) == len(served)
    for group in (group for replica in jumped.replicas for group in replica.groups):
        assert group.cache.used() == group.cache.promised == group.running == group.in_flight == 0
        assert all(tier.peak <= tier.capacity for tier in group.cache.tiers)

    # The gaps between tokens add up to the requests' decoding time.
    gaps = token_gaps(jumped)
    measured = [request for request in served if request.measured]
    tokens = sum(request.output - 1 for request in measured)
    if speculation := jumped.deployment.decode.speculation:  # A gap is a step, as clients see it.
        restarts = sum(1 + 2 * request.preemptions for request in measured)
        assert abs(gaps.total - tokens / speculation.tokens_per_step) <= restarts
    else:
        assert gaps.total == tokens
    assert gaps.total * gaps.mean() == pytest.approx(
        sum(r.finished - r.first_token for r in measured)
    )


@settings(max_examples=25)
@given(st.sampled_from(DEPLOYMENTS), LIMITS, st.integers(0, 10**6))
def test_no_step_exceeds_a_limit(tmp_path_factory, deployment, limits, seed):
    trace = write_trace(tmp_path_factory.mktemp("trace") / "t.jsonl", conversations(seed, 25))
    schedule, checked = MicroBatch.schedule, []

    def check(batch):
        load, engine = schedule(batch), batch.replica.engine
        tokens = (load or batch.decode_sizes())[0]
        for cohort in batch.cohorts:
            cache = cohort.group.cache
            lengths = [request.origin + batch.step for request in cohort.decoding]
            assert cohort.blocks() == sum(-(-length // cache.block_size) for length in lengths)
            assert cache.used() <= cache.capacity
            assert cohort.group.running <= engine.max_num_seqs
            if window := batch.replica.window:
                near = sum(min(length, window) for length in lengths)
                assert cohort.near_base + cohort.near_count * batch.step == near
        assert tokens * len(batch.replica.batches) <= engine.max_num_batched_tokens
        checked.append(tokens)
        return load

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MicroBatch, "schedule", check)
        serve(deployment[0], **{"chip": "gb200-nvl72", "trace": trace} | deployment[1] | limits)
    assert any(checked)


@given(st.lists(st.tuples(*[st.integers(1, 9)] * 4), min_size=1, max_size=12), st.integers(0, 100))
def test_percentiles_of_runs_equal_those_of_the_listed_gaps(rows, percent):
    runs = np.array(rows, float) - [0, 1, 0, 0]
    listed = [
        a + b * k
        for a, b, count, weight in runs
        for k in range(int(count))
        for _ in range(int(weight))
    ]
    assert Gaps(runs).percentile(percent) == pytest.approx(np.percentile(listed, percent))
    assert Gaps(runs).mean() == pytest.approx(np.mean(listed))


@settings(max_examples=200)
@given(st.lists(st.tuples(*(st.integers(0, n) for n in (3, 4, 40, 6))), max_size=30))
def test_the_race_agrees_with_comparing_every_group(changes):
    race, lines, step = Race(4), [(0, 0)] * 4, 0

    def times(step):
        return [base + count * step for base, count in lines]

    for group, count, context, wait in changes:
        lines[group] = (context - count * step, count)
        race.update(group, count, *map(float, lines[group]), step)
        step += wait
        if wait % 2:  # Otherwise more changes come first.
            leader = race.leader(step)
            assert leader == np.argmax(times(step))
            assert race.most == max(count for _, count in lines)
            last = race.leads_until(step, step + 20)
            assert times(last)[leader] == max(times(last))
            assert last == step + 20 or np.argmax(times(last + 1)) != leader


def test_transfers_that_end_within_an_instant_join_the_same_step_either_way(tiny):
    options = {"chip": "gb200-nvl72", "tp": 4, "prefill_tp": 2, "engine": "trtllm", "rate": 900}
    options |= {"isl": 12, "osl": 9, "requests": 9, "min_length_ratio": 0.3}
    model = tiny()
    for seed in range(30):
        jumped, stepped = (serve(model, each, seed=seed, **options).requests for each in (0, 1))
        assert [r.finished for r in jumped] == pytest.approx([r.finished for r in stepped], 1e-12)


def test_every_plan_on_eight_gpus_finishes_a_request(tiny):
    model = tiny(**MOE, num_hidden_layers=8, num_attention_heads=8)
    legality = Legality(find_model(model).graph())
    plans = [plan for gpus in (1, 2, 4, 8) for plan in legality.layouts(gpus)]
    for plan in plans:
        degrees = {"tp": plan.tp, "pp": plan.pp, "ep": plan.ep, "attention_dp": plan.attention_dp}
        result = emulator.simulate(model, chip="gb200-8gpu", gpus=8, requests=1, osl=3, **degrees)
        assert (result.metrics.completed, result.plan.gpus) == (1, 8)
    assert len(plans) == 50


def test_a_deadlock_names_the_waiting_gpus(monkeypatch):
    monkeypatch.setattr(MicroBatch, "_admit", lambda *_: None)
    with pytest.raises(SuperchipError, match="Deadlock: GPUs 0 to 1 wait"):
        emulator.simulate(SMALL, chip="gb200-8gpu", tp=2, dp=2, requests=1)


def test_a_full_group_does_not_stall_its_neighbour(tmp_path):
    rows = [(0, 900, 100), (0, 10, 50), (0, 900, 10), (0, 10, 50), (0, 5000, 1)]
    options = {"chip": "gb200-8gpu", "ep": 2, "kv_cache_tokens": 1024}
    result = emulator.simulate(
        "Qwen/Qwen3-30B-A3B", trace=write_trace(tmp_path / "t", rows), **options
    )
    columns = result.requests.columns
    assert columns["e2el_ms"][3] < columns["e2el_ms"][0] < columns["ttft_ms"][2]
    assert (result.metrics.completed, result.metrics.failed) == (4, 1)
    assert result.failures[0].reason == "does not fit the KV cache (1,024 tokens)"


def test_later_arrivals_lengthen_only_later_gaps(tmp_path):
    def gaps(rows):
        (replica,) = serve(SMALL, stepwise=True, trace=write_trace(tmp_path / "t", rows)).decoders
        return np.frombuffer(replica.batches[0].gaps).reshape(-1, 4)[:399, 0]

    alone = gaps([(0, 100, 400)])
    crowded = gaps([(0, 100, 400)] + [(alone[:200].sum() * 1e3, 2000, 400)] * 63)
    assert list(crowded[:195]) == list(alone[:195])
    assert (crowded[205:] > 1.3 * alone[205:]).all()


def test_the_least_recently_used_prefix_goes_first_and_from_its_end(tmp_path):
    first, second = (1024, 1, [0, 1]), (1024, 1, [2, 3])
    rows = [(0, *row) for row in (first, second, (768, 1, [4, 5]), second, first)]
    trace = write_trace(tmp_path / "t", rows)
    result = emulator.simulate(SMALL, trace=trace, concurrency=1, kv_cache_tokens=2560)
    assert list(result.requests.columns["cached_tokens"]) == [0, 0, 0, 1008, 768]


def test_a_cache_transfer_is_priced_and_shares_its_link():
    def moved(requests, **cluster):
        options = {"tp": 1, "prefill_tp": 1, "weights": "fp8", "isl": 4096, "osl": 2}
        options |= {
            "compute_scale": 1e-6,
            "memory_scale": 1e-6,
        }  # so both prompts end together
        return emulator.simulate(LLAMA_70B, requests=requests, **options, **cluster).stats

    one, two = (moved(n, chip="gh200", gpus=2).network_stats for n in (1, 2))
    assert one.total_bytes_transferred == 1_342_177_280
    assert one.simulated_time_ms == pytest.approx(26.8 / 0.95, rel=0.01)  # what a NIC reaches
    assert two.simulated_time_ms == pytest.approx(4 * one.simulated_time_ms, rel=0.01)
    inside = moved(1, chip="gb200-8gpu").nvlink_stats
    assert inside.simulated_time_ms == pytest.approx(1.49 / 0.83, rel=0.01)


def test_transfers_share_only_the_links_that_they_cross_and_only_while_they_last():
    env, ends = simpy.Environment(), {}
    fabric, (one, two, three) = Fabric(env, ends.__setitem__), (Link(), Link(), Link())
    flows = [Flow(0, 0, on, {}, None) for on in ({one: 4.0}, {one: 1.0, two: 0.5}, {three: 4.0})]
    for flow in flows:
        fabric.add(flow)
    env.run()
    assert [ends[flow] for flow in flows] == pytest.approx([5, 2, 4])


@pytest.mark.parametrize(
    ("options", "gpus"),
    [({"ep": 72}, 72), ({"gpus": 1152, "ep": 72, "dp": 16}, 1152), ({"gpus": 144, "ep": 144}, 144)],
)
def test_deepseek_on_racks(options, gpus):
    result = emulator.simulate(DEEPSEEK, chip="gb200-nvl72", **options)
    assert (result.metrics.completed, result.plan.gpus) == (320, gpus)
    assert (result.stats.network_stats.total_bytes_transferred > 0) == (options["ep"] > 72)


def test_pipeline_stages_overlap():
    options = {"chip": "h200-sxm", "tp": 2, "isl": 4096, "osl": 16, "rate": float("inf")}
    one, four = (emulator.simulate(LLAMA_70B, pp=pp, **options).metrics for pp in (1, 4))
    assert 2.5 < four.output_throughput / one.output_throughput < 4.5


def test_tensor_parallelism_is_slower_across_the_network():
    rack, nodes = (
        emulator.simulate(LLAMA_70B, chip=chip, gpus=16, tp=16)
        for chip in ("gb200-nvl72", "gb200-8gpu")
    )
    assert nodes.metrics.mean_tpot_ms > 1.2 * rack.metrics.mean_tpot_ms
    assert rack.stats.network_stats.transfer_count == 0 < nodes.stats.network_stats.transfer_count


def test_the_inputs_repeat_the_result():
    first = emulator.simulate(
        DEEPSEEK, chip="gb200-nvl72", prefill_ep=8, rate=5, min_length_ratio=0.5
    )
    again = emulator.simulate(**json.loads(first.model_dump_json())["inputs"])
    timeless = {"stats": {"wall_clock_time_ms"}}
    assert again.model_dump(exclude=timeless) == first.model_dump(exclude=timeless)
