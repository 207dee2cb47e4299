"""The words and tables of a report, which the page and the terminal share."""

from reports.accuracy import CalibrationResult, ValidationResult
from reports.blocks import Commands, Grid, Opening
from reports.comparison import Comparison, Reportable
from reports.records import SimulationResult
from reports.search import PlanResult
from reports.summaries.accuracy import fit_tables, validation_opening, validation_tables
from reports.summaries.comparison import comparison_opening, side_by_side
from reports.summaries.result import result_opening, show_result
from reports.summaries.search import search_opening, search_tables
from reports.terminal import console, facts, printable, table


def opening(record: Reportable) -> Opening:
    match record:
        case SimulationResult():
            return result_opening(record)
        case PlanResult():
            return search_opening(record)
        case ValidationResult():
            return validation_opening(record)
        case Comparison():
            return comparison_opening(record)


def tables(record: PlanResult | ValidationResult | Comparison) -> list[Grid | Commands]:
    """Those that have something in them."""
    blocks: list[Grid | Commands]
    match record:
        case PlanResult():
            blocks = search_tables(record)
        case ValidationResult():
            blocks = validation_tables(record)
        case Comparison():
            blocks = [side_by_side(record)]
    return [block for block in blocks if not block.empty]


def show_record(record: Reportable | CalibrationResult) -> None:
    if isinstance(record, SimulationResult):
        show_result(record)
        return
    terminal = console()
    if isinstance(record, CalibrationResult):
        answer, blocks = f"Saved. Use it with --calibration {record.saved}", fit_tables(record)
    else:
        answer, blocks = opening(record).answer, tables(record)
    terminal.print(facts([("Answer", answer)]))
    for block in blocks:
        terminal.print(f"\n{block.title}", style="bold")
        if isinstance(block, Grid):
            terminal.print(table(block.header, block.rows, block.left))
        else:
            for label, line in block.pairs:  # Not folded, so that it can be copied.
                terminal.print(printable(f"# {label}\n{line}"), soft_wrap=True)
        if block.note:
            terminal.print(block.note.strip())
