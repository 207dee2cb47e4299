"""`superchip run` on models that are larger than its budgets.

    python benchmarks/spill.py stream    decode speed with half the model on the device; needs a GPU
    python benchmarks/spill.py memory    the process's peak anonymous memory; needs Linux

Each exits with 1 if it misses its target.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from runtime.providers.webgpu.device import open_device
from topologies.units import GB, MIB, format_bytes

LLAMA, LLAMA_BYTES = "meta-llama/Llama-3.1-8B", 2 * 8_030_261_248
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def run(model, options, watch=lambda pid: None):
    """The real command in a process of its own, which is watched a hundred times a second."""
    command = [sys.executable, "-m", "emulator", "run", model, "--chip", "gb200-nvl72", *options]
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen([*command, "--provider", "wgpu", "--json"], stdout=output) as process:
            while process.poll() is None:
                watch(process.pid)
                time.sleep(0.01)
        if process.returncode:
            sys.exit(process.returncode)
        output.seek(0)
        result = json.load(output)
    provider, store = result["provider"], result["stats"]["vram_store"]
    names = ("vram_used", "ram_used", "disk_used", "vram_peak", "ram_peak")
    print(f"{model} {' '.join(options)}\n  on {provider['adapter']}")
    print(" ", ", ".join(f"{name} {format_bytes(store[f'{name}_bytes'])}" for name in names))
    print(
        f"  {provider['decode_tokens_per_s']:.2f} tokens/s, "
        f"after {provider['load_time_ms'] / 1e3:.1f} s of loading"
    )
    return result


def upload_rates(window=128 * MIB, windows=16):
    """Bytes a second from RAM to the device, best of five, with more data than any cache holds."""
    device = open_device()
    memory, data = device.memory(), np.ones((windows, window), np.uint8)
    target = memory.create(window, texture=False)

    def write_buffer(storage, offset, piece):
        device.queue.write_buffer(storage, offset, piece)
        device.queue.submit([])

    def rate(upload):
        started = time.perf_counter()
        for piece in data:
            upload(target, 0, piece)
        device.mapper.wait()
        return data.size / (time.perf_counter() - started)

    ways = {"write_buffer": write_buffer, "staging ring": memory.upload}
    return {name: max(rate(upload) for _ in range(5)) for name, upload in ways.items()}


def stream():
    budget = LLAMA_BYTES // 2
    options = f"--tp 8 --random-weights --isl 128 --osl 16 --vram-budget {budget}".split()
    speed = run(LLAMA, options)["provider"]["decode_tokens_per_s"]
    rates = upload_rates()
    print("  upload:", ", ".join(f"{name} {rate / GB:.1f} GB/s" for name, rate in rates.items()))
    bound = max(rates.values()) / (LLAMA_BYTES - budget)
    print(f"  {speed / bound:.2f} of best upload rate / (model - budget); the target is 0.7")
    return speed >= 0.7 * bound


def memory():
    samples = []

    def watch(pid):
        # Some drivers keep their buffers in shared memory, which is no more backed by a file.
        status = Path(f"/proc/{pid}/status").read_text()
        samples.append(1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))))

    options = ["--tp", "2", "--ep", "4", "--osl", "8", "--prompt", "The capital of France is"]
    plain = run(GRANITE, options, watch)
    print(f"  peak anonymous memory {format_bytes(max(samples))}")
    samples.clear()
    tight = run(GRANITE, [*options, "--vram-budget", "512MiB", "--ram-budget", "512MiB"], watch)
    same = all(tight[key] == plain[key] for key in ("outputs", "metrics"))
    print(f"  peak anonymous memory {format_bytes(max(samples))}; the target is under 2.5 GB")
    print(f"  {'the same' if same else 'DIFFERENT'} tokens and simulated times")
    return same and max(samples) < 2.5 * GB


def main():
    checks = {"stream": stream, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=checks)
    sys.exit(0 if checks[parser.parse_args().check]() else 1)


if __name__ == "__main__":
    main()
