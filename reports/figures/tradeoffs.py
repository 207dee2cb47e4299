"""Tokens a second per GPU against per user: of a search's layouts, or of a few results."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reports.figures.style import BLUE, GREEN, GREY, INK, RED, SERIES, legend, plain_ticks
from reports.records import SimulationResult
from reports.search import PlanResult, Point


def draw_pareto(search: PlanResult, figure: Figure) -> None:
    """Estimates are hollow, and what was simulated is filled."""
    figure.set_figheight(3.6)
    axes = figure.subplots()
    if search.estimates:
        others = _places(search.estimates)
        axes.plot(*others, "o", ms=3.5, mfc="none", mec=GREY, label="other layouts (estimates)")
    if search.pareto:
        front = _places(search.pareto)
        axes.plot(*front, "o--", ms=4.5, lw=1, c=BLUE, mfc="w", label="Pareto front (estimates)")
    for meets, colour, name in ((False, RED, "misses a limit"), (True, GREEN, "within limits")):
        if own := [c for c in search.candidates if c.meets_limits == meets]:
            axes.plot(*_places(own), "o", ms=8, c=colour, mec="w", label=f"simulated, {name}")
    for rank, place in enumerate(zip(*_places(search.candidates[:3]), strict=True), 1):
        offset = ((5, 5), (6, -9), (-17, -9))[rank - 1]  # The best few often lie close together.
        axes.annotate(f"#{rank}", place, offset, textcoords="offset points", color=INK, weight=700)
    _finish(axes)
    figure.legend(loc="outside lower center", ncols=2, handlelength=1.8)


def draw_results(results: Mapping[str, SimulationResult], figure: Figure) -> None:
    figure.set_figheight(2.8)
    axes, colours = figure.subplots(), dict(zip(results, SERIES, strict=False))
    for name, result in results.items():
        metrics = result.metrics
        user, gpu = metrics.output_throughput_per_user, metrics.output_throughput_per_gpu
        if user and gpu:
            axes.plot(user, gpu, "o", ms=9, c=colours[name], mec="w")
    _finish(axes)
    legend(figure, colours)


def _places(points: Sequence[Point]) -> tuple[list[float], list[float]]:
    return [p.tokens_per_s_per_user for p in points], [p.tokens_per_s_per_gpu for p in points]


def _finish(axes: Axes) -> None:
    axes.update_datalim([(0, 0)])
    axes.margins(0.08)
    axes.set(xlabel="Tokens/s per user", ylabel="Tokens/s per GPU", xlim=0, ylim=0)
    axes.grid()
    plain_ticks(axes.xaxis)
    plain_ticks(axes.yaxis)
