"""The manual's `sh` and `python` examples run, and its links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import onnx.parser
import pytest

import emulator
from tests.support import FIXTURES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NET = """<ir_version: 8, opset_import: ["": 17]>
net (float[N, 3, 224, 224] x) => (float[N, 3, 7, 7] y) {
    y = MaxPool<kernel_shape = [2, 2], strides = [32, 32]>(x)
}"""


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def desk(tmp_path):
    """A folder with the files that the examples take for the reader's own."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    onnx.save(onnx.parser.parse_model(NET), tmp_path / "net.onnx")
    sizes = {"numLayers": 2, "hiddenSize": 20, "intermediateSize": 22, "numAttentionHeads": 4}
    sizes |= {"numKeyValueHeads": 2, "headDim": 6, "vocabSize": 37, "maxSeqLen": 2048}
    manifest = {"modelType": "transformer", "architecture": sizes}
    manifest["quantizationInfo"] = {"weights": "f16"}
    manifest["inference"] = emulator.export_graph(FIXTURES / "families" / "llama")
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    return tmp_path


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_examples(page, desk, download):
    program = f'superchip() {{ "{sys.executable}" -m emulator "$@"; }}\n'
    for language, code in examples(page):
        for model in re.findall(r"HuggingFaceTB/[\w-]+", code):
            download(model)
        calls = "".join(f"{name}()\n" for name in re.findall(r"^def (test\w+)", code, re.MULTILINE))
        command = (
            ["bash", "-ec", program + code]
            if language == "sh"
            else [sys.executable, "-c", code + calls]
        )
        done = subprocess.run(
            command,
            cwd=desk,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, code + done.stderr


def test_the_readme_shows_what_its_first_example_prints(superchip):
    command, shown = re.search(
        r"```sh\nsuperchip (.*)\n```\s+```text\n([^`]*)", PAGES[0].read_text()
    ).groups()
    assert superchip(*command.split())[1].split() == shown.split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
