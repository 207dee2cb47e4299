"""What a replica's steps came to. Steps are only noted as they pass, and priced in bulk after."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from struct import Struct
from typing import Any

import numpy as np

from emulator.cost.pricing import TABLED, Load, PricedProgram, Table, decode_load
from emulator.cost.roofline import Array
from emulator.cost.terms import Routes, Term, Traffic
from runtime.graph.work import Measure
from topologies.cluster import LinkKind

_STEP, _RUN = "qqqqqdddddq", "qqddq"
_pack_step, _pack_run = Struct(_STEP).pack, Struct(_RUN).pack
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
        self._noted_steps, self._noted_runs = bytearray(), bytearray()
        self._steps = 0
        self._sums = np.zeros(len(Measure))
        self._spread: dict[Measure, tuple[Any, Any]] = dict.fromkeys(TABLED, ((), ()))
        """The values that each measure has had, and for how many steps."""
        self._routed: dict[Term, Account] = {}
        self._expected: dict[Term, Table] = {}

    def note(self, load: Load) -> None:
        self._noted_steps += _pack_step(*load)
        if len(self._noted_steps) > _FLUSH_BYTES:
            self._flush()

    def note_decodes(
        self, rows: int, all_rows: int, context: float, near: float, steps: int
    ) -> None:
        """That many steps of a `decode_load`, with those contexts on average."""
        self._noted_runs += _pack_run(rows, all_rows, context, near, steps)
        if len(self._noted_runs) > _FLUSH_BYTES:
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
        if self._noted_steps:
            loads, self._noted_steps = _columns(self._noted_steps, _STEP), bytearray()
            self._add(loads, np.ones(len(loads[0])))
        if self._noted_runs:
            (*sizes, steps), self._noted_runs = _columns(self._noted_runs, _RUN), bytearray()
            self._add(np.broadcast_arrays(*decode_load(*sizes)), steps)

    def _add(self, loads: Sequence[Array], steps: Array) -> None:
        self._steps += int(steps.sum())
        self._sums += [(column * steps).sum() for column in loads]
        for measure, (units, counts) in self._spread.items():
            units, which = np.unique(np.append(units, loads[measure]), return_inverse=True)
            self._spread[measure] = units, np.bincount(which, np.append(counts, steps))


def _columns(notes: bytearray, layout: str) -> list[Any]:
    rows = np.frombuffer(notes, ",".join(layout))
    return [rows[name] for name in rows.dtype.names or ()]
