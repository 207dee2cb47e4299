"""A run or a simulation in words."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from reports.blocks import Opening, Tile
from reports.records import Metrics, Output, RunResult, SimulationResult
from reports.terminal import console, counted, facts, figure, layout, printable, table
from topologies.units import format_bytes

OUTPUTS_SHOWN = 16
STATISTICS = ("mean", "median", "p90", "p99")


def result_opening(result: SimulationResult) -> Opening:
    metrics, plan = result.metrics, result.plan
    served = counted(metrics.completed, "request")
    if metrics.output_throughput:
        answer = (
            f"{counted(plan.gpus, 'GPU')} of {result.hardware.name} "
            f"serve{'s' * (plan.gpus == 1)} {figure(metrics.output_throughput)} tokens/s. "
            f"The median request has its first token after {figure(metrics.median_ttft_ms)} ms"
        )
        tpot = metrics.median_tpot_ms
        answer += f", and then one every {figure(tpot)} ms." if tpot else "."
    elif metrics.completed:
        answer = f"{served} completed. The clock stood still, so nothing was timed."
    else:
        answer = "No request could be served."
    for failure in result.failures:
        answer += f" {failure.requests:,} failed: the request {failure.reason}."
    return Opening(
        result.command,
        str(result.inputs["model"]),
        f"{dict(setting(result))['Plan']}; {workload(result)}",
        answer,
        result.bottleneck,
        _tiles(metrics),
        failed=bool(metrics.failed),
    )


def workload(result: SimulationResult) -> str:
    inputs, metrics = result.inputs, result.metrics
    if "concurrency" in inputs:
        load = f"concurrency {inputs['concurrency']:,}"
    else:
        load = f"{inputs['rate']:g} requests/s" if "rate" in inputs else "a trace's arrivals"
    if not metrics.completed:
        return load
    totals = (metrics.total_input_tokens, metrics.total_output_tokens)
    prompt, output = (round(total / metrics.completed) for total in totals)
    return f"{prompt:,} tokens in and {output:,} out at {load}"


def _tiles(metrics: Metrics) -> list[Tile]:
    tiles = (
        ("Throughput", metrics.output_throughput, "tokens/s"),
        ("Per GPU", metrics.output_throughput_per_gpu, "tokens/s"),
        ("Per user", metrics.output_throughput_per_user, "tokens/s"),
        ("TTFT, p90", metrics.p90_ttft_ms, "ms"),
        ("TPOT, p90", metrics.p90_tpot_ms, "ms"),
        ("End to end, p90", metrics.p90_e2el_ms, "ms"),
    )
    return [Tile(label, figure(value), unit) for label, value, unit in tiles if value]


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
        prompt, gap = prompt_of(output), gap_after_prompt(result)
        terminal.print(
            Text.assemble((printable(prompt), "bold"), gap, printable(output.text), "\n")
        )
    if (hidden := len(result.outputs) - OUTPUTS_SHOWN) > 0:
        terminal.print(f"... and {hidden} more, which --json shows.\n")


def prompt_of(output: Output) -> str:
    return output.prompt or f"({len(output.prompt_token_ids)} random tokens) "


def gap_after_prompt(result: RunResult) -> str:
    """A reply starts on its own line, and a continuation does not."""
    return "\n" if result.inputs.get("chat") else ""


def latency_rows(metrics: Metrics) -> list[tuple[str, ...]]:
    return [
        (name.upper(), *(figure(getattr(metrics, f"{kind}_{name}_ms")) for kind in STATISTICS))
        for name in ("ttft", "tpot", "itl", "e2el")
    ]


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
