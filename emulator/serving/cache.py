"""The paged KV cache of one attention group, as counts of blocks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil

from emulator.serving.prefixes import Edge
from emulator.serving.request import Request
from emulator.serving.tiers import BlockQueue, Tier, demote
from parallelism.footprint import CacheBytes


@dataclass(frozen=True)
class CacheShape:
    blocks: int
    block_size: int
    bytes: CacheBytes
    prefix_caching: bool
    tiers: tuple[tuple[str, int], ...] = ()
    """Below HBM, each with its capacity in blocks."""

    def state_blocks(self, length: int) -> int:
        """What windows and recurrent state take from the same pool, for a request this long."""
        fixed = self.bytes.fixed(length)
        return ceil(fixed / (self.bytes.per_token * self.block_size)) if fixed else 0

    def blocks_for(self, length: int) -> int:
        return -(-length // self.block_size) + self.state_blocks(length)


class KvCache:
    """Freed blocks join the tail of a queue and new ones come from its head, as in vLLM.

    So a freed prefix stays until the head reaches it. Nothing depends on when that was, only on how
    far the head has come, and the queue is brought up to date only when a prefix is looked up.
    """

    def __init__(
        self, shape: CacheShape, decoding_blocks: Callable[[], int], *, overcommits: bool
    ) -> None:
        self.shape = shape
        self.capacity = shape.blocks
        self.block_size = shape.block_size
        self.held = 0
        """Blocks in use, but for those that hold the tokens of decoding requests."""
        self.promised = 0
        """A bound on what the admitted requests will ever hold. Below capacity, all fit."""
        self._decoding_blocks, self._overcommits = decoding_blocks, overcommits
        self._has_state = shape.bytes.fixed(1) > 0
        self._users: dict[Edge, int] = {}
        self._filled: dict[Edge, int] = {}
        """How many of an edge's blocks hold its keys and values."""
        self.tiers = [Tier(*tier) for tier in shape.tiers]
        self._queue = BlockQueue()
        self._blank = shape.blocks
        """Blocks at the head that have never been used."""
        self._tail = shape.blocks
        """Nobody's blocks, behind the queue."""

    def used(self) -> int:
        return self.held + self._decoding_blocks()

    def admit(self, request: Request, length: int) -> bool:
        """Take blocks for that many tokens if there is room, and find how many are cached."""
        size, longest = self.block_size, request.prompt + request.output - 1
        state = self.shape.state_blocks(longest) if self._has_state else 0
        blocks, promise = state - (-length // size), state - (-longest // size)
        promised = self.promised + promise
        request.computed, request.fixed_blocks = 0, state
        if request.path or promised > self.capacity:
            if promised > self.capacity and not self._overcommits:
                return False
            used = self.used()
            blocks -= sum(edge.blocks for edge in request.path if edge in self._users)
            if used + blocks > self.capacity:
                return False
            if request.path:
                self.evict(used)
                # The last token is always computed: its logits are needed.
                request.computed = min(self._join(request), (length - 1) // size) * size
        self.held += blocks
        self.promised = promised
        request.promised_blocks = promise
        return True

    def publish(self, request: Request) -> None:
        """Let others hit what has been scheduled, even within the same step."""
        done = request.computed // self.block_size
        for edge in request.path:
            self._filled[edge] = max(self._filled[edge], min(done - edge.start, edge.blocks))
            for tier in self.tiers:
                tier.remove(edge)

    def below(self, request: Request) -> Iterator[tuple[Tier, int, int]]:
        """The runs in lower tiers that would lengthen a hit: where, how many blocks, and up to
        which block the request would then be cached."""
        reach = 0
        for edge in request.path:
            if reach < edge.start:
                return
            reach += self._filled[edge]
            for tier in self.tiers:
                if blocks := tier.runs.get(edge, 0):
                    reach += blocks
                    yield tier, blocks, reach

    def keep_for_resuming(self, request: Request) -> None:
        """Name a preempted request's own full blocks, so that it can hit them if they last."""
        start = sum(edge.blocks for edge in request.path)
        blocks = request.computed // self.block_size - start
        if (self.shape.prefix_caching or self.tiers) and blocks > 0:
            edge = Edge(start, blocks)
            request.path += (edge,)
            request.fixed_blocks -= blocks
            self._users[edge], self._filled[edge] = 1, blocks

    def release(self, request: Request, length: int) -> None:
        """Give back a request's blocks, last first. It must not be counted as decoding."""
        own = request.fixed_blocks - (-length // self.block_size)
        self.held -= own
        self._tail += own
        self.promised -= request.promised_blocks
        if request.path:
            self._leave(request)

    def _leave(self, request: Request) -> None:
        """Stop using each edge on the path. Those that nobody else uses join the queue."""
        for edge in reversed(request.path):
            self._users[edge] -= 1
            if not self._users[edge]:
                del self._users[edge]
                self.held -= edge.blocks
                self._tail += edge.blocks - self._filled[edge]
                self._queue.push(object(), self._tail)
                self._queue.push(edge, self._filled[edge])
                self._tail = 0

    def evict(self, used: int) -> None:
        """Move the queue's head past all that has been allocated."""
        taken = self._queue.blocks + self._tail - (self.capacity - used)
        from_tail = max(taken - self._queue.blocks, 0)
        self._tail -= from_tail
        for owner, blocks in (*self._queue.take(taken), (object(), from_tail)):
            if isinstance(owner, Edge):
                self._filled[owner] -= blocks
                demote(self.tiers, owner, blocks)
            elif self.shape.prefix_caching:  # An engine cannot know that these will not be hit.
                blank = min(blocks, self._blank)
                self._blank -= blank
                demote(self.tiers, owner, blocks - blank)

    def _join(self, request: Request) -> int:
        """Become a user of each edge on the path. Returns the blocks that are hits."""
        hits = 0
        for edge in request.path:
            self._users[edge] = self._users.get(edge, 0) + 1
            self._queue.remove(edge)
            filled = self._filled.setdefault(edge, 0)
            hits += filled if hits == edge.start else 0
            request.fixed_blocks -= edge.blocks
        return hits
