"""A model compiled for one plan, which plays steps outside the scheduler and the clock."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from emulator.progress import reporter
from emulator.verification.script import Case, Step, steps
from parallelism.execution import compile_program, move_cache
from parallelism.plan import Plan
from parallelism.sharding import shard
from runtime.graph.graph import Graph
from runtime.providers.base import Kernel, Outputs, Progress, Watch
from runtime.providers.choice import open_provider
from runtime.store.budgets import Budgets
from runtime.weights.source import WeightSource


@dataclass(frozen=True)
class Sharding:
    decode: Plan
    prefill: Plan | None = None
    """Of a separate pool, which hands its cache over."""

    @property
    def plans(self) -> list[Plan]:
        return [self.decode, self.prefill] if self.prefill else [self.decode]

    @property
    def groups(self) -> int:
        return max(plan.attention_dp for plan in self.plans)

    @property
    def stages(self) -> int:
        return max(plan.pp for plan in self.plans)


UNSHARDED = Sharding(Plan())


class Rig:
    def __init__(self, decode: Kernel, prefill: Kernel, progress: Progress) -> None:
        self._decode, self._prefill, self._progress = decode, prefill, progress

    def kernel(self, step: Step) -> Kernel:
        return self._decode if step.decoding else self._prefill

    def steps(self, cases: Sequence[Case]) -> Iterator[Step]:
        groups = (self._prefill.subgraph.groups, self._decode.subgraph.groups)
        done, total = 0, sum(len(case.tokens) for case in cases)
        for step in steps(cases, groups, self._decode.subgraph.page_size):
            yield step
            done += sum(len(chunk.tokens) for chunk in step.chunks)
            self._progress(done, total)

    def execute(self, step: Step, watch: Watch | None = None) -> Outputs:
        kernel = self.kernel(step)
        outputs = kernel.execute(step.chunks, logits=True, watch=watch)
        if kernel is not self._decode:
            for chunk in step.chunks:
                if chunk.outputs:
                    move_cache(kernel, chunk.pages, self._decode, chunk.pages)
        return outputs


@dataclass(frozen=True)
class Workbench:
    """A model, and how this machine executes it."""

    graph: Graph
    weights: WeightSource
    page_size: int
    provider: str
    budgets: Budgets

    @contextmanager
    def rig(self, sharding: Sharding, *, unfused: bool = False) -> Iterator[Rig]:
        provider = open_provider(self.provider, self.budgets, unfused=unfused)
        loading, running = (
            partial(reporter.get(), f"{task} on {provider.adapter}")
            for task in ("Loading", "Running")
        )
        try:
            kernels = [
                compile_program(
                    shard(self.graph, plan), provider, self.weights, self.page_size, loading
                )
                for plan in sharding.plans
            ]
            yield Rig(kernels[0], kernels[-1], running)
        finally:
            provider.shutdown()
