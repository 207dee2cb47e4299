"""Which options apply to a proof, to `--record` and to `--check`."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from emulator.options import ALIASES, flag
from emulator.setup import DEGREES
from emulator.verification.options import NOT_OFFERED, VerifyOptions
from emulator.workloads.workload import refuse_together
from topologies.errors import SuperchipError

P = ParamSpec("P")
Result = TypeVar("Result")

PLAN = tuple(pool + name for pool in ("", "prefill_") for name in (*DEGREES, "micro_batches"))
HOST = ("provider", "vram_budget", "ram_budget", "spill_dir")
"""How this machine computes, which a record leaves open."""
TIMING = ("compute_scale", "memory_scale", "nvlink_scale", "step_overhead_ms", "calibration")
WORKLOAD = ("prompt", "chat", "isl", "osl", "requests", "ignore_eos", "temperature", "seed")
FIT = (
    *("chip", "gpus", "engine", "weights", "kv", "max_num_seqs", "max_num_batched_tokens"),
    *("max_model_len", "gpu_memory_utilization", "block_size", "cpu_offload_gb"),
)
SUBJECT = ("model", "graph", "patch")
ALWAYS = ("config", "save", "tolerance")
PROOF = (*ALWAYS, *SUBJECT, *HOST, *PLAN, *FIT, *WORKLOAD)
PROOF += ("all_plans", "miniature", "random_weights", "mode")
VARIED = (*SUBJECT, *HOST, *TIMING, "chip")
"""What `--check` may change in the run that it repeats."""

given: ContextVar[frozenset[str]] = ContextVar("given")
"""The options that the caller named, unlike those that a config file or a graph implies. Such a
file may serve other commands too, so nothing in it is refused."""


def noting_given(command: Callable[P, Result]) -> Callable[P, Result]:
    @wraps(command)
    def front(*subject: P.args, **options: P.kwargs) -> Result:
        names = (ALIASES.get(name, name) for name, value in options.items() if value is not None)
        token = given.set(frozenset(names))
        try:
            return command(*subject, **options)
        finally:
            given.reset(token)

    return front


def chosen(options: VerifyOptions) -> dict[str, Any]:
    """The options that were named, or that differ from their defaults."""
    named, defaults = given.get(), vars(VerifyOptions())
    return {k: value for k, value in vars(options).items() if k in named or value != defaults[k]}


def refuse_misplaced(options: VerifyOptions) -> None:
    flags = given.get()
    for name in flags.intersection(NOT_OFFERED):
        raise SuperchipError(f"This command has no option {flag(name)}. `superchip run` has.")
    refuse_together(options, "record", "check")
    refuse_together(
        options, "all_plans", "record", "check", *(name for name in PLAN if name in flags)
    )
    if options.check:
        return
    if not options.model:
        raise SuperchipError("Give a MODEL, or a record with --check FILE.")
    if "timing_tolerance" in flags:
        raise SuperchipError("--timing-tolerance needs --check.")
    if options.record and "mode" in flags and options.mode != "timed":
        raise SuperchipError(f"--record runs in timed mode. Drop --mode {options.mode}.")
    if not options.record:
        if "mode" in flags and options.mode != "functional":
            raise SuperchipError(
                f"A plan is proved in functional mode. Drop --mode {options.mode}."
            )
        if timed := sorted(flags.difference(PROOF)):
            raise SuperchipError(
                f"{flag(timed[0])} bears only on a timed run. Drop it, or give --record FILE."
            )
