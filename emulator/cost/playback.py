"""The fine grain of the cost model: steps played op by op, with each stage a SimPy resource."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import simpy

from emulator.cost.pricing import Load, PricedProgram
from emulator.cost.terms import RoutedTerm, Term
from parallelism.placement import Placement
from runtime.graph.collectives import Receive, Send
from runtime.graph.work import Measure
from topologies.errors import SuperchipError

Prices = dict[Term, float]
"""The seconds, for one layer, of each term that takes time in a step."""


class Step(NamedTuple):
    issued: float
    load: Load
    surplus: Sequence[float] = ()
    """What the experts that were really chosen added to each stage's expected time."""


@dataclass(frozen=True, slots=True)
class Visit:
    """A step's stay in a stage."""

    step: int
    stage: int
    start: float
    end: float
    prices: Prices


class Span(NamedTuple):
    step: int
    stage: int
    layer: int
    term: Term
    start: float
    end: float


def visits(
    priced: PricedProgram,
    placement: Placement,
    steps: Sequence[Step],
    busy_until: Sequence[float] = (),
) -> list[Visit]:
    """A stage's ranks move in lockstep, as one process. Earlier steps may keep each stage busy."""
    env = simpy.Environment()
    stages = priced.program.stages
    gpus = [simpy.Resource(env) for _ in stages]
    wires = [simpy.FilterStore(env) for _ in stages]
    prices = [_prices(priced, stage, steps) for stage in range(len(stages))]
    waiting: dict[int, str] = {}
    stays: list[Visit] = []

    def visit(step: int, stage: int) -> Generator[simpy.Event, Any, None]:
        graph, own = stages[stage], prices[stage][step]
        yield env.timeout(max(steps[step].issued, busy_until[stage] if busy_until else 0))
        if isinstance(op := graph.first.ops[0], Receive):
            waiting[stage] = f"{op.row_payload:g} bytes a token from stage {stage - 1}"
            yield wires[stage].get(lambda message: message == (step, op.row_payload))
            waiting.pop(stage, None)
        with gpus[stage].request() as turn:
            yield turn
            start = env.now
            yield env.timeout(sum(len(term.layers) * seconds for term, seconds in own.items()))
            stays.append(Visit(step, stage, start, env.now, own))
        if isinstance(sent := graph.last.ops[-1], Send):
            yield wires[stage + 1].put((step, sent.row_payload))

    processes = [env.process(visit(i, s)) for i in range(len(steps)) for s in range(len(stages))]
    env.run()
    if any(process.is_alive for process in processes):
        stuck = "; ".join(
            f"GPUs {placement.stage(stage)[0]} to {placement.stage(stage)[-1]} wait for {what}"
            for stage, what in waiting.items()
        )
        raise SuperchipError(f"Deadlock: {stuck}.")
    return stays


def layers(priced: PricedProgram, visit: Visit) -> Iterator[tuple[int, Prices]]:
    """Each layer's number and terms, in running order. A block's layers share one mapping."""
    by_block: dict[int, Prices] = {}
    for layer, block in priced.program.stages[visit.stage].unrolled():
        if id(block) not in by_block:
            ops = set(map(id, block.ops))
            by_block[id(block)] = {
                term: seconds
                for term, seconds in visit.prices.items()
                if id(term.op) in ops and layer in term.layers
            }
        yield layer, by_block[id(block)]


def spans(priced: PricedProgram, visit: Visit) -> Iterator[Span]:
    now = visit.start
    for layer, prices in layers(priced, visit):
        for term, seconds in prices.items():
            yield Span(visit.step, visit.stage, layer, term, now, now := now + seconds)


def _prices(priced: PricedProgram, stage: int, steps: Sequence[Step]) -> list[Prices]:
    prices: list[Prices] = [{} for _ in steps]
    measures = np.array([step.load for step in steps], float).reshape(-1, len(Measure)).T
    present = [row.any() for row in measures]
    for term in (t for t in priced.terms[stage] if present[t.per] and priced.delays(t)):
        for own, seconds in zip(prices, term.parts(measures[term.per]).seconds, strict=True):
            if seconds:
                own[term] = float(seconds)
    for own, step in zip(prices, steps, strict=True):
        if step.surplus and step.surplus[stage]:
            routed = [term for term in own if isinstance(term, RoutedTerm)]
            scale = 1 + step.surplus[stage] / sum(len(term.layers) * own[term] for term in routed)
            own.update({term: own[term] * scale for term in routed})
    return prices
