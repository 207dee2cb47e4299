"""The paged KV cache on the device. It grows as pages come into use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from runtime.graph.attention import Attention
from runtime.providers.accounting import Allocator
from runtime.providers.base import Floats, Subgraph
from runtime.providers.webgpu.device import Target
from runtime.store.allocation import Allocation, Tier, as_bytes
from topologies.errors import SuperchipError
from topologies.units import ceil_div, round_up

FIRST_TOKENS = 1024


@dataclass(frozen=True)
class EntryLayout:
    """A layer's buffer is [slot, copy, KV head, entry]; key and value are padded to whole vec4s."""

    copies: int
    heads: int
    key_words: int
    value_offset: int
    value_words: int

    @classmethod
    def of(cls, op: Attention) -> "EntryLayout":
        key_words = round_up(op.key_size, 4)
        value_offset = key_words if op.entry_size > op.key_size else 0
        kv_heads = op.kv_heads
        return cls(
            kv_heads.shards, kv_heads.most, key_words, value_offset, round_up(op.value_size, 4)
        )

    @property
    def words(self) -> int:
        return max(self.key_words, self.value_offset + self.value_words)

    @property
    def slot_words(self) -> int:
        return self.copies * self.heads * self.words


class DeviceCache:
    """Each layer's pages lie in windows of `window_pages`, each small enough to bind and move."""

    def __init__(self, allocator: Allocator, subgraph: Subgraph, target: Target, window_bytes: int):
        self._store = allocator.store
        self._allocator = allocator
        self._subgraph = subgraph
        self._ops = subgraph.caches()
        self._stages = {node.layer: node.stage for node in subgraph.nodes}
        self.pages = 0
        page_bytes = max(map(self._page_bytes, self._ops))
        self.window_pages = max(window_bytes // page_bytes, 1)
        self.window_bytes = self.window_pages * page_bytes
        if page_bytes > target.binding_bytes:
            raise SuperchipError("A KV page exceeds the adapter's bindings. Lower --block-size.")
        self.windows: dict[int, list[Allocation]] = {layer: [] for layer in self._ops}

    def reserve(self, pages: int) -> bool:
        """Make room for that many pages. Returns whether any buffer changed."""
        if pages <= self.pages:
            return False
        growth = min(self.pages, self.window_pages)
        first = ceil_div(FIRST_TOKENS, self._subgraph.page_size)
        self.pages = max(pages, self.pages + growth, min(first, self.window_pages))
        for layer, windows in self.windows.items():
            for index, start in enumerate(range(0, self.pages, self.window_pages)):
                size = min(self.pages - start, self.window_pages) * self._page_bytes(layer)
                if index == len(windows):
                    windows.append(self._allocator.add(Allocation(size, self._stages[layer])))
                elif windows[index].size < size:
                    self._store.resize(windows[index], size)
        return True

    def read(self, layer: int, pages: Sequence[int]) -> Floats:
        layout, read = EntryLayout.of(self._ops[layer]), self._store.read
        raw = [read(*place, self._page_bytes(layer)) for place in self._find(layer, pages)]
        stored = (
            np.concatenate(raw)
            .view(np.float32)
            .reshape(-1, layout.copies, layout.heads, layout.words)
        )
        entries: Floats = stored[:, np.arange(self._subgraph.tp) % layout.copies]
        return entries[..., self._columns(layer)]

    def write(self, layer: int, pages: Sequence[int], entries: Floats) -> None:
        layout = EntryLayout.of(self._ops[layer])
        stored = np.zeros((len(entries), layout.copies, layout.heads, layout.words), np.float32)
        stored[..., self._columns(layer)] = entries[:, : layout.copies]
        for place, page in zip(self._find(layer, pages), np.split(stored, len(pages)), strict=True):
            self._store.write(*place, as_bytes(page))

    def _page_bytes(self, layer: int) -> int:
        return EntryLayout.of(self._ops[layer]).slot_words * 4 * self._subgraph.page_size

    def _columns(self, layer: int) -> list[int]:
        """Where an entry's elements lie among the padded words."""
        op = self._ops[layer]
        start = EntryLayout.of(op).value_offset
        return [*range(op.key_size), *range(start, start + op.entry_size - op.key_size)]

    def _find(self, layer: int, pages: Sequence[int]) -> Iterator[tuple[Allocation, int]]:
        for page in pages:
            window, index = divmod(page, self.window_pages)
            # Otherwise a window on disk would be read whole for each of its pages.
            self._store.promote(self.windows[layer][window], Tier.VRAM)
            yield self.windows[layer][window], index * self._page_bytes(layer)
