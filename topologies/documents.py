"""Reading users' TOML and JSON files, with errors that name the file and the field."""

import json
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from topologies.errors import SuperchipError
from topologies.units import format_bytes

MAX_DOCUMENT_BYTES = 64 * 10**6
MAX_DATA_BYTES = 2 * 10**9
"""For tables and saved results."""

Table = dict[str, Any]


def user_path(name: str | Path) -> Path:
    """With `~` expanded. As in a shell, that of an unknown user stays as it is written."""
    try:
        return Path(name).expanduser()
    except RuntimeError:
        return Path(name)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Also around `is_file` and its like, which raise for a long name or a closed folder."""
    try:
        yield
    except OSError as error:
        raise SuperchipError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SuperchipError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_text(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> str:
    with reading(path):
        size = path.stat().st_size if path.is_file() else 0
        with path.open(encoding="utf-8-sig") as file:  # A pipe has no size, and may have no end.
            text = "" if size > limit else file.read((size or limit) + 1)
    if max(size, len(text)) > limit:
        raise SuperchipError(f"{path} is over the limit of {format_bytes(limit)}.")
    return text


def read_document(path: Path) -> Table:
    """The table in a `.json` file, or in a TOML file of any other name."""
    return parse_document(read_text(path), path, is_json=path.suffix.lower() == ".json")


def parse_document(text: str, origin: object, *, is_json: bool = False) -> Table:
    """JSON whatever the name, if it starts as no TOML can."""
    is_json |= text.lstrip().startswith("{")
    try:
        document = (json.loads if is_json else tomllib.loads)(text)
    except (ValueError, RecursionError) as error:
        kind = "JSON" if is_json else "TOML"
        raise SuperchipError(f"{origin} is not valid {kind}: {error}.") from error
    if not isinstance(document, dict):
        raise SuperchipError(f"{origin} must hold an object of named fields.")
    return document


def merged(base: Table, over: Table, *, resets: bool = False) -> Table:
    """`over` laid on `base`, deeply. Null counts as absent, or if it `resets`, drops the field."""
    result = dict(base)
    for key, value in over.items():
        if isinstance(value, dict):
            below = result.get(key)
            result[key] = merged(below if isinstance(below, dict) else {}, value, resets=resets)
        elif value is not None:
            result[key] = value
        elif resets:
            result.pop(key, None)
    return result


def dotted(table: Table, prefix: str = "") -> Table:
    """Every field that is not null, at any depth, by its dotted name."""
    flat = {}
    for key, value in table.items():
        if value is not None:
            flat[prefix + key] = value
        if isinstance(value, dict):
            flat |= dotted(value, f"{prefix}{key}.")
    return flat


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Put the name of a file in front of errors about its contents."""
    try:
        yield
    except SuperchipError as error:
        raise SuperchipError(f"{subject}: {error}") from error
    except RecursionError as error:
        raise SuperchipError(f"{subject} is nested too deeply.") from error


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
