"""Predictions against measurements."""

from collections import defaultdict
from itertools import cycle

import numpy as np
from matplotlib.figure import Figure

from reports.accuracy import ValidationResult
from reports.figures.style import FAINT, MUTED, SERIES, legend, plain_ticks

BAND = 0.2


def pairs_by_chip(
    validation: ValidationResult, quantity: str
) -> dict[str, list[tuple[float, float]]]:
    """Measured and predicted, where a logarithmic axis can show both."""
    pairs = defaultdict(list)
    for row in validation.predictions:
        pair = row.measured.get(quantity, 0), row.predicted.get(quantity, 0)
        if min(pair) > 0:
            pairs[row.chip].append(pair)
    return pairs


def draw_agreement(validation: ValidationResult, quantity: str, figure: Figure) -> None:
    figure.set_figheight(3.8)
    axes, pairs = figure.subplots(), pairs_by_chip(validation, quantity)
    chips = sorted({row.chip for row in validation.predictions})
    colours = {chip: colour for chip, colour in zip(chips, cycle(SERIES)) if chip in pairs}
    values = np.concatenate(list(pairs.values()))
    ends = np.array([values.min() / 1.5, values.max() * 1.5])
    axes.fill_between(ends, ends * (1 - BAND), ends * (1 + BAND), color=FAINT, lw=0)
    axes.plot(ends, ends, color=MUTED, lw=0.8)
    many = len(values) > 300
    for chip, own in pairs.items():
        x, y = np.transpose(own)
        axes.scatter(x, y, 7 if many else 20, colours[chip], alpha=0.7, lw=0, rasterized=many)
    unit = "ms" if quantity.endswith("_ms") else "tokens/s"
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
    axes.set(xlabel=f"Measured, {unit}", ylabel=f"Predicted, {unit}")
    plain_ticks(axes.xaxis)
    plain_ticks(axes.yaxis)
    legend(figure, colours)
