"""Moving slots within the KV cache, on the device."""

from collections.abc import Sequence

import numpy as np

from runtime.providers.accounting import Allocator
from runtime.providers.base import Subgraph
from runtime.providers.webgpu.cache import DeviceCache, EntryLayout
from runtime.providers.webgpu.device import Device
from runtime.providers.webgpu.native import Command
from runtime.providers.webgpu.shaders import Shader
from runtime.store.allocation import Allocation, Tier
from topologies.errors import SuperchipError
from topologies.units import ceil_div

THREADS = 64
FIRST_MOVES = 8


class RowMover:
    """Each layer's sources are gathered from its windows, and then scattered to the targets."""

    def __init__(
        self, device: Device, allocator: Allocator, subgraph: Subgraph, cache: DeviceCache
    ) -> None:
        self._device, self._store, self._cache = device, allocator.store, cache
        self._slots = cache.window_pages * subgraph.page_size
        self._columns = {
            layer: EntryLayout.of(op).slot_words // 4 for layer, op in subgraph.caches().items()
        }
        self._moves, self._held = (allocator.add(Allocation(0, scratch=True)) for _ in range(2))
        self._room = 0
        self._commands: dict[tuple[int, int, bool], Command] = {}
        self._epoch = self._store.epoch

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """In one submission, unless a window has to be brought back to the device."""
        store, own = self._store, (self._moves, self._held)
        self._make_room(len(moves))
        sources, targets = ({s // self._slots for s in side} for side in zip(*moves, strict=True))
        steps = [(window, True) for window in sources] + [(window, False) for window in targets]
        commands: list[Command] = []
        with store.locked(own):
            for allocation in own:
                store.promote(allocation, Tier.VRAM)
            table = np.array([(len(moves), 0), *moves], np.uint32)
            self._device.queue.write_buffer(self._moves.storage, 0, table)
            for layer, windows in self._cache.windows.items():
                for window, gather in steps:
                    if windows[window].storage is None:
                        self._device.submit(commands)
                        commands = []
                        store.promote(windows[window], Tier.VRAM)
                    commands.append(self._command(layer, window, gather))
            self._device.submit(commands)

    def _make_room(self, count: int) -> None:
        if count > self._room:
            room = max(count, FIRST_MOVES)
            size = 16 * room * max(self._columns.values())
            if size > self._device.target.binding_bytes:
                raise SuperchipError(f"{count:,} KV cache rows are too many to move at once.")
            self._store.resize(self._moves, 8 * (room + 1))
            self._store.resize(self._held, size)
            self._room = room

    def _command(self, layer: int, window: int, gather: bool) -> Command:
        if self._epoch != self._store.epoch:
            self._commands, self._epoch = {}, self._store.epoch
        if (key := (layer, window, gather)) not in self._commands:
            columns = self._columns[layer]
            ends = [("cache", self._cache.windows[layer][window]), ("held", self._held)]
            (read, source), (written, target) = ends if gather else ends[::-1]
            constants = {"columns": columns, "slots": self._slots, "window": window}
            constants |= {"gather": gather, "threads": THREADS}
            shader = Shader(
                "move_rows", ("moves", read), (written,), frozenset(), tuple(constants.items())
            )
            storages = [self._moves.storage, source.storage, target.storage]
            workgroups = ceil_div(self._room * columns, THREADS)
            self._commands[key] = self._device.command(shader, storages, workgroups)
        return self._commands[key]
