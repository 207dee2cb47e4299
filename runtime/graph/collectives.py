"""The only ops through which data crosses ranks. The sharding pass inserts them.

A stage's ranks are numbered attention group by attention group.
"""

from dataclasses import dataclass
from typing import ClassVar

from runtime.graph.ops import Op
from runtime.graph.tensors import Axis
from runtime.graph.work import Work


@dataclass(frozen=True)
class Collective(Op):
    kind: ClassVar[str]

    @property
    def row_payload(self) -> float:
        """Bytes that the busiest rank hands over for one row."""
        return sum(value.row_bytes for value in self.inputs)

    def work(self) -> tuple[Work, ...]:
        return ()


@dataclass(frozen=True)
class AllReduce(Collective):
    """Every rank gets the sum over its attention group."""

    kind = "all_reduce"


@dataclass(frozen=True)
class AllGather(Collective):
    """Every rank gets the columns of all ranks of its attention group."""

    kind = "all_gather"


@dataclass(frozen=True)
class AllToAll(Collective):
    """An exchange among all ranks of a stage, in which the ranks of a group take turns by row."""

    experts: Axis
    top_k: int


@dataclass(frozen=True)
class Dispatch(AllToAll):
    """Sends a token and its routes, once, to each rank that holds one of its experts."""

    kind = "dispatch"


@dataclass(frozen=True)
class Combine(AllToAll):
    """Returns the experts' results to the rank that sent the token, which adds them up."""

    kind = "combine"

    @property
    def partial(self) -> bool:
        return True


@dataclass(frozen=True)
class Send(Collective):
    """To the same rank of the next pipeline stage."""

    kind = "send"


@dataclass(frozen=True)
class Receive(Collective):
    """From the same rank of the previous pipeline stage."""

    kind = "receive"
