"""From options to a deployment that can work, or to the reason why there is none."""

import logging
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from emulator.cost.calibration import Calibration, Tuning, load_calibration
from emulator.cost.model import CostModel
from emulator.options import ServingOptions
from emulator.serving.engines import ENGINES, LIMITS, Engine
from emulator.serving.service import Deployment, Pool
from emulator.sizing import Sized, Sizer
from emulator.speculation.choice import draft_settings, speculation_of
from parallelism.footprint import Footprint
from parallelism.plan import Legality, Plan
from runtime.models.catalog import Model
from topologies.chip import Chip
from topologies.cluster import Cluster
from topologies.errors import SuperchipError
from topologies.profiles import load_chip
from topologies.units import GB, ceil_div, format_bytes

MAX_REPLICA_GPUS = 2048
DEGREES = ("tp", "pp", "dp", "ep", "attention_dp")

log = logging.getLogger("superchip")


class DoesNotFitError(SuperchipError):
    pass


@dataclass(frozen=True)
class Setup:
    model: Model
    deployment: Deployment
    fullest: list[Footprint]
    """For the decode pool, then for the prefill pool if there is one."""
    resolved: dict[str, Any]
    """The options that were left to defaults, as they came out."""


def engine_of(options: ServingOptions) -> Engine:
    given = {name: getattr(options, name) for name in LIMITS}
    return replace(ENGINES[options.engine], **{k: v for k, v in given.items() if v is not None})


def cost_model(options: ServingOptions, cluster: Cluster, calibration: Calibration) -> CostModel:
    tuning = Tuning.of(calibration, cluster.chip.gpu.architecture, options.engine)
    if options.step_overhead_ms is not None:
        overheads = tuning.overheads.model_copy(update={"step_ms": options.step_overhead_ms})
        tuning = replace(tuning, overheads=overheads)
    scales = (options.compute_scale, options.memory_scale, options.nvlink_scale)
    return CostModel(cluster, tuning, options.mode, *scales)


def given_plan(options: ServingOptions, prefix: str = "") -> Plan | None:
    """The replica that the options describe, if they do."""
    tp, pp, _, ep, attention_dp = (getattr(options, prefix + name) for name in DEGREES)
    if not (tp or pp or ep or attention_dp):
        return None
    tp, ep = tp or 1, ep or 1
    return Plan(tp, pp or 1, 1, ep, attention_dp or max(ep // tp, 1))


def set_up(
    options: ServingOptions,
    model: Model,
    longest: int,
    calibration: Calibration | None = None,
    drafter: Model | None = None,
) -> Setup:
    """A plan that is chosen has room for a request of `longest` tokens. `calibration` and `drafter`
    stand in for those that the options name."""
    chip, engine = load_chip(options.chip), engine_of(options)
    graph = model.graph(options.weights, options.kv)
    caching, speculation = not options.no_prefix_caching, speculation_of(options, model, drafter)
    sizer = Sizer(graph, chip, engine, caching, options.cpu_offload_gb, speculation)
    max_model_len = options.max_model_len or model.config.max_length
    planner = _Planner(options, model, chip, sizer, min(longest, max_model_len))

    names = (*DEGREES, "micro_batches")
    separate = any(getattr(options, f"prefill_{name}") for name in names)
    prefill = planner.pool("prefill_", dp=options.prefill_dp or 1) if separate else None
    taken = prefill[0].program.plan.gpus if prefill else 0
    decode = planner.pool("", dp=options.dp, taken=taken)
    plan = decode[0].program.plan
    _check_size(options, chip, plan, prefill[0].program.plan if prefill else None)

    pools = {"": decode[0]}
    if prefill:
        pools["prefill_"] = replace(prefill[0], first_gpu=plan.gpus)
    precision = model.precision(options.weights, options.kv)
    resolved = {name: getattr(engine, name) for name in LIMITS}
    resolved |= {"max_model_len": max_model_len} | draft_settings(options)
    resolved |= {"weights": precision.experts.name, "kv": precision.kv.name}
    for prefix, pool in pools.items():
        resolved |= {prefix + name: getattr(pool.program.plan, name) for name in DEGREES}
        resolved[f"{prefix}micro_batches"] = pool.micro_batches

    cluster = Cluster(chip, plan.gpus + taken)
    fullest = [pool[1] for pool in (decode, prefill) if pool]
    _check_tiers(options, cluster, max(footprint.offloaded for footprint in fullest))
    cost = cost_model(options, cluster, calibration or load_calibration(options.calibration))
    resolved["step_overhead_ms"] = cost.tuning.overheads.step_ms
    deployment = Deployment(
        cost, engine, pools[""], pools.get("prefill_"), options.router, max_model_len
    )
    return Setup(model, deployment, fullest, resolved)


@dataclass(frozen=True)
class _Planner:
    options: ServingOptions
    model: Model
    chip: Chip
    sizer: Sizer
    longest: int

    def pool(self, prefix: str, dp: int | None, taken: int = 0) -> tuple[Pool, Footprint]:
        """With no `dp`, replicas fill what `--gpus` leaves beside the GPUs that are `taken`."""
        options, dashed = self.options, prefix.replace("_", "-")
        sized = self._replica(prefix)
        plan = sized.program.plan
        dp = dp or max(((options.gpus or 0) - taken) // plan.replica_gpus, 1)
        program = replace(sized.program, plan=replace(plan, dp=dp))

        engine, cache = self.sizer.engine, sized.cache
        micro_batches = getattr(options, f"{prefix}micro_batches") or plan.pp
        if micro_batches > 1 and plan.pp == 1:
            raise SuperchipError(f"--{dashed}micro-batches needs a pipeline: give --{dashed}pp.")
        if micro_batches > min(engine.max_num_batched_tokens, 1024):
            raise SuperchipError(
                f"{micro_batches} micro-batches are too many: each needs some of the "
                f"{engine.max_num_batched_tokens} --max-num-batched-tokens, and 1,024 is the limit."
            )
        if (
            tree := sized.speculation
        ) and tree.width * micro_batches > engine.max_num_batched_tokens:
            raise SuperchipError(
                f"A tree of {tree.width} nodes in each of {micro_batches} micro-batches exceeds "
                f"--max-num-batched-tokens ({engine.max_num_batched_tokens}). Raise that, or lower "
                "--draft-tokens or --draft-paths."
            )
        if options.kv_cache_tokens:
            cache = replace(cache, blocks=options.kv_cache_tokens // cache.block_size)
            if not cache.blocks:
                raise SuperchipError(
                    f"--kv-cache-tokens is less than a block of {cache.block_size}."
                )
            if cache.blocks > sized.cache.blocks:
                room = sized.cache.blocks * cache.block_size
                log.warning("--kv-cache-tokens exceeds the %s that HBM has room for.", f"{room:,}")
        block_bytes = sized.token_bytes * cache.block_size
        sizes = {"host": options.kv_offload_gb, "disk": options.disk_offload_gb}
        tiers = tuple((name, int(gb * GB // block_bytes)) for name, gb in sizes.items() if gb)
        pool = Pool(program, replace(cache, tiers=tiers), micro_batches, sized.speculation)
        return pool, sized.fullest

    def _replica(self, prefix: str) -> Sized:
        plan = given_plan(self.options, prefix)
        if plan is None:
            sized = self.sizer.smallest(self.longest)
            if sized and sized.program.plan.gpus <= (self.options.gpus or self.chip.gpus):
                return sized
            alone = self.sizer.size(Plan())
            return alone if alone.holds(1) else self._refuse(alone, prefix)
        Legality(self.sizer.graph).check(plan, prefix.replace("_", "-"))
        if plan.replica_gpus > MAX_REPLICA_GPUS:
            raise SuperchipError(
                f"A replica of {plan.replica_gpus:,} GPUs is over the limit, {MAX_REPLICA_GPUS:,}."
            )
        sized = self.sizer.size(plan)
        return sized if sized.holds(1) else self._refuse(sized, prefix)

    def _refuse(self, sized: Sized, prefix: str) -> NoReturn:
        sizer, fullest, dashed = self.sizer, sized.fullest, prefix.replace("_", "-")
        ways, plan = [], sized.program.plan
        gigabytes = sizer.least_offload(plan, self.longest)
        sharers = Cluster(
            self.chip, self.options.gpus or plan.gpus * (self.options.dp or 1)
        ).host_sharers
        if (
            gigabytes
            and (gigabytes + self.options.kv_offload_gb) * sharers <= self.chip.host.memory_gb
        ):
            ways.append(f"--cpu-offload-gb {gigabytes:g}")
        if fitting := sizer.smallest(self.longest):
            other = fitting.program.plan
            more = other.gpus > (self.options.gpus or self.chip.gpus)
            ways.append(f"{f'--gpus {other.gpus} ' if more else ''}{other.flags(dashed)}")
        way_out = "No plan fits: raise --gpu-memory-utilization, or lower --max-num-batched-tokens."
        if ways:
            way_out = f"This would fit: {', or '.join(ways)}"
        raise DoesNotFitError(
            f"{self.model.name} does not fit {self.chip.name} at "
            f"{sized.program.plan.flags(dashed)}. The fullest GPU needs "
            f"{format_bytes(fullest.weights)} for weights, {format_bytes(fullest.activations)} for "
            f"activations and {format_bytes(fullest.reserve)} for the runtime, then a KV cache, "
            f"but may use {format_bytes(sizer.usable_bytes)} of its "
            f"{format_bytes(self.chip.gpu.hbm_bytes)}. {way_out}"
        )


def _check_size(options: ServingOptions, chip: Chip, plan: Plan, prefill: Plan | None) -> None:
    needed = plan.gpus + (prefill.gpus if prefill else 0)
    if needed <= (options.gpus or chip.gpus):
        return
    flags = plan.flags() + (f" {prefill.flags('prefill-')}" if prefill else "")
    have = f"--gpus is {options.gpus}" if options.gpus else f"{chip.name} has {chip.gpus}"
    raise SuperchipError(
        f"{flags} takes {needed} GPUs, and {have}. Give --gpus {needed}, which joins "
        f"{ceil_div(needed, chip.gpus)} of them over the network, or a smaller plan."
    )


def _check_tiers(options: ServingOptions, cluster: Cluster, offloaded: int) -> None:
    chip = cluster.chip
    for flags, each, sharers, capacity, what in (
        (
            "--cpu-offload-gb and --kv-offload-gb",
            offloaded / GB + options.kv_offload_gb,
            cluster.host_sharers,
            chip.host.memory_gb,
            f"{chip.host.name} host's memory",
        ),
        (
            "--disk-offload-gb",
            options.disk_offload_gb,
            cluster.tray_sharers,
            chip.tray.nvme_gb,
            "NVMe",
        ),
    ):
        if each * sharers > capacity:
            raise SuperchipError(
                f"{flags}: {each:g} GB for each of {sharers} GPUs exceeds the {capacity:g} GB of "
                f"their {what}. Use at most {capacity / sharers:g} GB for a GPU."
            )
