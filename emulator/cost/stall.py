"""Steps with prompts run outside CUDA graphs, so a short one waits for the host's launches."""

from dataclasses import dataclass

import numpy as np

from emulator.cost.roofline import Array, Parts
from emulator.cost.terms import Term
from runtime.graph.ops import HeadLinear
from runtime.graph.work import Measure

ROWS = (Measure.TOKENS, Measure.STAGE_TOKENS, Measure.PREFILL)


@dataclass(eq=False)
class StallTerm(Term):
    launch_seconds: float
    latent_seconds: float
    others: list[Term]
    """The stage's terms. Its kernels' time for the prompt tokens hides that much of the host's."""

    def parts(self, units: Array) -> Parts:
        kernels = [term for term in self.others if term.launches and term.per in ROWS]
        launching = self.launch_seconds * sum(t.launches * len(t.layers) for t in kernels)
        latent = sum(len(term.layers) for term in kernels if isinstance(term.op, HeadLinear))
        launching += self.latent_seconds * latent
        running = sum(len(term.layers) * term.parts(units).seconds for term in kernels)
        nothing = np.zeros_like(units)
        return Parts(np.where(units > 0, np.maximum(launching - running, 0), 0), nothing, nothing)
