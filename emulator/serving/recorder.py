"""The steps and transfers that fall into a window of simulated time, kept for `--timeline`."""

import math
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from emulator.cost.playback import Step
from emulator.cost.pricing import Load
from emulator.options import ServingOptions
from emulator.serving.fabric import Flow, Link, Transfers
from runtime.graph.work import Measure
from topologies.cluster import LinkKind
from topologies.errors import SuperchipError
from topologies.units import MS, ceil_div

if TYPE_CHECKING:
    from emulator.serving.replica import Replica

MAX_EVENTS = 2_000_000
OPEN_WINDOW_EVENTS = 250_000
"""For a window with no end."""
MAX_POOL_GPUS = 256
"""Of a larger pool, only the first replicas are recorded."""


@dataclass(frozen=True, slots=True)
class Transfer:
    start: float
    end: float
    carried: dict[LinkKind, float]
    links: tuple[Link, ...]


@dataclass
class Recorder:
    start: float
    stop: float
    """It comes earlier when the events would be too many."""
    max_events: int
    tapes: list["Tape"] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    skipped_replicas: int = 0

    def attach(self, pools: Iterable[list["Replica"]], transfers: Transfers) -> None:
        chosen: list[Replica] = []
        for pool in filter(None, pools):
            count = max(MAX_POOL_GPUS // len(pool[0].placement.gpus), 1)
            chosen += pool[:count]
            self.skipped_replicas += len(pool[count:])
        # A replica may run ahead of the others, so each is limited on its own, with room to be
        # busier than they are.
        share = self.max_events // ceil_div(len(chosen), 4)
        for replica in chosen:
            steps = share // _least_events(replica)
            replica.tape = Tape(self, replica, steps + len(replica.batches))
            self.tapes.append(replica.tape)
        transfers.watcher = self._transferred

    def _transferred(self, flow: Flow, end: float) -> None:
        if end > self.start and flow.start < self.stop:
            if len(self.transfers) < self.max_events:
                self.transfers.append(Transfer(flow.start, end, flow.carried, tuple(flow.demands)))
            else:
                self.stop = flow.start


@dataclass
class Tape:
    """One replica's steps."""

    recorder: Recorder
    replica: "Replica"
    max_steps: int
    steps: list[Step] = field(default_factory=list)
    busy_until: Sequence[float] = ()
    """When the steps before the window left each stage of a pipeline."""

    def note_pipelined(self, step: Step, stage_ends: list[float]) -> None:
        if stage_ends[-1] > self.recorder.start:
            self._keep(step)
        else:
            self.busy_until = tuple(stage_ends)

    def note_run(
        self, first: Step, seconds: float, steps: int, growth: float, contexts: tuple[float, float]
    ) -> None:
        """Steps that each take `growth` longer than the last, and read `contexts` more tokens."""

        def issued(number: int) -> float:
            return first.issued + number * (seconds + growth * (number - 1) / 2)

        if issued(steps) <= self.recorder.start:
            return
        load = first.load
        for number in range(steps):
            if issued(number + 1) > self.recorder.start:
                context, near = load[5] + contexts[0] * number, load[6] + contexts[1] * number
                grown: Load = (*load[:5], context, near, *load[7:])
                if not self._keep(Step(issued(number), grown, first.surplus)):
                    break

    def _keep(self, step: Step) -> bool:
        if len(self.steps) == self.max_steps:
            self.recorder.stop = min(self.recorder.stop, step.issued)
        if wanted := step.issued < self.recorder.stop:
            self.steps.append(step)
        return wanted


def recorder_for(options: ServingOptions) -> Recorder | None:
    window = options.timeline_window
    if not options.timeline:
        if window:
            raise SuperchipError("--timeline-window needs a --timeline FILE.json.")
        return None
    if options.mode == "functional":
        raise SuperchipError("--timeline needs a clock that moves. Use --mode timed or hybrid.")
    try:
        first, last = (window or ":").split(":")
        start, stop = float(first or 0) * MS, float(last or math.inf) * MS
    except ValueError:
        start = stop = math.nan
    if not 0 <= start < stop:
        raise SuperchipError(
            f"--timeline-window {window!r} is not START:END in simulated milliseconds, with START "
            "before END. Write 2000:2100, or 2000: for as much as fits."
        )
    return Recorder(start, stop, OPEN_WINDOW_EVENTS if stop == math.inf else MAX_EVENTS)


def _least_events(replica: "Replica") -> int:
    """In one step, over all GPUs."""
    priced = replica.priced
    terms = (term for stage in priced.terms for term in stage if priced.delays(term))
    runs = sum(len(term.layers) for term in terms if term.per is Measure.TOKENS)
    return runs * replica.placement.plan.stage_gpus


recording: ContextVar[Recorder | None] = ContextVar("recording", default=None)
"""The recorder of the command that is running, if it writes a timeline."""
