"""The values of a run: the scheduler's steps, executed for real."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emulator.cost.pricing import Load
from emulator.cost.terms import Routes
from emulator.serving.batch import MicroBatch
from emulator.serving.request import Request
from emulator.serving.service import Pool
from emulator.serving.speculative import SpeculativeBatch
from emulator.speculation.drafters import Drafter, Wish
from emulator.speculation.tree import Tree
from emulator.values.pages import Pages
from emulator.values.sampling import Sampler
from parallelism.execution import move_cache
from reports.records import SpeculationRecord
from runtime.providers.base import Chunk, Kernel, Outputs

RouteObserver = Callable[[int, int, NDArray[np.integer[Any]]], None]
"""Gets a request's number, a position, and the experts of its tokens from there on."""


@dataclass
class Drafts:
    """A drafter, and how it has done."""

    drafter: Drafter
    depth: int
    trees: int = 0
    accepted: int = 0
    rejections: int = 0
    """Trees that were left before the depth that was asked for."""

    def record(self) -> SpeculationRecord:
        tried = self.accepted + self.rejections
        return SpeculationRecord(
            tokens_per_step=1 + self.accepted / self.trees if self.trees else None,
            acceptance_rate=self.accepted / tried if tried else None,
        )


class ValueSession:
    def __init__(
        self,
        kernels: list[tuple[Pool, Kernel]],
        prompts: list[list[int]],
        sampler: Sampler,
        end_tokens: frozenset[int],
        progress: Callable[[int], None],
        drafts: Drafts | None = None,
        observe_routes: RouteObserver | None = None,
    ) -> None:
        """`progress` gets the number of tokens computed so far."""
        self.tokens = [list(prompt) for prompt in prompts]
        """Each request's prompt, and then its output so far."""
        self._pools = {
            id(pool.program): (kernel, Pages(kernel.subgraph.page_size, shares_prefixes=True))
            for pool, kernel in kernels
        }
        self._computed = self._decoded = 0
        self._decode_seconds, self._last_step_end = 0.0, perf_counter()
        self._sampler, self._end_tokens, self._progress = sampler, end_tokens, progress
        self._drafts, self._observe_routes = drafts, observe_routes
        self._alone: Request | None = None
        """The request that the last step decoded, if it did nothing else."""

    @property
    def decode_speed(self) -> float | None:
        """Tokens a second of host time over the steps that only decode, scheduling included."""
        return self._decoded / self._decode_seconds if self._decoded else None

    def execute(self, batch: MicroBatch, load: Load) -> tuple[Load, Routes | None]:
        """Each decoding request brings a tree, which without speculation is only its root."""
        kernel, pages = self._pools[id(batch.replica.priced.program)]
        cohorts = {r: cohort for cohort in batch.cohorts if batch.decoding for r in cohort.decoding}
        trees = self._trees(list(cohorts))
        chunks: list[Chunk] = []
        for request, tree in trees.items():
            cached = len(self.tokens[request.id]) - 1
            table = pages.table(request, cached + len(tree.tokens))
            chunks.append(tree.chunk(cached, table, request.group.index))
        for cohort, request, start, stop in batch.chunks:
            tokens, table = self.tokens[request.id], pages.table(request, stop)
            last = int(stop == len(tokens))
            chunks.append(Chunk(tokens[start:stop], start, table, cohort.group.index, last))
            cohorts[request] = cohort

        self._foresee([] if batch.chunks else list(trees), chunks, pages)
        outputs = kernel.execute(chunks, logits=self._sampler.needs_logits)
        kept = self._take_tokens(dict(zip(cohorts, chunks, strict=True)), trees, outputs)
        if isinstance(batch, SpeculativeBatch) and trees:
            load = batch.verified(load, {r: len(tree.tokens) for r, tree in trees.items()})
            batch.accept({request: len(kept[request]) - 1 for request in trees})
            self._pack(kernel, pages, {request: kept[request] for request in trees})
        for (request, cohort), chunk in zip(cohorts.items(), chunks, strict=True):
            if chunk.outputs and self.has_ended(request):
                batch.stop_early(cohort, request)

        self._count(sum(map(len, kept.values())), decoding_only=not batch.chunks)
        routed = outputs.routes.size
        return load, Routes(outputs.routes, _senders(chunks, kernel)) if routed else None

    def has_ended(self, request: Request) -> bool:
        return self.tokens[request.id][-1] in self._end_tokens

    def move_cache(self, source: Request, target: Request) -> None:
        (sender, sent), (receiver, received) = self._pool_of(source), self._pool_of(target)
        move_cache(sender, sent.tables[source], receiver, received.table(target, target.prompt))

    def release(self, request: Request) -> None:
        self._pool_of(request)[1].release(request)
        if self._drafts:
            self._drafts.drafter.release(request)

    def _trees(self, requests: list[Request]) -> dict[Request, Tree]:
        paths = {}
        if self._drafts:
            wishes = [Wish(r, self.tokens[r.id], d) for r in requests if (d := self._depth(r))]
            guesses = self._drafts.drafter.draft(wishes) if wishes else []
            paths = {wish.request: own for wish, own in zip(wishes, guesses, strict=True)}
        return {r: Tree(self.tokens[r.id][-1], paths.get(r, ())) for r in requests}

    def _depth(self, request: Request) -> int:
        """Nothing is guessed beyond a request's last token."""
        return min(self._drafts.depth, self._left(request) - 1) if self._drafts else 0

    def _left(self, request: Request) -> int:
        return request.prompt + request.output - len(self.tokens[request.id])

    def _foresee(self, decoding: list[Request], chunks: list[Chunk], pages: Pages) -> None:
        """A request that has had two steps to itself will probably have the next one too."""
        last, self._alone = self._alone, decoding[0] if len(decoding) == 1 else None
        if last and last is self._alone and self._left(last) > 1 and not self._drafts:
            (chunk,) = chunks
            chunk.pages, chunk.goes_on = pages.table(last, len(self.tokens[last.id]) + 1), True

    def _take_tokens(
        self, chunks: dict[Request, Chunk], trees: dict[Request, Tree], outputs: Outputs
    ) -> dict[Request, list[int]]:
        """Append what was chosen. Returns the rows of each chunk that belong to its sequence."""
        kept = {}
        firsts = accumulate((chunk.outputs for chunk in chunks.values()), initial=0)
        rows = accumulate((len(chunk.tokens) for chunk in chunks.values()), initial=0)
        for (request, chunk), first, row in zip(chunks.items(), firsts, rows, strict=False):
            choose = partial(self._sampler.choose, request.id, outputs, first)
            if request in trees:
                passed = trees[request].walk(choose, self._end_tokens)
                kept[request], new = [node for node, _ in passed], [token for _, token in passed]
                if drafts := self._drafts:
                    drafts.trees += 1
                    drafts.accepted += len(new) - 1
                    stopped = new[-1] in self._end_tokens
                    drafts.rejections += len(new) <= self._depth(request) and not stopped
            else:
                kept[request], new = (
                    list(range(len(chunk.tokens))),
                    [choose(0)] if chunk.outputs else [],
                )
            self.tokens[request.id] += new
            if self._observe_routes:
                self._observe_routes(request.id, chunk.start, outputs.routes[row:][kept[request]])
        return kept

    def _pack(self, kernel: Kernel, pages: Pages, paths: dict[Request, list[int]]) -> None:
        """Move each accepted node's KV row to its position. Its key was rotated for that."""
        moves = []
        for request, nodes in paths.items():
            root = len(self.tokens[request.id]) - len(nodes) - 1
            moves += [
                (pages.slot(request, root + node), pages.slot(request, root + depth))
                for depth, node in enumerate(nodes)
                if node != depth
            ]
        if moves:
            kernel.move_rows(moves)

    def _count(self, tokens: int, *, decoding_only: bool) -> None:
        self._computed += tokens
        self._progress(self._computed)
        started, self._last_step_end = self._last_step_end, perf_counter()
        if decoding_only:
            self._decoded += tokens
            self._decode_seconds += self._last_step_end - started

    def _pool_of(self, request: Request) -> tuple[Kernel, Pages]:
        return self._pools[id(request.group.replica.priced.program)]


def _senders(chunks: list[Chunk], kernel: Kernel) -> NDArray[np.intp]:
    """The ranks of an attention group take turns to dispatch its tokens."""
    tp, turns = kernel.subgraph.tp, [count() for _ in range(kernel.subgraph.groups)]
    return np.array([c.group * tp + next(turns[c.group]) % tp for c in chunks for _ in c.tokens])
