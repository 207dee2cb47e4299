"""Finding a model: a built-in shape, a folder, a `config.json`, a manifest or a Hub id."""

from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from runtime.execution.edits import Edits, edited
from runtime.execution.files import GraphFile
from runtime.execution.selection import Selection, select
from runtime.graph.graph import Graph
from runtime.models.config import ModelConfig
from runtime.models.families import FAMILIES
from runtime.models.manifest import is_manifest, read_manifest
from runtime.models.quantisation import Quantisation, quantise, read_quantisation
from runtime.weights import hub
from topologies.documents import read_document, reading, user_path, validating
from topologies.errors import SuperchipError, did_you_mean

Place = str | Path | None


@dataclass(frozen=True)
class Model:
    name: str
    config: ModelConfig
    quantisation: Quantisation
    folder: Path | None = None
    """Where its files lie; None for a built-in shape."""
    hub_id: str | None = None
    """If that folder is the Hub's cache, where more can be fetched."""
    selection: Selection = field(default_factory=Selection)
    """What its execution graph decides."""
    missing: tuple[str, ...] = ()
    """The features of its manifest that cannot be executed."""

    def precision(self, weights: str | None = None, kv: str | None = None) -> Quantisation:
        return self.quantisation.overridden(weights, kv, moe=self.config.experts > 0)

    def graph(self, weights: str | None = None, kv: str | None = None) -> Graph:
        return _graph(self.config, self.precision(weights, kv), self.selection.edits)


@lru_cache(maxsize=64)
def _graph(config: ModelConfig, precision: Quantisation, edits: Edits) -> Graph:
    return quantise(edited(FAMILIES[config.family].build(config), config, edits), precision)


def find_model(
    name: str | Path, *, files: bool = False, graph: Place = None, patch: Place = None
) -> Model:
    """With `files`, a Hub id is looked up there even if its shape is built in. An execution
    `graph` takes the place of the model's own, and a `patch` changes whichever is in use."""
    if manifest := manifest_of(name):
        return _from_manifest(manifest, graph, patch)
    model = _find(str(name), files)
    return _selected(model, None, graph, patch) if graph or patch else model


def manifest_of(name: str | Path) -> GraphFile | None:
    """The Doppler manifest that MODEL names, if it does."""
    path = _model_file(str(name))
    if path and is_manifest(document := read_document(path)):
        return GraphFile(str(name), document, path.parent)
    return None


def _model_file(name: str) -> Path | None:
    path = user_path(name)
    config, manifest = path / "config.json", path / "manifest.json"
    with reading(path):
        if not path.is_dir():
            return path if path.exists() else None
        return manifest if manifest.is_file() and not config.exists() else config


def _from_manifest(file: GraphFile, graph: Place, patch: Place) -> Model:
    config, quantisation, timed_only, ignored = read_manifest(file.name, file.document)
    model = Model(file.name, config, quantisation, file.folder, missing=timed_only + ignored)
    model = _selected(model, file.check(), graph, patch)
    notes = (f"Not emulated in {file.name}: {', '.join(ignored)}.",) if ignored else ()
    return replace(model, selection=replace(model.selection, notes=notes + model.selection.notes))


def _selected(model: Model, own: GraphFile | None, graph: Place, patch: Place) -> Model:
    selection = select(model.name, model.graph(), model.config, own, graph, patch)
    quantisation = replace(model.quantisation, **selection.session.formats)
    return replace(model, selection=selection, quantisation=quantisation)


def _find(name: str, files: bool) -> Model:
    if path := _model_file(name):
        return _read(name, path)
    shapes = {known.lower(): shape for known, shape in built_in_shapes().items()}
    if not files and name.lower() in shapes:
        return _parse(name, shapes[name.lower()], None)
    hint = "" if name.lower() in shapes else did_you_mean(name, built_in_shapes())
    try:
        folder = hub.fetch(name, ["config.json", "hf_quant_config.json"])
    except SuperchipError as error:
        raise type(error)(f"{error}{hint}") from error
    return replace(_read(name, folder / "config.json"), hub_id=name)


@cache
def built_in_shapes() -> dict[str, dict[str, Any]]:
    """Configs by Hub id. An entry may be `like` an earlier one, and go by other ids `also`."""
    shapes: dict[str, dict[str, Any]] = {}
    for name, entry in read_document(Path(__file__).with_name("shapes.toml")).items():
        others = entry.pop("also", [])
        shape = shapes.get(entry.pop("like", None), {}) | entry
        shapes |= dict.fromkeys([name, *others], shape)
    return shapes


def _read(name: str, path: Path) -> Model:
    document = read_document(path)
    if isinstance(document.get("text_config"), dict):
        document |= {k: v for k, v in document["text_config"].items() if v is not None}
    modelopt = path.with_name("hf_quant_config.json")
    if modelopt.is_file():
        table = read_document(modelopt)
        document["quantization_config"] = table.get("quantization", table)
    return _parse(name, document, path.parent)


def _parse(name: str, document: dict[str, Any], folder: Path | None) -> Model:
    family = str(document.get("model_type", document.get("family", "")))
    if family not in FAMILIES:
        found = f"has the architecture {family}" if family else "names no model_type"
        raise SuperchipError(f"{name} {found}. The known ones are {', '.join(sorted(FAMILIES))}.")
    if folder:
        document = FAMILIES[family].defaults | document
    with validating(f"The config of {name}"):
        config = ModelConfig.model_validate(document)
    return Model(name, config, read_quantisation(document.get("quantization_config", {})), folder)
