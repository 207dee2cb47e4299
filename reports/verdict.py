"""The outcome of `verify` in words."""

from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.text import Text

from reports.terminal import WIDTH, console, counted, facts, layout, printable, table
from reports.verification import Check, VerificationResult

FAULTS_SHOWN = 8


def show_verification(result: VerificationResult) -> None:
    console().print(*_parts(result), sep="\n")


def summary(result: VerificationResult) -> str:
    plain = Console(width=WIDTH, color_system=None, force_jupyter=False)
    with plain.capture() as captured:
        plain.print(*_parts(result), sep="\n")
    return captured.get()


def _parts(result: VerificationResult) -> Iterator[RenderableType]:
    yield facts(
        [
            ("Model", f"{result.model} on {result.chip}"),
            ("Provider", f"{result.provider} on {result.adapter}"),
            ("Compared", result.basis),
        ]
    )
    yield ""
    header = ("Plan", "GPUs", "Tokens", "Experts", "Logit error", "Near-ties", "Values")
    yield table(header, map(_row, result.checks), left=(0, 6))
    for check in result.checks:
        if check.faults:
            yield Text(f"\n{layout(check.plan)}", "bold")
            yield from (Text(printable(fault)) for fault in check.faults[:FAULTS_SHOWN])
            if (hidden := len(check.faults) - FAULTS_SHOWN) > 0:
                yield Text(f"... and {hidden:,} more, which --json shows.")
    if result.timing_changes:
        rows = (
            (c.name, _time(c.recorded), _time(c.now), "-" if c.change is None else _share(c.change))
            for c in result.timing_changes
        )
        yield ""
        yield table(("Simulated time", "Recorded", "Now", "Change"), rows)
    yield Text(
        printable(f"\n{'PASSED' if result.passed else 'FAILED'}: {_verdict(result)}"), "bold"
    )


def _row(check: Check) -> tuple[str, ...]:
    return (
        layout(check.plan),
        f"{check.plan.gpus:,}",
        f"{check.compared_tokens:,}",
        "-" if check.experts_reached is None else f"{check.experts_reached:.0%}",
        "-" if check.max_logit_error is None else f"{check.max_logit_error:.1e}",
        f"{check.near_tie_tokens + check.near_tie_experts:,}",
        "ok" if check.passed else "WRONG",
    )


def _time(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}"


def _share(change: float) -> str:
    return f"{100 * change:+.3g}%"


def _verdict(result: VerificationResult) -> str:
    wrong = sum(not check.passed for check in result.checks)
    if result.timing_changes is not None:
        timing = "changed" if result.timing_changes else "are the same"
        if not result.timing_passed:
            timing += " by more than --timing-tolerance"
        elif result.timing_changes:
            limited = "timing_tolerance" in result.inputs
            timing += " within --timing-tolerance" if limited else " (no --timing-tolerance given)"
        return f"values {'changed' if wrong else 'are the same'}; simulated times {timing}."
    plans = counted(len(result.checks), "plan")
    verdict = f"{plans} checked, {f'{wrong:,}' if wrong else 'none'} wrong."
    if result.plans_that_do_not_fit:
        verdict += f" {result.plans_that_do_not_fit:,} more are legal, but do not fit."
    if "record" in result.inputs:
        verdict += f" Recorded in {result.recorded}." if result.recorded else " Nothing recorded."
    return verdict
