"""`--timeline`: the recorded steps and transfers, op by op, on a track for each GPU and link."""

import heapq
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from emulator.cost.playback import Visit, spans, visits
from emulator.results.labels import link_label, op_label
from emulator.serving.recorder import Recorder, Tape, Transfer
from reports.terminal import gpu_range
from reports.trace import Slice, Track, write_trace
from runtime.graph.graph import OUTSIDE
from runtime.graph.work import Measure
from topologies.chip import Chip
from topologies.cluster import LinkKind
from topologies.units import MS, ceil_div

log = logging.getLogger("superchip")


def write_timeline(recorder: Recorder, chip: Chip, path: Path) -> None:
    tracks: list[Track] = []
    streams: list[Iterable[Slice]] = []
    for tape in recorder.tapes:
        replica = tape.replica
        stays = visits(replica.priced, replica.placement, tape.steps, tape.busy_until)
        for stage in range(replica.placement.plan.pp):
            lanes = _StageTracks(tape, stage, chip)
            tracks += lanes.tracks
            streams.append(lanes.slices([stay for stay in stays if stay.stage == stage]))
    transfers = list(_transfer_slices(recorder.transfers, chip))
    tracks += sorted(
        {item.tracks[0] for item in transfers}, key=lambda t: (t.group, len(t.name), t)
    )
    merged = heapq.merge(*streams, transfers, key=attrgetter("start"))
    write_trace(tracks, _within(recorder, merged), path)
    if recorder.skipped_replicas:
        log.warning("The timeline leaves out the last %s replicas.", recorder.skipped_replicas)


def _within(recorder: Recorder, slices: Iterable[Slice]) -> Iterator[Slice]:
    """Those that touch the window, until they are too many. Says what they cover."""
    events, covered = 0, recorder.start
    for item in slices:
        if item.start >= recorder.stop or events + len(item.tracks) > recorder.max_events:
            break
        if item.end > recorder.start:
            events += len(item.tracks)
            covered = max(item.start, covered)
            yield item
    if not events:
        end = max(tape.replica.now for tape in recorder.tapes)
        log.warning("Nothing ran in the timeline's window. The last step ends at %g ms.", end / MS)
    else:
        log.warning(
            "The timeline has %s events from %g to %g ms. --timeline-window chooses another part.",
            *(f"{events:,}", recorder.start / MS, covered / MS),
        )


class _StageTracks:
    """A stage's GPUs move in lockstep, so they share a track of steps and one for each link."""

    def __init__(self, tape: Tape, stage: int, chip: Chip) -> None:
        self._tape, priced, placement = tape, tape.replica.priced, tape.replica.placement
        group, gpus = f"Replica on {gpu_range(placement.gpus)}", placement.stage(stage)
        self._steps = Track(group, f"Steps of {gpu_range(gpus)}")
        self._gpus = tuple(Track(group, f"GPU {gpu}") for gpu in gpus)
        self._links = {
            term.link: Track(group, f"{link_label(term.link, chip)} of {gpu_range(gpus)}")
            for term in priced.terms[stage]
            if term.link and priced.delays(term)
        }
        self.tracks = [self._steps, *self._gpus, *self._links.values()]

    def slices(self, stays: list[Visit]) -> Iterator[Slice]:
        shown = cache(lambda term: (op_label(term), term.category, term.link))
        for stay in stays:
            load = self._tape.steps[stay.step].load
            decodes = ceil_div(int(load[Measure.DECODES]), self._tape.replica.width)
            counts = {"prompt_tokens": load[Measure.PREFILL], "decodes": decodes}
            kind = "prefill" if load[Measure.PREFILL] else "decode"
            details: dict[str, object] = {"step": stay.step, **counts}
            yield Slice(stay.start, stay.end, kind, "step", details, (self._steps,))
            for (layer, (name, category, link)), alike in groupby(
                spans(self._tape.replica.priced, stay),
                lambda span: (span.layer, shown(span.term)),
            ):
                parts = list(alike)
                details = {} if layer == OUTSIDE else {"layer": layer}
                tracks = (*self._gpus, self._links[link]) if link else self._gpus
                yield Slice(parts[0].start, parts[-1].end, name, category, details, tracks)


def _transfer_slices(transfers: list[Transfer], chip: Chip) -> Iterator[Slice]:
    """Slices on one track may not overlap, so transfers that run at once take separate lanes."""
    lanes: defaultdict[LinkKind, list[tuple[float, int]]] = defaultdict(list)
    for transfer in sorted(transfers, key=attrgetter("start")):
        groups = dict.fromkeys(link.group for link in transfer.links if link.group)
        ends = " to ".join(gpu_range(g.replica.placement.group(0, g.index)) for g in groups)
        for link, size in transfer.carried.items():
            free = lanes[link]
            lane = heapq.heappop(free)[1] if free and free[0][0] <= transfer.start else len(free)
            heapq.heappush(free, (transfer.end, lane))
            name = link_label(link, chip)
            track = Track(f"KV transfers over {name}", f"{name} lane {lane}")
            details: dict[str, object] = {"bytes": round(size), "gpus": ends}
            yield Slice(transfer.start, transfer.end, "KV transfer", link, details, (track,))
