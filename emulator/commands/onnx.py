"""`emulator.run_onnx`."""

import logging
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from emulator.arguments import parse
from emulator.commands import common
from emulator.cost.batches import price_batch
from emulator.cost.calibration import Tuning, load_calibration
from emulator.cost.model import CostModel
from emulator.options_host import host_budgets
from emulator.options_providers import OnnxOptions
from parallelism.batches import split_batch
from reports.onnx import OnnxProvider, OnnxResult, OpTime
from runtime.providers.choice import open_provider
from topologies.cluster import Cluster
from topologies.errors import SuperchipError
from topologies.profiles import load_chip
from topologies.units import MS

if TYPE_CHECKING:
    from onnx import ModelProto

log = logging.getLogger("superchip")


def run_onnx(model: "str | Path | ModelProto", inputs: Any, **given: Any) -> OnnxResult:
    """Run an ONNX model with its batch split over virtual GPUs, and time it.

    `inputs` is a mapping from names to arrays, a list in the model's order, or one array.
    The keywords are those of `run`: `chip`, `gpus` (default: all the profile's), `compute_scale`,
    `memory_scale`, `nvlink_scale`, `calibration`, `provider`, `optimization`, `vram_budget`,
    `ram_budget` and `spill_dir`.
    """
    started, options = perf_counter(), parse(OnnxOptions, given)
    if not find_spec("onnx"):
        raise SuperchipError("ONNX models need the onnx package: pip install onnx.")
    from runtime.graph.arrays.onnx import read_onnx

    cost, budgets = _cost_model(options), host_budgets(options)
    source = read_onnx(model)
    arrays = source.bind(inputs)
    values = arrays | {name: x for name, x in source.weights.items() if name not in arrays}
    graph = source.graph(values)
    split = split_batch(graph, list(arrays), cost.cluster.gpus)
    if split.obstacle:
        log.warning("One GPU has the whole batch, as %s.", split.obstacle)
    price = price_batch(split, list(arrays), cost)

    provider = open_provider(options.provider, budgets, optimization=options.optimization)
    try:
        outputs = split.execute(provider, [values[array.name] for array in graph.inputs])
        statistics = provider.statistics()
    finally:
        provider.shutdown()
    return OnnxResult(
        inputs=common.inputs_of(options)
        | {"model": str(model) if isinstance(model, str | Path) else model.graph.name}
        | {"gpus": cost.cluster.gpus, "shapes": {name: x.shape for name, x in arrays.items()}},
        outputs=dict(zip(source.outputs, outputs, strict=True)),
        samples_per_gpu=list(split.samples),
        not_split_because=split.obstacle,
        time_ms=sum(price.phases.values()) / MS,
        by_phase_ms={phase: seconds / MS for phase, seconds in price.phases.items()},
        link_bytes={str(link): size for link, size in price.link_bytes.items()},
        ops=[
            OpTime(name=op.name, op_type=type(op).__name__, time_ms=s / MS) for op, s in price.ops
        ],
        provider=OnnxProvider(
            name=provider.name,
            adapter=provider.adapter,
            fallbacks=list(statistics.fallbacks),
            kernel_cache_hits=statistics.kernel_cache.hits,
            kernel_cache_misses=statistics.kernel_cache.misses,
            peak_bytes=statistics.memory.peak_bytes,
            wall_clock_time_ms=(perf_counter() - started) / MS,
        ),
    )


def _cost_model(options: OnnxOptions) -> CostModel:
    """With the kernel efficiencies that were fitted under the default engine."""
    chip = load_chip(options.chip)
    tuning = Tuning.of(load_calibration(options.calibration), chip.gpu.architecture, "vllm")
    scales = (options.compute_scale, options.memory_scale, options.nvlink_scale)
    return CostModel(Cluster(chip, options.gpus or chip.gpus), tuning, "timed", *scales)
