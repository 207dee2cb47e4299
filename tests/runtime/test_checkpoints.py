import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import emulator
from parallelism.plan import Plan
from parallelism.sharding import shard
from runtime.models.catalog import find_model
from runtime.weights.checkpoint import Checkpoint
from runtime.weights.text import render_chat
from tests.support import FIXTURES, WEIGHTS
from topologies.errors import SuperchipError


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "families" / "llama", tmp_path / "llama")


def refused(folder, message, **options):
    with pytest.raises(SuperchipError, match=message):
        emulator.run(folder, provider="numpy", osl=2, **options)


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("seeded", [False, True])
def test_shards_reassemble_to_the_original(seeded):
    folder = FIXTURES / "families" / "gpt_oss"
    graph, source = find_model(folder).graph(), WEIGHTS if seeded else Checkpoint(folder)
    (stage,) = shard(graph, Plan(tp=2)).stages
    for (whole, _), (sliced, _) in zip(graph.weights(), stage.weights(), strict=True):
        pieces = [len(set(axis.spans)) or 1 for axis in sliced.axes]
        parts = [source.read(sliced, 0, rank) for rank in range(max(pieces))]
        axis = np.argmax(pieces)
        assert np.array_equal(np.concatenate(parts, axis), source.read(whole, 0, 0))


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe", "mixtral", None])
def test_some_rows_can_be_read_alone(family):
    folder = FIXTURES / "families" / (family or "gpt_oss")
    source = Checkpoint(folder) if family else WEIGHTS
    (stage,) = shard(find_model(folder).graph(), Plan(tp=2)).stages
    for weight in (weight for weight, _ in stage.weights() if len(weight.axes) > 1):
        whole = source.read(weight, 0, 1)
        for rows in (slice(1, 3), slice(2, 9999), slice(9999, 10_000)):
            assert np.array_equal(source.read(weight, 0, 1, rows), whole[..., rows, :])


def test_a_truncated_file(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    refused(folder, "damaged or cut short")


def test_a_pickle_is_never_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused(folder, "Only safetensors")


def test_an_index_cannot_point_outside_its_folder(folder):
    index = {"weight_map": {"model.norm.weight": "../other.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(folder, "its own folder")


def test_a_config_that_disagrees_with_the_tensors(folder):
    edit_config(folder, intermediate_size=20)
    refused(folder, r"gate_proj.weight has the shape \[22, 20\]")


def test_a_missing_tensor(folder):
    edit_config(folder, tie_word_embeddings=False)
    refused(folder, "no tensor lm_head.weight")


def test_quantised_checkpoints_are_refused_by_name(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"].astype(np.int8)
    save_file(tensors, folder / "model.safetensors")
    refused(folder, "stored as I8")
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    refused(folder, "stored in fp8")


def test_text_needs_a_tokenizer(folder):
    refused(folder, "no tokenizer.json", prompt="hello")


def test_a_chat_template_runs_in_a_sandbox(tmp_path):
    template = tmp_path / "chat_template.jinja"
    template.write_text("<{{ messages[0].content }}>")
    assert render_chat(tmp_path, "{{ 1 + 1 }}") == "<{{ 1 + 1 }}>"
    template.write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(SuperchipError, match="unsafe"):
        render_chat(tmp_path, "hello")
