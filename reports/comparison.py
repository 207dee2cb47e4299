"""The record of several results, side by side."""

from string import ascii_uppercase

from reports.accuracy import ValidationResult
from reports.records import Document, RunResult, SimulationResult
from reports.search import PlanResult
from topologies.errors import SuperchipError

MAX_RESULTS = 8


class Comparison(Document):
    FORMAT = "superchip.comparison/1"

    results: dict[str, RunResult | SimulationResult]
    """By a letter, and the file's name if there is one."""


Reportable = SimulationResult | PlanResult | ValidationResult | Comparison


def compare(named: list[tuple[str, Reportable]]) -> Comparison:
    """A search takes part with its winner."""
    if len(named) > MAX_RESULTS:
        raise SuperchipError(f"{len(named)} results are too many. The limit is {MAX_RESULTS}.")
    results = {}
    for letter, (name, record) in zip(ascii_uppercase, named, strict=False):
        label = f"{letter} ({name})" if name else letter
        result = record.best if isinstance(record, PlanResult) else record
        if not isinstance(result, SimulationResult):
            raise SuperchipError(
                f"Only results of run, simulate and plan compare, and {name or letter} is none of "
                "them. Report on it alone."
            )
        results[label] = result
    return Comparison(results=results)
