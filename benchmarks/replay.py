"""Trace replay: `superchip simulate` beside NVIDIA's AISimulate, in the same run.

    python -m venv /tmp/peer && /tmp/peer/bin/pip install --pre --only-binary :all: aisimulate
    python benchmarks/replay.py --peer /tmp/peer/bin/aisimulate

Both tools run as commands. A warm rate is the requests that a long trace adds over a short one,
divided by the CPU time that they add, so start-up counts for neither.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from time import perf_counter

LLAMA = "meta-llama/Meta-Llama-3.1-70B"
REPLAY = f"{LLAMA} --chip h200-sxm --gpus 16 --tp 4 --max-num-seqs 256"
DEEPSEEK = "deepseek-ai/DeepSeek-R1 --chip gb200-nvl72"
OTHERS = {
    "attention-DP, ep 72": f"{DEEPSEEK} --ep 72",
    "separate pools": f"{REPLAY} --prefill-tp 4 --prefill-dp 2",
    "both": f"{DEEPSEEK} --ep 32 --prefill-ep 8 --prefill-dp 2",
    "least-loaded router": f"{REPLAY} --router least-loaded",
    "pp 2": f"{REPLAY} --pp 2",
    "speculation": f"{REPLAY} --draft meta-llama/Llama-3.1-8B",
}
RATES = {256: 20, 1024: 12}
SHORT, LONG = 10, 30_000


@dataclass
class Usage:
    wall: float
    cpu: float
    megabytes: float


def measure(command, repeats):
    """The quickest of several runs."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    runs = []
    for _ in range(repeats):
        started = perf_counter()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        _, status, used = os.wait4(subprocess.Popen(command, env=environment, **quiet).pid, 0)
        if status:
            sys.exit(f"Failed: {' '.join(map(str, command))}")
        cpu = used.ru_utime + used.ru_stime
        runs.append(Usage(perf_counter() - started, cpu, used.ru_maxrss * 1024 / 1e6))
    return min(runs, key=lambda usage: usage.cpu)


def trace(folder, requests, osl):
    """In Mooncake's format, with no shared prefixes."""
    path = folder / f"{requests}-{osl}.jsonl"
    if not path.exists():
        rng, ids, time = random.Random(0), count(), 0.0
        with path.open("w") as file:
            for _ in range(requests):
                time += rng.expovariate(RATES[osl]) * 1000
                prompt, output = rng.randint(512, 1536), rng.randint(osl // 2, osl * 3 // 2)
                row = {"timestamp": round(time), "input_length": prompt, "output_length": output}
                row["hash_ids"] = list(islice(ids, -(-prompt // 512)))
                print(json.dumps(row), file=file)
    return path


def ours(path, options=REPLAY):
    return [sys.executable, "-m", "emulator", "simulate", *options.split(), "--trace", path]


def theirs(path, program):
    workers = {
        "parallelism": {"replicas": 4, "tensor": 4},
        "scheduler": {"max_batched_tokens": 8192, "max_sequences": 256},
    }
    engine = {"mode": "aggregated", "model": LLAMA, "hardware": "h200_sxm", "backend": "vllm"}
    source = {"type": "trace", "format": "mooncake", "paths": [str(path)]}
    config = {
        "traffic": {"source": source, "load": {"type": "trace_timestamps"}},
        "engine": engine | {"workers": {"aggregated": workers}},
    }
    (file := path.with_suffix(".yaml")).write_text(json.dumps(config))
    return [program, "predict", "-c", file, "--output-dir", path.parent / "out", "--overwrite"]


def warm_rate(folder, osl, command, argument):
    short, long = (measure(command(trace(folder, n, osl), argument), 3) for n in (SHORT, LONG))
    return (LONG - SHORT) / (long.cpu - short.cpu), short.wall


def main(folder, peer):
    rates = {}
    for osl in RATES:
        rates[osl], cold = warm_rate(folder, osl, ours, REPLAY)
        print(f"{osl} out: {rates[osl]:,.0f} requests per CPU second; first answer {cold:.2f} s")
        if peer:
            rate, peer_cold = warm_rate(folder, osl, theirs, peer)
            print(f"  AISimulate: {rate:,.0f}; {peer_cold:.2f} s", end="; ")
            print(f"ratios {rates[osl] / rate:.1f} and {cold / peer_cold:.2f}")
    for name, options in OTHERS.items():
        rate, _ = warm_rate(folder, 256, ours, options)
        print(f"{name}: {rate:,.0f}, which is {rates[256] / rate:.2f} times as slow")
    small, large = (measure(ours(trace(folder, n, 1024)), 2) for n in (100_000, 1_000_000))
    print(f"100,000 requests: {small.wall:.1f} s, {small.megabytes:.0f} MB")
    print(
        f"1,000,000: {large.wall:.1f} s ({large.wall / small.wall:.1f} x), {large.megabytes:.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", help="the aisimulate program")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().peer)
