"""Finding a model: a built-in shape, a folder, a `config.json` or a Hugging Face id."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from runtime.graph.graph import Graph
from runtime.models.config import ModelConfig
from runtime.models.families import FAMILIES
from runtime.models.quantisation import Quantisation, quantise, read_quantisation
from runtime.weights import hub
from topologies.documents import read_document, validating
from topologies.errors import SuperchipError, did_you_mean


@dataclass(frozen=True)
class Model:
    name: str
    config: ModelConfig
    quantisation: Quantisation
    folder: Path | None = None
    """Where its files lie; None for a built-in shape."""
    hub_id: str | None = None
    """If that folder is the Hub's cache, where more can be fetched."""

    def precision(self, weights: str | None = None, kv: str | None = None) -> Quantisation:
        return self.quantisation.overridden(weights, kv, moe=self.config.experts > 0)

    def graph(self, weights: str | None = None, kv: str | None = None) -> Graph:
        return _graph(self.config, self.precision(weights, kv))


@lru_cache(maxsize=64)
def _graph(config: ModelConfig, precision: Quantisation) -> Graph:
    return quantise(FAMILIES[config.family].build(config), precision)


def find_model(name: str | Path, *, files: bool = False) -> Model:
    """With `files`, a Hub id is looked up there even if its shape is built in."""
    name = str(name)
    path = Path(name).expanduser()
    if path.exists():
        return _read(name, path / "config.json" if path.is_dir() else path)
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
