"""Real KV pages. The scheduler only counts blocks; here they get numbers, when first used."""

from dataclasses import dataclass, field
from itertools import count

from emulator.serving.group import Group
from emulator.serving.prefixes import Edge
from emulator.serving.request import Request
from topologies.units import ceil_div


@dataclass
class Pages:
    size: int
    shares_prefixes: bool = False
    tables: dict[Request, list[int]] = field(default_factory=dict)
    _own: dict[Request, list[int]] = field(default_factory=dict)
    _shared: dict[tuple[Group, Edge], list[int]] = field(default_factory=dict)
    _free: list[int] = field(default_factory=list)
    _fresh: "count[int]" = field(default_factory=count)

    def table(self, request: Request, tokens: int) -> list[int]:
        """A request's pages, enough for that many tokens. It keeps them while preempted."""
        if request not in self.tables:
            self.tables[request], self._own[request] = [], []
            for edge in request.path if self.shares_prefixes else ():
                if (request.group, edge) not in self._shared:
                    self._shared[request.group, edge] = self._take(edge.blocks)
                self.tables[request] += self._shared[request.group, edge]
        table = self.tables[request]
        if (missing := ceil_div(tokens, self.size) - len(table)) > 0:
            self._own[request] += (taken := self._take(missing))
            table += taken
        return table

    def slot(self, request: Request, row: int) -> int:
        page, offset = divmod(row, self.size)
        return self.tables[request][page] * self.size + offset

    def release(self, request: Request) -> None:
        del self.tables[request]
        self._free += self._own.pop(request)

    def _take(self, pages: int) -> list[int]:
        return [self._free.pop() if self._free else next(self._fresh) for _ in range(pages)]
