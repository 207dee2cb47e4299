"""Whatever is wrong with an input, the answer is a result or a message, never a crash or a NaN."""

import copy
import json
import math
import os
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emulator
from emulator.cli.main import report
from emulator.cost.calibration import SHIPPED
from emulator.options import FILE_OPTIONS, PlanOptions, RunOptions, SimulateOptions
from tests.support import FIXTURES, MOE
from topologies.errors import SuperchipError

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "60"))
ROOT = Path(__file__).parents[2]
NUMBERS = [0, -1, 1, 2, 3, 0.5, 1e-300, 1e300, 10**9, 10**30, math.nan, math.inf]
ODD = st.sampled_from([*NUMBERS, None, True, "", " ", "x", "7", "\0", [], [0], [[]], {}, {"a": 1}])
BRIEF = {"isl": 5, "osl": 3, "requests": 2}
SEEDED = {"provider": "numpy", "random_weights": True}


def places(node, path=()):
    yield path
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node[:3]):
            yield from places(child, (*path, key))


def spoil(data, document):
    """With a value or two changed, dropped or misnamed."""
    document = copy.deepcopy(document)
    for _ in range(data.draw(st.integers(1, 2))):
        *path, key = data.draw(st.sampled_from(list(places(document))[1:]))
        parent = document
        for step in path:
            parent = parent[step]
        if data.draw(st.integers(0, 5)):
            parent[key] = copy.deepcopy(data.draw(ODD))
        elif (value := parent.pop(key)) and isinstance(parent, dict):
            parent[key[:-1]] = value
    return document


def survives(command, *arguments, **options):
    with suppress(SuperchipError):
        result = command(*arguments, **options)
        if metrics := getattr(result, "metrics", None):
            assert all(0 <= value < math.inf for _, value in metrics if value is not None)
        if result:
            json.loads(result.model_dump_json())


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    """A spoilt name must not be looked up."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(**MOE)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.fixture(scope="module")
def readers(model, scratch):
    """A sound document of each kind, and what reads it."""

    def simulating(option, **options):
        return lambda file: emulator.simulate(model, **{option: file}, **BRIEF | options)

    def read(path):
        return json.loads(Path(path).read_text())

    chip = emulator.chips("gb200-8gpu").chips[0].model_dump(exclude={"sources"})
    fits = read(SHIPPED)
    for section in ("kernels", "links", "overheads"):
        fits[section] = {key: fit for key, fit in fits[section].items() if "hopper/vllm" in key}
    result = json.loads(emulator.simulate(model, **BRIEF).model_dump_json())
    graph = emulator.export_graph(model)
    patch = {
        "set": [
            {"op": "input_norm", "kernelKey": graph["execution"]["decode"][0][1], "layers": [1]}
        ]
    }
    readers = {
        "chip": (chip, simulating("chip", tp=2, ep=4, cpu_offload_gb=1e-6, kv_offload_gb=1)),
        "calibration": (fits, simulating("calibration", tp=2, ep=4, chip="h200-sxm")),
        "emulation": (read(ROOT / "examples/emulation.json"), simulating("config")),
        "graph": (graph, simulating("graph")),
        "patch": (patch, simulating("patch")),
        "result": (result, lambda file: report([str(file)])),
    }
    for document, reader in readers.values():
        (scratch / "sound.json").write_text(json.dumps(document))
        reader(scratch / "sound.json")
    return readers


@pytest.mark.parametrize("kind", ["chip", "calibration", "emulation", "graph", "patch", "result"])
@settings(max_examples=EXAMPLES)
@given(st.data())
def test_documents(readers, scratch, kind, data):
    document, read = readers[kind]
    (scratch / "file.json").write_text(json.dumps(spoil(data, document)))
    survives(read, scratch / "file.json")


@settings(max_examples=3 * EXAMPLES)
@given(st.sampled_from(sorted(FIXTURES.glob("families/*/config.json"))), st.data())
def test_model_configs(scratch, config, data):
    (scratch / "config.json").write_text(json.dumps(spoil(data, json.loads(config.read_text()))))
    survives(emulator.simulate, scratch, **BRIEF)


@pytest.mark.parametrize(
    ("command", "kind", "usual"),
    [
        ("simulate", SimulateOptions, BRIEF),
        ("run", RunOptions, BRIEF | SEEDED),
        ("plan", PlanOptions, {"isl": 5, "osl": 3, "max_num_seqs": 2}),
    ],
)
@settings(max_examples=EXAMPLES)
@given(st.data())
def test_options(model, command, kind, usual, data):
    # These name files to write, or a host to call.
    unsafe = ("model", "scheduler", "spill_dir", "provider", "draft", *FILE_OPTIONS)
    names = st.sampled_from([field.name for field in fields(kind) if field.name not in unsafe])
    options = data.draw(st.dictionaries(names, ODD, min_size=1, max_size=2))
    survives(getattr(emulator, command), model, **usual | options)


TABLES = {
    "azure": "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,37,4\n"
    "2023-11-16 18:15:50.99,39,10\n",
    "mooncake": '{"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}\n'
    * 2,
    "vidur": "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,30,4\n1.5,20,2\n",
    "measurements": "model,chip,tp,isl,osl,concurrency,tpot_ms\nMODEL,h200-sxm,2,9,3,1,4.5\n",
}
SCRAPS = ["", "-", "-1", "0", "nan", "1e999", "9" * 25, ",", ";", '"', "\n", "\0", "[", "é", "."]


@pytest.mark.parametrize("kind", TABLES)
@settings(max_examples=EXAMPLES)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3), st.sampled_from(SCRAPS)), max_size=3))
def test_tables(model, scratch, kind, edits):
    text, file = TABLES[kind], scratch / "table"
    for place, length, scrap in edits:
        at = int(place * len(text))
        text = text[:at] + scrap + text[at + length :]
    file.write_text(text.replace("MODEL", str(model)))
    if kind == "measurements":
        survives(emulator.validate, file)
    else:
        survives(emulator.simulate, model, trace=file)


@settings(max_examples=EXAMPLES)
@given(st.integers(0, 1500), st.binary(max_size=3), st.booleans())
def test_checkpoints(tmp_path_factory, at, scrap, truncate):
    folder, source = tmp_path_factory.mktemp("checkpoint"), FIXTURES / "families" / "llama"
    whole = (source / "model.safetensors").read_bytes()
    (folder / "config.json").write_text((source / "config.json").read_text())
    rest = b"" if truncate else whole[at + len(scrap) :]
    (folder / "model.safetensors").write_bytes(whole[:at] + scrap + rest)
    survives(emulator.run, folder, provider="numpy", **BRIEF)
