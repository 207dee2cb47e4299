"""Right plans pass, and each planted fault is caught and located."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import emulator
from emulator.commands.graph import kernel_digest
from emulator.verification import rig, ties
from emulator.verification.script import STEP_TOKENS, seeded_cases, steps
from parallelism.plan import Plan
from runtime.graph.collectives import AllReduce, Dispatch
from runtime.graph.graph import Block
from runtime.models.catalog import find_model
from runtime.weights.seeded import SeededWeights
from tests.support import DEEPSEEK, FIXTURES, MLA, MOE, RACK, WINDOWED

EXAMPLES = FIXTURES.parents[1] / "examples"


def verify(model, provider="numpy", **options):
    return emulator.verify(model, provider=provider, random_weights=True, **RACK | options)


def place_of(result):
    (check,) = result.checks
    assert not result.passed
    found = check.divergence
    return found.phase, found.layer, found.op, found.ranks


@pytest.fixture
def rewrite_layer(monkeypatch):
    """Plants a fault in the sharding pass: one layer's ops are changed under any real plan."""

    def plant(layer, change):
        def faulty(graph, plan, shard=rig.shard):
            program = shard(graph, plan)
            if plan == Plan():
                return program
            stages = []
            for stage in program.stages:
                layers = list(stage.unrolled())[1:-1]
                body = (
                    Block(tuple(change(b.ops)) if n == layer else b.ops, (n,)) for n, b in layers
                )
                stages.append(replace(stage, body=tuple(body)))
            return replace(program, stages=tuple(stages))

        monkeypatch.setattr(rig, "shard", faulty)

    return plant


@pytest.fixture
def misread(monkeypatch):
    """Plants a fault in loading: in layer 1, ranks get the slices of others."""

    def plant(name, ranks):
        def read(self, weight, layer, rank, *rows, read=SeededWeights.read):
            hit = name in weight.name and layer == 1 and weight.shards > 1
            return read(self, weight, layer, ranks.get(rank, rank) if hit else rank, *rows)

        monkeypatch.setattr(SeededWeights, "read", read)

    return plant


@pytest.fixture
def wrap_kernel(monkeypatch):
    """Plants a fault around the steps of each kernel with several ranks."""

    def plant(around):
        def faulty(program, *arguments, compile_program=rig.compile_program):
            kernel = compile_program(program, *arguments)
            if program.plan != Plan():
                plain = kernel.execute
                kernel.execute = lambda chunks, **how: around(
                    kernel, chunks, lambda: plain(chunks, **how), how["watch"]
                )
            return kernel

        monkeypatch.setattr(rig, "compile_program", faulty)

    return plant


@pytest.mark.parametrize(
    ("fields", "plan"),
    [
        (MLA, {"tp": 2, "attention_dp": 3, "ep": 3, "pp": 2}),
        (WINDOWED, {"tp": 4, "ep": 2, "prefill_ep": 2, "prefill_pp": 2, "block_size": 4}),
    ],
)
def test_a_right_plan_passes(tiny, provider, fields, plan):
    result = verify(tiny(**fields), provider, prompt=["a", "bc"], temperature=1, **plan)
    (check,) = result.checks
    assert result.passed
    assert 0 < check.max_logit_error < 1e-5
    assert (check.plan.tp, check.plan.ep, result.provider) == (plan["tp"], plan["ep"], provider)
    assert bool(check.plan.prefill) == ("prefill_ep" in plan)


def test_a_checkpoint_is_proved_with_its_own_weights():
    folder = FIXTURES / "families" / "minimax_m2"
    result = emulator.verify(folder, provider="numpy", tp=2, ep=2, **RACK)
    assert result.passed
    assert "seeded" not in result.basis


def test_a_671b_plan_executes_in_miniature(superchip, device):
    plan = ("--chip", "gb200-nvl72", "--tp", 8, "--pp", 9, "--miniature")
    status, out, _ = superchip("verify", DEEPSEEK, *plan, "--isl", 4, "--osl", 1)
    assert status == 0
    assert "miniature" in out
    assert max(map(len, out.splitlines())) <= 100


def test_all_plans_are_the_legal_ones_each_once(tiny, kernels):
    result = verify(tiny(**MOE), chip="gb200-8gpu", gpus=4, isl=4, osl=2)
    legal = [
        (tp, groups, pp, ep)
        for tp, groups, pp, ep in product((1, 2, 4), range(1, 5), (1, 2), range(1, 5))
        if tp * groups * pp <= 4 and tp * groups % ep == 0
    ]
    plans = [check.plan for check in result.checks]
    assert sorted((p.tp, p.attention_dp, p.pp, p.ep) for p in plans) == legal
    assert result.passed
    assert len(kernels) == len(legal) + 1  # and the reference


def test_most_experts_get_a_token_and_the_share_is_reported(tiny):
    (check,) = verify("Qwen/Qwen3-30B-A3B", miniature=True, tp=1).checks
    assert check.experts_reached > 0.8
    (check,) = verify(tiny(**MOE | {"num_local_experts": 64}), tp=1, isl=1, osl=1).checks
    assert check.experts_reached < 0.6  # 18 tokens, each with two choices


def test_all_plans_leaves_out_those_that_the_real_shape_does_not_fit():
    options = {"chip": "h100-sxm", "gpus": 2, "weights": "fp8", "isl": 2, "osl": 1}
    result = verify("meta-llama/Llama-3.1-70B", miniature=True, **options)
    assert [check.plan.gpus for check in result.checks] == [2, 2]
    assert result.plans_that_do_not_fit == 1


@pytest.mark.parametrize(("groups", "longest"), [(1, 24), (72, 24), (3, 2), (5, 1000)])
def test_each_group_gets_unequal_requests_and_then_sits_idle(groups, longest):
    cases = seeded_cases(2 * groups + 1, longest, 3, 50, seed=0)
    played = list(steps(cases, (groups, groups), 16))
    fed, lengths = [[] for _ in cases], [set() for _ in range(groups)]
    for step in played:
        assert sum(len(chunk.tokens) for chunk in step.chunks) <= STEP_TOKENS
        for request, chunk in zip(step.requests, step.chunks, strict=True):
            assert chunk.start == len(fed[request])
            fed[request] += chunk.tokens
            lengths[chunk.group].add(cases[request].prompt)
    assert fed == [case.tokens for case in cases]
    assert min(map(len, lengths)) > 1
    assert (played[-1].decoding, played[-1].requests) == (True, [0])


def test_a_dropped_all_reduce_is_located(superchip, tiny, provider, rewrite_layer):
    def drop(ops):
        at = next(i for i, op in enumerate(ops) if isinstance(op, AllReduce))
        return [*ops[: at - 1], replace(ops[at - 1], outputs=ops[at].outputs), *ops[at + 1 :]]

    rewrite_layer(1, drop)
    plan = ("--chip", "gb200-8gpu", "--tp", 2, "--pp", 2, "--provider", provider)
    status, out, _ = superchip("verify", tiny(), "--random-weights", *plan)
    text = " ".join(out.split())
    assert status == 1
    assert "layer 1, op o_proj, rank 0 (and 1 more) of stage 1, in prefill" in text
    assert "an all-reduce is missing" in text


def test_experts_that_are_loaded_on_each_others_ranks_are_located(tiny, provider, misread):
    misread("experts", {2: 3, 3: 2})
    assert place_of(verify(tiny(**MOE), provider, ep=4)) == ("prefill", 1, "experts", [2, 3])
    assert place_of(verify(tiny(**MOE), tp=4, ep=4)) == ("prefill", 1, "experts", [2, 3])


def test_a_dispatch_to_swapped_owners_is_located(tiny, provider, rewrite_layer):
    def swap(op):
        a, b, c, d = op.experts.spans
        return replace(op, experts=replace(op.experts, spans=(a, c, b, d)))

    rewrite_layer(1, lambda ops: [swap(op) if isinstance(op, Dispatch) else op for op in ops])
    assert place_of(verify(tiny(**MOE), provider, ep=4)) == ("prefill", 1, "experts", [1, 2])


def test_a_shifted_kv_slice_is_located(tiny, provider, misread):
    misread("k_proj", {1: 2})  # Ranks hold KV heads 0, 0, 1, 1.
    assert place_of(verify(tiny(), provider, tp=4)) == ("prefill", 1, "qkv_proj", [1])


def test_a_wrong_term_of_a_sum_is_traced_to_its_rank(tiny, misread):
    misread("o_proj", {2: 0})
    assert place_of(verify(tiny(), tp=4)) == ("prefill", 1, "o_proj", [2])


def test_a_shifted_slice_in_the_hand_over_is_located(tiny, monkeypatch):
    def shifted(source, pages, target, _, move=rig.move_cache):
        move(source, pages, target, pages)
        target.write_cache(1, pages, np.roll(target.read_cache(1, pages), 1, axis=1))

    monkeypatch.setattr(rig, "move_cache", shifted)
    assert place_of(verify(tiny(), tp=4, prefill_tp=2)) == ("decode", 1, "attention", [0, 2])


def test_a_stale_cache_row_is_located(tiny, provider, wrap_kernel):
    def forget(kernel, chunks, execute, _):
        """On rank 1, the first request's first decoded row goes back to what it held before."""
        chunk = chunks[0]
        if chunk.start != 24:
            return execute()
        before = kernel.read_cache(1, chunk.pages).copy()
        outputs = execute()
        entries = kernel.read_cache(1, chunk.pages).copy()
        entries[chunk.start, 1] = before[chunk.start, 1]
        kernel.write_cache(1, chunk.pages, entries)
        return outputs

    wrap_kernel(forget)
    assert place_of(verify(tiny(), provider, tp=2)) == ("decode", 1, "attention", [1])


def test_a_users_kernel_that_is_wrong_only_when_sharded_is_located(tiny, device, tmp_path):
    source = (EXAMPLES / "swiglu.wgsl").read_text()
    first_ranks_up = "up[at - line % shape.ranks * shape.input_stride]"
    (file := tmp_path / "swiglu.wgsl").write_text(source.replace("up[at]", first_ranks_up))
    patch = json.loads((EXAMPLES / "swiglu.patch.json").read_text())
    patch["addKernels"][0]["kernel"]["digest"] = kernel_digest(file)
    patch["set"][0]["layers"] = [12]  # Past a miniature's usual depth.
    (tmp_path / "patch.json").write_text(json.dumps(patch))

    options = {"patch": tmp_path / "patch.json", "miniature": True, "isl": 2, "osl": 1}
    model = tiny(num_hidden_layers=40)
    assert verify(model, "wgpu", tp=1, **options).passed
    assert place_of(verify(model, "wgpu", tp=2, **options)) == ("prefill", 12, "activation", [1])


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_fault_of_the_fused_kernels_alone_is_called_so(tiny, device, wrap_kernel, factor):
    def skew(kernel, chunks, execute, watch):
        outputs = execute()
        return outputs if watch else replace(outputs, logits=outputs.logits * factor)

    wrap_kernel(skew)
    result = verify(tiny(), "wgpu", tp=2)
    (check,) = json.loads(result.model_dump_json())["checks"]
    assert (check["passed"], check["divergence"]) == (False, None)
    assert check["max_logit_error"] == (pytest.approx(1e-3, rel=0.01) if factor > 1 else None)
    assert "only the fused kernels" in check["faults"][0]


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("families/*")), ids=lambda path: path.name)
def test_no_op_of_a_right_plan_is_blamed(folder, wrap_kernel):
    wrap_kernel(lambda _, __, execute, ___: replace(out := execute(), logits=2 * out.logits))
    experts = {"ep": 4} if find_model(folder).config.experts else {}
    (check,) = verify(folder, tp=2, pp=2, isl=4, osl=1, **experts).checks
    assert (check.passed, check.divergence) == (False, None)


def test_a_wrong_token_from_right_logits_is_a_fault(tiny, wrap_kernel):
    def worst(kernel, chunks, execute, watch):
        outputs = execute()
        return replace(outputs, tokens=outputs.logits.argmin(axis=1))

    wrap_kernel(worst)
    (check,) = verify(tiny(), tp=2).checks
    assert (check.passed, check.near_tie_tokens) == (False, 0)
    assert "output 0 is token" in check.faults[1]


@pytest.mark.parametrize(("fields", "noisy_part"), [({}, "lm_head"), (MLA, "gate.weight")])
def test_near_ties_pass_and_are_counted(tiny, monkeypatch, fields, noisy_part):
    class Rounded(SeededWeights):
        def read(self, weight, *where):
            values = super().read(weight, *where).astype(np.float32)
            noise = np.random.default_rng(0).normal(1, 0.005, values.shape)
            return values * noise if noisy_part in weight.name else values

    def noisy(program, provider, weights, *rest, compile_program=rig.compile_program):
        return compile_program(
            program, provider, weights if program.plan == Plan() else Rounded(0), *rest
        )

    monkeypatch.setattr(rig, "compile_program", noisy)
    model = tiny(**fields | {"n_group": 4, "topk_group": 2} if fields else {})
    options = {"tp": 2, "requests": 40, "osl": 12, "tolerance": 0.03}
    (check,) = verify(model, **options).checks
    assert check.passed
    assert check.near_tie_experts if fields else check.near_tie_tokens
    if fields:  # Without being followed, those ties would have been taken for faults.
        monkeypatch.setattr(ties, "NUDGES", (0.0,))
        assert not verify(model, **options).passed


def test_other_experts_with_no_tie_are_a_fault(tiny, rewrite_layer):
    rewrite_layer(
        1, lambda ops: [replace(op, bias=None) if op.name == "route" else op for op in ops]
    )
    result = verify(tiny(**MLA), tp=2)
    assert place_of(result) == ("prefill", 1, "route", [0, 1])
    assert result.checks[0].near_tie_experts == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give a MODEL"),
        (f"{DEEPSEEK} --miniature --chip gb200-nvl72 --tp 2", "does not fit"),
        (f"{DEEPSEEK} --miniature", "does not fit"),
        (f"{DEEPSEEK} --miniature --chip gb200-nvl72 --tp 3", "Legal sizes"),
        (f"{DEEPSEEK} --chip gb200-nvl72 --ep 72", "--miniature"),
        (f"{DEEPSEEK} --miniature --chip gb200-nvl72 --gpus 2000", "more than 5,000 legal plans"),
        ("zai-org/GLM-5 --miniature --chip gb200-nvl72", "cannot be executed"),
        ("{tiny} --all-plans --tp 1", "contradict"),
        ("{tiny} --all-plans --record r.json", "contradict"),
        ("{tiny} --record r.json --check r.json", "contradict"),
        ("{tiny} --timing-tolerance 0.1", "needs --check"),
        ("{tiny} --compute-scale 2", "bears only on a timed run"),
        ("{tiny} --mode hybrid", "functional mode"),
        ("{tiny} --mode functional --record r.json", "timed mode"),
        ("{tiny} --html page.html", "No such option"),
        ("{tiny} --tolerance 0", "--tolerance"),
        ("{tiny} --record nowhere/r.json", "its folder does not exist"),
        ("{tiny} --record {tiny}", "already an input"),
        ("{tiny} --random-weights --isl 30 --max-model-len 20", "longer than --max-model-len"),
        ("{tiny} --random-weights --requests 1000000", "past verify's limits"),
        ("{tiny} --random-weights --prompt=", "no tokens"),
    ],
)
def test_bad_input_exits_with_2_and_says_why(superchip, tiny, arguments, message):
    given = arguments.format(tiny=tiny()).split()
    status, out, err = superchip("verify", *given, "--provider", "numpy")
    assert (status, out) == (2, "")
    assert message in err


def test_a_config_file_may_hold_options_of_other_commands(tiny, tmp_path):
    config = tmp_path / "shared.toml"
    config.write_text("tp = 2\nconcurrency = 8\ncompute-scale = 2")
    assert verify(tiny(), config=config).checks[0].plan.tp == 2
    assert len(verify(tiny(), config=config, all_plans=True, gpus=2).checks) == 3
    with pytest.raises(emulator.SuperchipError, match="no option --html"):
        verify(tiny(), html="page.html")


def test_what_a_graphs_session_sets_is_not_taken_for_a_flag(tiny, tmp_path):
    model, graph = tiny(), tmp_path / "graph.json"
    session = {"session": {"decodeLoop": {"batchSize": 4}}}
    graph.write_text(json.dumps(emulator.export_graph(model) | session))
    result = verify(model, graph=graph, tp=2)
    assert result.passed
    assert emulator.verify(**result.inputs) == result


def test_help_has_an_example(superchip):
    assert "Example: superchip verify" in superchip("verify", "--help")[1]
