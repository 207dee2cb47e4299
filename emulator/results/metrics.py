"""Latencies and throughputs, as `vllm bench serve` defines them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from emulator.results.gaps import Gaps
from emulator.serving.service import Service
from reports.records import Metrics, RequestTable
from topologies.units import MS

PERCENTILES = {"median": 50, "p90": 90, "p99": 99}


def token_gaps(service: Service) -> Gaps:
    runs = b"".join(batch.gaps for replica in service.decoders for batch in replica.batches)
    return Gaps(np.frombuffer(runs).reshape(-1, 4))


def measure(service: Service, gpus: int) -> tuple[Metrics, RequestTable]:
    requests = service.requests
    arrival = np.fromiter([r.arrival for r in requests], float)
    first = np.fromiter([r.first_token for r in requests], float)
    finished = np.fromiter([r.finished for r in requests], float)
    output = np.fromiter([r.generated for r in requests], int)
    cached = np.fromiter([r.cached for r in requests], int)
    preemptions = np.fromiter([r.preemptions for r in requests], int)
    prompt, measured = service.prompts, service.measured
    done = measured & ~np.isnan(finished)
    if service.deployment.cost.mode == "functional":
        first = np.full_like(first, np.nan)
        finished = first
    latencies = {
        "ttft": (first - arrival) / MS,
        "tpot": (finished - first) / np.where(output > 1, output - 1, np.nan) / MS,
        "e2el": (finished - arrival) / MS,
    }

    figures: dict[str, float] = {}
    for name, values in latencies.items():
        if (defined := values[done & ~np.isnan(values)]).size:
            figures[f"mean_{name}_ms"] = defined.mean()
            found = np.percentile(defined, list(PERCENTILES.values()))
            figures |= {f"{k}_{name}_ms": v for k, v in zip(PERCENTILES, found, strict=True)}
    duration = 0.0
    if figures:
        duration = finished[done].max() - arrival[done].min()
        figures["request_throughput"] = done.sum() / duration
        figures["output_throughput"] = output[done].sum() / duration
        figures["output_throughput_per_gpu"] = figures["output_throughput"] / gpus
    if "mean_tpot_ms" in figures:
        figures["output_throughput_per_user"] = 1 / (figures["mean_tpot_ms"] * MS)
        gaps = token_gaps(service)
        figures["mean_itl_ms"] = gaps.mean() / MS
        figures |= {f"{k}_itl_ms": gaps.percentile(p) / MS for k, p in PERCENTILES.items()}

    metrics = Metrics(
        completed=done.sum(),
        failed=measured.sum() - done.sum(),
        total_input_tokens=prompt[done].sum(),
        total_output_tokens=output[done].sum(),
        duration_s=duration,
        prefix_hit_rate=cached[done].sum() / prompt[done].sum() if done.any() else None,
        preemptions=preemptions[done].sum(),
        **figures,
    )
    columns: dict[str, NDArray[Any] | list[str]] = {
        "id": np.arange(len(requests)),
        "measured": measured,
        "arrival_s": arrival,
        "input_tokens": prompt,
        "output_tokens": output,
        "cached_tokens": cached,
        **{f"{name}_ms": values for name, values in latencies.items()},
        "preemptions": preemptions,
        "failure": [request.failure or "" for request in requests],
    }
    return metrics, RequestTable(columns)
