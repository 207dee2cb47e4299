"""A timed run as a record keeps it, and the way back from a record to that run's options."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from emulator.arguments import parse
from emulator.commands.run import generation
from emulator.options import FILE_OPTIONS, PATH_OPTIONS, RunOptions, flag
from emulator.verification.options import VerifyOptions
from emulator.verification.scope import HOST, VARIED, chosen, given
from emulator.verification.script import Ids
from reports.records import Output, RunResult
from reports.verification import SavedRequest, SavedRun
from runtime.providers.base import Floats
from topologies.errors import SuperchipError

TOP = 5
DERIVED = ("weights", "kv", "max_model_len", "step_overhead_ms")
"""Saved only if given. Otherwise they follow the model and the calibration, as the times do."""
RUN = tuple(field.name for field in fields(RunOptions) if field.name not in FILE_OPTIONS)
REPEATED = frozenset(RUN) - frozenset(HOST)


class Witness:
    """Watches a run, and keeps what a record needs."""

    def __init__(self) -> None:
        self._top: defaultdict[int, list[tuple[Ids, Floats]]] = defaultdict(list)
        self._experts: dict[tuple[int, int], str] = {}

    def run(self, options: RunOptions, folder: Path) -> tuple[RunResult, SavedRun]:
        """`folder` is the record's."""
        result = generation(options, self.see_logits, self._see_routes)
        inputs = {
            name: _from_folder(value, folder) if name in PATH_OPTIONS else value
            for name, value in result.inputs.items()
            if name in REPEATED and (name not in DERIVED or getattr(options, name) is not None)
        }
        times = {
            name: value
            for name, value in result.metrics
            if name.startswith(("duration_", "mean_", "p99_")) and value is not None
        }
        return result, SavedRun(
            inputs=inputs,
            provider=result.provider.name,
            adapter=result.provider.adapter,
            outputs=list(self._requests(result.outputs)),
            collective_payload_bytes=result.stats.collective_payload_bytes,
            times=times,
        )

    def see_logits(self, request: int, logits: Floats) -> None:
        count = min(TOP, len(logits))
        ids = np.sort(np.argpartition(-logits, count - 1)[:count])
        ids = ids[np.argsort(-logits[ids], kind="stable")]
        self._top[request].append((ids, logits[ids]))

    def _see_routes(self, request: int, start: int, routes: Ids) -> None:
        for position, layers in enumerate(np.sort(routes).tolist() if routes.size else [], start):
            self._experts[request, position] = "|".join(" ".join(map(str, ids)) for ids in layers)

    def _requests(self, outputs: list[Output]) -> Iterator[SavedRequest]:
        # A prefix that came from the cache has the experts of the request that computed it.
        prefixes = [_prefix_keys(output) if self._experts else [] for output in outputs]
        shared = {
            prefixes[request][position]: experts
            for (request, position), experts in self._experts.items()
            if position < len(prefixes[request])
        }
        for request, output in enumerate(outputs):
            top = self._top[request][: len(output.token_ids)]
            experts = (
                self._experts.get((request, position)) or shared.get(key)
                for position, key in enumerate(prefixes[request])
            )
            yield SavedRequest(
                prompt_token_ids=output.prompt_token_ids,
                token_ids=output.token_ids,
                top_token_ids=[ids.tolist() for ids, _ in top],
                # As text, a float32 has only the digits that tell it from its neighbours.
                top_logits=[
                    np.nan_to_num(row).astype(str).astype(float).tolist() for _, row in top
                ],
                experts=list(filter(None, experts)),
            )


def _prefix_keys(output: Output) -> list[int]:
    """For each position that is computed, a hash of the tokens up to it."""
    tokens = (output.prompt_token_ids + output.token_ids)[:-1]
    return list(accumulate(tokens, lambda key, token: hash((key, token))))


def to_record(options: VerifyOptions) -> RunOptions:
    return replace(RunOptions(**{name: getattr(options, name) for name in RUN}), mode="timed")


def to_repeat(options: VerifyOptions, saved: SavedRun, path: Path) -> RunOptions:
    """The record's options, but for those that `--check` may vary."""
    if strangers := sorted(saved.inputs.keys() - REPEATED):
        raise SuperchipError(
            f"{path} has the input {strangers[0]!r:.60}, which this version does not repeat. "
            "Record it again."
        )
    inputs = {
        k: _in_folder(v, path.parent) if k in PATH_OPTIONS else v for k, v in saved.inputs.items()
    }
    inputs |= {name: value for name, value in chosen(options).items() if name in VARIED}
    try:
        repeated = parse(RunOptions, inputs)
    except SuperchipError as error:
        raise SuperchipError(f"The inputs in {path} cannot be repeated. {error}") from error
    for name in given.get().intersection(RUN).difference(VARIED):
        if _spelt(getattr(options, name)) != _spelt(getattr(repeated, name)):
            raise SuperchipError(
                f"{flag(name)} contradicts {path}, whose run --check repeats. Drop it, or record "
                "again."
            )
    return repeated


def _spelt(value: Any) -> Any:
    """Alike for the ways in which one value can be given."""
    values = value if isinstance(value, list) else [value]
    return [str(each) if isinstance(each, Path) else each for each in values]


def _from_folder(value: Any, folder: Path) -> Any:
    """A relative path, made to start at the record, so that the two can move together."""
    if isinstance(value, str) and not Path(value).is_absolute() and Path(value).exists():
        return "./" + Path(os.path.relpath(value, folder)).as_posix()
    return value


def _in_folder(value: Any, folder: Path) -> Any:
    is_relative = isinstance(value, str) and value.startswith("./")
    return os.path.normpath(folder / value) if is_relative else value
