"""The values of a run: the scheduler's steps, executed for real."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from emulator.cost.terms import Routes
from emulator.sampling import Sampler
from emulator.serving.batch import MicroBatch
from emulator.serving.group import Cohort, Group
from emulator.serving.prefixes import Edge
from emulator.serving.request import Request
from emulator.serving.service import Pool
from parallelism.execution import move_cache
from runtime.providers.base import Chunk, Kernel
from topologies.units import ceil_div


@dataclass
class Pages:
    """Real KV pages. The scheduler only counts blocks; here they get numbers, when first used."""

    size: int
    tables: dict[Request, list[int]] = field(default_factory=dict)
    _own: dict[Request, list[int]] = field(default_factory=dict)
    _shared: dict[tuple[Group, Edge], list[int]] = field(default_factory=dict)
    _free: list[int] = field(default_factory=list)
    _fresh: "count[int]" = field(default_factory=count)

    def table(self, request: Request, tokens: int) -> list[int]:
        """A request's pages, enough for that many tokens. It keeps them while preempted."""
        if request not in self.tables:
            self.tables[request], self._own[request] = [], []
            for edge in request.path:
                if (request.group, edge) not in self._shared:
                    self._shared[request.group, edge] = self._take(edge.blocks)
                self.tables[request] += self._shared[request.group, edge]
        table = self.tables[request]
        if (missing := ceil_div(tokens, self.size) - len(table)) > 0:
            self._own[request] += (taken := self._take(missing))
            table += taken
        return table

    def release(self, request: Request) -> None:
        del self.tables[request]
        self._free += self._own.pop(request)

    def _take(self, pages: int) -> list[int]:
        return [self._free.pop() if self._free else next(self._fresh) for _ in range(pages)]


class ValueSession:
    def __init__(
        self,
        kernels: list[tuple[Pool, Kernel]],
        prompts: list[list[int]],
        sampler: Sampler,
        end_tokens: frozenset[int],
        progress: Callable[[int], None],
    ) -> None:
        """`progress` gets the number of tokens computed so far."""
        self.tokens = [list(prompt) for prompt in prompts]
        """Each request's prompt, and then its output so far."""
        self._pools = {
            id(pool.program): (kernel, Pages(kernel.subgraph.page_size)) for pool, kernel in kernels
        }
        self._computed = self._decoded = 0
        self._decode_seconds, self._last_step_end = 0.0, perf_counter()
        self._sampler, self._end_tokens, self._progress = sampler, end_tokens, progress

    @property
    def decode_speed(self) -> float | None:
        """Tokens a second of host time over the steps that only decode, scheduling included."""
        return self._decoded / self._decode_seconds if self._decoded else None

    def execute(self, batch: MicroBatch) -> Routes | None:
        kernel, pages = self._pools[id(batch.replica.priced.program)]
        decodes = [
            (cohort, request, request.origin + batch.step - 1, request.origin + batch.step)
            for cohort in batch.cohorts
            for request in cohort.decoding
            if batch.decoding
        ]
        chunks: list[Chunk] = []
        sampled: list[tuple[Cohort, Request]] = []
        for cohort, request, start, stop in decodes + batch.chunks:
            tokens = self.tokens[request.id]
            last = stop == len(tokens)
            table = pages.table(request, stop)
            chunks.append(Chunk(tokens[start:stop], start, table, cohort.group.index, int(last)))
            if last:
                sampled.append((cohort, request))

        outputs = kernel.execute(chunks, logits=self._sampler.needs_logits)
        for row, (cohort, request) in enumerate(sampled):
            token = self._sampler.choose(request.id, outputs, row)
            self.tokens[request.id].append(token)
            if token in self._end_tokens:
                batch.stop_early(cohort, request)
        self._computed += len(outputs.routes)
        self._progress(self._computed)
        started, self._last_step_end = self._last_step_end, perf_counter()
        if not batch.chunks:
            self._decoded += len(sampled)
            self._decode_seconds += self._last_step_end - started
        return Routes(outputs.routes, _senders(chunks, kernel)) if outputs.routes.size else None

    def has_ended(self, request: Request) -> bool:
        return self.tokens[request.id][-1] in self._end_tokens

    def move_cache(self, source: Request, target: Request) -> None:
        (sender, sent), (receiver, received) = self._pool_of(source), self._pool_of(target)
        move_cache(sender, sent.tables[source], receiver, received.table(target, target.prompt))

    def release(self, request: Request) -> None:
        self._pool_of(request)[1].release(request)

    def _pool_of(self, request: Request) -> tuple[Kernel, Pages]:
        return self._pools[id(request.group.replica.priced.program)]


def _senders(chunks: list[Chunk], kernel: Kernel) -> NDArray[np.intp]:
    """The ranks of an attention group take turns to dispatch its tokens."""
    tp, turns = kernel.subgraph.tp, [count() for _ in range(kernel.subgraph.groups)]
    return np.array([c.group * tp + next(turns[c.group]) % tp for c in chunks for _ in c.tokens])
