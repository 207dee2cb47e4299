"""Sources of guesses. No guess can change the output, only how soon it comes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from emulator.serving.request import Request
from emulator.speculation.tree import Tree
from emulator.values.pages import Pages
from runtime.providers.base import Chunk, Kernel

LONGEST_MATCH = 4

Paths = list[list[int]]


class Wish(NamedTuple):
    request: Request
    tokens: list[int]
    """Its prompt and its output so far."""
    depth: int


class Drafter(Protocol):
    def draft(self, wishes: Sequence[Wish]) -> list[Paths]:
        """For each, paths of up to `depth` tokens that may come next."""

    def release(self, request: Request) -> None: ...


class NgramDrafter:
    """What followed the last few tokens before: longer matches first, then later ones."""

    def __init__(self, paths: int) -> None:
        self._paths = paths

    def draft(self, wishes: Sequence[Wish]) -> list[Paths]:
        return [self._look_up(wish.tokens, wish.depth) for wish in wishes]

    def release(self, request: Request) -> None:
        pass

    def _look_up(self, tokens: list[int], depth: int) -> Paths:
        history = np.array(tokens)
        ends = np.flatnonzero(history[:-1] == history[-1])
        lengths = np.ones_like(ends)
        for back in range(1, min(LONGEST_MATCH, len(tokens))):
            lengths += (lengths == back) & (ends >= back) & (history[ends - back] == history[~back])
        paths: Paths = []
        for end in ends[np.lexsort((-ends, -lengths))][: 8 * self._paths]:
            # A match near the end runs into the guess itself, and so repeats.
            path = np.resize(history[end + 1 : end + 1 + depth], depth).tolist()
            if path not in paths:
                paths.append(path)
        return paths[: self._paths]


class ModelDrafter:
    """A smaller model's likeliest next tokens, each continued greedily."""

    def __init__(self, kernel: Kernel, paths: int, vocabulary: int) -> None:
        """`vocabulary` counts the tokens that both models have."""
        self._kernel, self._paths, self._vocabulary = kernel, paths, vocabulary
        self._pages = Pages(kernel.subgraph.page_size)
        self._cached: dict[Request, int] = {}

    def draft(self, wishes: Sequence[Wish]) -> list[Paths]:
        outputs = self._kernel.execute(list(map(self._catch_up, wishes)), logits=self._paths > 1)
        firsts = outputs.tokens[:, None]
        if outputs.logits is not None:
            count = min(self._paths, outputs.logits.shape[1])
            firsts = np.argpartition(-outputs.logits, count - 1)[:, :count]
        drafts = [[[self._known(token)] for token in row] for row in firsts.tolist()]

        for depth in range(1, max(wish.depth for wish in wishes)):
            growing = [
                (w, paths) for w, paths in zip(wishes, drafts, strict=True) if w.depth > depth
            ]
            chunks, rows = zip(*(self._extension(*each) for each in growing), strict=True)
            chosen, first = self._kernel.execute(chunks).tokens.tolist(), 0
            for (_, paths), chunk, leaves in zip(growing, chunks, rows, strict=True):
                for path, leaf in zip(paths, leaves, strict=True):
                    path.append(self._known(chosen[first + leaf]))
                first += chunk.outputs
        return drafts

    def release(self, request: Request) -> None:
        if self._cached.pop(request, None):
            self._pages.release(request)

    def _catch_up(self, wish: Wish) -> Chunk:
        start, stop = self._cached.get(wish.request, 0), len(wish.tokens)
        self._cached[wish.request] = stop
        pages = self._pages.table(wish.request, stop + self._paths * wish.depth)
        return Chunk(list(map(self._known, wish.tokens[start:])), start, pages)

    def _extension(self, wish: Wish, paths: Paths) -> tuple[Chunk, list[int]]:
        """A chunk that gives each path's next token, and in which of its outputs."""
        pages, root = self._pages.tables[wish.request], len(wish.tokens) - 1
        if len(paths) == 1:
            return Chunk(paths[0][-1:], root + len(paths[0]), pages), [0]
        # Only tokens of one chunk can be hidden from each other, so the whole tree goes in again.
        tree = Tree(self._known(wish.tokens[-1]), paths)
        return tree.chunk(root, pages), tree.ends

    def _known(self, token: int) -> int:
        return token if token < self._vocabulary else 0
