"""The provider contract: say what you can run, compile it, and account for your memory."""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from runtime.graph.arrays.base import ELEMENTS, ArrayOp
from runtime.graph.arrays.graph import ArrayGraph
from runtime.graph.ops import Op
from runtime.providers.accounting import PAGE_BYTES, Allocator, MemoryInfo
from runtime.providers.arrays import ArrayKernel, RelayKernel
from runtime.providers.base import Kernel, Progress, Subgraph, UnsupportedError
from runtime.providers.kernel_cache import CacheStats, KernelCache
from runtime.providers.rates import Rates, measure_rates
from runtime.providers.settings import Settings
from runtime.store.allocation import Tier
from runtime.store.budgets import NO_BUDGETS, Budgets
from runtime.store.store import DeviceMemory, Store
from runtime.weights.source import WeightSource
from topologies.errors import SuperchipError
from topologies.units import format_bytes, round_up

log = logging.getLogger("superchip")


@dataclass(frozen=True)
class Requirements:
    min_memory_bytes: int
    """In the tier where it computes. Each op needs room for its own operands."""
    cpu_features: tuple[str, ...]
    gpu_memory_bytes: int


@dataclass(frozen=True)
class Capability:
    supported_ops: tuple[str, ...]
    data_types: tuple[str, ...]
    memory_types: tuple[Tier, ...]
    performance_profile: str
    resource_requirements: Requirements


@dataclass(frozen=True)
class Statistics:
    kernel_cache: CacheStats
    shaders_compiled: int
    """Since the provider was opened."""
    memory: MemoryInfo
    fallbacks: tuple[str, ...]
    """What went to NumPy, and why."""


class Provider:
    """A subclass says what it supports, and makes kernels of array graphs, of models or of both.
    Whatever it cannot handle goes to NumPy."""

    name: str
    adapter: str
    supported_ops: frozenset[type[Op]]
    data_types: frozenset[str] = ELEMENTS
    """Of arrays, by NumPy's names. A model's dtypes are only emulated."""
    performance_profile = "cpu"
    code_digest = ""
    """Of the kernels' source."""

    def __init__(self, budgets: Budgets = NO_BUDGETS, device: DeviceMemory | None = None) -> None:
        self.store = Store(budgets, device)
        self.allocator = Allocator(self.store)
        self.settings = Settings()
        self.cache = KernelCache()
        self._array_kernels: dict[str, ArrayKernel] = self.cache.table()
        self._numpy: Provider | None = None
        self._fallbacks: dict[str, None] = {}

    @property
    def shaders_compiled(self) -> int:
        return 0

    def _compile(self, subgraph: Subgraph, weights: WeightSource, progress: Progress) -> Kernel:
        raise UnsupportedError("it runs no models")

    def _compile_subgraph(self, graph: ArrayGraph) -> ArrayKernel:
        raise NotImplementedError

    def obstacle(self, op: Op) -> str | None:
        """Why it cannot handle the op. A subclass adds its limits on attributes and sizes."""
        if type(op) not in self.supported_ops:
            return "it has no kernel for that"
        arrays = op.inputs + op.outputs if isinstance(op, ArrayOp) else ()
        missing = sorted({array.element.name for array in arrays} - self.data_types)
        return f"it does not compute in {' or '.join(missing)}" if missing else None

    def can_handle(self, ops: Iterable[Op]) -> list[bool]:
        return [self.obstacle(op) is None for op in ops]

    def capability(self) -> Capability:
        on_device = self.store.fastest is Tier.VRAM
        return Capability(
            tuple(sorted({kind.__name__ for kind in self.supported_ops})),
            tuple(sorted(self.data_types)),
            tuple(tier for tier in Tier if tier >= self.store.fastest),
            self.performance_profile,
            Requirements(PAGE_BYTES, (), PAGE_BYTES if on_device else 0),
        )

    def estimate(self, op: Op, rows: int = 1) -> float | None:
        """Seconds on this machine, or None if it cannot handle the op. A model's op is taken on
        one rank, with `rows` tokens and as many in the cache."""
        return None if self.obstacle(op) else self.rates.seconds(op.work(), rows)

    @cached_property
    def rates(self) -> Rates:
        return measure_rates(lambda graph: self._divide(graph, report=False), self.store.limit)

    def configure(
        self,
        optimization_level: str | None = None,
        *,
        memory_limit: int | None = None,
        thread_count: int | None = None,
        custom_options: Mapping[str, str] | None = None,
    ) -> None:
        """What is None stays as it is. If anything is refused, nothing changes."""
        settings = self.settings.changed(optimization_level, thread_count, custom_options or {})
        if memory_limit is not None:
            if not isinstance(memory_limit, int) or memory_limit < 1:
                raise SuperchipError(f"A memory limit is a number of bytes, not {memory_limit!r}.")
            self.store.set_limit(round_up(memory_limit, PAGE_BYTES))
        for provider in filter(None, (self, self._numpy)):
            provider.settings, provider.cache.enabled = settings, settings.caching
            provider.initialize()

    def initialize(self) -> None:
        """Get ready to work with the present settings. `configure` calls it."""

    def check(self, ops: Sequence[Op]) -> None:
        """Refuse a model that neither this provider nor NumPy can run."""
        if all(self.can_handle(ops)):
            return
        if missing := sorted({type(op).__name__ for op in ops if self._fallback.obstacle(op)}):
            raise SuperchipError(
                f"This model cannot be executed: the {self.name} provider has no kernel for "
                f"{' or '.join(missing)}. `superchip simulate` can still time it."
            )

    def compile(
        self, subgraph: Subgraph, weights: WeightSource, progress: Progress = lambda *_: None
    ) -> Kernel:
        """A model goes to NumPy as a whole, since its ops share the KV cache."""
        ops = list({id(node.op): node.op for node in subgraph.nodes}.values())
        self.check(ops)
        before = set(self.store.live)
        try:
            if refused := sorted({type(op).__name__ for op in ops if self.obstacle(op)}):
                raise UnsupportedError(f"it has no kernel for {', '.join(refused)}")
            return self._compile(subgraph, weights, progress)
        except UnsupportedError as error:
            for allocation in set(self.store.live) - before:
                self.store.free(allocation)
            if any(op.kernels for op in ops):  # NumPy would pass them by.
                raise
            self._report("The model", error.reason)
        return self._fallback._compile(subgraph, weights, progress)

    def compile_subgraph(self, graph: ArrayGraph) -> ArrayKernel:
        """Graphs that differ only in their names get the same kernel."""
        key = self.cache_key(graph)
        return self.cache.fetch(self._array_kernels, key, lambda: self._divide(graph))

    def cache_key(self, graph: ArrayGraph) -> str:
        described = (self.name, self.code_digest, self.settings.fusion, graph.signature)
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def memory_info(self) -> MemoryInfo:
        return MemoryInfo.of(self.store)

    def available_memory(self) -> int:
        return max(self.store.limit - self.store.used[self.store.fastest], 0)

    def statistics(self) -> Statistics:
        fallbacks = tuple(self._fallbacks)
        return Statistics(self.cache.stats(), self.shaders_compiled, self.memory_info(), fallbacks)

    def shutdown(self) -> None:
        """Frees all its memory. Its kernels are then of no use."""
        memory, cache = self.memory_info(), self.cache.stats()
        log.debug(
            "%s: %s allocated, %s at the peak; %d kernels cached, %d hits and %d misses.",
            *(self.name, format_bytes(memory.allocated_bytes), format_bytes(memory.peak_bytes)),
            *(cache.entries, cache.hits, cache.misses),
        )
        self.cache.clear()
        try:
            self.store.close()
        finally:
            if self._numpy:
                self._numpy.shutdown()

    @property
    def _fallback(self) -> "Provider":
        from runtime.providers.reference.provider import NumpyProvider

        if not self._numpy:
            self._numpy = NumpyProvider(self.store.budgets)
            self._numpy.settings = self.settings
            self._numpy.initialize()
        return self._numpy

    def _divide(self, graph: ArrayGraph, *, report: bool = True) -> ArrayKernel:
        """Into runs of ops that this provider handles, and runs that it does not."""
        obstacles = [self.obstacle(op) for op in graph.ops]
        if not any(obstacles):
            return self._compile_subgraph(graph)
        for op, obstacle in zip(graph.ops, obstacles, strict=True):
            if obstacle and report:
                self._report(type(op).__name__, obstacle)
        parts, start = [], 0
        for refused, run in groupby(obstacles, bool):
            part = graph.part(start, start := start + len(list(run)))
            parts.append((self._fallback if refused else self)._compile_subgraph(part))
        return RelayKernel(graph, self.store, parts)

    def _report(self, what: str, reason: str) -> None:
        notice = f"{what} runs on NumPy and not on {self.name}: {reason}."
        if notice not in self._fallbacks:
            self._fallbacks[notice] = None
            log.warning("%s", notice)

    def _warn_if_slow(self) -> None:
        """Before a long load, unless the user chose the limits."""
        store = self.store
        beyond = store.total_bytes - store.limits[Tier.VRAM] - store.limits[Tier.RAM]
        if beyond > 0 and store.budgets.vram is store.budgets.ram is None:
            log.warning(
                "%s of the model do not fit this machine's memory, and will be read again for "
                "every token. `superchip simulate` times a model of any size at once.",
                format_bytes(beyond),
            )
