"""Where KV blocks go when HBM evicts them: the host's memory, and from there its NVMe."""

from collections import OrderedDict
from collections.abc import Iterator


class BlockQueue:
    """Runs of blocks, oldest first. A run is an edge's, or of blocks that nobody can hit."""

    def __init__(self) -> None:
        self.runs: OrderedDict[object, int] = OrderedDict()
        self.blocks = 0

    def push(self, owner: object, blocks: int) -> None:
        if blocks:
            self.runs[owner] = self.runs.pop(owner, 0) + blocks
            self.blocks += blocks

    def remove(self, owner: object) -> None:
        self.blocks -= self.runs.pop(owner, 0)

    def take(self, blocks: int) -> Iterator[tuple[object, int]]:
        """From the head, as far as there are any. An edge loses its end first."""
        while blocks > 0 and self.runs:
            owner, held = next(iter(self.runs.items()))
            lost = min(blocks, held)
            blocks, self.blocks = blocks - lost, self.blocks - lost
            if lost == held:
                del self.runs[owner]
            else:
                self.runs[owner] -= lost
            yield owner, lost


class Tier(BlockQueue):
    """An edge's blocks lie in order: first those in HBM, then those in each lower tier."""

    def __init__(self, name: str, capacity: int) -> None:
        super().__init__()
        self.name = name
        self.capacity = capacity
        self.peak = 0
        self.written = 0
        """Blocks that have come in since their transfer was last started."""
        self.restored = 0


def demote(tiers: list[Tier], owner: object, blocks: int) -> None:
    """What no longer fits a tier goes to the next, and from the last it is dropped."""
    if tiers:
        tier = tiers[0]
        tier.push(owner, blocks)
        tier.written += blocks
        for older in tier.take(tier.blocks - tier.capacity):
            demote(tiers[1:], *older)
        tier.peak = max(tier.peak, tier.blocks)
