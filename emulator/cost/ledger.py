"""What a replica's steps came to. Steps are only noted as they pass, and priced in bulk after."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from struct import Struct

import numpy as np

from emulator.cost.pricing import TABLED, Load, PricedProgram, Table
from emulator.cost.roofline import Array
from emulator.cost.terms import Routes, Term, Traffic
from runtime.graph.work import Measure
from topologies.cluster import LinkKind

_pack = Struct(f"{len(Measure) + 1}d").pack
_FLUSH_BYTES = 2**20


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
        self._notes = bytearray()
        self._steps = 0
        self._sums = np.zeros(len(Measure))
        self._counts: dict[Measure, Counter[float]] = {measure: Counter() for measure in TABLED}
        self._routed: dict[Term, Account] = {}
        self._expected: dict[Term, Table] = {}

    def note(self, load: Load, steps: int = 1) -> None:
        """That many steps, whose contexts are on average the load's."""
        self._notes += _pack(*load, steps)
        if len(self._notes) > _FLUSH_BYTES:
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
        spread = {
            measure: (np.array(list(counts)), np.array(list(counts.values())))
            for measure, counts in self._counts.items()
        }
        accounts = []
        for stage, terms in enumerate(self.priced.terms if self._steps else []):
            for term in terms:
                units, steps = spread.get(term.per) or (self._sums[[term.per]], np.ones(1))
                accounts.append(self._account(term, stage, units, steps * len(term.layers)))
        return accounts

    def _account(self, term: Term, stage: int, units: Array, runs: Array) -> Account:
        parts = term.parts(units)
        busy = parts.seconds - parts.latency
        account = Account(term, stage, int(runs @ (units > 0)), float(runs @ parts.seconds))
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
        notes = np.frombuffer(self._notes, np.float64).reshape(-1, len(Measure) + 1)
        self._notes = bytearray()
        steps = notes[:, -1]
        self._steps += int(steps.sum())
        self._sums += (notes[:, :-1] * steps[:, None]).sum(axis=0)
        for measure, counts in self._counts.items():
            units, which = np.unique(notes[:, measure], return_inverse=True)
            counts.update(
                dict(zip(units.tolist(), np.bincount(which, steps).tolist(), strict=True))
            )
