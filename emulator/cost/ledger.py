"""What a replica's steps came to. Steps are only noted as they pass, and priced in bulk after."""

from collections import defaultdict
from collections.abc import Sequence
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

Run = tuple[int, int, float, float, int]
"""Steps of a `decode_load`: its arguments, with the contexts on average, and how many steps."""

_LOAD, _RUN = "qqqqqdddddq", "qqddq"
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


class Ledger:
    def __init__(self, priced: PricedProgram) -> None:
        self.priced = priced
        self.loads: list[Load] = []
        self.runs: list[Run] = []
        """The replica appends its steps to these two, and calls `tidy` now and then."""
        self._steps = 0
        self._sums = np.zeros(len(Measure))
        self._spread: dict[Measure, tuple[Any, Any]] = dict.fromkeys(TABLED, ((), ()))
        """The values that each measure has had, and for how many steps."""
        self._routed: dict[Term, Account] = {}
        self._expected: dict[Term, Table] = {}

    def tidy(self) -> None:
        if len(self.loads) + len(self.runs) > _MOST_NOTES:
            self._flush()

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
            loads = _drain(self.loads, _LOAD)
            self._add(loads, np.ones(len(loads[0])))
        if self.runs:
            *sizes, steps = _drain(self.runs, _RUN)
            self._add(np.broadcast_arrays(*decode_load(*sizes)), steps)

    def _add(self, loads: Sequence[Array], steps: Array) -> None:
        self._steps += int(steps.sum())
        self._sums += [(column * steps).sum() for column in loads]
        for measure, (units, counts) in self._spread.items():
            units, which = np.unique(np.append(units, loads[measure]), return_inverse=True)
            self._spread[measure] = units, np.bincount(which, np.append(counts, steps))


def _drain(notes: list[Any], layout: str) -> list[Any]:
    """Empties the list into columns. Packing reads tuples at twice NumPy's speed."""
    rows = np.frombuffer(b"".join(starmap(Struct(layout).pack, notes)), ",".join(layout))
    notes.clear()
    return [rows[name] for name in rows.dtype.names or ()]
