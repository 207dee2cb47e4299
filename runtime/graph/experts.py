"""The mixture of experts."""

from dataclasses import dataclass
from math import comb
from typing import Literal

from runtime.graph.ops import Gating, Op
from runtime.graph.tensors import Axis, Weight
from runtime.graph.work import Measure, Work


@dataclass(frozen=True)
class Route(Op):
    """Router logits in; for each token its `top_k` expert ids, then their weights, out."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True
    scale: float = 1.0
    bias: Weight | None = None
    """Added to the scores for the choice, and left out of the weights."""
    groups: int = 1
    top_groups: int = 1
    """Only experts in the best groups can be chosen. A group scores its best two together."""


@dataclass(frozen=True)
class Experts(Op):
    """Tokens and their routes in; the weighted sum over the experts on this rank out."""

    matrices: tuple[Weight, Weight, Weight]
    """Gate, up and down."""
    biases: tuple[Weight, ...] = ()
    gating: Gating = Gating()

    @property
    def experts(self) -> Axis:
        return self.matrices[0].axes[0]

    @property
    def ffn(self) -> Axis:
        return self.matrices[0].axes[1]

    @property
    def top_k(self) -> int:
        return self.inputs[1].axis.width // 2

    @property
    def partial(self) -> bool:
        return self.matrices[0].shards > 1

    def work(self) -> tuple[Work, ...]:
        """For one token at one expert. The weights are read for each expert that is woken."""
        x = self.inputs[0]
        work = Work(
            "experts",
            Measure.STAGE_TOKENS,
            flops=6 * x.axis.width * self.ffn.width,
            bytes=3 * x.row_bytes + 2 * self.ffn.width * x.dtype.bytes,
            weight_bytes=sum(weight.bytes for weight in self.weights) / self.experts.most,
            math=self.matrices[0].dtype.math,
            launches=4,  # sort, two grouped products, sum
        )
        return (work,)


def hit_chances(experts: Axis, top_k: int) -> list[float]:
    """For each rank, the chance that it holds one of a token's experts, all being as likely."""
    choices = comb(experts.count, top_k)
    return [1 - comb(experts.count - len(span), top_k) / choices for span in experts.spans]
