"""The cluster, tray by tray, with each GPU's role."""

from dataclasses import dataclass
from math import sqrt

from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from reports.figures.style import BLUE, FAINT, GREEN, INK, MUTED, WIDTH, label, legend, tint
from reports.records import PlanRecord, SimulationResult
from topologies.units import ceil_div, round_up

MAX_GPUS = 576
MAX_LABELLED = 72
GAP = 0.3
"""Between trays, in GPUs' widths."""


@dataclass(frozen=True)
class Role:
    pool: str
    places: dict[str, int]
    """Its number under each degree of the plan that is above 1."""
    unit: int
    """Which set of GPUs that work on the same requests and layers it belongs to."""


def role_of(plan: PlanRecord, gpu: int) -> Role | None:
    first = 0
    for name, pool in (("decode", plan), ("prefill", plan.prefill)):
        if pool is None:
            break
        degrees = {"r": pool.dp, "s": pool.pp, "a": pool.attention_dp, "t": pool.tp}
        size = pool.dp * pool.pp * pool.attention_dp * pool.tp
        if (rank := gpu - first) < size:
            places, within = {}, size
            for letter, degree in degrees.items():
                within //= degree
                if degree > 1:
                    places[letter] = rank // within % degree
            unit = rank // (pool.tp * pool.attention_dp)
            return Role(name if plan.prefill else "prefill and decode", places, unit)
        first += size
    return None


def key_to(plan: PlanRecord) -> str:
    """What the letters in the figure mean."""
    words = {"r": "replica", "s": "pipeline stage", "a": "attention group", "t": "tensor rank"}
    roles = filter(None, (role_of(plan, 0), role_of(plan, plan.gpus - 1)))
    used = {letter for role in roles for letter in role.places}
    parts = [f"{letter} is the {word}" for letter, word in words.items() if letter in used]
    if plan.gpus > MAX_LABELLED or not parts:
        return ""
    return f"Under each GPU's number, {', '.join(parts)}. "


def draw_cluster(result: SimulationResult, figure: Figure) -> None:
    chip, plan = result.hardware, result.plan
    whole = chip.gpus if plan.gpus <= chip.gpus <= MAX_LABELLED else chip.tray.gpus
    gpus = min(round_up(plan.gpus, whole), MAX_GPUS)
    labelled = gpus <= MAX_LABELLED
    most = 4 if gpus <= 8 else 8 if gpus <= 32 else 12 if labelled else round(sqrt(2 * gpus))
    tray = min(chip.tray.gpus, gpus)
    columns = min(gpus, most // tray * tray or most)
    rows = ceil_div(gpus, columns)
    width = columns + GAP * ((columns - 1) // tray)
    span, depth = max(width, 2.6), 1.25 if labelled and columns > 4 else 0.8 if labelled else 1.0
    figure.set_figheight(WIDTH * rows * (depth + GAP / 2) / span + 0.45)
    axes = figure.subplots()
    axes.set(xlim=((width - span) / 2, (width + span) / 2), ylim=(rows * (depth + GAP / 2), 0))
    axes.set_axis_off()

    hues = {"prefill": GREEN, "decode": BLUE, "prefill and decode": BLUE}
    used: dict[str, object] = {}
    boxes, size = [], min(WIDTH * 72 / span / 3.3, 13)
    for gpu in range(gpus):
        row, column = divmod(gpu, columns)
        x, y = column + GAP * (column // tray), row * (depth + GAP / 2)
        role = role_of(plan, gpu)
        pale = not role or bool(role.unit % 2)
        colour = tint(hues[role.pool], 0.38 if pale else 1) if role else FAINT
        used.setdefault(role.pool if role else "unused", hues[role.pool] if role else FAINT)
        shape = "round,pad=0,rounding_size=0.08"
        boxes.append(FancyBboxPatch((x + 0.03, y), 0.94, depth, shape, fc=colour, lw=0))
        if labelled:
            style = {"color": (INK if role else MUTED) if pale else "white", "in_layout": False}
            words = [f"{letter}{at}" for letter, at in role.places.items()] if role else []
            lines = [" ".join(words)] if columns <= 4 else [" ".join(words[:-1]), *words[-1:]]
            text = "\n".join(filter(None, lines)) if gpus > 1 else label(chip.gpu.name, 22)
            for offset, line, font in (
                (0.27 if text else 0.5, f"{'GPU ' * (columns <= 4)}{gpu}", {"weight": "bold"}),
                (0.68, text, {"size": size * (0.85 if len(words) < 4 else 0.62)}),
            ):
                centred = {"ha": "center", "va": "center", "size": size}
                axes.text(x + 0.5, y + offset * depth, line).set(**(centred | style | font))
    axes.add_collection(PatchCollection(boxes, match_original=True))
    legend(figure, used)
