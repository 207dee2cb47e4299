"""Expanding and patching, against Doppler's own outputs and a plain layer-by-layer model."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import emulator
from runtime.execution.expansion import expand
from runtime.execution.patches import apply_patch
from runtime.execution.sources import digest
from topologies.errors import SuperchipError

KERNEL = {"kernel": "k.wgsl", "entry": "main", "digest": "sha256:" + "0" * 64}
GRAPH = {
    "kernels": {"old": KERNEL, "new": KERNEL | {"entry": "other"}},
    "decode": [["a", "old"], ["b", "old", "w"], ["c", "old"]],
    "prefill": [
        ["a", "old"],
        {"layers": [0, 2], "steps": [["b", "old"], ["c", "old"]]},
        {"layers": [1, 3], "steps": [["c", "old"], ["b", "old"]]},
    ],
    "postLayer": [["z", "old"]],
}


def runs(execution, phase, layer):
    items = (item for item in expand(execution) if item.section == phase)
    return [(i.op, i.key) for i in items if i.layers is None or layer in i.layers]


def test_the_digest_of_the_formats_example():
    source = "@compute @workgroup_size(1)\nfn main() {}\n"
    known = "sha256:44efbd8a7b99e359b419bb3fc94432bcd388f51818190c2a600093afb646c062"
    assert digest(source, "main") == digest(source.replace("\n", "\r\n"), "main") == known
    assert digest(source[:-1], "main").startswith("sha256:980cd900")


def test_manifests_expand_as_in_doppler(doppler, superchip):
    cases = sorted((doppler / "manifests").glob("*.expanded.json"))
    assert len(cases) == 6
    for expected in cases:
        status, out, err = superchip("graph", "expand", str(expected).replace(".expanded", ""))
        assert (status, err) == (0, "")
        assert json.loads(out) == json.loads(expected.read_text())


@pytest.mark.parametrize("number", range(1, 11))
def test_dopplers_patch_cases(doppler, superchip, saved, number):
    (path,) = (doppler / "patches").glob(f"{number:02}-*.json")
    case = json.loads(path.read_text())
    status, out, _ = superchip("graph", "patch", saved(case["graph"]), saved(case["patch"]))
    if "result" in case:
        assert json.loads(out) == case["result"]
        assert emulator.expand_graph(saved(json.loads(out))) == case["expanded"]
    elif case.get("unimplementedUpstream"):
        assert expand(json.loads(out)) != expand(case["graph"])
    else:
        assert (status, out) == (2, "")


@given(
    kind=st.sampled_from(["set", "remove", "insertBefore", "insertAfter"]),
    op=st.sampled_from("abc"),
    section=st.sampled_from([None, "decode", "prefill"]),
    layers=st.none() | st.lists(st.integers(0, 3), min_size=1),
)
def test_an_edit_changes_its_layers_and_no_others(kind, op, section, layers):
    where = {"section": section, "layers": layers}
    patch = {
        "set": {"set": [where | {"op": op, "kernelKey": "new"}]},
        "remove": {"remove": [where | {"op": op}]},
    }.get(kind, {"add": [where | {"step": ["n", "new"], kind: op}]})
    old, new = (op, "old"), ("n", "new")
    instead = {"set": [(op, "new")], "remove": [], "insertBefore": [new, old]}.get(kind, [old, new])
    before = copy.deepcopy(GRAPH)
    patched = apply_patch(before, patch, lambda: 4)
    assert before == GRAPH
    for phase in ("decode", "prefill"):
        for layer in range(4):
            expected = runs(GRAPH, phase, layer)
            if section in (None, phase) and (layers is None or layer in layers):
                at = expected.index(old)
                expected[at : at + 1] = instead
            assert runs(patched, phase, layer) == expected


def test_a_split_covers_all_layers_of_a_graph_that_does_not_count_them(saved):
    graph = saved({"kernels": GRAPH["kernels"], "decode": GRAPH["decode"]})
    patch = saved({"set": [{"op": "a", "kernelKey": "new", "layers": [1]}]})
    assert runs(emulator.patch_graph(graph, patch), "decode", 900)[0] == ("a", "old")
    assert emulator.patch_graph(graph, patch, layers=3)["decode"][1]["layers"] == [0, 2]
    assert emulator.patch_graph(saved(GRAPH), patch)["decode"][1]["layers"] == [0, 2, 3]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"schema": "doppler.execution/v2"}, "schema is not doppler.execution/v1"),
        ({"inlineKernelPath": 1}, "inlineKernelPath"),
        ({"kernels": []}, "execution.kernels must"),
        ({"kernels": {"idle": KERNEL | {"entry": " "}}}, "idle.entry"),
        ({"kernels": {"idle": KERNEL | {"digest": "sha256:" + "A" * 64}}}, "idle.digest"),
        ({"kernels": {"idle": KERNEL | {"precision": {"kvDtype": "fp8"}}}}, "kvDtype"),
        ({"decode": [{"layers": [0], "steps": [["a", "odl"]]}]}, r"\[0\].steps\[0\].*mean old"),
        ({"decode": [{"layers": [True], "steps": []}]}, r"layers\[0\]"),
        ({"decode": [["a", "old", None]]}, "weights"),
        ({"decode": [["cast", "old"]]}, "inputDtype"),
        ({"preLayer": [{"layers": [0], "steps": []}]}, "groups"),
    ],
)
def test_a_bad_graph_is_refused_by_place(saved, fields, message):
    with pytest.raises(SuperchipError, match=message):
        emulator.expand_graph(saved(GRAPH | fields))


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ({"sets": []}, "Did you mean set"),
        ({"remove": [{"op": "a", "layer": [1]}]}, "Did you mean layers"),
        ({"remove": [{"op": "z", "section": "postLayer", "layers": [0]}]}, "has layers"),
        ({"remove": [{"op": "b", "layers": [1, 7]}]}, "no step b in layer 7"),
        ({"remove": [{"op": "b", "layers": []}]}, "no step b"),
        ({"set": [{"op": "a"}]}, "kernelKey or weights"),
        ({"add": [{"step": ["n", "new"], "insertBefore": "a", "insertAfter": "a"}]}, "exactly one"),
        ({"runtime": {"emulation": {}}}, "executionPatch"),
    ],
)
def test_a_bad_patch_is_refused_by_place(saved, patch, message):
    with pytest.raises(SuperchipError, match=message):
        emulator.patch_graph(saved(GRAPH), saved(patch))


def test_unknown_ops_warn_unless_strict(saved, superchip):
    status, _, err = superchip("graph", "expand", saved(GRAPH))
    assert (status, err.count("a, b, c, z")) == (0, 1)
    assert superchip("graph", "expand", saved(GRAPH), "--strict")[0] == 2
