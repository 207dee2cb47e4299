"""Which options apply to a proof, to `--record` and to `--check`."""

import logging
from typing import Any

from emulator.arguments import parse
from emulator.options import flag
from emulator.setup import DEGREES
from emulator.verification.options import NOT_OFFERED, VerifyOptions
from emulator.workloads.workload import refuse_together
from topologies.errors import SuperchipError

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

log = logging.getLogger("superchip")


def chosen(options: VerifyOptions) -> dict[str, Any]:
    """The options that differ from their defaults."""
    return _unlike(options, VerifyOptions())


def flagged(options: VerifyOptions) -> dict[str, Any]:
    """Those that do not come from the config file, which may serve other commands too."""
    log.disabled, was = True, log.disabled  # The file's notices have been given once.
    try:
        return _unlike(options, parse(VerifyOptions, {"config": options.config}))
    finally:
        log.disabled = was


def _unlike(options: VerifyOptions, other: VerifyOptions) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if value != getattr(other, name)}


def refuse_misplaced(options: VerifyOptions) -> None:
    flags = flagged(options)
    for name in flags.keys() & NOT_OFFERED:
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
        if timed := [name for name in flags if name not in PROOF]:
            raise SuperchipError(
                f"{flag(timed[0])} bears only on a timed run. Drop it, or give --record FILE."
            )
