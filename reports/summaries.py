"""The words and tables of a report, which the page and the terminal share."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from reports.accuracy import CalibrationResult, Errors, Score, ValidationResult
from reports.blocks import Commands, Grid, Opening, Tile
from reports.comparison import Comparison, Reportable
from reports.records import Metrics, SimulationResult
from reports.search import PlanResult, Point
from reports.terminal import (
    console,
    counted,
    facts,
    figure,
    layout,
    printable,
    setting,
    show_result,
    table,
)
from topologies.units import format_bytes

ROWS_SHOWN = 15
FRONT_SHOWN = 10
QUANTITIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "output_throughput": "Throughput"}


def opening(record: Reportable) -> Opening:
    match record:
        case SimulationResult():
            return _result_opening(record)
        case PlanResult():
            return _plan_opening(record)
        case ValidationResult():
            return _validation_opening(record)
        case Comparison():
            return _comparison_opening(record)


def tables(record: PlanResult | ValidationResult | Comparison) -> list[Grid | Commands]:
    """Those that have something in them."""
    blocks: list[Grid | Commands]
    match record:
        case PlanResult():
            blocks = [make(record) for make in (ranking, front, losers, impossible, commands)]
        case ValidationResult():
            blocks = [*error_tables(record), *exceptions(record)]
        case Comparison():
            blocks = [side_by_side(record)]
    return [block for block in blocks if not block.empty]


def show_record(record: Reportable | CalibrationResult) -> None:
    if isinstance(record, SimulationResult):
        show_result(record)
        return
    terminal = console()
    if isinstance(record, CalibrationResult):
        answer, blocks = f"Saved. Use it with --calibration {record.saved}", _fit_tables(record)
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


def _result_opening(result: SimulationResult) -> Opening:
    metrics, plan = result.metrics, result.plan
    served = counted(metrics.completed, "request")
    if metrics.output_throughput:
        answer = (
            f"{counted(plan.gpus, 'GPU')} of {result.hardware.name} "
            f"serve{'s' * (plan.gpus == 1)} {figure(metrics.output_throughput)} tokens/s. "
            f"The median request has its first token after {figure(metrics.median_ttft_ms)} ms"
        )
        tpot = metrics.median_tpot_ms
        answer += f", and then one every {figure(tpot)} ms." if tpot else "."
    elif metrics.completed:
        answer = f"{served} completed. The clock stood still, so nothing was timed."
    else:
        answer = "No request could be served."
    for failure in result.failures:
        answer += f" {failure.requests:,} failed: the request {failure.reason}."
    return Opening(
        result.command,
        str(result.inputs["model"]),
        f"{dict(setting(result))['Plan']}; {workload(result)}",
        answer,
        result.bottleneck,
        _tiles(metrics),
        failed=bool(metrics.failed),
    )


def workload(result: SimulationResult) -> str:
    inputs, metrics = result.inputs, result.metrics
    if "concurrency" in inputs:
        load = f"concurrency {inputs['concurrency']:,}"
    else:
        load = f"{inputs['rate']:g} requests/s" if "rate" in inputs else "a trace's arrivals"
    if not metrics.completed:
        return load
    totals = (metrics.total_input_tokens, metrics.total_output_tokens)
    prompt, output = (round(total / metrics.completed) for total in totals)
    return f"{prompt:,} tokens in and {output:,} out at {load}"


def _tiles(metrics: Metrics) -> list[Tile]:
    tiles = (
        ("Throughput", metrics.output_throughput, "tokens/s"),
        ("Per GPU", metrics.output_throughput_per_gpu, "tokens/s"),
        ("Per user", metrics.output_throughput_per_user, "tokens/s"),
        ("TTFT, p90", metrics.p90_ttft_ms, "ms"),
        ("TPOT, p90", metrics.p90_tpot_ms, "ms"),
        ("End to end, p90", metrics.p90_e2el_ms, "ms"),
    )
    return [Tile(label, figure(value), unit) for label, value, unit in tiles if value]


def _plan_opening(search: PlanResult) -> Opening:
    best = _result_opening(search.best)
    screened = f"{counted(search.layouts, 'layout')} screened, {len(search.candidates)} simulated"
    limits = [f"{n.upper()} {ms:,g} ms" for n in ("ttft", "tpot") if (ms := search.inputs.get(n))]
    screened += f" under {' and '.join(limits)}" * bool(limits)
    return Opening(
        *("plan", best.title, f"{screened}; {workload(search.best)}", search.answer),
        *(best.bottleneck, best.tiles),
        failed=not search.meets_limits,
    )


def _point_cells(point: Point, *, chip: bool) -> tuple[str, ...]:
    offload = f", offload {point.cpu_offload_gb:g} GB" if point.cpu_offload_gb else ""
    return (
        f"{point.chip}: " * chip + layout(point.plan) + offload,
        f"{point.plan.gpus:,}",
        f"{point.concurrency:,}" if point.concurrency else "-",
        *map(figure, (point.tokens_per_s_per_gpu, point.tokens_per_s_per_user)),
        *map(figure, (point.ttft_ms, point.tpot_ms)),
    )


_POINT_HEADER = ("Layout", "GPUs", "Users", "Tok/s\n/GPU", "Tok/s\n/user", "TTFT\nms", "TPOT\nms")


def _several_chips(search: PlanResult) -> bool:
    return len({point.chip for point in (*search.candidates, *search.estimates)}) > 1


def ranking(search: PlanResult) -> Grid:
    chip = _several_chips(search)
    priced = any(c.cost_per_million_tokens is not None for c in search.candidates)
    header = ("#", *_POINT_HEADER, "Tok\n/J", *["Cost\n/M tok"] * priced, "Verdict")
    rows = [
        (
            *(str(rank), *_point_cells(c, chip=chip), figure(c.tokens_per_joule)),
            *[figure(c.cost_per_million_tokens)] * priced,
            c.verdict,
        )
        for rank, c in enumerate(search.candidates, 1)
    ]
    winner = frozenset((0, column) for column in range(len(header)) if search.meets_limits)
    note = "Every figure is simulated. TTFT and TPOT are at the search's percentile."
    return Grid("Ranking", header, rows, (1, len(header) - 1), winner, note=note)


def front(search: PlanResult) -> Grid:
    chip, every = _several_chips(search), len(search.pareto) // FRONT_SHOWN + 1
    rows = [_point_cells(estimate, chip=chip) for estimate in search.pareto[::every]]
    note = "Estimates, not simulated." + f" One in {every} is listed." * (every > 1)
    return Grid("Along the Pareto front", _POINT_HEADER, rows, note=note)


def losers(search: PlanResult) -> Grid:
    chip, header = _several_chips(search), (*_POINT_HEADER, "Verdict")
    rows = [(*_point_cells(e, chip=chip), e.verdict) for e in search.estimates[:ROWS_SHOWN]]
    note = "Estimates, not simulated: each layout at its best load." + _more(search.estimates)
    return Grid("Why other layouts lost", header, rows, (0, len(header) - 1), note=note)


def impossible(search: PlanResult) -> Grid:
    by_reason: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in search.impossible:
        by_reason[entry.chip, entry.reason].append(entry.layout)
    rows = [
        (chip, first + f" and {len(rest):,} more" * bool(rest), reason)
        for (chip, reason), (first, *rest) in by_reason.items()
    ]
    header = ("Chip", "Layout", "Why")
    return Grid("Impossible layouts", header, rows[:ROWS_SHOWN], (0, 1, 2), note=_more(rows))


def commands(search: PlanResult) -> Commands:
    pairs = [(f"Simulate #{rank}", c.command) for rank, c in enumerate(search.candidates, 1)]
    for candidate in search.candidates[:1]:
        pairs[1:1] = [(f"Serve #1 on {name}", line) for name, line in candidate.launch.items()]
    return Commands("Commands", pairs)


def _more(rows: Sequence[object]) -> str:
    hidden = len(rows) - ROWS_SHOWN
    return f" The record has {hidden:,} more, which --json shows." if hidden > 0 else ""


def overall_errors(validation: ValidationResult | Score) -> dict[str, Errors]:
    return next((part.errors for part in validation.slices if part.by == "all"), {})


def _validation_opening(validation: ValidationResult) -> Opening:
    overall = {QUANTITIES[name]: errors for name, errors in overall_errors(validation).items()}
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


def error_tables(validation: ValidationResult | Score) -> list[Grid]:
    names = [name for name in QUANTITIES if name in overall_errors(validation)]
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


def _fit_tables(fit: CalibrationResult) -> list[Grid | Commands]:
    rows = [
        (family, f"{e.rows:,}", *(f"{x:.1%}" for x in (e.median, e.mean, e.p90)))
        for family, e in fit.kernel_errors.items()
    ]
    header = ("", "Rows", "Median", "Mean", "p90")
    grids = [Grid("Kernels, on shapes left out of the fit", header, rows)] if rows else []
    for score in fit.scores:
        how = f"with whole {score.held_out} left out" if score.held_out else "on the fitted rows"
        grids += [replace(grid, title=f"{grid.title}, {how}") for grid in error_tables(score)]
    return [*grids]


def exceptions(validation: ValidationResult) -> list[Grid]:
    """The rows that were not predicted, and those that were changed so that they could be."""
    grids = []
    for title, predicted in (("Not predicted", False), ("Predicted with a change", True)):
        by_note: defaultdict[str, list[str]] = defaultdict(list)
        for row in validation.predictions:
            if row.note and bool(row.predicted) == predicted:
                by_note[row.note].append(row.id)
        rows = [(f"{len(ids):,}", ids[0], note) for note, ids in by_note.items()]
        header = ("Rows", "Such as", "Why")
        grids.append(Grid(title, header, rows[:ROWS_SHOWN], (1, 2), note=_more(rows)))
    return grids


def _comparison_opening(comparison: Comparison) -> Opening:
    results = comparison.results
    timed = {name: r for name, r in results.items() if r.metrics.output_throughput_per_gpu}
    models = " against ".join(dict.fromkeys(str(r.inputs["model"]) for r in results.values()))
    subtitle = f"{len(results)} results side by side"
    if not timed:
        return Opening("report", models, subtitle, "None of these results was timed.")
    rates = {name: r.metrics.output_throughput_per_gpu or 0 for name, r in timed.items()}
    best, *others = sorted(rates, key=rates.__getitem__, reverse=True)
    answer = f"{best} makes the most of a GPU, with {figure(rates[best])} tokens/s"
    answer += f": {rates[best] / rates[others[0]]:.2f} times {others[0]}." if others else "."
    tiles = [Tile(name, figure(rate), "tokens/s per GPU") for name, rate in rates.items()]
    return Opening(
        "report", models, subtitle, answer, f"For {best}. {timed[best].bottleneck}", tiles
    )


def side_by_side(comparison: Comparison) -> Grid:
    results = list(comparison.results.values())
    words: dict[str, Callable[[SimulationResult], str]] = {
        "Model": lambda r: dict(setting(r))["Model"],
        "Plan": lambda r: dict(setting(r))["Plan"],
        "Workload": workload,
        "Requests": lambda r: f"{r.metrics.completed:,} completed, {r.metrics.failed:,} failed",
        "Weights per GPU": lambda r: format_bytes(r.memory.weights_bytes),
        "KV cache, tokens": lambda r: f"{r.memory.kv_capacity_tokens:,}",
    }
    numbers = {
        "Tokens/s": ("output_throughput", max),
        "Tokens/s per GPU": ("output_throughput_per_gpu", max),
        "Tokens/s per user": ("output_throughput_per_user", max),
    } | {
        f"{name.upper()} {kind}, ms": (f"{kind}_{name}_ms", min)
        for name in ("ttft", "tpot", "e2el")
        for kind in ("median", "p99")
    }
    rows = [(label, *map(say, results)) for label, say in words.items()]
    marked = set()
    for label, (field, choose) in numbers.items():
        values = [getattr(result.metrics, field) for result in results]
        best = choose(filter(None, values), default=0)
        marked |= {(len(rows), at) for at, value in enumerate(values, 1) if value == best}
        rows.append((label, *map(figure, values)))
    rows.append(("Bottleneck", *(result.bottleneck or "-" for result in results)))
    header = ("", *comparison.results)
    return Grid("Side by side", header, rows, range(len(header)), frozenset(marked))
