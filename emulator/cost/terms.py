"""A step's price is a sum of terms. Each comes from one op and grows with one measure."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emulator.cost.model import Pricer
from emulator.cost.roofline import Array, Parts
from runtime.graph.ops import Op
from runtime.graph.work import Measure, Work
from topologies.cluster import LinkKind


@dataclass(frozen=True)
class Routes:
    """The experts that a step's tokens really chose."""

    experts: NDArray[np.integer[Any]]
    """[token, layer, choice]"""
    senders: NDArray[np.integer[Any]]
    """The rank of the stage that dispatches each token."""


@dataclass(frozen=True)
class Traffic:
    """Bytes over all ranks, for one run of an op and one unit of a stage-wide measure."""

    per: Measure
    payload: float = 0.0
    """Handed to the collective."""
    wire: dict[LinkKind, float] = field(default_factory=dict)
    """Carried by each kind of link."""
    transfers: int = 1
    """How many separate collectives or copies one run is, however many units it has."""


@dataclass(eq=False)
class Term(ABC):
    op: Op
    layers: tuple[int, ...]
    """A step pays the term once for each."""
    category: str
    per: Measure
    launches: int = field(default=0, kw_only=True)
    link: LinkKind | None = field(default=None, kw_only=True)
    """The kind of link on which its time is spent; None for time on the GPU or the host."""
    traffic: Traffic | None = field(default=None, kw_only=True)

    @abstractmethod
    def parts(self, units: Array) -> Parts:
        """For one layer, with the routing that is to be expected."""

    def streamed(self, units: Array) -> Array:
        """Bytes of weights that all ranks read from their hosts, for one layer."""
        return np.zeros_like(units)


class RoutedTerm(Term):
    """A term whose price depends on the experts that are chosen."""

    @abstractmethod
    def routed(self, routes: Routes) -> tuple[float, Traffic | None]:
        """The seconds and the traffic of all its layers, as they really were."""


@dataclass(eq=False)
class KernelTerm(Term):
    work: Work
    price: Pricer

    def parts(self, units: Array) -> Parts:
        return self.price(units, 1.0)


@dataclass(eq=False)
class AffineTerm(Term):
    lines: Sequence[tuple[float, float]]
    """Each a fixed delay and a time for each unit. The cheapest counts."""

    def parts(self, units: Array) -> Parts:
        delays, slopes = np.array(self.lines).T
        best = np.argmin(delays + slopes * units[..., None], axis=-1)
        return Parts((units > 0) * delays[best], np.zeros_like(units), units * slopes[best])
