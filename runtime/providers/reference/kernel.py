"""Runs a subgraph op by op and rank by rank, each rank on arrays of its own."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from runtime.graph import collectives, ops
from runtime.graph.attention import Attention, Rope
from runtime.graph.experts import Experts, Route
from runtime.graph.tensors import Weight
from runtime.providers.base import Chunk, Floats, Kernel, Node, Outputs, Ranked, Subgraph, Watch
from runtime.providers.reference import compute
from runtime.providers.reference.array_ops import MatMul
from runtime.providers.reference.exchange import Exchange, all_gather, all_reduce
from runtime.providers.reference.weights import HostWeight
from runtime.store.allocation import Allocation, Tier
from runtime.store.cycle import Cycle
from runtime.store.store import Store
from runtime.weights.source import WeightSource


class NumpyKernel(Kernel):
    def __init__(
        self, subgraph: Subgraph, store: Store, source: WeightSource, matmul: MatMul
    ) -> None:
        super().__init__(subgraph, store)
        self._matmul = matmul
        self.handed: Counter[str] = Counter()
        """For each kind of collective, the elements handed to it times their emulated size."""
        self._weights: dict[tuple[Weight, int], HostWeight] = {}
        self._caches: dict[int, Allocation] = {}
        self._entries = {
            layer: (subgraph.tp, op.kv_heads.most, op.entry_size)
            for layer, op in subgraph.caches().items()
        }
        self._pages = 0
        steps = []
        for node in subgraph.nodes:
            for weight in node.op.weights:
                if (weight, node.layer) not in self._weights:
                    held = HostWeight(self.allocator, source, weight, node)
                    self._weights[weight, node.layer] = held
            operands = [self._weights[weight, node.layer].allocation for weight in node.op.weights]
            if isinstance(node.op, Attention):
                self._caches[node.layer] = self.allocator.add(Allocation(0, node.stage))
                operands.append(self._caches[node.layer])
            steps.append(operands)
        self.cycle = Cycle(store, steps)

    def _execute(self, chunks: Sequence[Chunk], logits: bool, watch: Watch | None) -> Outputs:
        tp, nodes = self.subgraph.tp, self.subgraph.nodes
        groups = [[c for c in chunks if c.group == g] for g in range(self.subgraph.groups)]
        values: dict[str, Ranked] = {}
        routes = []

        def work(steps: range) -> None:
            for node in nodes[steps.start : steps.stop]:
                inputs = [values[value.name] for value in node.op.inputs]
                if isinstance(node.op, collectives.Collective):
                    outputs = self._communicate(node.op, inputs)
                else:
                    by_rank = [
                        self._compute(node, rank, groups[rank // tp], [x[rank] for x in inputs])
                        for rank in range(len(groups) * tp)
                    ]
                    outputs = [list(ranks) for ranks in zip(*by_rank, strict=True)]
                values.update(zip((value.name for value in node.op.outputs), outputs, strict=True))
                if isinstance(node.op, Route):
                    routes.append([ranked[:, : node.op.top_k] for ranked in outputs[0]])
                if watch:
                    watch(node, [[np.asarray(x, np.float32) for x in ranked] for ranked in outputs])

        self._reserve(max(max(chunk.pages) for chunk in chunks))
        self.cycle.turn(work)

        started = perf_counter()
        wanted, new = [c.outputs for c in chunks], [len(c.tokens) for c in chunks]
        sample = nodes[-1].op
        chosen = [self._collect(layer, chunks, new) for layer in routes]
        result = Outputs(
            self._collect(values[sample.outputs[0].name], chunks, wanted)[:, 0].astype(np.intp),
            np.stack(chosen, 1).astype(np.intp) if chosen else np.empty((sum(new), 0, 0), np.intp),
            self._collect(values[sample.inputs[0].name], chunks, wanted) if logits else None,
        )
        self.copy_seconds += perf_counter() - started
        return result

    def move_rows(self, moves: Sequence[tuple[int, int]]) -> None:
        if moves:
            sources, targets = np.array(moves).T
            last_page = max(map(max, moves)) // self.subgraph.page_size
            for layer in self._caches:
                cache = self._fetch_cache(layer, [last_page])
                cache[targets] = cache[sources]

    def read_cache(self, layer: int, pages: Sequence[int]) -> Floats:
        return self._fetch_cache(layer, pages)[self._slots(pages)]

    def write_cache(self, layer: int, pages: Sequence[int], entries: Floats) -> None:
        self._fetch_cache(layer, pages)[self._slots(pages)] = entries

    def _collect(self, ranked: Ranked, chunks: Sequence[Chunk], counts: list[int]) -> Floats:
        """The rows on each group's first rank, back in the chunks' order."""
        owners = np.repeat([chunk.group for chunk in chunks], counts)
        by_group = np.concatenate(ranked[:: self.subgraph.tp])
        return by_group[np.argsort(np.argsort(owners, kind="stable"))]

    def _compute(self, node: Node, rank: int, chunks: list[Chunk], x: Ranked) -> Ranked:
        op = node.op
        w = [self._weights[key, node.layer].shard(rank) for key in op.weights]
        match op:
            case ops.Embed():
                tokens = np.array([token for chunk in chunks for token in chunk.tokens], np.intp)
                rows = compute.embed(w[0], op.table.axes[0].span(rank), tokens)
                return [rows * np.float32(op.scale)]
            case ops.HeadLinear():
                return [compute.head_linear(op, x[0], w[0])]
            case ops.Linear():
                products = [self._matmul(x[0], matrix.T) for matrix in w[: len(op.matrices)]]
                if op.biases and op.inputs[0].axis.span(rank).start == 0:
                    products = [y + b for y, b in zip(products, w[len(products) :], strict=True)]
                return [y * np.float32(op.scale) for y in products]
            case ops.Norm():
                return [compute.norm(x[0], w[0], op.eps, *x[1:])]
            case ops.MeanSquare():
                return [np.mean(x[0] ** 2, axis=1, keepdims=True) / op.inputs[0].axis.shards]
            case ops.Add():
                return [x[0] + np.float32(op.scale) * x[1]]
            case ops.Activation():
                return [compute.gated(x[0], x[1], op.gating)]
            case Rope():
                at = [position for chunk in chunks for position in compute.positions(chunk)]
                sizes = (value.axis.unit for value in op.inputs)
                return [compute.rope(*pair, op.rotation, at) for pair in zip(x, sizes, strict=True)]
            case Attention():
                return [self._attend(op, node.layer, rank, chunks, x, w[0] if w else None)]
            case Route():
                return [compute.route(op, x[0], w[0] if w else None)]
            case Experts():
                return [compute.experts(op, rank, x[0], x[1], *w)]
            case ops.Select():
                wanted = [i < c.outputs for c in chunks for i in reversed(range(len(c.tokens)))]
                return [x[0][np.array(wanted, bool)]]
            case ops.Sample():
                return [x[0].argmax(axis=1, keepdims=True)]
        raise NotImplementedError(op)

    def _attend(
        self,
        op: Attention,
        layer: int,
        rank: int,
        chunks: list[Chunk],
        inputs: Ranked,
        sinks: Floats | None,
    ) -> Floats:
        pieces = [compute.by_head(x, v.axis.unit) for x, v in zip(inputs, op.inputs, strict=True)]
        queries = np.concatenate(pieces[: op.parts], axis=2)
        entries = np.concatenate(pieces[op.parts :], axis=2)
        result = np.empty((len(queries), op.outputs[0].axis.width), np.float32)
        first = 0
        for chunk in chunks:
            rows = slice(first, first := first + len(chunk.tokens))
            slots = self._slots(chunk.pages)[: chunk.start + len(chunk.tokens)]
            cache = self._cache(layer)[:, rank % self.subgraph.tp]
            cache[slots[chunk.start :]] = entries[rows]
            result[rows] = compute.attend(op, chunk, queries[rows], cache[slots], sinks)
        return result

    def _slots(self, pages: Sequence[int]) -> NDArray[np.intp]:
        size = self.subgraph.page_size
        return np.ravel(np.array(pages, np.intp)[:, None] * size + np.arange(size))

    def _reserve(self, last_page: int) -> None:
        """Grow the caches to hold that page. A page belongs to one group at a time."""
        if last_page >= self._pages:
            self._pages = max(last_page + 1, 2 * self._pages)
            for layer, cache in self._caches.items():
                slots = self._pages * self.subgraph.page_size
                self.allocator.store.resize(cache, 4 * slots * prod(self._entries[layer]))

    def _fetch_cache(self, layer: int, pages: Sequence[int]) -> Floats:
        self._reserve(max(pages))
        self.allocator.store.promote(self._caches[layer], Tier.RAM)
        return self._cache(layer)

    def _cache(self, layer: int) -> Floats:
        stored = self._caches[layer].host
        assert stored is not None
        return stored.view(np.float32).reshape(-1, *self._entries[layer])

    def _communicate(self, op: collectives.Collective, inputs: list[Ranked]) -> list[Ranked]:
        started = perf_counter()
        outputs = handed = inputs
        match op:
            case collectives.AllReduce():
                outputs = [all_reduce(inputs[0], self.subgraph.tp)]
            case collectives.AllGather():
                outputs = [all_gather(inputs[0], self.subgraph.tp)]
            case collectives.Dispatch():
                self._exchange = Exchange(op, inputs[1], self.subgraph.tp)
                outputs = handed = [self._exchange.dispatch(ranked) for ranked in inputs]
            case collectives.Combine():
                outputs = [self._exchange.combine(inputs[0])]
            case collectives.Receive():
                return inputs
        for value, ranked in zip(op.inputs, handed, strict=True):
            self.handed[op.kind] += round(sum(x.size for x in ranked) * value.dtype.bytes)
        self.collective_seconds += perf_counter() - started
        return outputs
