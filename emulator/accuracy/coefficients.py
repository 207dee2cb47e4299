"""A set of coefficients as a vector, with the bounds and spreads that its class declares."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from emulator.cost.roofline import Array
from topologies.chip import Part

Fit = TypeVar("Fit", bound=Part)


class Coefficients(Generic[Fit]):
    def __init__(self, kind: type[Fit], names: Sequence[str] | None = None) -> None:
        self.kind, self.names = kind, list(names or kind.model_fields)
        declared: list[Any] = [kind.model_fields[name] for name in self.names]
        self.least = np.array([field.metadata[0].ge for field in declared], float)
        self.most = np.array([field.metadata[1].le for field in declared], float)
        self.spread = np.array([field.json_schema_extra["spread"] for field in declared], float)

    def vector(self, fit: Fit) -> Array:
        return np.array([getattr(fit, name) for name in self.names], float)

    def exact(self, vector: Array) -> Fit:
        values: dict[str, Any] = dict(zip(self.names, vector.tolist(), strict=True))
        return self.kind.model_construct(**values)

    def rounded(self, vector: Array) -> Fit:
        """To three digits, which is more than any of them is known to."""
        digits = [float(f"{round(value, 4):.3g}") for value in vector]
        return self.exact(np.clip(digits, self.least, self.most))
