"""What a replica's steps came to. Steps are only noted as they pass, and priced in bulk after."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import starmap
from struct import Struct
from typing import Any

import numpy as np

from emulator.cost.pricing import TABLED, Load, PricedProgram, Table, decode_load
from emulator.cost.roofline import Array
from emulator.cost.terms import Routes, Term, Traffic
from runtime.graph.work import Measure
from topologies.cluster import LinkKind

_LOAD = "qqqqqddqqqq"
"""A load's types, as `struct` and NumPy both spell them."""
_MOST_NOTES = 4096


@dataclass
class Account:
    """One term, over all steps and layers."""

    term: Term
    stage: int
    runs: int = 0
    seconds: float = 0.0
    limits: dict[str, float] = field(default_factory=dict)
    """The seconds again, by what set them: `latency`, `compute` or `movement`."""
    payload: float = 0.0
    wire: defaultdict[LinkKind, float] = field(default_factory=lambda: defaultdict(float))

    def carry(self, traffic: Traffic | None, units: float) -> None:
        if traffic:
            self.payload += traffic.payload * units
            for link, size in traffic.wire.items():
                self.wire[link] += size * units


@dataclass(slots=True)
class Decodes:
    """The steps of one size that had no prompts."""

    seconds: float
    """Of one, were there no context to read."""
    steps: int = 0
    context: float = 0.0
    """Over them all, as is the next."""
    near: float = 0.0


class _DecodesBySize(dict[tuple[int, int], Decodes]):
    def __init__(self, priced: PricedProgram) -> None:
        self._priced = priced

    def __missing__(self, rows: tuple[int, int]) -> Decodes:
        return self.setdefault(rows, Decodes(self._priced.whole.seconds(decode_load(*rows, 0, 0))))


class Ledger:
    def __init__(self, priced: PricedProgram) -> None:
        self.priced = priced
        self.loads: list[Load] = []
        """The replica appends single steps here, and calls `tidy` now and then."""
        self.decodes = _DecodesBySize(priced)
        """It adds runs of decodes here, by the rows of their `decode_load`."""
        self._steps = 0
        self._sums = np.zeros(len(Measure))
        self._spread: dict[Measure, tuple[Any, Any]] = dict.fromkeys(TABLED, ((), ()))
        """The values that each measure has had, and for how many steps."""
        self._routed: dict[Term, Account] = {}
        self._expected: dict[Term, Table] = {}

    def tidy(self) -> None:
        if len(self.loads) > _MOST_NOTES:
            self._enter_loads()

    def note_routes(self, load: Load, routes: Routes) -> list[float]:
        """Price a step's real routing. Returns how much longer each stage takes than expected."""
        priced = self.priced
        extra = [0.0] * len(priced.terms)
        for stage, term, columns in priced.routed_terms:
            seconds, traffic = term.routed(Routes(routes.experts[:, columns], routes.senders))
            account = self._routed.setdefault(term, Account(term, stage))
            account.seconds += seconds
            account.carry(traffic, 1)
            if priced.delays(term):
                expected = self._expected.setdefault(term, Table([term]))
                extra[stage] += seconds - expected[int(load[term.per])]
        return extra

    def steps(self) -> int:
        self._flush()
        return self._steps

    def accounts(self) -> list[Account]:
        self._flush()
        accounts = []
        for stage, terms in enumerate(self.priced.terms if self._steps else []):
            for term in terms:
                units, steps = self._spread.get(term.per) or (self._sums[[term.per]], np.ones(1))
                accounts.append(self._account(term, stage, units, steps * len(term.layers)))
        return accounts

    def _account(self, term: Term, stage: int, units: Array, runs: Array) -> Account:
        parts = term.parts(units)
        seconds = parts.seconds
        busy = seconds - parts.latency
        account = Account(term, stage, int(runs @ (units > 0)), float(runs @ seconds))
        account.limits = {
            "latency": float(runs @ parts.latency),
            "compute": float(runs @ (busy * (parts.compute > parts.movement))),
            "movement": float(runs @ (busy * (parts.compute <= parts.movement))),
        }
        if real := self._routed.get(term):
            account.seconds, account.payload, account.wire = real.seconds, real.payload, real.wire
        elif term.traffic:
            account.carry(term.traffic, float(self._sums[term.traffic.per]) * len(term.layers))
            if streamed := float(runs @ term.streamed(units)):
                account.wire["host"] += streamed
        return account

    def _flush(self) -> None:
        if self.loads:
            self._enter_loads()
        if self.decodes:
            means = [
                decode_load(*rows, each.context / each.steps, each.near / each.steps)
                for rows, each in self.decodes.items()
            ]
            self._enter(np.array(means).T, np.array([d.steps for d in self.decodes.values()]))
            self.decodes.clear()

    def _enter_loads(self) -> None:
        # Packing reads tuples at twice NumPy's speed.
        packed = b"".join(starmap(Struct(_LOAD).pack, self.loads))
        notes = np.frombuffer(packed, ",".join(_LOAD))
        loads = np.array([notes[name] for name in notes.dtype.names or ()], np.float64)
        self._enter(loads, np.ones(len(notes)))
        self.loads.clear()

    def _enter(self, loads: Array, steps: Array) -> None:
        self._steps += int(steps.sum())
        self._sums += (loads * steps).sum(axis=1)
        for measure, (units, counts) in self._spread.items():
            units, which = np.unique(np.append(units, loads[measure]), return_inverse=True)
            self._spread[measure] = units, np.bincount(which, np.append(counts, steps))
