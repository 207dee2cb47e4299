"""The record of a search for the best plan."""

from typing import Any

from reports.records import Document, Metrics, PlanRecord, Record, SimulationResult


class Point(Record):
    """A layout under a load."""

    chip: str
    plan: PlanRecord
    concurrency: int | None
    """None when requests come at a given rate."""
    cpu_offload_gb: float
    ttft_ms: float
    """This and the next are at the search's percentile."""
    tpot_ms: float
    tokens_per_s_per_gpu: float
    tokens_per_s_per_user: float
    meets_limits: bool
    verdict: str
    """Why it won or lost."""


class Estimate(Point):
    """Screened with the steady-state estimate, and not simulated."""


class Candidate(Point):
    """Simulated: every figure is what its `command` gives."""

    metrics: Metrics
    tokens_per_joule: float
    """At the GPUs' rated power."""
    cost_per_million_tokens: float | None
    command: str
    launch: dict[str, str]
    """By engine, the command that serves one replica of an aggregated plan."""


class Impossible(Record):
    chip: str
    layout: str
    reason: str


class PlanResult(Document):
    FORMAT = "superchip.plan/1"

    inputs: dict[str, Any]
    answer: str
    """One sentence: the best plan, or what comes closest."""
    meets_limits: bool
    layouts: int
    """How many were screened."""
    candidates: list[Candidate]
    """Best first."""
    estimates: list[Estimate]
    """Each other layout at its best load, best first."""
    pareto: list[Estimate]
    """Tokens a second per GPU against per user, within the TTFT limit, slowest user first."""
    impossible: list[Impossible]
    best: SimulationResult
    """The first candidate's whole result."""
