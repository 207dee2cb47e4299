"""The record of `verify`, and the saved run that `--record` writes and `--check` reads."""

from math import isfinite
from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, NonNegativeInt, computed_field, model_validator

from reports.records import Document, PlanRecord, Record


def off_by(error: float) -> str:
    return f"off by {error:.2g} of its scale" if isfinite(error) else "not finite, or misshapen"


class Divergence(Record):
    """The first op whose output is wrong."""

    phase: Literal["prefill", "decode"]
    stage: int
    layer: int | None
    """None before and after the layers, and between stages."""
    op: str
    rank: int
    """Within the stage, counted attention group by attention group."""
    ranks: list[int]
    """All that are wrong there."""
    note: str

    def __str__(self) -> str:
        layer = "" if self.layer is None else f"layer {self.layer}, "
        others = f" (and {len(self.ranks) - 1} more)" if self.ranks[1:] else ""
        return (
            f"First divergence: {layer}op {self.op}, rank {self.rank}{others} of stage "
            f"{self.stage}, in {self.phase}: {self.note}."
        )


class Check(Record):
    plan: PlanRecord
    passed: bool
    max_logit_error: float | None
    """As a share of the largest logit of its row. None if a logit is not finite."""
    compared_tokens: int
    near_tie_tokens: int
    near_tie_experts: int
    """Choices that fell the other way, and that the tolerance explains."""
    experts_reached: float | None = None
    """In a proof, the share of all layers' experts that got a token. No other was checked."""
    faults: list[str]
    """What is wrong, in words. Empty if it passed."""
    divergence: Divergence | None = None


class TimingChange(Record):
    name: str
    recorded: float | None
    now: float | None
    change: float | None
    """As a share of what was recorded; None if that was nothing."""


class VerificationResult(Document):
    FORMAT = "superchip.verification/1"

    inputs: dict[str, Any]
    model: str
    chip: str
    provider: str
    adapter: str
    basis: str
    """What was compared with what, and whose values they are."""
    checks: list[Check]
    plans_that_do_not_fit: int = 0
    """Legal plans that `--all-plans` left out."""
    recorded: str | None = None
    """The file that `--record` wrote."""
    timing_changes: list[TimingChange] | None = None
    """With `--check`."""
    timing_passed: bool = True

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.timing_passed and all(check.passed for check in self.checks)

    def __str__(self) -> str:
        """The summary that the command prints, which suits an assertion's message."""
        from reports.verdict import summary

        return summary(self)


Choices = Annotated[str, Field(pattern=r"^[0-9]{1,8}([ |][0-9]{1,8})*$")]


class SavedRequest(Record):
    prompt_token_ids: list[NonNegativeInt] = Field(min_length=1)
    token_ids: list[NonNegativeInt]
    top_token_ids: list[list[NonNegativeInt]]
    top_logits: list[list[FiniteFloat]]
    """These two have a row for each token, best first."""
    experts: list[Choices]
    """For each position that was computed: the experts of each layer, with `|` between layers."""

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        lengths = list(map(len, self.top_logits))
        if lengths != list(map(len, self.top_token_ids)) or 0 in lengths:
            raise ValueError("top_token_ids and top_logits must have rows of the same lengths")
        return self


class SavedRun(Document):
    FORMAT = "superchip.record/1"

    inputs: dict[str, Any]
    """Keyword arguments of `run`. Relative paths start at the record's folder."""
    provider: str
    adapter: str
    outputs: list[SavedRequest]
    collective_payload_bytes: dict[str, int]
    times: dict[str, FiniteFloat]
    """Simulated."""
