"""A typical prefill step and a typical decode step, op by op."""

from collections import defaultdict
from itertools import groupby
from typing import Literal

import numpy as np

from emulator.cost.experts import ExpertsTerm, expected_busiest
from emulator.cost.playback import Prices, Step, Visit, layers, visits
from emulator.cost.pricing import Load
from emulator.cost.terms import KernelTerm
from emulator.results.labels import op_label
from emulator.results.statistics import Books
from reports.profile import Kernel, OpTime, StageTimeline, TypicalStep
from runtime.graph.work import Measure
from topologies.units import MS, ceil_div

MAX_MICRO_BATCHES = 8


def typical_steps(books: list[Books]) -> list[TypicalStep]:
    """Each from the first replica that took such a step, with a prefill pool preferred for its."""
    found = []
    kind: Literal["prefill", "decode"]
    for kind in ("prefill", "decode"):
        for book in sorted(books, key=lambda book: book.pool != kind):
            if load := book.replica.sample.typical(prefill=kind == "prefill"):
                found.append(_step(kind, book, load))
                break
    return found


def _step(kind: Literal["prefill", "decode"], book: Books, load: Load) -> TypicalStep:
    replica = book.replica
    together = [Step(0.0, load)] * min(len(replica.batches), MAX_MICRO_BATCHES)
    stays = visits(replica.priced, replica.placement, together)
    firsts = [stay for stay in stays if stay.step == 0]
    blocks: dict[tuple[OpTime, ...], int] = {}
    stages = []
    for first in firsts:
        order = []
        for prices, alike in groupby(prices for _, prices in layers(replica.priced, first)):
            order += [blocks.setdefault(_ops(prices), len(blocks))] * len(list(alike))
        starts = [stay.start / MS for stay in stays if stay.stage == first.stage]
        stages.append(StageTimeline(order, starts))
    decodes = ceil_div(int(load[Measure.DECODES]), replica.width)
    return TypicalStep(
        kind=kind,
        pool=book.pool,
        first_gpu=replica.placement.first_gpu,
        stage_gpus=replica.placement.plan.stage_gpus,
        prompt_tokens=int(load[Measure.PREFILL]),
        decodes=int(decodes),
        context_tokens=round(load[Measure.CONTEXT] / decodes) if decodes else 0,
        ms=firsts[-1].end / MS,
        blocks=list(map(list, blocks)),
        stages=stages,
        kernels=_kernels(firsts, load),
    )


def _ops(prices: Prices) -> tuple[OpTime, ...]:
    """An op such as attention is priced as several terms, and shown as one."""
    return tuple(
        OpTime(*key, sum(map(prices.__getitem__, terms)) / MS)
        for key, terms in groupby(prices, lambda term: (op_label(term), term.category))
    )


def _kernels(stays: list[Visit], load: Load) -> list[Kernel]:
    totals: defaultdict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for term, seconds in (item for stay in stays for item in stay.prices.items()):
        if isinstance(term, KernelTerm):
            units, reads = float(load[term.per]), 1.0
            if isinstance(term, ExpertsTerm):
                units, reads = map(
                    float, expected_busiest(term.op, np.array(units), term.imbalance)
                )
            work, runs, key = term.work, len(term.layers), (op_label(term), term.category)
            total = totals[key]
            total[0] += runs * units * work.flops
            total[1] += runs * (units * work.bytes + reads * work.weight_bytes)
            total[2] += runs * seconds / MS
    return [Kernel(*key, *total) for key, total in totals.items() if all(total)]
