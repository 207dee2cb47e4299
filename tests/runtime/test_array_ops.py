"""The array ops on awkward shapes and types, against ONNX's evaluator and plain NumPy."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from emulator.providers import Array, ArrayGraph, NodeSpec, open_provider
from runtime.providers.webgpu.provider import WgpuProvider
from topologies.errors import SuperchipError

PADS = {"pads": [1, 0, 2, 1], "strides": [2, 1]}
CASES = [
    ("Sub", [(2, 1, 4), (3, 1)], {}),
    ("Div", [(), (5,)], {}),
    ("Transpose", [(2, 3, 1, 5)], {"perm": [3, 0, 2, 1]}),
    ("Softmax", [(2, 300, 3)], {"axis": 1}),
    ("BatchNormalization", [(3, 4), *[(4,)] * 4], {"epsilon": 5.0}),
    ("MaxPool", [(2, 3, 7, 6)], {"kernel_shape": [3, 2], "dilations": [1, 2], **PADS}),
    ("AveragePool", [(2, 3, 11, 9)], {"kernel_shape": [9, 8], **PADS}),
    ("MatMul", [(2, 1, 19, 9), (3, 9, 5)], {}),
    ("MatMul", [(2, 3, 16), (16, 70)], {}),
    ("Gemm", [(21, 16), (9, 16), (21, 1)], {"transB": 1, "alpha": -0.5, "beta": 2.0}),
    ("Conv", [(2, 6, 7, 6), (18, 3, 3, 2), (18,)], {"group": 2, "dilations": [1, 2], **PADS}),
    ("Conv", [(2, 4, 9), (8, 1, 3), (8,)], {"group": 4, "auto_pad": "SAME_LOWER", "strides": [2]}),
    ("Conv", [(3, 2, 2, 2, 2), (8, 2, 2, 2, 2)], {}),
]


def one_op(op_type, arrays, **attributes):
    names = "abcde"[: len(arrays)]
    inputs = [Array.of(name, x.shape, x.dtype) for name, x in zip(names, arrays, strict=True)]
    return ArrayGraph.of([NodeSpec(op_type, names, "y", attributes)], inputs, "y")


def run(provider, op_type, arrays, **attributes):
    (y,) = provider.compile_subgraph(one_op(op_type, arrays, **attributes)).execute(arrays)
    assert not provider.statistics().fallbacks
    return y


def normal(shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [np.asarray(rng.normal(size=shape), dtype) for shape in shapes]


@pytest.fixture(params=["numpy", "cpu", "gpu"])
def family(request):
    if request.param == "numpy":
        return open_provider("numpy")
    device = request.getfixturevalue("device")
    return WgpuProvider(device, replace(device.target, cpu=request.param == "cpu"))


@pytest.mark.parametrize(("op_type", "shapes", "attributes"), CASES)
def test_an_op_matches_onnx(family, op_type, shapes, attributes):
    arrays, names = normal(shapes), list("abcde"[: len(shapes)])
    evaluator = ReferenceEvaluator(helper.make_node(op_type, names, ["y"], **attributes))
    (expected,) = evaluator.run(None, dict(zip(names, arrays, strict=True)))
    actual = run(family, op_type, arrays, **attributes)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(("pad", "means"), [(0, [2, 4, 5.5]), (1, [1, 3, 5, 3])])
def test_an_average_counts_the_pads_but_not_the_overhang(provider, pad, means):
    """As PyTorch and ONNX Runtime do."""
    x = np.arange(1, 7, dtype=np.float32).reshape(1, 1, 6)
    window = {"kernel_shape": [3], "strides": [2], "pads": [pad, pad]}
    y = run(open_provider(provider), "AveragePool", [x], ceil_mode=1, count_include_pad=1, **window)
    np.testing.assert_allclose(y[0, 0], means, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_are_rounded_after_every_op(provider, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    size = np.abs(every.astype(np.float32))
    a = every[(size > 1e-15) & (size < 1e15)]
    b = np.random.default_rng(0).permutation(a)
    nodes = [NodeSpec("Mul", "ab", "p"), NodeSpec("Sub", "pa", "y")]
    graph = ArrayGraph.of(nodes, [Array.of(name, a.shape, dtype) for name in "ab"], "y")
    (actual,) = open_provider(provider).compile_subgraph(graph).execute([a, b])
    with np.errstate(over="ignore"):
        assert np.array_equal(actual, a * b - a)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32])
def test_integers_wrap_and_quotients_are_cut_towards_zero(provider, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = np.array([[most, least, -7, 7, 5], [most, 3, 2, -2, 0]]).astype(dtype)
    nodes = [NodeSpec("Mul", "ab", "p"), NodeSpec("Div", "pb", "y"), NodeSpec("Div", "ab", "z")]
    graph = ArrayGraph.of(nodes, [Array.of(name, (5,), dtype) for name in "ab"], "yz")
    outputs = open_provider(provider).compile_subgraph(graph).execute([a, b])
    for actual, top in zip(outputs, (a * b, a), strict=True):
        assert actual.tolist() == [int(x / y) if y else 0 for x, y in zip(top, b, strict=True)]


def test_extremes_and_nan_come_through(provider):
    x = np.array([[[-np.inf, -1e30, -90, -1e-20, 0, 0.09, 0.11, 90, np.inf, np.nan]]], np.float32)
    opened, wide = open_provider(provider), x.astype(np.float64)
    expected = {"Tanh": np.tanh(wide), "Sigmoid": (1 + np.tanh(wide / 2)) / 2, "Relu": x.clip(0)}
    for op_type, wanted in expected.items():
        np.testing.assert_allclose(run(opened, op_type, [x]), wanted, rtol=1e-5, atol=1e-30)
    pooled = run(opened, "MaxPool", [x], kernel_shape=[2], pads=[2, 1])
    np.testing.assert_array_equal(pooled[0, 0], [-np.inf, *x.flat, np.nan])


def test_a_convolution_is_cut_to_fit_a_binding(device):
    arrays = normal([(2, 3, 12, 12), (8, 3, 3, 3)])
    small = WgpuProvider(device, replace(device.target, binding_bytes=8192))
    expected = run(open_provider("numpy"), "Conv", arrays)
    np.testing.assert_allclose(run(small, "Conv", arrays), expected, atol=1e-5)


def test_opengl(opengl_device):
    op_type, shapes, attributes = CASES[-3]
    arrays = normal(shapes, np.float16)
    expected = run(open_provider("numpy"), op_type, arrays, **attributes)
    actual = run(WgpuProvider(opengl_device), op_type, arrays, **attributes)
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-4)


def test_threads_give_the_same_result():
    arrays, results = normal([(5, 4, 130, 130), (6, 4, 3, 3), (6,)]), []
    for threads in (1, 3):
        provider = open_provider("numpy")
        provider.configure(thread_count=threads)
        results.append([run(provider, "Conv", arrays), run(provider, "Mul", arrays[:1] * 2)])
        provider.shutdown()
    for alone, shared in zip(*results, strict=True):
        np.testing.assert_allclose(shared, alone, atol=1e-5)


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes", "message"),
    [
        ("relu", [(2,)], {}, "kernel for relu. The ops are Add"),
        ("Add", [(2,), (3,)], {}, r"Add 'y' cannot broadcast \[2\] with \[3\]"),
        ("Add", [(2,)], {}, "takes 2 inputs, not 1"),
        ("Add", [(2,), (2,)], {"broadcast": 1}, "has no attribute 'broadcast'"),
        ("MatMul", [(2, 3), (2, 3)], {}, "cannot multiply"),
        ("Gemm", [(2, 3), (3, 4), (3,)], {}, "cannot broadcast"),
        ("Gemm", [(2, 3), (3, 4)], {"alpha": "x"}, "alpha: input should be a valid number"),
        ("Reshape", [(2, 3)], {"to": [-1, -1]}, r"cannot make \[-1, -1\] of \[2, 3\]"),
        ("Reshape", [(2, 3), (2,)], {}, "to be a constant"),
        ("Transpose", [(2, 3)], {"perm": [0, 0]}, "each axis once"),
        ("Softmax", [(2, 3)], {"axis": 2}, "has no axis 2"),
        ("MaxPool", [(1, 1, 3, 3)], {"kernel_shape": [2]}, "2 spatial axes"),
        ("MaxPool", [(1, 1, 3)], {"kernel_shape": [2], "strides": [0]}, "positive"),
        ("Conv", [(1, 1, 2), (1, 1, 1)], {"pads": [2**40, 0]}, "pads a channel past"),
        ("Conv", [(1, 1, 2), (1, 1, 3)], {}, "larger than its padded input"),
        ("Conv", [(1, 3, 5), (2, 2, 3)], {}, "cannot apply weights"),
    ],
)
def test_a_malformed_op_is_refused_by_name(op_type, shapes, attributes, message):
    with pytest.raises(SuperchipError, match=message):
        one_op(op_type, normal(shapes), **attributes)
