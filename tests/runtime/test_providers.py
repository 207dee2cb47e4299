"""The provider contract, on both providers and on one that another package registers."""

import logging
from contextlib import nullcontext
from dataclasses import astuple, replace

import numpy as np
import pytest

import emulator
from emulator.providers import OPS, Array, ArrayGraph, Budgets, Chunk, NodeSpec, open_provider
from parallelism.plan import Plan
from parallelism.sharding import shard
from runtime.graph.ops import Linear, SigmoidGate
from runtime.providers.webgpu.provider import WgpuProvider
from tests.support import compiled, logits, same, tiny_graph, tokens_of, unsharded_logits
from topologies.errors import SuperchipError

PLUGIN = """
from emulator.providers import OPS, NumpyProvider

class Counting(NumpyProvider):
    name, products = "counting", 0

    def matmul(self, a, b):
        Counting.products += 1
        return super().matmul(a, b)

class OnlyAdd(NumpyProvider):
    name, supported_ops = "only-add", frozenset({OPS["Add"]})
"""
ENTRY_POINTS = """
[superchip.providers]
counting = plugin:Counting
only-add = plugin:OnlyAdd
broken = plugin:Missing
"""


def diamond(side=4, dtype="float32", names="xwpqy", order=1, axis=-1):
    """softmax(x w) + relu(x w), with the nodes out of order."""
    x, w, p, q, y = names
    nodes = [
        NodeSpec("Add", [q, "r"][::order], [y]),
        NodeSpec("Softmax", [p], [q], {"axis": axis}),
        NodeSpec("ReLU", [p], ["r"]),
        NodeSpec("MatMul", [x, w], [p]),
    ]
    return ArrayGraph.of(nodes, [Array.of(name, (side, side), dtype) for name in (x, w)], [y])


def check_diamond(kernel, seed=0):
    shape, dtype = kernel.graph.inputs[0].shape, kernel.graph.inputs[0].element
    x, w = np.random.default_rng(seed).normal(size=(2, *shape)).astype(dtype)
    p = x @ w
    assert same(kernel.execute([x, w])[0], np.exp(p) / np.exp(p).sum(1, keepdims=True) + p.clip(0))


def test_capabilities_and_what_can_be_handled(provider):
    opened, on_device = open_provider(provider), provider == "wgpu"
    capability = opened.capability()
    assert {*OPS, "Attention"} <= set(capability.supported_ops)
    assert {"float32", "float16", "uint8", "int8", "int32", "uint32", "bool"} <= set(
        capability.data_types
    )
    assert len(capability.memory_types) == 2 + on_device

    inputs = [Array.of("x", (2, 3)), Array.of("c", (3,))]
    training = NodeSpec("BatchNormalization", "xcccc", "y", {"training_mode": 1})
    (by_attribute,) = ArrayGraph.of([training], inputs, "y").ops
    ops = [diamond().ops[0], diamond(dtype="float64").ops[0], by_attribute, SigmoidGate("", (), ())]
    assert opened.can_handle(ops) == [True, not on_device, not on_device, False]


def test_the_cache_knows_graphs_by_all_but_their_names(provider):
    opened = open_provider(provider)
    kernel = opened.compile_subgraph(diamond())
    check_diamond(kernel)
    shaders = opened.shaders_compiled
    assert opened.compile_subgraph(diamond(names="abcde")) is kernel
    check_diamond(kernel, seed=1)
    assert opened.shaders_compiled == shaders
    assert astuple(opened.statistics().kernel_cache) == (1, 1, 1)
    others = [diamond(), diamond(5), diamond(dtype="float16"), diamond(order=-1), diamond(axis=0)]
    assert len(set(map(opened.cache_key, others))) == 5
    assert open_provider(provider).cache_key(diamond()) == opened.cache_key(diamond())


def test_every_run_and_buffer_is_counted(provider, caplog):
    opened = open_provider(provider)
    kernel = opened.compile_subgraph(diamond())
    assert not any(astuple(kernel.performance_stats()) + astuple(kernel.memory_usage()))
    check_diamond(kernel)
    kernel.run(2)
    stats, usage, info = kernel.performance_stats(), kernel.memory_usage(), opened.memory_info()
    assert stats.execution_count == 3
    assert stats.min_time_us <= stats.average_time_us <= stats.max_time_us
    assert usage.current_bytes == usage.peak_bytes == info.allocated_bytes >= 5 * 64
    assert usage.allocation_count == info.allocation_count
    kernel.release()
    assert kernel.memory_usage() == replace(usage, current_bytes=0)
    assert opened.memory_info().deallocation_count == info.allocation_count
    check_diamond(kernel, seed=1)
    with caplog.at_level(logging.DEBUG, "superchip"):
        opened.shutdown()
    assert "1 kernels cached, 0 hits and 1 misses" in caplog.text
    assert opened.memory_info().allocated_bytes == 0


def test_a_kernel_refuses_other_inputs(provider):
    kernel, x = open_provider(provider).compile_subgraph(diamond()), np.ones((4, 4), np.float32)
    with pytest.raises(SuperchipError, match="takes 2 inputs, not 1"):
        kernel.execute([x])
    with pytest.raises(SuperchipError, match=r"must be float32\[4, 4\], not float32\[3, 4\]"):
        kernel.execute([x, x[1:]])
    with pytest.raises(SuperchipError, match="Input 1 has not been written"):
        kernel.run()


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("Add", "xb", "y"), ("Tanh", "y", "b")], "has a cycle"),
        ([("Add", "xb", "y")], "reads 'b', which nothing defines"),
        ([("Tanh", "x", "y"), ("Relu", "x", "y")], "defines 'y' twice"),
        ([("Tanh", "x", "z")], "gives its output 'y'"),
    ],
)
def test_a_malformed_graph_is_refused(nodes, message):
    with pytest.raises(SuperchipError, match=message):
        ArrayGraph.of([NodeSpec(*node) for node in nodes], [Array.of("x", (2,))], "y")


def test_the_allocator_is_bounded_and_resized_in_place(provider):
    opened, page = open_provider(provider), 65536
    opened.configure(memory_limit=2 * page - 100)
    first = opened.allocator.allocate((page // 2, 1), "float16")
    second = opened.allocator.allocate((page - 16,), "bool")
    assert (first.size, second.size, opened.available_memory()) == (page, page - 16, 16)
    with pytest.raises(SuperchipError, match="Cannot allocate 20 B"):
        opened.allocator.allocate((5,), "int32")
    with pytest.raises(SuperchipError, match=r"below the 131\.1 KB in use"):
        opened.configure("none", memory_limit=page)
    assert opened.settings.level == "aggressive"
    opened.allocator.deallocate(second)
    opened.configure(memory_limit=page)
    assert astuple(opened.memory_info())[:5] == (page, page, 2 * page - 16, 2, 1)


def test_a_graph_larger_than_the_budget_passes_through_it(provider, tmp_path):
    budgets = (
        Budgets(60_000, 0, tmp_path) if provider == "wgpu" else Budgets(None, 60_000, tmp_path)
    )
    opened, names = open_provider(provider, budgets), [f"w{i}" for i in range(8)]
    nodes = [NodeSpec("Sub", [f"x{i}", w], [f"x{i + 1}"]) for i, w in enumerate(names)]
    graph = ArrayGraph.of(nodes, [Array.of(name, (4000,)) for name in ("x0", *names)], ["x8"])
    x = np.random.default_rng(0).normal(size=(9, 4000)).astype(np.float32)
    assert same(opened.compile_subgraph(graph).execute(list(x))[0], x[0] - x[1:].sum(0))
    assert opened.memory_info().peak_bytes <= 60_000
    opened.shutdown()
    assert not list(tmp_path.iterdir())


def test_what_wgpu_cannot_handle_goes_to_numpy_and_is_reported(device, caplog):
    provider = WgpuProvider(device, replace(device.target, loop_cap=600))
    nodes = [NodeSpec("Tanh", "x", "t"), NodeSpec("Softmax", "t", "s"), NodeSpec("Mul", "sx", "y")]
    graph = ArrayGraph.of(nodes, [Array.of("x", (300,))], "ytx")
    x = np.linspace(-2, 2, 300, dtype=np.float32)
    kernel = provider.compile_subgraph(graph)
    expected = np.exp(np.tanh(x)) / np.exp(np.tanh(x)).sum() * x, np.tanh(x), x
    assert all(map(same, kernel.execute([x]), expected))
    (notice,) = provider.statistics().fallbacks
    assert notice.startswith("Softmax runs on NumPy and not on wgpu: 's' would loop 900 times")
    assert caplog.messages == [notice]
    assert kernel.memory_usage().current_bytes > provider.memory_info().allocated_bytes > 0


@pytest.mark.parametrize("level", ["none", "basic", "aggressive"])
def test_levels_change_the_work_and_not_the_result(provider, level):
    opened, graph = open_provider(provider, optimization=level), tiny_graph()
    cached = opened.compile_subgraph(diamond()) is opened.compile_subgraph(diamond())
    assert cached == (level != "none")
    assert same(logits(shard(graph, Plan()), opened, [1]), unsharded_logits(graph, lengths=[1]))
    if provider == "wgpu":
        assert opened.statistics().kernel_cache.hits == (3 if cached else 0)
        kernel, seen = compiled(shard(graph, Plan()), opened), []
        with pytest.raises(SuperchipError, match="Fused") if cached else nullcontext():
            kernel.execute([Chunk([1], 0, [0])], watch=lambda node, _: seen.append(node))
        assert kernel.performance_stats().execution_count == bool(seen) == (not cached)


def test_only_the_custom_level_reads_options(caplog):
    opened = open_provider("numpy", optimization="basic")
    options = {"enable_workers": "true", "worker_count": "3", "colour": "red"}
    with pytest.raises(SuperchipError, match="Only the optimisation level `custom`"):
        opened.configure(custom_options=options)
    opened.configure("custom", custom_options=options)
    assert astuple(opened.settings) == ("custom", True, True, True, 3)
    assert "'colour' has no effect" in caplog.text
    for bad in ({"enable_simd": "maybe"}, {"worker_count": "0"}):
        with pytest.raises(SuperchipError, match=next(iter(bad))):
            opened.configure(custom_options=bad)
    with pytest.raises(SuperchipError, match="level: input should be 'none'"):
        opened.configure("fast")


def test_estimates_grow_with_the_work_and_skip_what_is_unsupported(provider):
    opened = open_provider(provider, Budgets(*[2**20] * 2))
    small, large = (opened.estimate(diamond(side).ops[0]) for side in (4, 2048))
    assert 0 < small < large
    linear, _ = next(tiny_graph().ops(Linear))
    assert opened.estimate(linear) < opened.estimate(linear, rows=1000)
    assert opened.estimate(SigmoidGate("", (), ())) is None
    assert opened.memory_info().allocated_bytes == 0


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """A package on the path, with its metadata as pip would leave it."""
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (info := tmp_path / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.usefixtures("plugin")
def test_a_registered_provider_runs_models_and_graphs(tiny, caplog):
    model, options = tiny(), {"isl": 3, "osl": 3, "random_weights": True}
    expected = tokens_of(emulator.run(model, provider="numpy", **options))
    counting = open_provider("Counting")
    check_diamond(counting.compile_subgraph(diamond()))
    assert counting.products == 1
    result = emulator.run(model, provider="counting", **options)
    assert (result.provider.name, tokens_of(result)) == ("counting", expected)
    assert counting.products > 1

    assert tokens_of(emulator.run(model, provider="only-add", **options)) == expected
    assert "The model runs on NumPy and not on only-add" in caplog.text
    only_add = open_provider("only-add")
    check_diamond(only_add.compile_subgraph(diamond()))
    assert len(only_add.statistics().fallbacks) == 3


@pytest.mark.usefixtures("plugin")
def test_unknown_and_broken_providers_are_named():
    with pytest.raises(
        SuperchipError, match=r"counting or only-add, not 'nunpy'\. Did you mean numpy"
    ):
        open_provider("nunpy")
    with pytest.raises(SuperchipError, match=r"broken \(plugin:Missing\) failed to open"):
        open_provider("broken")
