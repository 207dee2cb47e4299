"""What a provider has compiled, and how often that served again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Key = TypeVar("Key")
Entry = TypeVar("Entry")


@dataclass(frozen=True)
class CacheStats:
    entries: int
    hits: int
    misses: int

    @property
    def hit_rate(self) -> float | None:
        return self.hits / (self.hits + self.misses) if self.hits or self.misses else None


class KernelCache:
    """Tables of what has been compiled: one of array graphs, and one of each model's passes."""

    def __init__(self) -> None:
        self.enabled = True
        self._tables: list[dict[Any, Any]] = []
        self._hits = self._misses = 0

    def table(self) -> dict[Any, Any]:
        self._tables.append({})
        return self._tables[-1]

    def fetch(self, table: dict[Key, Entry], key: Key, make: Callable[[], Entry]) -> Entry:
        if self.enabled and (found := table.get(key)) is not None:
            self._hits += 1
            return found
        self._misses += 1
        made = make()
        if self.enabled:
            table[key] = made
        return made

    def clear(self) -> None:
        for table in self._tables:
            table.clear()

    def stats(self) -> CacheStats:
        return CacheStats(sum(map(len, self._tables)), self._hits, self._misses)
