"""A parallelism plan, and which plans a model allows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from runtime.graph.graph import Graph
from runtime.graph.tensors import Split
from topologies.errors import SuperchipError


@dataclass(frozen=True)
class Plan:
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    attention_dp: int = 1

    @property
    def stage_gpus(self) -> int:
        return self.tp * self.attention_dp

    @property
    def replica_gpus(self) -> int:
        return self.stage_gpus * self.pp

    @property
    def gpus(self) -> int:
        return self.replica_gpus * self.dp

    def flags(self, prefix: str = "") -> str:
        """The options that ask for this plan."""
        degrees = {"tp": self.tp, "attention-dp": self.attention_dp, "ep": self.ep}
        degrees |= {"pp": self.pp, "dp": self.dp}
        shown = {name: degree for name, degree in degrees.items() if degree > 1} or {"tp": 1}
        return " ".join(f"--{prefix}{name} {degree}" for name, degree in shown.items())


class Legality:
    """The degrees that a model's shape allows."""

    def __init__(self, graph: Graph) -> None:
        self._heads = graph.counts(Split.HEADS)
        self._kv_heads = graph.counts(Split.KV_HEADS)
        self.experts = max(graph.counts(Split.EXPERTS), default=0)
        self.layers = graph.depth

    @cached_property
    def tp_sizes(self) -> list[int]:
        return [
            tp
            for tp in divisors(min(self._heads))
            if all(heads % tp == 0 for heads in self._heads)
            and all(kv % tp == 0 or tp % kv == 0 for kv in self._kv_heads)
        ]

    def ep_sizes(self, stage_gpus: int) -> list[int]:
        return [ep for ep in divisors(stage_gpus) if ep <= max(self.experts, 1)]

    def check(self, plan: Plan, prefix: str = "") -> None:
        """Refuse an illegal plan, with the numbers and the sizes that would do."""
        if plan.tp not in self.tp_sizes:
            kv_heads = f" and {_listed(self._kv_heads, ' and ')} KV heads" if self._kv_heads else ""
            raise SuperchipError(
                f"--{prefix}tp {plan.tp} does not suit {_listed(self._heads, ' and ')} query heads"
                f"{kv_heads}: it must divide the query heads, and divide the KV heads or be a "
                f"multiple of them. Legal sizes: {_listed(self.tp_sizes)}."
            )
        if plan.pp > self.layers:
            raise SuperchipError(
                f"--{prefix}pp {plan.pp} is more stages than the model's {self.layers} layers. "
                f"Legal sizes: 1 to {self.layers}."
            )
        if not self.experts and (plan.ep > 1 or plan.attention_dp > 1):
            name, size = ("ep", plan.ep) if plan.ep > 1 else ("attention-dp", plan.attention_dp)
            raise SuperchipError(
                f"--{prefix}{name} {size} needs a model with experts, and this one is dense. "
                f"Legal sizes: 1. Use --{prefix}dp for replicas."
            )
        if plan.ep not in (legal := self.ep_sizes(plan.stage_gpus)):
            raise SuperchipError(
                f"--{prefix}ep {plan.ep} must divide tp x attention-dp = {plan.tp} x "
                f"{plan.attention_dp} = {plan.stage_gpus} and be at most the {self.experts} "
                f"experts. Legal sizes: {_listed(legal)}."
            )

    def layouts(self, gpus: int) -> Iterator[Plan]:
        """Every legal replica of exactly that many GPUs: fewest stages first, then widest tp."""
        for pp in (pp for pp in divisors(gpus) if pp <= self.layers):
            stage_gpus = gpus // pp
            for tp in reversed(self.tp_sizes):
                if tp == stage_gpus or (self.experts and stage_gpus % tp == 0):
                    for ep in reversed(self.ep_sizes(stage_gpus)):
                        yield Plan(tp, pp, 1, ep, stage_gpus // tp)


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _listed(numbers: set[int] | list[int], separator: str = ", ") -> str:
    return separator.join(map(str, sorted(numbers)))
