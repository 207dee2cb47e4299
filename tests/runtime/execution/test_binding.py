"""What a graph does to a model: users' kernels, and steps that are added or removed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import emulator
from parallelism.plan import Plan
from parallelism.sharding import shard
from runtime.execution.sources import OUR_FOLDER, digest
from runtime.execution.steps import KNOWN
from runtime.models.catalog import built_in_shapes, find_model
from runtime.providers.base import Chunk
from tests.support import FIXTURES, MLA, compiled, logits, same, tokens_of, unsharded_logits
from topologies.errors import SuperchipError

ROOT = Path(__file__).parents[3]
ENTRIES = {
    "projection": ["v_proj", "q_proj", "k_proj", "o_proj", "up_proj", "down_proj", "lm_head"],
    "norm": ["input_norm", "k_norm", "final_norm"],
    "residual": ["attn_residual", "ffn_residual"],
    "rope": ["rope_q", "rope_k"],
    "attention": ["attention"],
}
QWEN = {"model_type": "qwen3", "attention_bias": True, "num_hidden_layers": 2}
QWEN |= {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


@pytest.fixture
def example(tmp_path):
    """Copies the example, with changes to its one `set` and its kernel, and returns the patch."""

    def copy(beta=1.0, source=None, kernel=(), **edit):
        patch = json.loads((ROOT / "examples/swiglu.patch.json").read_text())
        own = patch["addKernels"][0]["kernel"]
        shutil.copy(ROOT / "examples/swiglu.wgsl", tmp_path)
        if source:
            text = source((tmp_path / "swiglu.wgsl").read_text())
            (tmp_path / "swiglu.wgsl").write_text(text)
            own["digest"] = digest(text, dict(kernel).get("entry", "main"))
        own.update({"constants": {"BETA": beta}} | dict(kernel))
        patch["set"][0].update(edit)
        (tmp_path / "patch.json").write_text(json.dumps(patch))
        return tmp_path / "patch.json"

    return copy


def kernels_patch(folder, entries, gain=1.0):
    source = Path(shutil.copy(FIXTURES / "kernels.wgsl", folder)).read_text()
    kernel = {"kernel": "kernels.wgsl", "constants": {"GAIN": gain}}
    return {
        "addKernels": [
            {"key": f"my_{e}", "kernel": kernel | {"entry": e, "digest": digest(source, e)}}
            for e in entries
        ],
        "set": [{"op": op, "kernelKey": f"my_{e}"} for e in entries for op in entries[e]],
    }


def on_wgpu(model, plan=None, **files):
    return logits(shard(find_model(model, **files).graph(), plan or Plan()), "wgpu")


@pytest.mark.parametrize("name", list({id(s): n for n, s in built_in_shapes().items()}.values()))
def test_an_exported_graph_is_pinned_and_changes_nothing(name, saved):
    path = saved(emulator.export_graph(name))
    documented = (ROOT / "docs/kernels.md").read_text()
    for item in emulator.expand_graph(path, strict=True):
        assert item["digest"] == digest((OUR_FOLDER / item["kernel"]).read_text(), item["entry"])
    assert all(f"`{op}`" in documented for op in KNOWN)
    assert find_model(name, graph=path).graph() == find_model(name).graph()


@pytest.mark.usefixtures("device")
def test_the_example_runs_on_the_chosen_layers_only(tiny, example, saved):
    model = tiny(num_hidden_layers=4)
    graph, plain = saved(emulator.export_graph(model)), unsharded_logits(find_model(model).graph())
    assert same(on_wgpu(model, Plan(tp=4, pp=2), graph=graph, patch=example()), plain)

    # A kernel that gives zeros is as good as not adding the FFN's result, in its layers alone.
    zeros = example(source=lambda text: text.replace("silu * up[at]", "0.0"))
    actual = on_wgpu(model, graph=graph, patch=zeros)
    for layers in ([1, 3], [1], [0, 1, 3]):
        removal = saved({"remove": [{"op": "ffn_residual", "layers": layers}]})
        expected = unsharded_logits(find_model(model, patch=removal).graph())
        assert same(actual, expected) == (layers == [1, 3])


@pytest.mark.usefixtures("device")
def test_a_kernel_for_decode_leaves_prompts_alone(tiny, example):
    model = tiny(num_hidden_layers=4)
    plain = unsharded_logits(find_model(model).graph())
    actual = on_wgpu(model, patch=example(beta=3, section="decode"))
    assert same(actual[:3], plain[:3])
    assert not same(actual[3:], plain[3:])


@pytest.mark.usefixtures("device")
def test_every_documented_binding_holds_under_sharding(tiny, saved, tmp_path):
    model = tiny(**QWEN)
    graph = find_model(model, patch=saved(kernels_patch(tmp_path, ENTRIES))).graph()
    program = shard(graph, Plan(tp=4))
    assert same(logits(program, "wgpu"), unsharded_logits(find_model(model).graph()))

    siblings = np.array([[0b001], [0b011], [0b101]], np.uint32)
    tree = [Chunk([1, 2, 3], 0, [0], outputs=3, positions=[0, 1, 1], mask=siblings)]
    actual, expected = (compiled(program, p).execute(tree, logits=True) for p in ("wgpu", "numpy"))
    assert same(actual.logits, expected.logits)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("entry", ENTRIES)
def test_each_kind_of_kernel_really_runs(tiny, saved, tmp_path, entry):
    model, patch = tiny(**QWEN), kernels_patch(tmp_path, {entry: ENTRIES[entry][:1]}, gain=1.5)
    assert not same(on_wgpu(model, patch=saved(patch)), unsharded_logits(find_model(model).graph()))


@pytest.mark.usefixtures("device")
def test_verify_passes_the_example_and_fails_a_wrong_kernel(tiny, example, saved, superchip):
    model = tiny(num_hidden_layers=4)
    command = ("verify", model, "--random-weights", "--chip", "gh200-nvl2", "--tp", 2)
    command += ("--graph", saved(emulator.export_graph(model)), "--patch")
    assert superchip(*command, example())[0] == 0
    status, out, _ = superchip(*command, example(beta=1.1))
    assert status == 1
    assert "activation" in out


def test_a_changed_file_is_refused_for_its_digest(tiny, example, tmp_path, saved):
    model, patch = tiny(num_hidden_layers=4), example()
    kernel = tmp_path / "swiglu.wgsl"
    kernel.write_bytes(kernel.read_bytes().replace(b"\n", b"\r\n"))
    assert find_model(model, patch=patch).selection.edits.layers
    kernel.write_bytes(kernel.read_bytes() + b" ")
    with pytest.raises(SuperchipError, match=r"swiglu\.wgsl does not match its digest"):
        emulator.simulate(model, patch=patch)
    stale = emulator.export_graph(model)
    stale["execution"]["kernels"]["norm"]["digest"] = digest("", "main")
    with pytest.raises(SuperchipError, match=r"norm\.wgsl does not match its digest"):
        emulator.simulate(model, graph=saved(stale))


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    "changes",
    [
        {"source": lambda text: text.replace("let at", "lte at")},
        {"source": lambda text: text.replace("binding(2)", "binding(7)")},
        {"source": str, "kernel": {"entry": "absent"}},
        {"kernel": {"constants": {"GAMMA": 1}}},
    ],
)
def test_a_kernel_that_does_not_compile_is_a_clear_error(tiny, example, superchip, changes):
    model = tiny(num_hidden_layers=4)
    status, _, err = superchip("run", model, "--random-weights", "--patch", example(**changes))
    assert status == 2
    assert "swiglu.wgsl" in err.split("Error: ", 1)[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": {"kernel": "patch.json"}}, "must be a .wgsl file in or under"),
        ({"kernel": {"kernel": "../swiglu.wgsl"}}, "must be a .wgsl file in or under"),
        ({"kernel": {"kernel": "link.wgsl"}}, "must be a .wgsl file in or under"),
        ({"kernel": {"kernel": "silu_2.wgsl"}}, "silu_2.wgsl, which is not in"),
        ({"kernel": {"precision": {"inputDtype": "f16"}}}, "bindings are f32"),
        ({"source": lambda text: text.replace("(64)", "(32)")}, "workgroup_size"),
        ({"op": "sample", "layers": None}, "sample cannot take"),
        ({"layers": [4]}, "no step activation in layer 4"),
    ],
)
def test_a_kernel_that_cannot_be_used_is_refused(tiny, example, tmp_path, changes, message):
    (tmp_path / "link.wgsl").symlink_to(ROOT / "examples/swiglu.wgsl")
    with pytest.raises(SuperchipError, match=message):
        emulator.simulate(tiny(num_hidden_layers=4), patch=example(**changes))


def test_added_and_removed_norms_turn_one_family_into_another(tiny, saved, provider):
    llama, qwen = tiny(), tiny(model_type="qwen3")
    add = [{"step": [f"{x}_norm", "norm"], "insertAfter": f"{x}_proj"} for x in "qk"]
    remove = [{"op": f"{x}_norm"} for x in "qk"]
    for model, patch, other in ((llama, {"add": add}, qwen), (qwen, {"remove": remove}, llama)):
        options = {"random_weights": True, "provider": provider, "isl": 5, "osl": 6, "tp": 2}
        patched = emulator.run(model, patch=saved(patch), chip="gh200-nvl2", **options)
        expected = emulator.run(other, chip="gh200-nvl2", **options)
        assert tokens_of(patched) == tokens_of(expected)
        assert patched.memory.weights_bytes == expected.memory.weights_bytes
        assert patched.metrics.duration_s == pytest.approx(expected.metrics.duration_s)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    ("fields", "ops"),
    [({}, ["rope_q", "input_norm"]), (QWEN, ["rope_k", "final_norm"]), (MLA, ["kv_a_norm"])],
)
def test_removed_steps_change_both_providers_alike(tiny, saved, fields, ops):
    model, patch = tiny(**fields), saved({"remove": [{"op": op} for op in ops]})
    expected = unsharded_logits(find_model(model, patch=patch).graph())
    assert not same(expected, unsharded_logits(find_model(model).graph()))
    assert same(on_wgpu(model, Plan(tp=2), patch=patch), expected)


def after(anchor, op, kernel="norm", **more):
    return {"add": [{"step": [op, kernel], "insertAfter": anchor, **more}]}


CAST = {"kernel": "cast_f16_to_f32.wgsl", "entry": "main", "digest": digest("", "")}
CAST |= {"precision": {"inputDtype": "f16", "outputDtype": "f32"}}


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ({"remove": [{"op": "sample"}]}, "has sample"),
        ({"remove": [{"op": "attention", "layers": [1]}]}, "attention in layer 1"),
        (after("q_proj", "dropout"), "unknown op dropout"),
        (after("q_proj", "router"), "router in layer 0"),
        (after("q_proj", "q_norm", section="decode"), "q_norm in layer 0 is in only one"),
        (after("rope_q", "q_norm"), "puts rope_q before q_norm"),
        (after("q_proj", "input_norm"), "repeats input_norm"),
        ({"set": [{"op": "q_proj", "kernelKey": "norm"}]}, "gives q_proj norm.wgsl"),
        ({"set": [{"op": "q_proj", "weights": "other"}]}, "weights other"),
        (after("embed", "cast", "c") | {"addKernels": [{"key": "c", "kernel": CAST}]}, "cast_step"),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name(tiny, saved, patch, message):
    with pytest.raises(SuperchipError, match=message):
        emulator.simulate(tiny(), patch=saved(patch))
