"""The fine grain of the cost model: steps played op by op, with each stage a SimPy resource."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import simpy

from emulator.cost.pricing import Load, PricedProgram
from emulator.cost.terms import Term
from parallelism.placement import Placement
from runtime.graph.collectives import Receive, Send
from topologies.errors import SuperchipError


@dataclass(frozen=True, slots=True)
class Span:
    step: int
    stage: int
    layer: int
    term: Term
    start: float
    end: float


def play(
    priced: PricedProgram, placement: Placement, steps: Sequence[tuple[float, Load]]
) -> list[Span]:
    """Each step is issued at its time. A stage's ranks move in lockstep, as one process."""
    env = simpy.Environment()
    stages = priced.program.stages
    gpus = [simpy.Resource(env) for _ in stages]
    wires = [simpy.FilterStore(env) for _ in stages]
    waiting: dict[int, str] = {}
    spans: list[Span] = []

    def visit(step: int, stage: int) -> Generator[simpy.Event, Any, None]:
        issued, load = steps[step]
        graph = stages[stage]
        yield env.timeout(issued)
        if isinstance(op := graph.first.ops[0], Receive):
            waiting[stage] = f"{op.row_payload:g} bytes a token from stage {stage - 1}"
            yield wires[stage].get(lambda message: message == (step, op.row_payload))
            waiting.pop(stage, None)
        with gpus[stage].request() as turn:
            yield turn
            priced_terms = [
                (term, float(term.parts(np.array(float(load[term.per]))).seconds))
                for term in priced.terms[stage]
                if priced.delays(term) and load[term.per]
            ]
            for layer, block in graph.unrolled():
                for term, seconds in priced_terms:
                    if layer in term.layers and any(term.op is own for own in block.ops):
                        spans.append(Span(step, stage, layer, term, env.now, env.now + seconds))
                        yield env.timeout(seconds)
        if isinstance(sent := graph.last.ops[-1], Send):
            yield wires[stage + 1].put((step, sent.row_payload))

    visits = [env.process(visit(i, s)) for i in range(len(steps)) for s in range(len(stages))]
    env.run()
    if any(process.is_alive for process in visits):
        stuck = "; ".join(
            f"GPUs {placement.stage(stage)[0]} to {placement.stage(stage)[-1]} wait for {what}"
            for stage, what in waiting.items()
        )
        raise SuperchipError(f"Deadlock: {stuck}.")
    return spans
