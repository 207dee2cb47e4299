"""Which sections, figures and tables each kind of record's page has."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean

from reports import summaries
from reports.accuracy import ValidationResult
from reports.blocks import Block, Chart, Facts, Grid, Outputs, Section
from reports.comparison import Comparison, Reportable
from reports.figures import accuracy, cluster, requests, resources, steps, tradeoffs
from reports.profile import TypicalStep
from reports.records import RunResult, SimulationResult
from reports.search import PlanResult
from reports.summaries.accuracy import QUANTITIES
from reports.summaries.result import (
    STATISTICS,
    findings,
    gap_after_prompt,
    latency_rows,
    prompt_of,
    setting,
)
from reports.terminal import counted, figure
from topologies.units import MS, ceil_div

OUTPUTS_SHOWN = 32
CHARACTERS_SHOWN = 4000


def sections(record: Reportable) -> list[Section]:
    match record:
        case SimulationResult():
            found = _result(record)
        case PlanResult():
            found = _plan(record)
        case ValidationResult():
            found = _validation(record)
        case Comparison():
            found = _comparison(record)
    filled = (replace(s, blocks=[b for b in s.blocks if not b.empty]) for s in found)
    return [section for section in filled if section.blocks]


def _result(result: SimulationResult) -> Iterator[Section]:
    if isinstance(result, RunResult):
        yield Section("What the model wrote", [_outputs(result)])
    yield Section("Inside a step", list(_steps(result)))
    yield Section("The cluster", list(_cluster(result)))
    yield Section("What the requests saw", list(_requests(result)))
    inputs = [(name, _shortened(str(value))) for name, value in result.inputs.items()]
    summary = Facts("Summary", [*setting(result), *findings(result)])
    yield Section("Details", [summary, Facts("Inputs", inputs, folded=True)])


def _outputs(result: RunResult) -> Outputs:
    gap = gap_after_prompt(result)
    pairs = [
        (_shortened(prompt_of(output)) + gap, _shortened(output.text))
        for output in result.outputs[:OUTPUTS_SHOWN]
    ]
    hidden = len(result.outputs) - len(pairs)
    return Outputs("", pairs, note=f"The record has {hidden:,} more." if hidden else "")


def _shortened(text: str) -> str:
    cut = len(text) - CHARACTERS_SHOWN
    return f"{text[:CHARACTERS_SHOWN]}… ({cut:,} more characters)" if cut > 0 else text


def _steps(result: SimulationResult) -> Iterator[Block]:
    profile = result.profile
    for step in profile.steps:
        title = f"A typical {step.kind} step: {figure(step.ms)} ms"
        draw = partial(steps.draw_timeline, step)
        yield Chart(title, f"{step.kind}-step", draw, note=_about(result, step))
    for pool, ops in profile.ops.items():
        where = "" if pool == "aggregated" else f" in the {pool} pool"
        note = f"The mean of all steps{where}, {figure(sum(op.ms for op in ops))} ms."
        name = "time-by-op" + f"-{pool}" * bool(where)
        yield Chart(f"Time by op{where}", name, partial(steps.draw_ops, ops), note=note)
    if len(result.step_time) > 1:
        yield _mean_steps({step.pool: step.by_category_ms for step in result.step_time})
    if profile.steps:
        note = "The typical steps' kernels, sized by time, under the data sheet's limits."
        yield Chart("Roofline", "roofline", partial(steps.draw_roofline, result), note=note)


def _mean_steps(times: Mapping[str, Mapping[str, float]]) -> Chart:
    return Chart("The mean step", "mean-step", partial(steps.draw_categories, times))


def _about(result: SimulationResult, step: TypicalStep) -> str:
    work = [counted(step.prompt_tokens, "prompt token")] * bool(step.prompt_tokens)
    if step.decodes:
        work.append(f"{counted(step.decodes, 'decode')} at a context of {step.context_tokens:,}")
    own = [replica for replica in result.stats.replica_stats if replica.pool == step.pool]
    note = " and ".join(work) + " in the busiest attention group" * (
        len(own[0].requests_by_group) > 1
    )
    if step.stage_gpus > 1:
        note += ". A row's GPUs move in lockstep"
    if len(step.stages) > 1 and (load := result.profile.load):
        busy = fmean(ms for replica in own for ms in replica.stage_busy_ms) * MS
        idle = 1 - busy / (load.interval_s * len(load.waiting))
        note += (
            f". Shown: {counted(len(step.stages[0].starts_ms), 'such step')} entering an empty "
            f"pipeline. Over the whole run, a stage is idle {idle:.0%} of the time"
        )
    return f"{note}."


def _cluster(result: SimulationResult) -> Iterator[Block]:
    chip, plan = result.hardware, result.plan
    domains = counted(ceil_div(plan.gpus, chip.nvlink.domain_gpus), "NVLink domain")
    note = f"{plan.gpus:,} x {chip.gpu.name}"
    if plan.gpus > 1:
        note += f", {chip.tray.gpus} to a tray, in {domains}"
    note += f". {cluster.key_to(plan)}"
    if plan.pp * plan.dp > 1 or plan.prefill:
        note += "The shade changes with each stage or replica. "
    if plan.gpus > cluster.MAX_GPUS:
        note += f"The first {cluster.MAX_GPUS} are shown."
    draw = partial(cluster.draw_cluster, result)
    yield Chart("Each GPU's role", "cluster", draw, tall=bool(result.profile.links), note=note)
    note = f"For the fullest GPU. Its KV cache holds {result.memory.kv_capacity_tokens:,} tokens."
    yield Chart("Memory by tier", "memory", partial(resources.draw_memory, result), note=note)
    if links := result.profile.links:
        note = "The mean rate through one GPU's port over the whole run, against its peak."
        yield Chart("Link use", "links", partial(resources.draw_links, links), note=note)


def _requests(result: SimulationResult) -> Iterator[Block]:
    if load := result.profile.load:
        if result.profile.latencies:
            note = "Requests by latency. The solid line is the median, and the dotted one p99."
            yield Chart("Latency", "latency", partial(requests.draw_latencies, result), note=note)
        note = "With the warm-up. Each request's tokens are spread evenly."
        yield Chart("Load over time", "load", partial(requests.draw_load, load), note=note)
        yield Grid("", ("ms", *STATISTICS), latency_rows(result.metrics))


def _plan(search: PlanResult) -> Iterator[Section]:
    note = (
        "Up is cheaper, and right is faster for each user. Hollow points are steady-state "
        "estimates, and filled ones were simulated. The front keeps to the TTFT limit."
    )
    front = Chart("Pareto front", "pareto", partial(tradeoffs.draw_pareto, search), note=note)
    tables = summaries.tables(search)
    yield Section("The search", [*tables[:1], front, *tables[1:]])
    whose = "The winner" if search.meets_limits else "The closest plan"
    for section in _result(search.best):
        yield replace(section, title=f"{whose}: {section.title.lower()}")


def _validation(validation: ValidationResult) -> Iterator[Section]:
    note = f"The line is a perfect prediction, and the band is {accuracy.BAND:.0%} either way."
    charts = [
        Chart(title, title.lower(), partial(accuracy.draw_agreement, validation, name), note=note)
        for name, title in QUANTITIES.items()
        if accuracy.pairs_by_chip(validation, name)
    ]
    yield Section("Each measurement", charts)
    yield Section("Errors", summaries.tables(validation))


def _comparison(comparison: Comparison) -> Iterator[Section]:
    results = comparison.results
    yield Section("The numbers", summaries.tables(comparison))
    charts = []
    if any(result.metrics.output_throughput_per_user for result in results.values()):
        note = "Up is cheaper, and right is faster for each user."
        draw = partial(tradeoffs.draw_results, results)
        charts.append(Chart("Throughput against speed", "throughput", draw, note=note))
    if times := {
        name + f", {step.pool}" * (step.pool != "aggregated"): step.by_category_ms
        for name, result in results.items()
        for step in result.step_time
    }:
        charts.append(_mean_steps(times))
    charts += [
        Chart(title, name, partial(requests.draw_cumulative, results, name))
        for name, title in requests.TITLES.items()
        if any(name in result.profile.latencies for result in results.values())
    ]
    yield Section("The figures", charts)
