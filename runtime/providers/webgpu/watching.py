"""Reading each node's outputs back, and laying them out by rank as the NumPy provider does."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from runtime.graph.collectives import Combine, Dispatch
from runtime.graph.ops import Sample
from runtime.graph.tensors import Value
from runtime.graph.work import Measure
from runtime.providers.base import Chunk, Floats, Node, Ranked, Subgraph, Watch
from runtime.providers.reference.exchange import Exchange
from runtime.providers.webgpu.layout import Scratch
from runtime.providers.webgpu.recorder import RESULTS, Recorder
from runtime.store.allocation import Allocation
from runtime.store.store import Store


class Watcher:
    """A step may take several passes. What the earlier ones give is kept until the last."""

    def __init__(
        self,
        watch: Watch,
        subgraph: Subgraph,
        chunks: Sequence[Chunk],
        store: Store,
        scratch: dict[Scratch, Allocation],
    ) -> None:
        self._watch, self._subgraph, self._store, self._scratch = watch, subgraph, store, scratch
        groups = [chunk.group for chunk in chunks]
        self._row_groups = np.repeat(groups, [len(chunk.tokens) for chunk in chunks])
        self._output_groups = np.repeat(groups, [chunk.outputs for chunk in chunks])
        self._rows_read = 0
        self._read: dict[tuple[int, str], list[Floats]] = defaultdict(list)
        self._values: dict[str, Ranked] = {}
        self._exchange: Exchange | None = None

    def follow(self, recorded: Recorder, rows: int, outputs: int) -> Iterator[None]:
        """Advance it once after each dispatch of a pass."""
        self._rows_read += rows
        done, dispatches = 0, recorded.dispatches
        for node in self._subgraph.nodes:
            while done < len(dispatches) and dispatches[done].node is node:
                if done:
                    yield
                done += 1
            for value in node.op.outputs:
                count = outputs if value.rows is Measure.OUTPUTS else rows
                self._read[id(node), value.name].append(self._fetch(recorded, node, value, count))
            if self._rows_read == len(self._row_groups):
                self._watch(node, self._by_rank(node))

    def _fetch(self, recorded: Recorder, node: Node, value: Value, rows: int) -> Floats:
        """[row, copy, column]"""
        if isinstance(node.op, Sample):
            tokens = self._store.read(self._scratch[RESULTS], 0, 4 * rows).view(np.uint32)
            return tokens.astype(np.float32).reshape(rows, 1, 1)
        tensor = recorded.made[id(node), value.name]
        layout = tensor.layout
        raw = self._store.read(
            self._scratch[tensor.scratch], 0, 4 * rows * tensor.scratch.row_words
        )
        stored = raw.view(np.float32).reshape(rows, layout.copies, layout.stride)
        return stored[:, :, layout.offset : layout.offset + layout.width]

    def _by_rank(self, node: Node) -> list[Ranked]:
        op, tp = node.op, self._subgraph.tp
        ranks = range(self._subgraph.groups * tp)
        if isinstance(op, Dispatch):
            self._exchange = Exchange(op, self._values[op.inputs[1].name], tp)
        for value in op.outputs:
            stored = np.concatenate(self._read.pop((id(node), value.name)))
            owners = self._output_groups if value.rows is Measure.OUTPUTS else self._row_groups
            rows = [np.flatnonzero(owners == rank // tp) for rank in ranks]
            if isinstance(op, Combine):
                self._exchange = None
            elif self._exchange:
                rows = self._exchange.dispatch(rows)
            ranked = [
                stored[rows[rank], rank % stored.shape[1], : value.axis.size(rank)]
                for rank in ranks
            ]
            self._values[value.name] = ranked
        return [self._values[value.name] for value in op.outputs]
