"""What all figures share: colours, type, axes, and the way to a file's bytes."""

import io
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal
from zlib import crc32

import matplotlib.style
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from reports.blocks import Chart
from reports.terminal import printable
from topologies.units import ceil_div

WIDTH = 5.0
"""Inches. Two figures fit beside each other, and one is still legible on a phone."""
INK, MUTED, FAINT = "#1c2430", "#5d6877", "#e6e9ee"
BLUE, GREEN, PURPLE, ORANGE, RED = "#2f6fc4", "#1f9e7a", "#8a5cc9", "#ee8a1d", "#d43f3f"
PINK, OCHRE, SKY, GREY = "#d765a6", "#a8812a", "#56b4e0", "#a9b3c1"
SERIES = (BLUE, ORANGE, GREEN, PURPLE, RED, SKY, PINK, OCHRE)

_CATEGORIES = {
    "matmul": BLUE,
    "attention": GREEN,
    "experts": PURPLE,
    "other": GREY,
    "nvlink": ORANGE,
    "network": RED,
    "offload": PINK,
    "host": OCHRE,
    "draft": SKY,
    "overhead": "#46505e",
}
_SPARE = ("#7a4b3a", "#b5bd38")
_DPI = {"png": 240, "svg": 160}
"""In an SVG, of the parts that have too many shapes to stay vectors."""

_STYLE: dict[Any, Any] = {
    "font.sans-serif": ["Arial", "Liberation Sans", "Helvetica", "DejaVu Sans"],
    "font.size": 9,
    "text.color": INK,
    "text.parse_math": False,  # A name with two $ in it is not a formula.
    "axes.edgecolor": GREY,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "grid.color": FAINT,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "legend.frameon": False,
    "legend.handlelength": 1.0,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1.1,
    "svg.fonttype": "none",
    "svg.hashsalt": "superchip",  # With no date either, the same record gives the same bytes.
}


def render(chart: Chart, *formats: Literal["png", "svg"]) -> list[bytes]:
    """Whatever the caller's own matplotlib settings are, and leaving them alone."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser has its own fonts.
        figure = Figure((WIDTH, 3.2), layout="constrained")
        chart.draw(figure)
        images = []
        for kind in formats:
            image = io.BytesIO()
            figure.savefig(image, format=kind, dpi=_DPI[kind], metadata={"Date": None})
            images.append(image.getvalue())
        return images


def colour_of(category: str) -> str:
    return _CATEGORIES.get(category) or _SPARE[crc32(category.encode()) % len(_SPARE)]


def tint(colour: str, strength: float) -> tuple[float, float, float]:
    red, green, blue = (1 - strength * (1 - part) for part in to_rgb(colour))
    return red, green, blue


def label(text: str, most: int = 28) -> str:
    """A user's text, on one line that leaves room for the figure."""
    text = " ".join(printable(text).split())
    return text if len(text) <= most else f"{text[: most - 1]}…"


def legend(figure: Figure, colours: Mapping[str, Any]) -> None:
    """In as few rows as fit."""
    names = list(map(label, colours))
    inches = [0.33 + 0.052 * len(name) for name in names]
    columns = len(names) if sum(inches) < WIDTH else int(WIDTH / max(inches))
    columns = ceil_div(len(names), ceil_div(len(names), columns))
    handles = [Patch(facecolor=colour) for colour in colours.values()]
    figure.legend(handles, names, loc="outside lower center", ncols=columns)


def in_order(categories: Iterable[str]) -> list[str]:
    """Each once, and in the same order in every figure."""
    present = dict.fromkeys(categories)
    return list(dict.fromkeys([name for name in _CATEGORIES if name in present]) | present)


def category_legend(figure: Figure, categories: Iterable[str], **more: str) -> None:
    legend(figure, {name: colour_of(name) for name in in_order(categories)} | more)


def plain_ticks(axis: Axis, *, integer: bool = False, most: int = 5) -> None:
    """Call it when the axis has its scale and its data."""
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log" and high > 4 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 500 * low else (1,), numticks=9))
    else:
        axis.set_major_locator(MaxNLocator(most, steps=(1, 2, 5, 10), integer=integer))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(lambda value, _: f"{value:,.10g}")
