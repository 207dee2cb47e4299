"""A search in words: its winner, its ranking, and why the others lost."""

from collections import defaultdict

from reports.blocks import Commands, Grid, Opening
from reports.search import PlanResult, Point
from reports.summaries.listing import ROWS_SHOWN, more_note
from reports.summaries.result import result_opening, workload
from reports.terminal import counted, figure, layout

FRONT_SHOWN = 10
_POINT_HEADER = ("Layout", "GPUs", "Users", "Tok/s\n/GPU", "Tok/s\n/user", "TTFT\nms", "TPOT\nms")


def search_opening(search: PlanResult) -> Opening:
    best = result_opening(search.best)
    screened = f"{counted(search.layouts, 'layout')} screened, {len(search.candidates)} simulated"
    limits = [f"{n.upper()} {ms:,g} ms" for n in ("ttft", "tpot") if (ms := search.inputs.get(n))]
    screened += f" under {' and '.join(limits)}" * bool(limits)
    return Opening(
        *("plan", best.title, f"{screened}; {workload(search.best)}", search.answer),
        *(best.bottleneck, best.tiles),
        failed=not search.meets_limits,
    )


def search_tables(search: PlanResult) -> list[Grid | Commands]:
    return [make(search) for make in (_ranking, _front, _losers, _impossible, _commands)]


def _ranking(search: PlanResult) -> Grid:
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


def _front(search: PlanResult) -> Grid:
    chip, every = _several_chips(search), len(search.pareto) // FRONT_SHOWN + 1
    rows = [_point_cells(estimate, chip=chip) for estimate in search.pareto[::every]]
    note = "Estimates, not simulated." + f" One in {every} is listed." * (every > 1)
    return Grid("Along the Pareto front", _POINT_HEADER, rows, note=note)


def _losers(search: PlanResult) -> Grid:
    chip, header = _several_chips(search), (*_POINT_HEADER, "Verdict")
    rows = [(*_point_cells(e, chip=chip), e.verdict) for e in search.estimates[:ROWS_SHOWN]]
    note = "Estimates, not simulated: each layout at its best load." + more_note(search.estimates)
    return Grid("Why other layouts lost", header, rows, (0, len(header) - 1), note=note)


def _impossible(search: PlanResult) -> Grid:
    by_reason: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in search.impossible:
        by_reason[entry.chip, entry.reason].append(entry.layout)
    rows = [
        (chip, first + f" and {len(rest):,} more" * bool(rest), reason)
        for (chip, reason), (first, *rest) in by_reason.items()
    ]
    header = ("Chip", "Layout", "Why")
    return Grid("Impossible layouts", header, rows[:ROWS_SHOWN], (0, 1, 2), note=more_note(rows))


def _commands(search: PlanResult) -> Commands:
    pairs = [(f"Simulate #{rank}", c.command) for rank, c in enumerate(search.candidates, 1)]
    for candidate in search.candidates[:1]:
        pairs[1:1] = [(f"Serve #1 on {name}", line) for name, line in candidate.launch.items()]
    return Commands("Commands", pairs)


def _point_cells(point: Point, *, chip: bool) -> tuple[str, ...]:
    offload = f", offload {point.cpu_offload_gb:g} GB" if point.cpu_offload_gb else ""
    return (
        f"{point.chip}: " * chip + layout(point.plan) + offload,
        f"{point.plan.gpus:,}",
        f"{point.concurrency:,}" if point.concurrency else "-",
        *map(figure, (point.tokens_per_s_per_gpu, point.tokens_per_s_per_user)),
        *map(figure, (point.ttft_ms, point.tpot_ms)),
    )


def _several_chips(search: PlanResult) -> bool:
    return len({point.chip for point in (*search.candidates, *search.estimates)}) > 1
