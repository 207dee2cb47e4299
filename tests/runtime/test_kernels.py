"""wgpu against NumPy, where kernels and adapters are most likely to go wrong."""

from dataclasses import replace
from itertools import chain
from unittest.mock import Mock

import numpy as np
import pytest

import emulator
from parallelism.plan import Plan
from parallelism.sharding import shard
from runtime.graph.tensors import Role
from runtime.models.catalog import find_model
from runtime.providers.base import Chunk
from runtime.providers.choice import open_provider
from runtime.providers.webgpu.device import Device
from runtime.providers.webgpu.provider import WgpuProvider
from runtime.store.budgets import Budgets
from runtime.weights.seeded import SeededWeights
from tests.support import MLA, MOE, WINDOWED, compiled, logits, same, tiny_graph, unsharded_logits

SHAPES = {"qwen3": {"model_type": "qwen3"}, "latent": MLA, "windowed": WINDOWED}


def gpu_family(device, **limits):
    return WgpuProvider(device, replace(device.target, cpu=False, **limits))


def sharded(graph, fields):
    routed = "num_local_experts" in fields
    return shard(graph, Plan(tp=2, attention_dp=2, ep=2) if routed else Plan(tp=2))


@pytest.mark.parametrize("fields", SHAPES.values(), ids=SHAPES)
def test_the_gpu_family(device, fields):
    graph, lengths = tiny_graph(**fields), (70, 2, 5)
    actual = logits(sharded(graph, fields), gpu_family(device), lengths)
    assert same(actual, unsharded_logits(graph, lengths=lengths))


def test_the_gpu_family_with_heads_together_and_rows_abreast(device, monkeypatch):
    monkeypatch.setattr("runtime.providers.webgpu.lowering.attention.BUSY", 0)
    graph = tiny_graph(num_hidden_layers=1, num_key_value_heads=1)
    actual = logits(shard(graph, Plan()), gpu_family(device), [70])
    assert same(actual, unsharded_logits(graph, lengths=[70]))


def test_the_gpu_family_with_large_tiles_wide_rows_and_split_keys(device):
    graph = tiny_graph(num_hidden_layers=1, hidden_size=520, intermediate_size=600, head_dim=20)
    actual = logits(shard(graph, Plan()), gpu_family(device), [520])
    assert same(actual, unsharded_logits(graph, lengths=[520]))


@pytest.mark.parametrize(
    ("fields", "binding_bytes"),
    [
        *((fields, 2**27) for fields in SHAPES.values()),
        ({"head_dim": 40, "num_key_value_heads": 1}, 2**16),
    ],
    ids=[*SHAPES, "split keys in several windows, with a replicated head"],
)
def test_the_gpu_family_makes_a_lone_rows_heads_within_attention(device, fields, binding_bytes):
    program, rng = (
        shard(tiny_graph(**fields, num_hidden_layers=1), Plan(tp=2)),
        np.random.default_rng(0),
    )
    gpu = gpu_family(device, binding_bytes=binding_bytes)
    kernel, plain = compiled(program, gpu), compiled(program)
    pages = rng.permutation(60).tolist()
    entries = rng.normal(size=(240, 1, 1, plain.subgraph.caches()[0].entry_size)).repeat(2, axis=1)
    for each in (kernel, plain):
        each.write_cache(0, pages, entries.astype(np.float32))
    for row in (0, 1, 200, 201):
        chunks = [Chunk([row % 37], row, pages)]
        assert same(*(each.execute(chunks, logits=True).logits for each in (kernel, plain)))
    assert same(kernel.read_cache(0, pages), plain.read_cache(0, pages))


@pytest.mark.parametrize("rows", [3, 7, 13, 40])
def test_the_gpu_family_with_teams_that_divide_the_inputs(device, rows):
    graph = tiny_graph(num_hidden_layers=1, hidden_size=520, intermediate_size=8200, head_dim=128)
    kernel, plain = (
        compiled(shard(graph, Plan(tp=2)), gpu_family(device)),
        compiled(shard(graph, Plan())),
    )
    chunks = [Chunk([row % 37 for row in range(rows)], 0, list(range(10)))]
    assert same(*(each.execute(chunks, logits=True).logits for each in (kernel, plain)))


@pytest.mark.parametrize("fields", SHAPES.values(), ids=SHAPES)
def test_every_op_has_an_unfused_kernel(device, fields):
    graph = tiny_graph(**fields)
    provider = WgpuProvider(device, unfused=lambda _: True)
    assert same(logits(sharded(graph, fields), provider, [1]), unsharded_logits(graph, lengths=[1]))


def watched(program, provider):
    """Of a step that takes two passes on a CPU adapter, and in which the groups take turns."""
    kernel, seen, groups = compiled(program, provider), [], program.plan.attention_dp
    tokens = np.random.default_rng(0).integers(37, size=270).tolist()
    chunks = [
        Chunk(tokens[:3], 0, [0], groups - 1, outputs=2),
        Chunk(tokens, 0, list(range(2, 70)), 0),
        Chunk(tokens[5:7], 0, [1], groups - 1, outputs=0),
    ]
    kernel.execute(chunks, watch=lambda *call: seen.append(call))
    assert [node for node, _ in seen] == list(kernel.subgraph.nodes)
    return seen


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    ("fields", "plan", "budget"),
    [(MLA, Plan(tp=2, attention_dp=2, ep=2), None), (MOE, Plan(tp=4, ep=2, pp=2), 400_000)],
)
def test_both_providers_show_a_watcher_the_same_arrays(fields, plan, budget):
    program = shard(tiny_graph(**fields), plan)
    on_device = watched(program, open_provider("wgpu", Budgets(vram=budget), unfused=True))
    for (node, actual), (_, expected) in zip(on_device, watched(program, "numpy"), strict=True):
        for pair in zip(chain(*actual), chain(*expected), strict=True):
            np.testing.assert_allclose(*pair, atol=1e-4, strict=True, err_msg=node.op.name)


@pytest.mark.parametrize("setting", ["numpy", "wgpu", "windows", "budget"])
def test_moved_cache_rows_are_all_read_before_any_is_written(request, monkeypatch, setting):
    provider = setting
    if setting != "numpy":
        device = request.getfixturevalue("device")
        target = replace(device.target, binding_bytes=16384) if setting == "windows" else None
        budgets = Budgets(vram=300_000 if setting == "budget" else None)
        provider = WgpuProvider(device, target, budgets=budgets)
    kernel = compiled(shard(tiny_graph(num_hidden_layers=4), Plan(tp=2)), provider)
    rng, pages = np.random.default_rng(0), list(range(300))
    entries = rng.normal(size=(4, 1200, 2, 1, 12)).astype(np.float32)
    for layer in range(4):
        kernel.write_cache(layer, pages, entries[layer])
    for count in (0, 3, 40, 2):
        sources = rng.permutation(1200)[:count]
        targets = np.roll(sources, 1)
        entries[:, targets] = entries[:, sources]
        with monkeypatch.context() as patch:
            if setting in ("wgpu", "windows"):
                patch.setattr(device, "queue", Mock(wraps=device.queue))
            kernel.move_rows(list(zip(sources.tolist(), targets.tolist(), strict=True)))
            if setting in ("wgpu", "windows") and count:
                assert [call[0] for call in device.queue.mock_calls] == ["write_buffer", "submit"]
    for layer in range(4):
        assert np.array_equal(kernel.read_cache(layer, pages), entries[layer])
    assert setting != "budget" or provider.store.evictions


def test_opengl(opengl_device):
    graph = tiny_graph(**WINDOWED)
    actual = logits(sharded(graph, WINDOWED), WgpuProvider(opengl_device))
    assert same(actual, unsharded_logits(graph))


@pytest.mark.parametrize("cpu", [True, False])
def test_weights_caches_and_passes_are_cut_to_fit_a_binding(device, cpu):
    graph, lengths = tiny_graph(**MOE, vocab_size=400, num_hidden_layers=1), (140, 3)
    provider = WgpuProvider(device, replace(device.target, cpu=cpu, binding_bytes=16384))
    assert same(
        logits(shard(graph, Plan(tp=2)), provider, lengths),
        unsharded_logits(graph, lengths=lengths),
    )
    assert max(allocation.size for allocation in provider.store.live) <= 16384


@pytest.mark.usefixtures("device")
def test_a_prompt_of_4000_tokens():
    graph = tiny_graph(head_dim=64)
    actual = logits(shard(graph, Plan(tp=2)), "wgpu", [4000])
    assert same(actual, unsharded_logits(graph, lengths=[4000]))


@pytest.mark.parametrize("budget", [None, 300_000], ids=["on the device", "by way of RAM"])
def test_a_cache_keeps_its_entries_as_it_grows(device, budget):
    provider = WgpuProvider(device, budgets=Budgets(vram=budget))
    kernel = compiled(shard(tiny_graph(num_hidden_layers=8), Plan()), provider)
    entries = np.random.default_rng(0).normal(size=(8, 3, 4, 1, 2, 12)).astype(np.float32)
    for turn, page in enumerate((3, 300, 900)):
        for layer in range(8):
            kernel.write_cache(layer, [page], entries[layer, turn])
    for layer in range(8):
        assert np.array_equal(kernel.read_cache(layer, [3, 300, 900]), np.vstack(entries[layer]))


@pytest.mark.usefixtures("device")
def test_a_context_longer_than_the_loop_cap():
    program, length = shard(tiny_graph(num_hidden_layers=1), Plan()), 70_000
    entries = np.random.default_rng(0).normal(size=(length, 1, 2, 12)).astype(np.float32)
    entries[-100:, ..., 6:] += 1000  # values that a loop cut short would miss
    pages, results = list(range(length // 16 + 1)), []
    for provider in ("numpy", "wgpu"):
        kernel = compiled(program, provider, page_size=16)
        kernel.write_cache(0, pages[:-1], entries)
        results.append(kernel.execute([Chunk([3], length, pages)], logits=True).logits)
    assert same(*results)


@pytest.mark.usefixtures("device")
def test_the_qwen3_shape_whose_embedding_exceeds_a_binding():
    model = find_model("Qwen/Qwen3-0.6B")
    graph = replace(model, config=model.config.model_copy(update={"layers": 2})).graph()
    options = {"lengths": [4], "vocabulary": model.config.vocabulary}
    assert same(
        unsharded_logits(graph, provider="wgpu", **options), unsharded_logits(graph, **options)
    )


def test_more_workgroups_than_a_dimension_holds(device):
    graph = tiny_graph(num_hidden_layers=1, hidden_size=8, vocab_size=2**21 + 5)
    provider = WgpuProvider(device)  # Gathering two rows of logits takes over 65,535 workgroups.
    actual = logits(shard(graph, Plan(tp=2)), provider, [1, 1])
    assert same(actual, unsharded_logits(graph, lengths=[1, 1]))


def test_what_cannot_be_cut_goes_to_numpy_and_is_reported(device):
    provider = WgpuProvider(device, replace(device.target, binding_bytes=4096))
    graph = tiny_graph(vocab_size=2000)
    assert same(logits(shard(graph, Plan()), provider), unsharded_logits(graph))
    (notice,) = provider.statistics().fallbacks
    assert "stops at 4.1 KB" in notice
    assert not provider.store.live


class Amplified(SeededWeights):
    """Drives the gates, the router's logits and the attention scores to about +-`size`."""

    def __init__(self, size):
        super().__init__(0)
        self.size = size

    def read(self, weight, *where):
        shard = super().read(weight, *where)
        large = weight.role is Role.ROUTER or any(
            n in weight.name for n in ("q_proj", "gate", "w1")
        )
        return (shard * self.size).astype(shard.dtype) if large else shard


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("fields", [MLA, WINDOWED], ids=["latent", "windowed"])
def test_activations_and_softmaxes_stay_finite(fields):
    program = sharded(tiny_graph(**fields), fields)
    for size in (14, 100, 10_000):
        actual = logits(program, "wgpu", weights=Amplified(size))
        assert np.isfinite(actual).all()
        assert same(actual, logits(program, weights=Amplified(size)))


@pytest.mark.parametrize("family", ["numpy", "cpu", "gpu"])
def test_a_masked_tree_equals_each_of_its_paths_decoded_alone(request, family):
    provider = family
    if family != "numpy":
        device = request.getfixturevalue("device")
        provider = WgpuProvider(device, replace(device.target, cpu=family == "cpu"))
    program, rng = shard(tiny_graph(), Plan(tp=2)), np.random.default_rng(0)
    prompt, tokens, pages = [5, 6, 7], rng.integers(37, size=40).tolist(), list(range(11))
    paths = [[0]]
    for node in range(1, 40):
        paths.append([*paths[rng.integers(node)], node])
    bits = [sum(1 << node for node in path) for path in paths]
    mask = np.array([(row & 0xFFFFFFFF, row >> 32) for row in bits], np.uint32)
    positions = [len(prompt) + len(path) - 1 for path in paths]

    tree = Chunk(tokens, len(prompt), pages, outputs=40, positions=positions, mask=mask)
    actual = compiled(program, provider).execute([Chunk(prompt, 0, pages, 0, 0), tree], logits=True)
    plain = compiled(program)
    alone = (Chunk(prompt + [tokens[node] for node in path], 0, pages) for path in paths)
    assert same(
        actual.logits, np.concatenate([plain.execute([c], logits=True).logits for c in alone])
    )


def test_many_runs_on_72_gpus_share_one_device_and_its_pipelines(device, tiny, monkeypatch):
    monkeypatch.setattr(Device, "__init__", lambda *_: pytest.fail("opened another device"))
    options = {"chip": "gb200-nvl72", "tp": 2, "dp": 36, "isl": 1, "osl": 1, "random_weights": True}
    model, compiled_so_far = tiny(num_hidden_layers=1), set()
    for _ in range(100):
        assert emulator.run(model, **options).provider.adapter == device.name
        compiled_so_far.add(len(device.pipelines))
    assert len(compiled_so_far) == 1
