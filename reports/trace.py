"""Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from reports.files import replacing


class Track(NamedTuple):
    group: str
    name: str


class Slice(NamedTuple):
    """Seconds from `start` to `end`, on each of several tracks."""

    start: float
    end: float
    name: str
    category: str
    details: dict[str, object]
    tracks: tuple[Track, ...]


def write_trace(tracks: list[Track], slices: Iterable[Slice], path: Path) -> None:
    """A group is shown as a process and a track as a thread, in the order given."""
    groups = {group: n for n, group in enumerate(dict.fromkeys(t.group for t in tracks), 1)}
    # Perfetto takes a thread whose number is a process's for that process's main thread.
    threads = {track: n for n, track in enumerate(tracks, len(groups) + 1)}
    places = {track: f'"pid":{groups[track.group]},"tid":{n}' for track, n in threads.items()}
    named = [("process", group, n, f'"pid":{n}') for group, n in groups.items()]
    named += [("thread", track.name, n, places[track]) for track, n in threads.items()]
    headings = (
        f'{{"ph":"M","name":"{kind}_{field}",{place},"args":{json.dumps({field: value})}}}'
        for kind, name, number, place in named
        for field, value in (("name", name), ("sort_index", number))
    )
    with replacing(path) as file:
        file.write('{"displayTimeUnit":"ns","traceEvents":[\n' + ",\n".join(headings))
        for item in slices:
            # In whole nanoseconds, so that a slice ends exactly where the next begins.
            start, end = round(item.start * 1e9), round(item.end * 1e9)
            what = _described(item.name, item.category, *item.details.items())
            event = f',\n{what},"ts":{start / 1e3},"dur":{(end - start) / 1e3},'
            file.write("".join([f"{event}{places[track]}}}" for track in item.tracks]))
        file.write("\n]}\n")


@lru_cache(maxsize=8192)
def _described(name: str, category: str, *details: tuple[str, object]) -> str:
    """An event without its end. Each step repeats the same ones."""
    event = {"ph": "X", "name": name, "cat": category, "args": dict(details)}
    return json.dumps(event, separators=(",", ":"))[:-1]
