"""Writing results. A file appears whole or not at all."""

import csv
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from pydantic import BaseModel

from reports.records import RequestTable
from topologies.errors import SuperchipError


def check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    """Refuse, before the long work starts, what cannot be written or would destroy an input."""
    taken = set(map(os.path.realpath, inputs))
    for path in outputs:
        if (target := os.path.realpath(path)) in taken:
            raise SuperchipError(f"{path} is already an input or an output. Choose another name.")
        taken.add(target)
        with _writing(path):
            _check_file(path, Path(target))


def _check_file(path: Path, target: Path) -> None:
    if target.is_dir() or not target.parent.is_dir():
        why = "it is a folder" if target.is_dir() else "its folder does not exist"
        raise SuperchipError(f"Cannot write {path}: {why}.")
    with suppress(FileNotFoundError):
        path.stat()  # Raises for a loop of links, which `exists` passes over.
    if not os.access(path if path.exists() else target.parent, os.W_OK):
        raise SuperchipError(f"Cannot write {path}: permission denied.")


def check_folder(folder: Path, outputs: list[Path]) -> None:
    """The same for a folder, which is made later if it is not there."""
    with _writing(folder):
        is_new = not folder.exists()
    if is_new:
        check_outputs([folder], outputs)
    elif not folder.is_dir() or not os.access(folder, os.W_OK):
        why = "permission denied" if folder.is_dir() else "it is not a folder"
        raise SuperchipError(f"Cannot write into {folder}: {why}.")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SuperchipError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    special = path.exists() and not path.is_file()  # such as /dev/stdout, which cannot be replaced
    target = path.resolve()
    draft = path if special else target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with _writing(path):
            with draft.open("w", encoding="utf-8", newline="") as file:
                yield file
            if not special:
                draft.replace(target)
    finally:
        if not special:
            draft.unlink(missing_ok=True)


def write_json(record: BaseModel, path: Path) -> None:
    with replacing(path) as file:
        print(record.model_dump_json(indent=2), file=file)


def write_csv(table: RequestTable, path: Path) -> None:
    columns = (c if isinstance(c, list) else c.tolist() for c in table.columns.values())
    with replacing(path) as file:
        writer = csv.writer(file)
        writer.writerow(table.columns)
        writer.writerows(map(_cell, row) for row in zip(*columns, strict=True))


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "" if value != value else round(value, 9)
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # A spreadsheet would run it as a formula.
    return value
