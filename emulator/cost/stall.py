"""Steps with prompts run outside CUDA graphs, so a short one waits for the host's launches."""

from dataclasses import dataclass

import numpy as np

from emulator.cost.calibration import Overheads
from emulator.cost.roofline import Array, Parts
from emulator.cost.terms import Term
from runtime.graph.attention import Attention, LinearAttention
from runtime.graph.work import Measure
from topologies.units import US

ROWS = (Measure.TOKENS, Measure.STAGE_TOKENS, Measure.PREFILL)


@dataclass(eq=False)
class StallTerm(Term):
    engine: Overheads
    scale: float
    others: list[Term]
    """The stage's terms. Its kernels' time for the prompt tokens hides that much of the host's."""

    def parts(self, units: Array) -> Parts:
        kernels = [term for term in self.others if term.launches and term.per in ROWS]
        launching = (
            sum(len(term.layers) * self._host_us(term) for term in kernels) * US * self.scale
        )
        running = sum(len(term.layers) * term.parts(units).seconds for term in kernels)
        nothing = np.zeros_like(units)
        return Parts(np.where(units > 0, np.maximum(launching - running, 0), 0), nothing, nothing)

    def _host_us(self, term: Term) -> float:
        op, launches = term.op, term.launches * self.engine.eager_us
        if isinstance(op, Attention) and op.prefill_head_size:
            return launches + self.engine.eager_latent_us
        return launches + self.engine.eager_recurrent_us * isinstance(op, LinearAttention)
