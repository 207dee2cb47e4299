"""How full the memories and the links are."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reports.figures.style import BLUE, FAINT, GREEN, GREY, MUTED, ORANGE, PURPLE, label, legend
from reports.profile import LinkLoad
from reports.records import SimulationResult
from reports.terminal import figure as number
from topologies.cluster import Cluster
from topologies.units import GB, format_bytes

_COLOURS = {"weights": BLUE, "activations": PURPLE, "KV cache": GREEN, "reserve": GREY}


def draw_memory(result: SimulationResult, figure: Figure) -> None:
    chip, memory = result.hardware, result.memory
    cluster = Cluster(chip, result.plan.gpus)
    pools = {"HBM": memory}
    if result.prefill_memory:
        pools = {"HBM, decode pool": memory, "HBM, prefill pool": result.prefill_memory}
    tiers: list[tuple[str, float, dict[str, int]]] = []
    for name, pool in pools.items():
        sizes = (pool.weights_bytes, pool.activations_bytes, pool.kv_cache_bytes)
        parts = dict(zip(_COLOURS, (*sizes, pool.reserve_bytes), strict=True))
        tiers.append((name, pool.hbm_bytes, parts))
    evicted = {tier.tier: tier.peak_tokens * memory.kv_bytes_per_token for tier in result.kv_tiers}
    offloaded = max(pool.offloaded_weights_bytes for pool in pools.values())
    in_host = {"weights": offloaded, "KV cache": evicted.get("host", 0)}
    host_bytes = chip.host.memory_gb * GB / cluster.host_sharers
    tiers.append((f"{label(chip.host.name)} memory", host_bytes, in_host))
    if "disk" in evicted:
        disk_bytes = chip.tray.nvme_gb * GB / cluster.tray_sharers
        tiers.append(("NVMe", disk_bytes, {"KV cache": evicted["disk"]}))

    axes = _gauges(figure, len(tiers))
    for row, (name, capacity, parts) in enumerate(tiers):
        used = sum(size for part, size in parts.items() if part != "reserve")
        _caption(axes, row, name, f"{format_bytes(used)} of {format_bytes(capacity)}")
        left = 0.0
        for part, size in parts.items():
            share = size / capacity
            axes.barh(row, share, 0.42, left, color=_COLOURS[part])
            if share > 0.125:
                text = format_bytes(size)
                axes.text(left + share / 2, row, text, ha="center", va="center", color="white")
            left += share
    legend(figure, _COLOURS | {"free": FAINT})


def draw_links(links: Sequence[LinkLoad], figure: Figure) -> None:
    axes = _gauges(figure, len(links))
    for row, link in enumerate(links):
        share = link.gb_per_s / link.peak_gb_per_s
        rate = "under 0.1" if link.gb_per_s < 0.1 else number(link.gb_per_s)
        use = f"{format_bytes(link.bytes)} in all; {rate} of {link.peak_gb_per_s:g} GB/s"
        _caption(axes, row, label(link.link, 20), f"{use}, {share:.1%}")
        axes.barh(row, share, 0.42, color=ORANGE)
    legend(figure, {"used": ORANGE, "idle": FAINT})


def _gauges(figure: Figure, rows: int) -> Axes:
    """Empty bars from 0 to 1."""
    figure.set_figheight(0.4 + 0.58 * rows)
    axes = figure.subplots()
    axes.barh(range(rows), 1, 0.42, color=FAINT)
    axes.set(xlim=(0, 1), ylim=(rows - 0.65, -0.6))
    axes.set_axis_off()
    return axes


def _caption(axes: Axes, row: int, name: str, amount: str) -> None:
    axes.text(0, row - 0.29, name, weight="bold")
    axes.text(1, row - 0.29, amount, ha="right", color=MUTED)
