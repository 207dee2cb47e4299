"""Choosing tokens."""

from collections.abc import Callable, Sequence

import numpy as np

from runtime.providers.base import Floats, Outputs

Observer = Callable[[int, Floats], None]
"""Gets a request's number and the logits behind each of its tokens, in order."""


class Sampler:
    """Each request has its own generator and draws once for each token, so its output depends on
    neither its neighbours nor the plan."""

    def __init__(
        self, temperatures: Sequence[float], seed: int, observe: Observer | None = None
    ) -> None:
        """A temperature for each request."""
        self.needs_logits = any(temperatures) or observe is not None
        self._temperatures, self._seed, self._observe = temperatures, seed, observe
        self._generators: dict[int, np.random.Generator] = {}

    def choose(self, request: int, outputs: Outputs, first: int, offset: int) -> int:
        """From the row that lies `offset` after the request's `first`."""
        row, temperature = first + offset, self._temperatures[request]
        if self._observe and outputs.logits is not None:
            self._observe(request, outputs.logits[row])
        if outputs.logits is None or not temperature:
            return int(outputs.tokens[row])
        if request not in self._generators:
            self._generators[request] = np.random.default_rng([self._seed, request])
        logits = outputs.logits[row].astype(np.float64)
        with np.errstate(over="ignore"):
            cumulative = np.cumsum(np.exp((logits - logits.max()) / temperature))
        return int(
            np.searchsorted(cumulative, (1 - self._generators[request].random()) * cumulative[-1])
        )
