"""The errors of a validation or a calibration, as tables."""

from collections import defaultdict
from dataclasses import replace

from reports.accuracy import CalibrationResult, Errors, Score, ValidationResult
from reports.blocks import Commands, Grid, Opening, Tile
from reports.summaries.listing import ROWS_SHOWN, more_note
from reports.terminal import counted

QUANTITIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "output_throughput": "Throughput"}


def validation_opening(validation: ValidationResult) -> Opening:
    overall = {QUANTITIES[name]: errors for name, errors in _overall_errors(validation).items()}
    listed = ", ".join(f"{name} {errors.median:.1%}" for name, errors in overall.items())
    tiles = [Tile(name, f"{errors.median:.1%}", "median error") for name, errors in overall.items()]
    return Opening(
        "validate",
        "Predicted against measured",
        counted(len(validation.predictions), "measurement"),
        f"Median errors: {listed}." if overall else "No measurement could be predicted.",
        tiles=[*tiles, Tile("Coverage", f"{validation.coverage:.1%}", "of the rows")],
        failed=not overall,
    )


def validation_tables(validation: ValidationResult) -> list[Grid | Commands]:
    return [*_error_tables(validation), *_exceptions(validation)]


def fit_tables(fit: CalibrationResult) -> list[Grid | Commands]:
    rows = [
        (family, f"{e.rows:,}", *(f"{x:.1%}" for x in (e.median, e.mean, e.p90)))
        for family, e in fit.kernel_errors.items()
    ]
    header = ("", "Rows", "Median", "Mean", "p90")
    grids = [Grid("Kernels, on shapes left out of the fit", header, rows)] if rows else []
    for score in fit.scores:
        how = f"with whole {score.held_out} left out" if score.held_out else "on the fitted rows"
        grids += [replace(grid, title=f"{grid.title}, {how}") for grid in _error_tables(score)]
    return [*grids]


def _overall_errors(validation: ValidationResult | Score) -> dict[str, Errors]:
    return next((part.errors for part in validation.slices if part.by == "all"), {})


def _error_tables(validation: ValidationResult | Score) -> list[Grid]:
    names = [name for name in QUANTITIES if name in _overall_errors(validation)]
    titles = [f"{QUANTITIES[name]}\n{kind}" for name in names for kind in ("median", "mean", "p90")]

    def cells(errors: Errors | None) -> list[str]:
        return (
            [f"{e:.1%}" for e in (errors.median, errors.mean, errors.p90)] if errors else ["-"] * 3
        )

    rows: defaultdict[str, list[tuple[str, ...]]] = defaultdict(list)
    for part in validation.slices:
        count = max((errors.rows for errors in part.errors.values()), default=0)
        figures = (cell for name in names for cell in cells(part.errors.get(name)))
        rows[part.by].append((part.name, f"{count:,}", *figures))
    return [
        Grid("Absolute errors" + f" by {by}" * (by != "all"), ("", "Rows", *titles), own)
        for by, own in rows.items()
    ]


def _exceptions(validation: ValidationResult) -> list[Grid]:
    """The rows that were not predicted, and those that were changed so that they could be."""
    grids = []
    for title, predicted in (("Not predicted", False), ("Predicted with a change", True)):
        by_note: defaultdict[str, list[str]] = defaultdict(list)
        for row in validation.predictions:
            if row.note and bool(row.predicted) == predicted:
                by_note[row.note].append(row.id)
        rows = [(f"{len(ids):,}", ids[0], note) for note, ids in by_note.items()]
        header = ("Rows", "Such as", "Why")
        grids.append(Grid(title, header, rows[:ROWS_SHOWN], (1, 2), note=more_note(rows)))
    return grids
