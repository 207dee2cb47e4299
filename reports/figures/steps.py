"""Where a step's time goes: its timeline, its ops, and the roofline."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from reports.figures.style import (
    FAINT,
    GREY,
    INK,
    MUTED,
    category_legend,
    colour_of,
    in_order,
    label,
    plain_ticks,
)
from reports.profile import OpTime, TypicalStep
from reports.records import SimulationResult
from reports.terminal import figure as number
from reports.terminal import gpu_range
from topologies.units import GB, MS, TERA

OPS_SHOWN = 12
ROW = 0.84
"""The share of its height that a stage's row fills."""


def draw_timeline(step: TypicalStep, figure: Figure) -> None:
    stages = len(step.stages)
    height = min(0.75 + 0.25 * stages, 3.4)
    figure.set_figheight(height + 2.35)
    whole, closeup = figure.subplots(2, height_ratios=(height, 0.95))
    first, size = step.first_gpu, step.stage_gpus
    names = [gpu_range(range(first + s * size, first + (s + 1) * size)) for s in range(stages)]
    _draw_stages(whole, step, names)
    commonest = Counter(block for stage in step.stages for block in stage.blocks[1:-1])
    _draw_layer(closeup, step.blocks[commonest.most_common(1)[0][0]])
    categories = [op.category for block in step.blocks for op in block]
    category_legend(figure, categories, **({"bubble": FAINT} if stages > 1 else {}))


def _draw_stages(axes: Axes, step: TypicalStep, names: list[str]) -> None:
    """A row for each stage. Ops are thinner than a pixel, so each category of the layers has a
    lane of its own in the row, where its colour does not blend with the others."""
    inner = {block for stage in step.stages for block in stage.blocks[1:-1]}
    lanes = in_order(op.category for block in sorted(inner) for op in step.blocks[block])
    lane = ROW / len(lanes)
    bands = {name: (at * lane, (at + 1) * lane) for at, name in enumerate(lanes)}
    corners: defaultdict[str, list[list[tuple[float, float]]]] = defaultdict(list)
    lengths = [sum(op.ms for b in stage.blocks for op in step.blocks[b]) for stage in step.stages]
    end = step.stages[-1].starts_ms[-1] + lengths[-1]
    for row, (stage, length) in enumerate(zip(step.stages, lengths, strict=True)):
        ops, top = [op for block in stage.blocks for op in step.blocks[block]], row - ROW / 2
        for start in stage.starts_ms:
            edges = pairwise(accumulate((op.ms for op in ops), initial=start))
            for op, (left, right) in zip(ops, edges, strict=True):
                high, low = (top + depth for depth in bands.get(op.category, (0, ROW)))
                corners[op.category].append(
                    [(left, high), (right, high), (right, low), (left, low)]
                )
        if len(names) > 1:
            axes.broken_barh([(0, end)], (top, ROW), fc=FAINT, zorder=0)
            stays = [(start, length) for start in stage.starts_ms]
            axes.broken_barh(stays, (top, ROW), fc="white", zorder=0.5)
            axes.broken_barh(stays, (top, ROW), fc="none", ec=MUTED, lw=0.5, zorder=3)
    for category, boxes in corners.items():
        # Thousands of slivers would make a large SVG, and snapped to pixels they would flicker.
        slivers = PolyCollection(boxes, color=colour_of(category), lw=0.15, snap=False)
        slivers.set_rasterized(True)
        axes.add_collection(slivers, autolim=False)
    rows = range(len(names))
    every = len(names) // 17 + 1
    axes.set_yticks(rows[::every], names[::every])
    axes.set(xlim=(0, end), ylim=(len(names) - 0.5, -0.5))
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
            name = label(op.op.removesuffix(f" ({op.category})"), 18)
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
    figure.set_figheight(max(1.0 + 0.4 * len(steps), 2.8))
    axes = figure.subplots()
    categories = in_order(name for step in steps.values() for name in step)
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
    rated = {"bf16": gpu.bf16_tflops, "fp8": gpu.fp8_tflops, "fp4": gpu.fp4_tflops}
    peaks = {peak: math for math, peak in rated.items() if peak}
    slope = gpu.hbm_gb_per_s * GB / TERA
    low, high = min(*intensities, min(peaks) / slope) / 3, max(*intensities, max(peaks) / slope) * 5
    floor = min(min(speeds) / 2, low * slope)
    axes.set(xscale="log", yscale="log", xlim=(low, high), ylim=(floor, max(peaks) * 2))
    for peak, math in peaks.items():
        axes.plot([low, peak / slope, high], [low * slope, peak, peak], color=MUTED, lw=1.1)
        text = f"{math} {number(peak)}"
        axes.annotate(text, (high, peak), (0, 2), textcoords="offset points", ha="right", size=8)
    knee, text = (min(peaks) / slope, min(peaks)), f"HBM {number(slope)} TB/s"
    axes.annotate(text, knee, (-14, -2), textcoords="offset points", ha="right", size=8)

    for (step, kernel), x, y in zip(points, intensities, speeds, strict=True):
        colour, area = colour_of(kernel.category), 14 + 420 * kernel.ms / step.ms
        axes.scatter(x, y, area, colour, marker=markers[step.kind], alpha=0.85, ec="w", zorder=3)
        if kernel.ms == max(other.ms for other in step.kernels):
            offset = (area**0.5 / 2 + 2, -(area**0.5) / 2 - 5)
            axes.annotate(label(kernel.op), (x, y), offset, textcoords="offset points", size=8)
    kinds = [step.kind for step in result.profile.steps]
    shapes = [Line2D([], [], marker=markers[kind], ls="", color=GREY) for kind in kinds]
    axes.legend(shapes, kinds, loc="lower right")
    axes.set(xlabel="FLOPs per byte of HBM traffic", ylabel="TFLOP/s")
    axes.grid()
    plain_ticks(axes.xaxis)
    plain_ticks(axes.yaxis)
    category_legend(figure, [kernel.category for _, kernel in points])


def _bare_left(axes: Axes) -> None:
    axes.spines["left"].set_visible(False)
    axes.tick_params(left=False)
