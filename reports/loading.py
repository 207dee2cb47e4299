"""Reading a saved record back."""

import json
from pathlib import Path
from typing import Any, TypeVar

from reports.accuracy import ValidationResult
from reports.comparison import Reportable
from reports.records import Document, RunResult, SimulationResult
from reports.search import PlanResult
from reports.verification import SavedRun
from topologies.documents import MAX_DATA_BYTES, read_text, validating
from topologies.errors import SuperchipError

Kind = TypeVar("Kind", bound=Document)

KINDS: tuple[type[Reportable], ...] = (SimulationResult, PlanResult, ValidationResult)


def load_record(path: Path) -> Reportable:
    way_out = "Give a file that --save or --json wrote for run, simulate, plan or validate."
    kind, document = _read(path, KINDS, way_out)
    if kind is SimulationResult and document.get("command") == "run":
        kind = RunResult
    return _validated(path, kind, document)


def load_saved_run(path: Path) -> SavedRun:
    way_out = "Give a file that `superchip verify --record` wrote."
    return _validated(path, *_read(path, (SavedRun,), way_out))


def _read(
    path: Path, kinds: tuple[type[Kind], ...], way_out: str
) -> tuple[type[Kind], dict[str, Any]]:
    try:
        document = json.loads(read_text(path, MAX_DATA_BYTES))
    except (ValueError, RecursionError) as error:
        raise SuperchipError(f"{path} is not valid JSON: {error}. {way_out}") from error
    schema = document.get("schema") if isinstance(document, dict) else None
    kind = next((kind for kind in kinds if schema == kind.FORMAT), None)
    if kind is None:
        found = f"the schema {schema!r:.60}" if schema else "no schema"
        known = " or ".join(kind.FORMAT for kind in kinds)
        raise SuperchipError(f"{path} has {found}, and this needs {known}. {way_out}")
    return kind, document


def _validated(path: Path, kind: type[Kind], document: dict[str, Any]) -> Kind:
    with validating(f"{path} is not a whole {kind.FORMAT} record"):
        return kind.model_validate(document)
