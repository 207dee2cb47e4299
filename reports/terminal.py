"""Results for a terminal of 100 columns. Users' text is never read as markup."""

import re
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from reports.records import Metrics, Output, PlanRecord, PoolPlan, RunResult, SimulationResult
from topologies.units import format_bytes

WIDTH = 100
OUTPUTS_SHOWN = 16
STATISTICS = ("mean", "median", "p90", "p99")


def console() -> Console:
    terminal = Console(markup=False, highlight=False, emoji=False)
    terminal.width = min(terminal.width, WIDTH) if terminal.is_terminal else WIDTH
    return terminal


def printable(text: str) -> str:
    """With the control characters that could steer a terminal spelt out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda m: repr(m[0])[1:-1], text)


def table(
    header: Iterable[str], rows: Iterable[Iterable[str]], left: Iterable[int] = (0,)
) -> Table:
    """Columns are set to the right, but for those in `left`."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for number, title in enumerate(header):
        heading = Text(printable(title))
        grid.add_column(heading, justify="left" if number in left else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return grid


def facts(rows: Iterable[tuple[str, str]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", min_width=10, no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in rows:
        grid.add_row(Text(label), Text(printable(text)))
    return grid


def figure(value: float | None) -> str:
    """Three digits at least."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.3g}"


def show_result(result: SimulationResult) -> None:
    terminal, metrics = console(), result.metrics
    if isinstance(result, RunResult):
        _show_outputs(terminal, result)
    terminal.print(facts(setting(result)))
    if metrics.mean_ttft_ms is not None:
        rows = ((name.ljust(10), *figures) for name, *figures in latency_rows(metrics))
        terminal.print()
        terminal.print(table(("ms", *(kind.rjust(9) for kind in STATISTICS)), rows))
    terminal.print()
    terminal.print(facts(findings(result)))


def _show_outputs(terminal: Console, result: RunResult) -> None:
    for output in result.outputs[:OUTPUTS_SHOWN]:
        prompt = prompt_of(output)
        gap = "\n" if result.inputs.get("chat") else ""
        terminal.print(
            Text.assemble((printable(prompt), "bold"), gap, printable(output.text), "\n")
        )
    if (hidden := len(result.outputs) - OUTPUTS_SHOWN) > 0:
        terminal.print(f"... and {hidden} more, which --json shows.\n")


def prompt_of(output: Output) -> str:
    return output.prompt or f"({len(output.prompt_token_ids)} random tokens) "


def latency_rows(metrics: Metrics) -> list[tuple[str, ...]]:
    return [
        (name.upper(), *(figure(getattr(metrics, f"{kind}_{name}_ms")) for kind in STATISTICS))
        for name in ("ttft", "tpot", "itl", "e2el")
    ]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def gpu_range(gpus: range) -> str:
    return f"GPUs {gpus[0]}-{gpus[-1]}" if len(gpus) > 1 else f"GPU {gpus[0]}"


def layout(plan: PlanRecord) -> str:
    if plan.prefill:
        return f"decode {_degrees(plan)}; prefill {_degrees(plan.prefill)}"
    return _degrees(plan)


def _degrees(plan: PoolPlan) -> str:
    degrees = {"tp": plan.tp, "attention-dp": plan.attention_dp, "ep": plan.ep}
    degrees |= {"pp": plan.pp, "dp": plan.dp}
    return ", ".join(f"{name} {n}" for name, n in degrees.items() if n > 1 or name == "tp")


def setting(result: SimulationResult) -> Iterable[tuple[str, str]]:
    inputs, plan, metrics = result.inputs, result.plan, result.metrics
    yield "Model", f"{inputs['model']} ({inputs['weights']} weights, {inputs['kv']} KV cache)"
    if inputs.get("miniature"):
        yield (
            "Miniature",
            "The plan fits the real model. Values, sizes and times are the miniature's.",
        )
    pools, gpus = layout(plan), counted(plan.gpus, "GPU")
    yield "Plan", f"{pools} on {gpus} of {result.hardware.name}, as {inputs['engine']}"
    if isinstance(result, RunResult):
        provider = result.provider
        speed = provider.decode_tokens_per_s
        pace = f", decoding {figure(speed)} tokens/s of host time" if speed else ""
        yield "Provider", f"{provider.name} on {provider.adapter}{pace}"
        yield from (("Fallback", notice) for notice in provider.fallbacks)
        store = result.stats.vram_store
        if store.disk_used_bytes or (store.vram_used_bytes and store.ram_used_bytes):
            tiers = (store.vram_used_bytes, store.ram_used_bytes, store.disk_used_bytes)
            yield (
                "Spilled",
                "{} on the device, {} in RAM, {} on disk".format(*map(format_bytes, tiers)),
            )
    yield (
        "Requests",
        f"{metrics.completed:,} completed, {metrics.failed:,} failed; "
        f"{metrics.total_input_tokens:,} tokens in and {metrics.total_output_tokens:,} out, "
        f"in {figure(metrics.duration_s)} s simulated",
    )
    for failure in result.failures:
        yield "Failed", f"{failure.requests:,} x: the request {failure.reason}"


def findings(result: SimulationResult) -> Iterable[tuple[str, str]]:
    metrics, memory = result.metrics, result.memory
    if metrics.output_throughput:
        yield (
            "Throughput",
            f"{figure(metrics.output_throughput)} tokens/s: "
            f"{figure(metrics.output_throughput_per_gpu)} per GPU, "
            f"{figure(metrics.output_throughput_per_user)} per user; "
            f"{figure(metrics.request_throughput)} requests/s",
        )
    if drafts := result.speculation:
        inputs, rate = result.inputs, drafts.acceptance_rate
        how = "were" if isinstance(result, RunResult) else "are assumed to be"
        yield (
            "Drafts",
            f"{inputs['draft']}, {counted(inputs['draft_paths'], 'path')} of "
            f"{inputs['draft_tokens']}: {figure(drafts.tokens_per_step)} tokens a step"
            + ("" if rate is None else f"; {rate:.0%} {how} accepted"),
        )
    sizes = {"weights": memory.weights_bytes, "activations": memory.activations_bytes}
    sizes |= {"reserve": memory.reserve_bytes, "KV": memory.kv_cache_bytes}
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items())
    yield "Memory", f"{parts} of {format_bytes(memory.hbm_bytes)}"
    yield (
        "KV cache",
        f"{memory.kv_capacity_tokens:,} tokens at {format_bytes(memory.kv_bytes_per_token)} a GPU; "
        f"{metrics.prefix_hit_rate or 0:.1%} prefix hits, {metrics.preemptions:,} preemptions",
    )
    if memory.offloaded_weights_bytes:
        host = result.hardware.host.name
        yield (
            "Offload",
            f"{format_bytes(memory.offloaded_weights_bytes)} of weights in {host} memory",
        )
    for tier in result.kv_tiers:
        yield (
            f"KV on {tier.tier}",
            f"{tier.peak_tokens:,} of {tier.capacity_tokens:,} tokens used; "
            f"{tier.restored_tokens:,} brought back",
        )
    for step in result.step_time:
        shares = {name: ms / step.mean_ms for name, ms in step.by_category_ms.items()}
        listed = ", ".join(
            f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.005
        )
        label = "Step" if step.pool == "aggregated" else step.pool.capitalize()
        yield label, f"{figure(step.mean_ms)} ms on average: {listed}"
    if result.bottleneck:
        yield "Bottleneck", result.bottleneck
    yield "Timing", result.timing_basis
