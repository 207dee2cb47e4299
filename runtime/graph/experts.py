"""The mixture of experts."""

from dataclasses import dataclass
from functools import partial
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
        """First for one token at one expert, whose weights are read if it is woken; then for
        sorting each token that reaches the rank."""
        (x, _), dtype = self.inputs, self.matrices[0].dtype
        row_bytes = (3 * x.axis.width + 2 * self.ffn.width) * self.outputs[0].dtype.bytes
        reached = hit_chances(self.experts, self.top_k)[0] if x.rows is Measure.STAGE_TOKENS else 1
        work = partial(Work, "experts", Measure.STAGE_TOKENS, dtype=dtype, family="moe")
        products = work(
            flops=6 * x.axis.width * self.ffn.width,
            bytes=row_bytes,
            weight_bytes=sum(weight.bytes for weight in self.weights) / self.experts.most,
            launches=4,  # sort, two grouped products, sum
            depth=x.axis.width,
            input_bytes=row_bytes,
        )
        return products, work(tasks=reached * x.axis.width / 1024, launches=0)


def hit_chances(experts: Axis, top_k: int) -> list[float]:
    """For each rank, the chance that it holds one of a token's experts, all being as likely."""
    choices = comb(experts.count, top_k)
    held = list(map(len, experts.spans))
    chances = {n: 1 - comb(experts.count - n, top_k) / choices for n in set(held)}
    return [chances[n] for n in held]
