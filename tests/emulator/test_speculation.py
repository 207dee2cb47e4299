import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emulator
from emulator.serving.request import Request
from emulator.speculation.drafters import ModelDrafter, NgramDrafter, Wish
from emulator.speculation.tree import Tree
from parallelism.plan import Plan
from parallelism.sharding import shard
from runtime.providers.base import Chunk
from tests.support import (
    DEEPSEEK,
    FIXTURES,
    LLAMA_70B,
    MLA,
    MOE,
    WINDOWED,
    compiled,
    run,
    same,
    tiny_graph,
    tokens_of,
)
from topologies.errors import SuperchipError

SMALL = "meta-llama/Llama-3.1-8B"
PATHS = [[3, 5, 2], [3, 6, 1], [4, 5, 2]]
LOAD = {"isl": 9, "osl": 24, "min_length_ratio": 0.3, "requests": 5, "concurrency": 3}
LOAD |= {"block_size": 4}


def test_paths_merge_into_a_tree_and_the_longest_match_is_kept():
    tree = Tree(7, PATHS)
    chunk = tree.chunk(10, [])
    assert (tree.tokens, tree.ends) == ([7, 3, 5, 2, 6, 1, 4, 5, 2], [3, 5, 8])
    assert chunk.positions == [10, 11, 12, 13, 12, 13, 11, 12, 13]
    assert chunk.mask.ravel().tolist() == [1, 3, 7, 15, 19, 51, 65, 193, 449]
    argmax = [3, 6, 2, 0, 9, 8, 5, 2, 0].__getitem__
    assert tree.walk(argmax, frozenset()) == [(0, 3), (1, 6), (4, 9)]
    assert tree.walk(argmax, frozenset([3])) == [(0, 3)]


def test_a_mask_of_more_than_32_nodes_takes_two_words():
    mask = Tree(0, [[path] * 5 for path in range(8)]).mask()
    assert mask.shape == (41, 2)
    assert mask[32].tolist() == [1 + 2**31, 1]


@pytest.mark.parametrize("fields", [{}, MLA, WINDOWED], ids=["dense", "latent", "windowed"])
def test_a_packed_cache_is_that_of_plain_decoding(provider, fields):
    program, pages, prompt = shard(tiny_graph(**fields), Plan(tp=2)), range(16), [1, 2, 3, 4, 5, 6]
    tree = Tree(7, [[path, 9, path, 8, 2] for path in range(8)])
    guessed, plain = compiled(program, provider), compiled(program)
    guessed.execute([Chunk(prompt, 0, pages)])
    found = guessed.execute([tree.chunk(6, pages)], logits=True).logits
    nodes = [0, *range(36, 41)]
    guessed.move_rows([(6 + node, 6 + depth) for depth, node in enumerate(nodes)])
    expected = plain.execute([Chunk([*prompt, 7, 7, 9, 7, 8, 2], 0, pages, outputs=6)], logits=True)
    assert same(found[nodes], expected.logits)
    for layer in range(2):
        assert same(*(kernel.read_cache(layer, pages[:3]) for kernel in (guessed, plain)))


@pytest.fixture
def informed(monkeypatch):
    """Makes `--draft ngram` hide a true stretch of random length among wrong paths."""

    def inform(result):
        rng = np.random.default_rng(0)
        truths = [output.prompt_token_ids + output.token_ids for output in result.outputs]

        def guess(drafter, wish):
            truth = truths[wish.request.id][len(wish.tokens) :][: rng.integers(wish.depth + 1)]
            paths = rng.integers(37, size=(drafter._paths, wish.depth)).tolist()
            paths[rng.integers(len(paths))][: len(truth)] = truth
            return paths

        monkeypatch.setattr(NgramDrafter, "draft", lambda own, ws: [guess(own, w) for w in ws])

    return inform


DEPLOYMENTS = [
    ({}, {}),
    ({}, {"tp": 4, "pp": 2, "dp": 2}),
    ({}, {"tp": 2, "prefill_tp": 4, "engine": "sglang"}),
    ({}, {"kv_cache_tokens": 140, "concurrency": 5, "mode": "functional"}),
    (MOE, {"tp": 2, "ep": 4, "pp": 2}),
    (MLA, {"ep": 3, "max_num_batched_tokens": 50}),
    (WINDOWED, {"tp": 2, "ep": 2}),
]


@pytest.mark.parametrize("temperature", [0, [0.3, 0, 1.5, 0.8, 0.8]], ids=["greedy", "sampled"])
@pytest.mark.parametrize(("fields", "options"), DEPLOYMENTS)
def test_trees_leave_the_tokens_alone(tiny, informed, fields, options, temperature):
    model, load = tiny(**fields), LOAD | {"temperature": temperature}
    informed(plain := run(model, **load))
    result = run(model, draft="ngram", draft_paths=8, draft_tokens=5, **load | options)
    assert tokens_of(result) == tokens_of(plain)
    assert 2 < result.speculation.tokens_per_step < 5
    assert result.metrics.total_output_tokens == plain.metrics.total_output_tokens
    assert (result.metrics.preemptions > 0) == ("kv_cache_tokens" in options)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(("fields", "options"), [DEPLOYMENTS[1], DEPLOYMENTS[5]])
def test_trees_leave_the_tokens_alone_on_wgpu(tiny, informed, fields, options):
    model, load = tiny(**fields), LOAD | {"temperature": [0, 0.8, 0, 0.8, 0]}
    informed(plain := run(model, **load))
    drafts = {"draft": "ngram", "draft_paths": 8, "draft_tokens": 5}
    assert tokens_of(run(model, provider="wgpu", **drafts, **load | options)) == tokens_of(plain)


@settings(max_examples=12)
@given(st.sampled_from(DEPLOYMENTS), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_real_drafters_leave_the_tokens_alone(tiny, deployment, depth, paths, lookup):
    fields, options = deployment
    model, draft = tiny(**fields), "ngram" if lookup else tiny(num_hidden_layers=1)
    result = run(model, draft=draft, draft_tokens=depth, draft_paths=paths, **LOAD | options)
    assert tokens_of(result) == tokens_of(run(model, **LOAD))


@pytest.mark.parametrize("paths", [1, 3])
def test_a_model_that_drafts_for_itself_is_always_right_and_takes_the_simulated_time(tiny, paths):
    options = {"draft": (model := tiny()), "draft_paths": paths, "tp": 2, "pp": 2}
    options |= {"isl": 9, "osl": 21, "requests": 6, "concurrency": 4, "block_size": 4}
    ran = run(model, **options)
    simulated = emulator.simulate(model, chip="gb200-nvl72", acceptance_rate=1, **options)
    assert ran.speculation == simulated.speculation
    held = sum(gpu.vram_allocated_bytes for gpu in ran.stats.gpu_stats)
    assert held == ran.stats.vram_store.total_allocated_bytes
    assert (ran.speculation.tokens_per_step, ran.speculation.acceptance_rate) == (4, 1)
    assert ran.metrics.model_dump() == pytest.approx(simulated.metrics.model_dump(), rel=1e-9)


def test_a_draft_stops_at_an_end_token(tmp_path):
    shutil.copytree(FIXTURES / "families" / "qwen3", tmp_path, dirs_exist_ok=True)
    load = {"random_weights": False, "isl": 9, "osl": 20, "requests": 4}
    endless = tokens_of(run(tmp_path, ignore_eos=True, **load))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": endless[0][2]}))
    plain, drafted = run(tmp_path, **load), run(tmp_path, draft=tmp_path, draft_tokens=6, **load)
    assert tokens_of(drafted) == tokens_of(plain) != endless
    assert drafted.metrics.total_output_tokens == plain.metrics.total_output_tokens


def test_the_payload_priced_is_that_of_the_trees_that_were_verified(tiny, kernels):
    result = run(tiny(**MLA), tp=2, ep=4, pp=2, draft="ngram", draft_paths=2, **LOAD)
    assert result.stats.collective_payload_bytes == kernels[0].handed


def test_lookup_prefers_longer_then_later_matches_and_repeats_a_cycle():
    def paths(tokens, count):
        return NgramDrafter(count).draft([Wish(None, tokens, 3)])[0]

    assert paths([1, 2, 3, 4, 5, 9, 2, 6, 7, 8, 2, 0, 0, 0, 1, 2], 3) == [
        [3, 4, 5],
        [0, 0, 0],
        [6, 7, 8],
    ]
    assert paths([5, 1, 2, 1], 2) == [[2, 1, 2]]
    assert paths([1, 2, 3], 2) == []


def test_each_path_of_a_model_drafter_is_its_greedy_continuation():
    program, prompt = shard(tiny_graph(), Plan()), [4, 8, 15, 16]
    wish = Wish(Request(0, 4, 9, (), measured=True), prompt, 4)
    (paths,) = ModelDrafter(compiled(program), 3, 37).draft([wish])
    assert len({path[0] for path in paths}) == 3
    for path in paths:
        greedy = compiled(program).execute([Chunk(prompt + path[:-1], 0, range(2), outputs=3)])
        assert greedy.tokens.tolist() == path[1:]


def test_the_smaller_smollm_drafts_well_for_the_larger(download):
    small, large = (download(f"HuggingFaceTB/SmolLM2-{n}M-Instruct") for n in (135, 360))
    options = {"prompt": ["The capital of France is", "def fibonacci(n):"], "osl": 12}
    options |= {"provider": "numpy", "ignore_eos": True}
    drafted = emulator.run(large, draft=small, **options)
    assert tokens_of(drafted) == tokens_of(emulator.run(large, **options))
    assert drafted.speculation.tokens_per_step > 1.5


def test_speculation_helps_until_steps_are_compute_bound():
    def gain(users):
        options = {"chip": "h200-sxm", "tp": 4, "isl": 128, "osl": 512, "concurrency": users}
        options |= {"requests": 2 * users}
        plain = emulator.simulate(LLAMA_70B, **options).metrics
        drafted = emulator.simulate(LLAMA_70B, draft="ngram", **options).metrics
        return drafted.output_throughput / plain.output_throughput

    assert gain(1) > 2.2 > gain(64) > 1 > gain(1024)


def test_the_drafter_is_charged_time_memory_and_cache():
    options = {"chip": "h200-sxm", "tp": 4, "concurrency": 4, "draft_paths": 2}
    free, paid = (emulator.simulate(LLAMA_70B, draft=d, **options) for d in ("ngram", SMALL))
    alone = emulator.simulate(SMALL, chip="h200-sxm", concurrency=8)
    assert paid.memory.weights_bytes == free.memory.weights_bytes + alone.memory.weights_bytes
    assert paid.memory.kv_bytes_per_token == 81_920 + 131_072
    drafting = paid.metrics.median_itl_ms - free.metrics.median_itl_ms
    assert drafting == pytest.approx(3 * alone.metrics.median_itl_ms, rel=0.15)
    assert free.speculation.tokens_per_step == pytest.approx(1 + 0.7 + 0.49 + 0.343)
    assert free.metrics.mean_itl_ms / free.metrics.mean_tpot_ms == pytest.approx(2.533, rel=0.01)


def test_the_inputs_repeat_a_result_whose_drafter_has_another_cache_format():
    first = emulator.simulate("nvidia/Llama-3.1-8B-Instruct-FP8", draft=SMALL, requests=2)
    again = emulator.simulate(**first.inputs)
    assert (again.memory, again.metrics) == (first.memory, first.metrics)


def test_mtp_is_one_more_sharded_layer():
    options = {"chip": "gb200-nvl72", "ep": 16, "concurrency": 64}
    plain = emulator.simulate(DEEPSEEK, **options)
    drafted = emulator.simulate(DEEPSEEK, draft="MTP", draft_tokens=1, **options)
    assert drafted.memory.kv_bytes_per_token == plain.memory.kv_bytes_per_token * 62 / 61
    assert 1.015 < drafted.memory.weights_bytes / plain.memory.weights_bytes < 1.02
    assert drafted.metrics.mean_tpot_ms < plain.metrics.mean_tpot_ms
    assert 0 < drafted.step_time[0].by_category_ms["draft"] < 0.1 * drafted.step_time[0].mean_ms


def test_a_search_with_speculation_is_reproduced_by_its_command(superchip):
    options = {"chip": "h200-sxm", "gpus": 2, "isl": 200, "osl": 100, "tpot": 2.5}
    plain, drafted = (emulator.plan(SMALL, **options, **d) for d in ({}, {"draft": "ngram"}))
    best = drafted.candidates[0]
    assert best.tokens_per_s_per_gpu > plain.candidates[0].tokens_per_s_per_gpu
    _, out, _ = superchip(*best.command.split()[1:], "--json")
    assert json.loads(out)["metrics"] == best.metrics.model_dump()


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("simulate", {"draft_tokens": 2}, "--draft-tokens needs a drafter"),
        ("simulate", {"draft": "mtp"}, "no multi-token-prediction layer"),
        ("simulate", {"draft": "Qwen/Qwen3-32B"}, "share the model's tokenizer"),
        ("simulate", {"draft": "ngram", "acceptance_rate": 1.2}, "--acceptance-rate"),
        ("simulate", {"draft": "ngram", "max_num_batched_tokens": 3}, "A tree of 4 nodes"),
        ("run", {"draft": "ngram", "acceptance_rate": 0.5}, "no option --acceptance-rate"),
        ("run", {"temperature": [1, 1], "requests": 3}, "2 values of --temperature and 3"),
    ],
)
def test_bad_options_are_refused(command, options, message):
    with pytest.raises(SuperchipError, match=message):
        getattr(emulator, command)(SMALL, **options)


def test_a_miniature_runs_the_plan_of_the_real_model(superchip):
    options = [
        "--chip",
        "gb200-nvl72",
        "--miniature",
        "--provider",
        "numpy",
        "--isl",
        5,
        "--osl",
        4,
    ]
    status, out, _ = superchip("run", DEEPSEEK, *options, "--draft", "ngram")
    real = emulator.simulate(DEEPSEEK, chip="gb200-nvl72", requests=1).plan
    assert (status, "times are the miniature's" in out) == (0, True)
    assert f"on {real.gpus} GPUs" in out
    assert "does not fit" in superchip("run", DEEPSEEK, *options, "--tp", 1)[2]
