"""Choosing tokens."""

from collections.abc import Callable

import numpy as np

from runtime.providers.base import Floats, Outputs

Observer = Callable[[int, Floats], None]
"""Gets a request's number and the logits behind each of its tokens, in order."""


class Sampler:
    """Each request has its own generator and draws once for each token, so its output depends on
    neither its neighbours nor the plan."""

    def __init__(self, temperature: float, seed: int, observe: Observer | None = None) -> None:
        self.needs_logits = temperature > 0 or observe is not None
        self._temperature, self._seed, self._observe = temperature, seed, observe
        self._generators: dict[int, np.random.Generator] = {}

    def choose(self, request: int, outputs: Outputs, row: int) -> int:
        if self._observe and outputs.logits is not None:
            self._observe(request, outputs.logits[row])
        if outputs.logits is None or not self._temperature:
            return int(outputs.tokens[row])
        if request not in self._generators:
            self._generators[request] = np.random.default_rng([self._seed, request])
        logits = outputs.logits[row].astype(np.float64)
        with np.errstate(over="ignore"):
            cumulative = np.cumsum(np.exp((logits - logits.max()) / self._temperature))
        return int(
            np.searchsorted(cumulative, (1 - self._generators[request].random()) * cumulative[-1])
        )
