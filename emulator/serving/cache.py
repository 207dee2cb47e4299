"""The paged KV cache of one attention group, as counts of blocks."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

from emulator.serving.prefixes import Edge
from emulator.serving.request import Request
from parallelism.footprint import CacheBytes


@dataclass(frozen=True)
class CacheShape:
    blocks: int
    block_size: int
    bytes: CacheBytes
    prefix_caching: bool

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

    def __init__(self, shape: CacheShape, decoding_blocks: Callable[[], int]) -> None:
        self.shape = shape
        self.capacity = shape.blocks
        self.block_size = shape.block_size
        self.held = 0
        """Blocks in use, but for those that hold the tokens of decoding requests."""
        self.promised = 0
        """A bound on what the admitted requests will ever hold. Below capacity, all fit."""
        self._decoding_blocks = decoding_blocks
        self._has_state = shape.bytes.fixed(1) > 0
        self._users: dict[Edge, int] = {}
        self._filled: dict[Edge, int] = {}
        """How many of an edge's blocks hold its keys and values."""
        self._queue: OrderedDict[object, int] = OrderedDict()
        """Runs of free blocks: an edge's, or nobody's."""
        self._queued = 0
        self._tail = shape.blocks
        """Nobody's blocks, behind the queue."""

    def used(self) -> int:
        return self.held + self._decoding_blocks()

    def admit(self, request: Request, length: int) -> bool:
        """Take blocks for that many tokens if there is room, and find how many are cached."""
        size, longest = self.block_size, request.prompt + request.output - 1
        state = self.shape.state_blocks(longest) if self._has_state else 0
        blocks, promise = state - (-length // size), state - (-longest // size)
        request.computed, request.fixed_blocks = 0, state
        if request.path or self.promised + promise > self.capacity:
            used = self.used()
            blocks -= sum(edge.blocks for edge in request.path if edge in self._users)
            if used + blocks > self.capacity:
                return False
            if request.path:
                self._evict(used)
                # The last token is always computed: its logits are needed.
                request.computed = min(self._join(request), (length - 1) // size) * size
        self.held += blocks
        self.promised += promise
        request.promised_blocks = promise
        return True

    def publish(self, request: Request) -> None:
        """Let others hit what has been scheduled, even within the same step."""
        done = request.computed // self.block_size
        for edge in request.path:
            self._filled[edge] = max(self._filled[edge], min(done - edge.start, edge.blocks))

    def keep_for_resuming(self, request: Request) -> None:
        """Name a preempted request's own full blocks, so that it can hit them if they last."""
        start = sum(edge.blocks for edge in request.path)
        blocks = request.computed // self.block_size - start
        if self.shape.prefix_caching and blocks > 0:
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
        for edge in reversed(request.path):
            self._users[edge] -= 1
            if not self._users[edge]:
                del self._users[edge]
                self.held -= edge.blocks
                self._tail += edge.blocks - self._filled[edge]
                if self._tail:
                    self._queue[object()] = self._tail
                self._queue[edge] = self._filled[edge]
                self._queued += self._tail + self._filled[edge]
                self._tail = 0

    def _join(self, request: Request) -> int:
        """Become a user of each edge on the path. Returns the blocks that are hits."""
        hits = 0
        for edge in request.path:
            self._users[edge] = self._users.get(edge, 0) + 1
            self._queued -= self._queue.pop(edge, 0)
            filled = self._filled.setdefault(edge, 0)
            hits += filled if hits == edge.start else 0
            request.fixed_blocks -= edge.blocks
        return hits

    def _evict(self, used: int) -> None:
        """Move the queue's head past all that has been allocated. An edge loses its end first."""
        taken = self._queued + self._tail - (self.capacity - used)
        while taken and self._queue:
            owner, blocks = next(iter(self._queue.items()))
            lost = min(taken, blocks)
            taken -= lost
            self._queued -= lost
            self._queue[owner] -= lost
            if isinstance(owner, Edge):
                self._filled[owner] -= lost
            if lost == blocks:
                del self._queue[owner]
        self._tail -= taken
