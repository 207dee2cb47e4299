"""Reading a saved record back."""

import json
from pathlib import Path

from reports.accuracy import ValidationResult
from reports.comparison import Reportable
from reports.records import RunResult, SimulationResult
from reports.search import PlanResult
from topologies.documents import read_text, validating
from topologies.errors import SuperchipError

KINDS: tuple[type[Reportable], ...] = (SimulationResult, PlanResult, ValidationResult)


def load_record(path: Path) -> Reportable:
    way_out = "Give a file that --save or --json wrote for run, simulate, plan or validate."
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SuperchipError(f"{path} is not valid JSON: {error}. {way_out}") from error
    schema = document.get("schema") if isinstance(document, dict) else None
    kind = next((kind for kind in KINDS if schema == kind.FORMAT), None)
    if kind is None:
        found = f"the schema {schema!r:.60}" if schema else "no schema"
        known = ", ".join(kind.FORMAT for kind in KINDS)
        raise SuperchipError(f"{path} has {found}, and a report needs one of {known}. {way_out}")
    if kind is SimulationResult and document.get("command") == "run":
        kind = RunResult
    with validating(f"{path} is not a whole {schema} record"):
        return kind.model_validate(document)
