"""What the requests saw: their latencies, and the load over time."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from reports.figures.style import BLUE, GREEN, INK, ORANGE, SERIES, legend, plain_ticks, tint
from reports.profile import LoadOverTime
from reports.records import SimulationResult
from reports.terminal import figure as number

TITLES = {"ttft": "Time to first token", "tpot": "Time per output token", "e2el": "End to end"}


def draw_latencies(result: SimulationResult, figure: Figure) -> None:
    latencies = result.profile.latencies
    figure.set_figheight(3.6)
    panels = figure.subplots(len(latencies), squeeze=False)[:, 0]
    for axes, (name, histogram) in zip(panels, latencies.items(), strict=True):
        axes.stairs(histogram.requests, histogram.edges_ms, fill=True, color=tint(BLUE, 0.75))
        axes.set(xscale="log" if histogram.logarithmic else "linear")
        axes.set(xlim=(histogram.edges_ms[0], histogram.edges_ms[-1]))
        marks = {kind: getattr(result.metrics, f"{kind}_{name}_ms") for kind in ("median", "p99")}
        for value, line in zip(marks.values(), ("-", ":"), strict=True):
            axes.axvline(value, color=INK, lw=1, ls=line)
        axes.set_title(f"{TITLES[name]}, ms")
        said = ", ".join(f"{kind} {number(value)}" for kind, value in marks.items())
        axes.set_title(said, loc="right", weight="normal")
        plain_ticks(axes.xaxis)
        plain_ticks(axes.yaxis, integer=True, most=2)


def draw_cumulative(results: Mapping[str, SimulationResult], name: str, figure: Figure) -> None:
    figure.set_figheight(2.8)
    axes, colours = figure.subplots(), dict(zip(results, SERIES, strict=False))
    for key, result in results.items():
        if histogram := result.profile.latencies.get(name):
            shares = np.cumsum([0, *histogram.requests]) / sum(histogram.requests)
            axes.plot(histogram.edges_ms, 100 * shares, color=colours[key], lw=1.8)
    axes.set(xscale="log", xlabel="ms", ylabel="% of requests within", ylim=(0, 102))
    axes.grid()
    plain_ticks(axes.xaxis)
    legend(figure, colours)


def draw_load(load: LoadOverTime, figure: Figure) -> None:
    figure.set_figheight(3.6)
    requests, tokens = figure.subplots(2, sharex=True)
    edges = np.arange(len(load.waiting) + 1) * load.interval_s
    colours = {"decoding": tint(BLUE, 0.75), "waiting for a first token": tint(ORANGE, 0.85)}
    decoding, waiting = colours.values()
    requests.stairs(np.add(load.decoding, load.waiting), edges, fill=True, color=waiting)
    requests.stairs(load.decoding, edges, fill=True, color=decoding)
    requests.set_title("Requests in flight")
    tokens.stairs(load.output_tokens_per_s, edges, fill=True, color=tint(GREEN, 0.75))
    tokens.set_title("Output tokens/s")
    tokens.set(xlabel="Simulated seconds", xlim=(0, edges[-1]))
    for axis in (requests.yaxis, tokens.yaxis, tokens.xaxis):
        plain_ticks(axis)
    legend(figure, colours)
