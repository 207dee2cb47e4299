"""Guessed paths merged into a tree, which one pass of the model verifies."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from runtime.providers.base import Chunk
from topologies.units import ceil_div


class Tree:
    """Node 0 is the root: the last token made, which has no KV row yet. Parents come first."""

    def __init__(self, root: int, paths: Iterable[Sequence[int]] = ()) -> None:
        self.tokens, self.depths = [root], [0]
        self.ends: list[int] = []
        """The last node of each path."""
        self._ancestry = [1]
        self._children: dict[tuple[int, int], int] = {}
        for path in paths:
            node = 0
            for token in path:
                node = self._children.get((node, token)) or self._grow(node, token)
            self.ends.append(node)

    def mask(self) -> NDArray[np.uint32]:
        """Bit `j % 32` of word `j // 32` of row `i` is set if `j` is `i` or an ancestor of it."""
        size = 4 * ceil_div(len(self.tokens), 32)
        rows = b"".join(bits.to_bytes(size, "little") for bits in self._ancestry)
        return np.frombuffer(rows, "<u4").reshape(len(self.tokens), -1)

    def chunk(self, cached: int, pages: Sequence[int], group: int = 0) -> Chunk:
        """After that many cached tokens. A single path is an ordinary causal chunk."""
        chunk = Chunk(self.tokens, cached, pages, group, outputs=len(self.tokens))
        if self.depths[-1] < len(self.tokens) - 1:
            chunk.positions, chunk.mask = [cached + depth for depth in self.depths], self.mask()
        return chunk

    def walk(self, choose: Callable[[int], int], ends: frozenset[int]) -> list[tuple[int, int]]:
        """The nodes passed, each with the token that the model chose there.

        A draft is accepted only if it is the very token chosen. So the output is that of plain
        decoding, whatever the drafter, as long as each choice takes the next random number.
        """
        node: int | None = 0
        passed = []
        while node is not None:
            passed.append((node, token := choose(node)))
            node = None if token in ends else self._children.get((node, token))
        return passed

    def _grow(self, parent: int, token: int) -> int:
        node = self._children[parent, token] = len(self.tokens)
        self.tokens.append(token)
        self.depths.append(self.depths[parent] + 1)
        self._ancestry.append(self._ancestry[parent] | 1 << node)
        return node
