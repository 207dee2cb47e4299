"""`run_onnx`: its values against ONNX's evaluator, its splitting, its times and its files."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import emulator
from emulator.commands import onnx as command
from topologies.errors import SuperchipError

RACK = {"chip": "gb200-nvl72", "provider": "numpy"}


def model_of(body, inputs="float[N, 6] x", opset=21, **weights):
    text = f'<ir_version: 10, opset_import: ["": {opset}]> net ({inputs}) => (y) {{ {body} }}'
    model, rng = parser.parse_model(text), np.random.default_rng(0)
    for name, given in weights.items():
        values = np.array(given) if isinstance(given, list) else rng.uniform(0.1, 1, given)
        values = values if isinstance(given, list) else (values - 0.5 * (name != "var")).astype("f")
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def batch(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def check(model, inputs, **options):
    result = emulator.run_onnx(model, inputs, **RACK | options)
    (expected,) = ReferenceEvaluator(model).run(None, inputs)
    np.testing.assert_allclose(result.outputs["y"], expected, rtol=1e-4, atol=1e-6, strict=True)
    return result


def convolutional():
    """It has all 16 ops."""
    body = """
        centred = Sub(x, offset)
        scaled = Div(centred, spread)
        c1 = Conv <pads = [1, 1, 1, 1]> (scaled, w1, b1)
        normal = BatchNormalization(c1, gain, b1, mean, var)
        r1 = Relu(normal)
        p1 = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r1)
        c2 = Conv <pads = [1, 1, 1, 1], group = 8> (p1, w2)
        gate = Sigmoid(c2)
        gated = Mul(c2, gate)
        sum = Add(gated, p1)
        p2 = AveragePool <kernel_shape = [3, 3], strides = [3, 3]> (sum)
        last = Transpose <perm = [0, 2, 3, 1]> (p2)
        mixed = MatMul(last, w3)
        t = Tanh(mixed)
        flat = Reshape(t, shape)
        scores = Gemm <transB = 1> (flat, w4, b4)
        y = Softmax(scores)
    """
    weights = {"w1": (8, 3, 3, 3), "w2": (8, 1, 3, 3), "w3": (8, 5), "w4": (10, 20), "b4": (10,)}
    weights |= dict.fromkeys(("b1", "gain", "mean", "var"), (8,))
    inputs = "float[N, 3, 12, 12] x"
    return model_of(body, inputs, offset=(3, 1, 1), spread=(), shape=[-1, 20], **weights)


def test_a_convolutional_network_matches_the_reference_evaluator(provider):
    result = check(convolutional(), {"x": batch(7, 3, 12, 12)}, gpus=3, provider=provider)
    assert len({op.op_type for op in result.ops}) == 16
    assert result.samples_per_gpu == [3, 2, 2]
    used = result.provider
    assert (used.fallbacks, used.kernel_cache_misses, used.kernel_cache_hits) == ([], 2, 1)
    assert np.shape(json.loads(result.model_dump_json())["outputs"]["y"]) == (7, 10)


@pytest.mark.parametrize(
    ("body", "weights", "splits"),
    [
        ("y = Softmax <axis = 0> (x)", {}, False),
        ("t = Transpose(x) y = Softmax <axis = 0> (t)", {}, True),
        ("t = Transpose(x) y = Softmax(t)", {}, False),
        ("t = Transpose(x) y = Add(t, x)", {}, False),
        ("t = Transpose(x) y = MatMul(x, t)", {}, False),
        ("t = Transpose(x) y = MatMul(w, t)", {"w": (6, 6)}, True),
        ("y = MatMul(w, x)", {"w": (6, 6)}, False),
        ("y = Gemm <transA = 1> (x, w)", {"w": (6, 6)}, False),
        ("y = Gemm <transB = 1> (w, x)", {"w": (6, 6)}, True),
        ("y = Gemm(x, w, w)", {"w": (6, 6)}, False),
        ("y = Add(x, w)", {"w": (6, 1)}, False),
        ("y = Add(x, w)", {"w": (6, 1, 6)}, True),
        ("r = Reshape(x, s) y = Softmax(r)", {"s": [4, 9]}, False),
        ("r = Reshape(x, s) y = Softmax(r)", {"s": [1, 12, 3]}, True),
        ("r = Reshape(x, s) y = Softmax(r)", {"s": [36]}, False),
        ("t = Transpose(x) y = Reshape(t, s)", {"s": [-1]}, False),
        ("r = Reshape(x, s) y = MaxPool <kernel_shape = [2]> (r)", {"s": [1, 1, 36]}, False),
        (
            "r = Reshape(x, s) m, y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r)",
            {"s": [6, 1, 2, 3]},
            False,
        ),
        ("y, m, v = BatchNormalization <training_mode = 1> (x, w, w, w, w)", {"w": (6,)}, False),
    ],
)
def test_a_batch_is_split_only_if_that_changes_nothing(body, weights, splits, caplog):
    result = check(model_of(body, **weights), {"x": batch(6, 6)}, gpus=4)
    assert result.samples_per_gpu == ([2, 2, 1, 1] if splits else [6])
    assert bool(result.not_split_because) == ("works across the batch" in caplog.text) != splits


@pytest.mark.parametrize("op_type", ["Add", "MatMul"])
def test_a_second_input_is_dealt_out_or_taken_for_a_weight(op_type):
    model = model_of(f"y = {op_type}(x, w)", "float[N, 6] x, float[6, 6] w")
    result = check(model, {"w": batch(6, 6).T, "x": batch(6, 6)}, gpus=2)
    assert result.samples_per_gpu == [3, 3]
    assert result.link_bytes["nvlink"] == 4 * 18 * (3 if op_type == "Add" else 4)


def test_softmax_flattens_before_opset_13():
    x = batch(2, 3, 4)
    y = emulator.run_onnx(model_of("y = Softmax(x)", "float[2, 3, 4] x", 11), x, **RACK).outputs[
        "y"
    ]
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum((1, 2), keepdims=True), rtol=1e-5)


def test_the_time_has_the_links_and_the_busiest_gpu():
    model, x = model_of("y = MatMul(x, w)", "float[N, 512] x", w=(512, 256)), batch(4096, 512)
    one, four = (emulator.run_onnx(model, x, gpus=gpus, **RACK) for gpus in (1, 4))
    far = emulator.run_onnx(model, x, chip="gh200", gpus=4, provider="numpy")
    slow = emulator.run_onnx(model, x, gpus=4, nvlink_scale=2, **RACK).by_phase_ms
    both_ways = x.nbytes * 3 // 2
    assert one.link_bytes == {"host": both_ways}
    assert four.link_bytes == {"host": both_ways, "nvlink": both_ways * 3 // 4}
    assert far.link_bytes == {"host": both_ways, "network": both_ways * 3 // 4}
    assert far.by_phase_ms["scatter"] == pytest.approx(0.01 + 0.75 * x.nbytes / (0.95 * 50e6))
    assert four.time_ms == pytest.approx(sum(four.by_phase_ms.values()))
    assert four.by_phase_ms["compute"] < one.by_phase_ms["compute"]
    for phase, time in four.by_phase_ms.items():
        assert slow[phase] == pytest.approx(time * (1 if phase == "compute" else 2))


def test_external_weights_are_read_from_the_models_folder_only(tmp_path):
    path, x = tmp_path / "model" / "net.onnx", batch(2, 6)
    path.parent.mkdir()
    model = model_of("y = MatMul(x, w)", w=(6, 6))
    expected = x @ numpy_helper.to_array(model.graph.initializer[0])
    onnx.save(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    np.testing.assert_allclose(emulator.run_onnx(path, x, **RACK).outputs["y"], expected, atol=1e-6)

    outside = (path.parent / "w.bin").rename(tmp_path / "w.bin")
    with pytest.raises(SuperchipError, match="Cannot read the weight 'w'"):
        emulator.run_onnx(path, x, **RACK)
    (path.parent / "link.bin").symlink_to(outside)
    for location in ("../w.bin", str(outside), "link.bin"):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(SuperchipError, match="outside the model's folder"):
            emulator.run_onnx(path, x, **RACK)
    with pytest.raises(SuperchipError, match="Give the model's path"):
        emulator.run_onnx(model, x, **RACK)


def test_constant_nodes_are_weights():
    model = model_of("s = Constant <value_ints = [0, 2, 3]> () y = Reshape(x, s)")
    two = helper.make_node("Constant", [], ["two"], value=numpy_helper.from_array(batch(1)))
    model.graph.node.insert(0, two)
    assert check(model, {"x": batch(4, 6)}, gpus=2).samples_per_gpu == [2, 2]


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (model_of("e = Erf(x) y = Flatten(e)"), batch(2, 6), "kernel for Erf or Flatten"),
        (model_of("y = Relu(x)", opset=6), batch(2, 6), "opset 6"),
        (model_of("y = Relu(x)"), batch(2, 5), r"must be \['N', 6\], not \[2, 5\]"),
        (model_of("y = Relu(x)"), np.ones((2, 6)), "must be float32, not float64"),
        (model_of("y = Relu(x)"), {"z": batch(2, 6)}, "no input 'z'"),
        (model_of("y = Relu(x)"), {}, "needs the input 'x'"),
        (model_of("y = Relu(x)"), [], r"takes the inputs \['x'\]"),
        (__file__, [], "is not a binary ONNX model"),
        ("missing.onnx", [], "Cannot read missing.onnx"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(model, inputs, message):
    with pytest.raises(SuperchipError, match=message):
        emulator.run_onnx(model, inputs, **RACK)


def test_the_extra_is_named_when_onnx_is_missing(monkeypatch):
    monkeypatch.setattr(command, "find_spec", lambda _: None)
    with pytest.raises(SuperchipError, match="pip install onnx"):
        emulator.run_onnx("model.onnx", [])
