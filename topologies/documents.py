"""Reading users' TOML and JSON files, with errors that name the file and the field."""

import json
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from topologies.errors import SuperchipError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SuperchipError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SuperchipError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_document(path: Path) -> dict[str, Any]:
    """The table in a `.json` file, or in a TOML file of any other name."""
    is_json = path.suffix.lower() == ".json"
    try:
        document = (json.loads if is_json else tomllib.loads)(read_text(path))
    except (ValueError, RecursionError) as error:
        kind = "JSON" if is_json else "TOML"
        raise SuperchipError(f"{path} is not valid {kind}: {error}.") from error
    if not isinstance(document, dict):
        raise SuperchipError(f"{path} must hold an object of named fields.")
    return document


@contextmanager
def validating(subject: object, spell: Callable[[str], str] = str) -> Iterator[None]:
    """Turn pydantic's complaints about `subject` into a short message."""
    try:
        yield
    except ValidationError as error:
        faults = []
        for fault in error.errors()[:3]:
            field = ".".join(str(part) for part in fault["loc"])
            text = fault["msg"].removeprefix("Value error, ")
            text = text[0].lower() + text[1:]
            if fault["type"] == "extra_forbidden":
                text = "no such field"
            elif field and isinstance(fault["input"], str | int | float):
                text += f", not {fault['input']!r:.60}"
            faults.append(f"{spell(field)}: {text}" if field else text)
        raise SuperchipError(f"{subject}: {'; '.join(faults)}.") from error
