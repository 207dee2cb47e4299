"""Loading chip files: the built-in profiles, and users' files that extend them."""

from functools import cache
from pathlib import Path
from typing import Any

from topologies.chip import Chip
from topologies.documents import naming, parse_document, read_document, reading, validating
from topologies.doppler.config import Emulation, read_emulation
from topologies.doppler.hardware import chip_changes
from topologies.doppler.merge import find_overrides
from topologies.errors import SuperchipError, did_you_mean

FOLDER = Path(__file__).parent / "chips"


def profile_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def load_chip(name: str | Path | dict[str, Any]) -> Chip:
    """A profile by name, a chip file by path, or what such a file would hold, maybe as JSON."""
    if isinstance(name, str) and name.lstrip().startswith("{"):
        name = parse_document(name, "--chip")
    path = Path("chip") if isinstance(name, dict) else _locate(str(name), Path())
    fields, sources = _resolve(path, (), name if isinstance(name, dict) else None)
    with validating(path):
        return Chip.model_validate({**fields, "sources": sources})


def emulated_chip(config: Emulation, path: Path) -> str | dict[str, Any]:
    """What `load_chip` takes for a Doppler config: our profile, or changes that extend it."""
    name = config.target_chip
    with naming(path):
        changes = chip_changes(config, load_chip(name))
    if not changes:
        return name
    return {
        "extends": name,
        "name": f"{name} (changed)",
        "description": f"From {path.name}",
    } | changes


def _read(path: Path) -> dict[str, Any]:
    """A chip file, or the hardware in a Doppler emulation config."""
    document = read_document(path)
    ours = "runtime" not in document and not document.keys().isdisjoint(("extends", "gpu"))
    if ours or (overrides := find_overrides(document)) is None:
        return document
    chip = emulated_chip(read_emulation(overrides, path), path)
    return chip if isinstance(chip, dict) else {"extends": chip, "name": chip}


def _locate(name: str, base: Path) -> Path:
    names = profile_names()
    if name.lower() in names:
        return FOLDER / f"{name.lower()}.toml"
    with reading(path := base / name):
        if path.is_file():
            return path
    raise SuperchipError(
        f"{name} is neither a chip profile nor a file.{did_you_mean(name.lower(), names)} "
        f"The profiles are {', '.join(names)}."
    )


def _resolve(
    path: Path, children: tuple[Path, ...], given: dict[str, Any] | None = None
) -> tuple[dict[str, Any], dict[str, str]]:
    """A file's fields laid over those of the file that it extends, and each figure's source."""
    if path.resolve() in children:
        raise SuperchipError(f"{path} extends itself. Name a profile or another file.")
    document = {
        "name": path.stem,
        "description": f"From {path.name}",
        **(_read(path) if given is None else given),
    }
    fields: dict[str, Any] = {}
    sources: dict[str, str] = {}
    if "extends" in document:
        parent = _locate(str(document.pop("extends")), path.parent)
        fields, sources = _resolve(parent, (*children, path.resolve()))

    def overlay(target: dict[str, Any], table: dict[str, Any], prefix: str) -> None:
        for key, entry in table.items():
            if not isinstance(entry, dict):
                entry = {"value": entry}
            if "value" in entry:
                target[key] = entry["value"]
                if not isinstance(entry["value"], str):
                    source = str(entry.get("source", path.name))
                    sources[prefix + key] = _citations().get(source, source)
            else:
                if not isinstance(target.get(key), dict):
                    target[key] = {}
                overlay(target[key], entry, f"{prefix}{key}.")

    overlay(fields, document, "")
    return fields, sources


@cache
def _citations() -> dict[str, Any]:
    return read_document(FOLDER.parent / "sources.toml")
