"""Where a step's time goes: its timeline, its ops, and the roofline."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from reports.figures import style
from reports.figures.style import FAINT, INK, MUTED, category_legend, colour_of, label, plain_ticks
from reports.profile import OpTime, TypicalStep
from reports.records import SimulationResult
from reports.terminal import figure as number
from reports.terminal import gpu_range
from topologies.units import GB, MS, TERA

OPS_SHOWN = 12
LINKS = ("nvlink", "network", "host", "offload")
"""The categories whose time is spent on a link."""


def draw_timeline(result: SimulationResult, step: TypicalStep, figure: Figure) -> None:
    stages = len(step.stages)
    height = min(0.6 + 0.3 * stages, 3.4)
    figure.set_figheight(height + 2.35)
    whole, closeup = figure.subplots(2, height_ratios=(height, 0.95))
    pool = result.plan.prefill if step.pool == "prefill" and result.plan.prefill else result.plan
    first = result.plan.gpus - pool.gpus if step.pool == "prefill" else 0
    size = pool.tp * pool.attention_dp
    names = [gpu_range(range(first + s * size, first + (s + 1) * size)) for s in range(stages)]
    _draw_stages(whole, step, names)
    commonest = Counter(block for stage in step.stages for block in stage.blocks[1:-1])
    _draw_layer(closeup, step.blocks[commonest.most_common(1)[0][0]])
    categories = [op.category for block in step.blocks for op in block]
    category_legend(figure, categories, **({"bubble": FAINT} if stages > 1 else {}))


def _draw_stages(axes: Axes, step: TypicalStep, names: list[str]) -> None:
    """A row for each stage. Time on a link hangs below the row, so that it shows however brief."""
    corners: defaultdict[str, list[list[tuple[float, float]]]] = defaultdict(list)
    end = 0.0
    for row, stage in enumerate(step.stages):
        ops = [op for block in stage.blocks for op in step.blocks[block]]
        offsets = [0.0, *accumulate(op.ms for op in ops)]
        for start in stage.starts_ms:
            for op, offset in zip(ops, offsets, strict=False):
                left, right = start + offset, start + offset + op.ms
                top, bottom = row - 0.36, row + (0.46 if op.category in LINKS else 0.28)
                box = [(left, top), (right, top), (right, bottom), (left, bottom)]
                corners[op.category].append(box)
        end = max(end, stage.starts_ms[-1] + offsets[-1])
        if len(stage.starts_ms) > 1:
            axes.vlines(stage.starts_ms[1:], row - 0.36, row + 0.46, "white", lw=1.4, zorder=3)
    rows = range(len(names))
    if len(names) > 1:
        axes.barh([row - 0.04 for row in rows], end, 0.64, color=FAINT, zorder=0)
    for category, boxes in corners.items():
        # Thousands of slivers would make a large SVG, and snapped to pixels they would flicker.
        slivers = PolyCollection(np.array(boxes), fc=colour_of(category), lw=0, snap=False)
        slivers.set_rasterized(True)
        axes.add_collection(slivers, autolim=False)
    every = len(names) // 17 + 1
    axes.set_yticks(rows[::every], names[::every])
    axes.set(xlim=(0, end), ylim=(len(names) - 0.45, -0.45))
    axes.set_title("The whole step, ms")
    _bare_left(axes)
    plain_ticks(axes.xaxis)


def _draw_layer(axes: Axes, ops: list[OpTime]) -> None:
    widths = [op.ms * 1000 for op in ops]
    *lefts, total = 0.0, *accumulate(widths)
    colours = [colour_of(op.category) for op in ops]
    axes.barh(0, widths, 1, lefts, color=colours, edgecolor="white", linewidth=0.5)
    for op, left, width in zip(ops, lefts, widths, strict=True):
        if (share := width / total) > 0.027:
            name = label(op.op, 18)
            upright = share > 0.0165 * len(name)
            ink = INK if op.category in ("other", "nvlink") else "white"
            text = axes.text(left + width / 2, 0, name, ha="center", va="center", color=ink)
            text.set(rotation=0 if upright else 90, size=8 if upright else 7.5, in_layout=False)
    axes.set(xlim=(0, total), ylim=(-0.52, 0.5), yticks=[])
    axes.set_title("One layer, µs")
    _bare_left(axes)
    plain_ticks(axes.xaxis)


def draw_ops(ops: Sequence[OpTime], figure: Figure) -> None:
    shown, total = list(ops[:OPS_SHOWN]), sum(op.ms for op in ops)
    if rest := ops[OPS_SHOWN:]:
        shown.append(OpTime(f"{len(rest)} more", "other", sum(op.ms for op in rest)))
    figure.set_figheight(3.5)
    axes = figure.subplots()
    rows, times = range(len(shown)), [op.ms for op in shown]
    bars = axes.barh(rows, times, 0.72, color=[colour_of(op.category) for op in shown])
    notes = [f"{number(ms)} ms, {ms / total:.0%}" for ms in times]
    axes.bar_label(bars, notes, padding=4, color=MUTED, size=8.5)
    axes.set_yticks(rows, [label(op.op) for op in shown], color=INK)
    axes.set(xlim=(0, max(times) * 1.3), ylim=(len(shown) - 0.5, -0.5), xticks=[])
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(left=False)
    category_legend(figure, [op.category for op in shown])


def draw_categories(steps: Mapping[str, Mapping[str, float]], figure: Figure) -> None:
    """Milliseconds by category, in a bar for each name."""
    figure.set_figheight(1.3 + 0.45 * len(steps))
    axes = figure.subplots()
    categories = list(dict.fromkeys(name for step in steps.values() for name in step))
    rows, lefts = range(len(steps)), np.zeros(len(steps))
    for category in categories:
        times = [step.get(category, 0) for step in steps.values()]
        axes.barh(rows, times, 0.62, lefts, color=colour_of(category))
        lefts = lefts + times
    axes.set_yticks(rows, list(map(label, steps)), color=INK)
    axes.set(xlabel="ms", ylim=(len(steps) - 0.5, -0.5))
    _bare_left(axes)
    plain_ticks(axes.xaxis)
    category_legend(figure, categories)


def draw_roofline(result: SimulationResult, figure: Figure) -> None:
    figure.set_figheight(3.5)
    axes, gpu = figure.subplots(), result.hardware.gpu
    markers = {"prefill": "s", "decode": "o"}
    points = [(step, kernel) for step in result.profile.steps for kernel in step.kernels]
    intensities = [kernel.flops / kernel.hbm_bytes for _, kernel in points]
    speeds = [kernel.flops / (kernel.ms * MS) / TERA for _, kernel in points]
    maths = sorted({kernel.math for _, kernel in points})
    peaks = {gpu.flops(math) / TERA: math for math in reversed(maths)}
    slope = gpu.hbm_gb_per_s * GB / TERA
    low, high = min(*intensities, min(peaks) / slope) / 3, max(*intensities, max(peaks) / slope) * 5
    axes.set(xscale="log", yscale="log", xlim=(low, high), ylim=(min(speeds) / 3, max(peaks) * 2.5))
    for peak, math in peaks.items():
        axes.plot([low, peak / slope, high], [low * slope, peak, peak], color=MUTED, lw=1.1)
        text = f"{math} {number(peak)}"
        axes.annotate(text, (high, peak), (0, 2), textcoords="offset points", ha="right", size=8)
    axes.text(0.02, 0.97, f"HBM {number(slope)} TB/s", transform=axes.transAxes, va="top", size=8)

    for (step, kernel), x, y in zip(points, intensities, speeds, strict=True):
        colour, area = colour_of(kernel.category), 14 + 420 * kernel.ms / step.ms
        axes.scatter(x, y, area, colour, marker=markers[step.kind], alpha=0.85, ec="w", zorder=3)
        if kernel.ms == max(other.ms for other in step.kernels):
            offset = (area**0.5 / 2 + 2, -(area**0.5) / 2 - 5)
            axes.annotate(label(kernel.op), (x, y), offset, textcoords="offset points", size=8)
    kinds = [step.kind for step in result.profile.steps]
    shapes = [Line2D([], [], marker=markers[kind], ls="", color=style.GREY) for kind in kinds]
    axes.legend(shapes, kinds, loc="lower right")
    axes.set(xlabel="FLOPs per byte of HBM traffic", ylabel="TFLOP/s")
    axes.grid()
    plain_ticks(axes.xaxis)
    plain_ticks(axes.yaxis)
    category_legend(figure, [kernel.category for _, kernel in points])


def _bare_left(axes: Axes) -> None:
    axes.spines["left"].set_visible(False)
    axes.tick_params(left=False)
