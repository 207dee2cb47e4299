"""Putting the result together."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from emulator.options import FILE_OPTIONS, ServingOptions
from emulator.results.basis import timing_basis
from emulator.results.diagnosis import bottleneck, step_times
from emulator.results.metrics import measure
from emulator.results.profile import profile
from emulator.results.statistics import HostUse, close_books, statistics
from emulator.serving.service import Pool, Service
from emulator.setup import Setup
from emulator.workloads.workload import Workload
from parallelism.footprint import Footprint
from reports.records import (
    Failure,
    KvTier,
    Memory,
    PlanRecord,
    PoolPlan,
    SimulationResult,
    SpeculationRecord,
)

Result = TypeVar("Result", bound=SimulationResult)


def build_result(
    kind: type[Result],
    options: ServingOptions,
    setup: Setup,
    workload: Workload,
    service: Service,
    wall_seconds: float,
    host: HostUse,
    **more: Any,
) -> Result:
    deployment = setup.deployment
    chip = deployment.cost.cluster.chip
    pools = deployment.pools
    decode, *prefill = map(_pool_plan, pools)
    gpus = sum(pool.program.plan.gpus for pool in pools)
    metrics, requests = measure(service, gpus)
    books = close_books(service)
    stats = statistics(service, books, host, wall_seconds)
    inputs = asdict(options) | setup.resolved | workload.resolved
    failures = Counter(r.failure for r in service.failed if r.failure and r.measured)

    if (expected := deployment.decode.speculation) and expected.acceptance is not None:
        more["speculation"] = SpeculationRecord(
            tokens_per_step=expected.tokens_per_step, acceptance_rate=expected.acceptance
        )

    result = kind(
        inputs={
            name: str(value) if isinstance(value, Path) else value
            for name, value in inputs.items()
            if value is not None and name not in FILE_OPTIONS
        },
        hardware=chip.model_copy(update={"sources": {}}),
        timing_basis=timing_basis(chip, deployment.cost.tuning.calibration),
        plan=PlanRecord(**(dict(decode) | {"gpus": gpus}), prefill=prefill[0] if prefill else None),
        metrics=metrics,
        failures=[Failure(reason=reason, requests=count) for reason, count in failures.items()],
        memory=_memory(deployment.decode, setup.fullest[0], chip.gpu.hbm_bytes),
        prefill_memory=_memory(pools[1], setup.fullest[1], chip.gpu.hbm_bytes) if prefill else None,
        kv_tiers=_kv_tiers(service),
        step_time=step_times(books),
        bottleneck=bottleneck(service, books, metrics),
        stats=stats,
        profile=profile(deployment.cost.cluster, books, requests, stats),
        **more,
    )
    result._requests = requests
    return result


def _pool_plan(pool: Pool) -> PoolPlan:
    plan = pool.program.plan
    return PoolPlan(**asdict(plan), micro_batches=pool.micro_batches, gpus=plan.gpus)


def _memory(pool: Pool, fullest: Footprint, hbm_bytes: int) -> Memory:
    tokens = pool.cache.blocks * pool.cache.block_size
    cache_bytes = round(tokens * fullest.cache.per_token)
    left = hbm_bytes - fullest.weights - fullest.activations - cache_bytes
    return Memory(
        hbm_bytes=hbm_bytes,
        weights_bytes=fullest.weights,
        offloaded_weights_bytes=fullest.offloaded,
        activations_bytes=fullest.activations,
        reserve_bytes=max(left, fullest.reserve),
        kv_cache_bytes=cache_bytes,
        kv_bytes_per_token=round(fullest.cache.per_token),
        kv_capacity_tokens=tokens,
    )


def _kv_tiers(service: Service) -> list[KvTier]:
    size = service.deployment.engine.block_size
    tiers = (group.cache.tiers for replica in service.replicas for group in replica.groups)
    return [
        KvTier(
            tier=alike[0].name,
            capacity_tokens=max(tier.capacity for tier in alike) * size,
            peak_tokens=max(tier.peak for tier in alike) * size,
            restored_tokens=sum(tier.restored for tier in alike) * size,
        )
        for alike in zip(*tiers, strict=True)
    ]
