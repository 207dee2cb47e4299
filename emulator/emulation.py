"""From a Doppler emulation config to our options."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from topologies.chip import Chip
from topologies.documents import Table, dotted
from topologies.doppler.config import Emulation, read_emulation
from topologies.errors import SuperchipError
from topologies.profiles import emulated_chip, load_chip
from topologies.units import GB, format_bytes

HOST = ("maxActiveWorkingSetBytes", "opfsRootPath", "localResources")
DESCRIPTIVE = (
    *("gpuSpec.name", "cpuSpec.name", "cpuSpec.cores", "statsEnabled", "logOperations"),
    *(f"localResources.{tier}.name" for tier in ("tier1Vram", "tier2Ram")),
    *(f"localResources.{tier}.bandwidthBytesPerSec" for tier in ("tier1Vram", "tier2Ram")),
    "localResources.tier3Storage",
)

log = logging.getLogger("superchip")


def emulation_options(
    written: Table, path: Path, known: Collection[str], flags: dict[str, Any]
) -> dict[str, Any]:
    """For a command that has the `known` options, and was given `flags`, which win."""
    if "chip" not in known:
        raise SuperchipError(f"{path} is a Doppler emulation config; this command has no cluster.")
    config = read_emulation(written, path)
    searches, executes = "mode" not in known, "provider" in known
    options = _plan(config, written, flags, searches) | dict(config.timing_scaling)

    if "chip" in flags:
        log.warning("--chip replaces the hardware in %s.", path)
    else:
        chip = options["chip"] = emulated_chip(config, path)
        log.warning("%s gives %s.", path, _figures(load_chip(chip)))

    if executes or (config.timing_mode != "functional" and not searches):
        options["mode"] = config.timing_mode
    elif "mode" not in flags and config.timing_mode != "timed":
        log.warning("%s asks for %s mode; using timed mode.", path, config.timing_mode)

    if executes:
        options |= _host(config, written, str(flags.get("provider")).lower())
    idle = DESCRIPTIVE if executes else (*(n for n in DESCRIPTIVE if not n.startswith(HOST)), *HOST)
    if names := [name for name in dotted(written) if name in idle]:
        log.warning("Only descriptive in %s: %s.", path, ", ".join(names))
    return {name: value for name, value in options.items() if value is not None}


def _plan(config: Emulation, written: Table, flags: Table, searches: bool) -> Table:
    """A disabled block means a degree of 1, but a search is left free to choose it."""
    blocks, pipeline = config.parallelism, config.parallelism.pipeline_parallel
    degrees = {"tp": blocks.tensor_parallel, "pp": pipeline}
    degrees |= {"dp": blocks.data_parallel, "ep": blocks.expert_parallel}
    options = {name: block.size for name, block in degrees.items() if block.enabled}
    if not searches:
        options.setdefault("tp", 1)
    given = "parallelism.pipelineParallel.microBatches" in dotted(written)
    if given and pipeline.enabled and flags.get("pp", pipeline.size) != 1:
        options["micro_batches"] = pipeline.micro_batches
    return options


def _host(config: Emulation, written: Table, provider: str) -> Table:
    """Doppler's default budget and folder suit a browser, so only what is written counts."""
    vram, ram = config.local_resources.tier1_vram, config.local_resources.tier2_ram
    caps = [vram.max_bytes] if vram and vram.max_bytes else []
    caps += [config.max_active_working_set_bytes] if written.get("maxActiveWorkingSetBytes") else []
    folder = config.opfs_root_path
    return {
        "vram_budget": None if provider == "numpy" else min(caps, default=None),
        "ram_budget": ram and ram.max_bytes,
        "spill_dir": None if folder == config.stock.opfs_root_path else folder,
    }


def _figures(chip: Chip) -> str:
    gpu = chip.gpu
    return (
        f"{chip.name}: {chip.gpus} x {gpu.bf16_tflops:,.0f} dense bf16 TFLOP/s, "
        f"{format_bytes(gpu.hbm_bytes)} of HBM at {format_bytes(gpu.hbm_gb_per_s * GB)}/s, NVLink "
        f"at {format_bytes(chip.nvlink.bandwidth)}/s and C2C at "
        f"{format_bytes(chip.host_link.bandwidth)}/s each way"
    )
