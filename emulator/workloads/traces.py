"""Public request traces, as published, recognised by their columns."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from emulator.options import MAX_REQUESTS, MAX_TOKENS
from topologies.errors import SuperchipError
from topologies.tables import Table, read_table
from topologies.units import MS

MOONCAKE_BLOCK = 512


@dataclass(frozen=True)
class Trace:
    prompts: NDArray[np.int64]
    outputs: NDArray[np.int64]
    arrivals: NDArray[np.float64] | None = None
    """Seconds from the first, in order."""
    prefix_ids: list[list[int]] | None = None
    tokens_per_id: int = MOONCAKE_BLOCK

    def first(self, count: int) -> "Trace":
        return replace(
            self,
            prompts=self.prompts[:count],
            outputs=self.outputs[:count],
            arrivals=None if self.arrivals is None else self.arrivals[:count],
            prefix_ids=self.prefix_ids and self.prefix_ids[:count],
        )

    def arriving(self, arrivals: NDArray[np.float64] | None) -> "Trace":
        return replace(self, arrivals=arrivals)


@dataclass(frozen=True)
class Format:
    name: str
    prompt: str
    output: str
    time: str
    time_unit: float | None
    """In seconds; None for dates."""
    others: tuple[str, ...] | None = None
    """If the times may be left out: the only other columns that such a file has."""


FORMATS = (
    Format("Azure", "ContextTokens", "GeneratedTokens", "TIMESTAMP", None),
    Format("Mooncake", "input_length", "output_length", "timestamp", MS),
    Format("BurstGPT", "Request tokens", "Response tokens", "Timestamp", 1.0),
    Format(
        *("Vidur", "num_prefill_tokens", "num_decode_tokens", "arrived_at", 1.0),
        others=("num_total_tokens", "pd_ratio"),
    ),
)


def read_trace(path: Path) -> Trace:
    expected = "; ".join(f"{f.name} has {f.time}, {f.prompt}, {f.output}" for f in FORMATS)
    table = read_table(path, [f.prompt for f in FORMATS], f"It is no known trace: {expected}")
    if len(table) > MAX_REQUESTS:
        raise SuperchipError(f"{path} has more than {MAX_REQUESTS:,} requests, which is the limit.")
    kind = next(f for f in FORMATS if f.prompt in table)
    prompts, outputs = (table.counts(name, MAX_TOKENS) for name in (kind.prompt, kind.output))
    ids = _prefix_ids(table, prompts) if kind.name == "Mooncake" else None

    # A column that is not known could be the times, misspelt.
    if kind.others and not table.besides(kind.prompt, kind.output, *kind.others):
        return Trace(prompts, outputs)
    times = table.numbers(kind.time) * kind.time_unit if kind.time_unit else table.dates(kind.time)
    if (np.diff(times) < 0).any():
        order = np.argsort(times, kind="stable")
        prompts, outputs, times = prompts[order], outputs[order], times[order]
        ids = ids and [ids[i] for i in order.tolist()]
    return Trace(prompts, outputs, times - times[0], ids)


def _prefix_ids(table: Table, prompts: NDArray[np.int64]) -> list[list[int]] | None:
    if "hash_ids" not in table and not table.besides("timestamp", "input_length", "output_length"):
        return None
    ids = table.lists("hash_ids")
    expected = -(-prompts // MOONCAKE_BLOCK)
    wrong = np.fromiter(map(len, ids), np.int64, len(ids)) != expected
    table.refuse(wrong, "hash_ids", f"must have one id for each {MOONCAKE_BLOCK} prompt tokens")
    return ids
