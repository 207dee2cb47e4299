"""Several results in words, side by side."""

from collections.abc import Callable

from reports.blocks import Grid, Opening, Tile
from reports.comparison import Comparison
from reports.records import SimulationResult
from reports.summaries.result import setting, workload
from reports.terminal import figure
from topologies.units import format_bytes


def comparison_opening(comparison: Comparison) -> Opening:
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
