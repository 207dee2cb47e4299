"""The wgpu kernels on this machine's GPU, beside PyTorch if that sees a CUDA device.

    python benchmarks/gpu.py                    everything; needs a GPU with 24 GB
    python benchmarks/gpu.py ranks              or some of: products, ranks, dense, moe
    python benchmarks/gpu.py dense --profile    with each kernel's share of a step

Weights are seeded. `ranks` times `emulator.run`; the others time single steps with no scheduler.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from decode import has_cuda

import emulator
from emulator.speculation.tree import Tree
from parallelism.execution import compile_program
from parallelism.plan import Plan
from parallelism.sharding import shard
from runtime.models.catalog import find_model
from runtime.models.miniature import miniature
from runtime.providers.base import Chunk
from runtime.providers.choice import open_provider
from runtime.providers.webgpu.device import open_device
from runtime.weights.seeded import SeededWeights

PAGE = 16
SCRATCH = tempfile.TemporaryDirectory()
LLAMA = "meta-llama/Llama-3.1-8B"
STARRED = {
    "heads": 72,
    "given_kv_heads": 72,
    "given_head_size": 8,
    "ffn": 1584,
    "vocabulary": 49_176,
}
"""SmolLM2-135M's width and depth, with heads, FFN and vocabulary that divide by 72."""


def seconds(work, budget=0.3):
    """The median call, after as long a warm-up: an idle GPU lowers its clock."""
    work()
    times, started = [], perf_counter()
    while len(times) < 4 or perf_counter() - started < 2 * budget:
        before = perf_counter()
        work()
        times.append(perf_counter() - before)
    return median(times[len(times) // 2 :])


def config_file(**fields):
    path = Path(tempfile.mkdtemp(dir=SCRATCH.name)) / "config.json"
    path.write_text(json.dumps(fields))
    return path


def resized(model, **fields):
    return config_file(**model.config.model_dump(exclude_defaults=True) | fields)


def load(model, **plan):
    program = shard(find_model(model).graph(), Plan(**plan))
    provider = open_provider("wgpu")
    return provider, compile_program(program, provider, SeededWeights(0), PAGE)


def batch(requests, context, tokens=1, groups=1):
    """Each request with pages of its own, and that many new tokens after its context."""
    pages, rng = (context + tokens) // PAGE + 4, np.random.default_rng(0)
    return [
        Chunk(
            rng.integers(256, size=tokens).tolist(),
            context,
            list(range(i * pages, (i + 1) * pages)),
            i % groups,
        )
        for i in range(requests)
    ]


def by_kernel(kernel, chunks):
    """The seconds of each of a step's shaders, over all its dispatches, with how many those are."""
    kernel.execute(chunks)
    _, shape = kernel._fit(chunks, 2048)[-1]
    bound, device, alike = kernel._bind(shape), open_device(), defaultdict(list)
    for dispatch, command in zip(bound._dispatches, bound._commands, strict=True):
        # The experts' kernels pass a list of jobs along, so they cannot be repeated apart.
        op = dispatch.node.op.name
        alike[op, "" if op == "experts" else dispatch.shader.template].append(command)
    times = {}
    for name, commands in alike.items():
        repeats = max(256 // len(commands), 1)

        def submit(commands=commands * repeats):
            encoded = device.encode(commands)[0].finish()
            started = perf_counter()
            device.queue.submit([encoded])
            device.mapper.wait()
            return perf_counter() - started

        times[name] = (min(submit() for _ in range(4)) / repeats, len(commands))
    return times


def step(label, kernel, chunks, flops=0):
    taken = seconds(lambda: kernel.execute(chunks))
    rate = (
        f"{flops / taken / 1e12:.1f} TFLOP/s" if flops else f"{len(chunks) / taken:,.0f} tokens/s"
    )
    print(f"  {label:40} {taken * 1e3:8.2f} ms a step, {rate}", flush=True)
    if arguments.profile:
        ranked = sorted(by_kernel(kernel, chunks).items(), key=lambda item: -item[1][0])
        for (op, template), (spent, count) in ranked[:10]:
            print(f"      {op:24} {template:18} {count:4} x {spent / count * 1e6:8.1f} us")


def products():
    """The MLP's gate and up projections of a model with 8 layers, so that no cache holds them."""
    hidden, ffn, rows = 4096, 14336, 2048
    provider, kernel = load(resized(find_model(LLAMA), layers=8, vocabulary=256))
    gemv, gemm = (
        max(by_kernel(kernel, batch(1, 0, tokens)).values())[0] / 8 for tokens in (1, rows)
    )
    provider.shutdown()
    rate, speed = 4 * hidden * ffn / gemv, 4 * hidden * ffn * rows / gemm
    print(f"GEMV {rate / 1e9:,.0f} GB/s; GEMM {speed / 1e12:.1f} TFLOP/s")
    if has_cuda():
        import torch

        def timed(work):
            return seconds(lambda: [[work() for _ in range(10)], torch.cuda.synchronize()]) / 10

        x, w, a, b = (
            torch.randn(size, device="cuda")
            for size in ((rows, hidden), (2 * ffn, hidden), 2**28, 2**28)
        )
        copy = 2**31 / timed(lambda: b.copy_(a))
        cublas = 4 * hidden * ffn * rows / timed(lambda: x @ w.T)
        print(f"  PyTorch copies {copy / 1e9:,.0f} GB/s: GEMV has {rate / copy:.0%} of that")
        print(f"  cuBLAS in float32 {cublas / 1e12:.1f} TFLOP/s: GEMM has {speed / cublas:.0%}")


def ranks():
    def speed(model, **options):
        options |= {"chip": "gb200-nvl72", "provider": "wgpu", "isl": 16, "random_weights": True}
        runs = (emulator.run(model, **options).provider.decode_tokens_per_s for _ in range(3))
        return max(runs)

    starred = resized(find_model("HuggingFaceTB/SmolLM2-135M-Instruct"), **STARRED)
    one, all_ = (speed(starred, tp=tp, osl=256) for tp in (1, 72))
    print(f"SmolLM2's size: tp 1 {one:,.0f} tokens/s, tp 72 {all_:,.0f}; {one / all_:.2f} x")
    # As a model of its own, since the real one does not fit one GPU.
    small = resized(miniature(find_model("deepseek-ai/DeepSeek-R1")))
    one, all_ = (speed(small, ep=ep, requests=72, osl=64) for ep in (1, 72))
    print(f"DeepSeek miniature: ep 1 {one:,.0f} tokens/s, ep 72 {all_:,.0f}; {one / all_:.2f} x")
    for n in (1, 72) if arguments.profile else ():
        step(f"tp {n}", load(starred, tp=n)[1], batch(1, 128))
        step(f"ep {n}", load(small, ep=n, attention_dp=n)[1], batch(72, 48, groups=n))


def dense():
    model = LLAMA
    print(f"{model} at tp 8")
    provider, kernel = load(model, tp=8)
    config = find_model(model).config
    weights = find_model(model).graph().parameters() - 2 * config.vocabulary * config.hidden
    attention = 2 * 2048 * config.hidden * config.layers
    step("prefill of 2,048 tokens", kernel, batch(1, 0, 2048), 2048 * (2 * weights + attention))
    for requests in (1, 4, 8, 16, 32):
        step(f"batch {requests}, context 256", kernel, batch(requests, 256))
    step("batch 1, context 8,000", kernel, batch(1, 8000))
    for paths, depth in ((1, 3), (3, 5), (8, 5)):
        tree = Tree(0, [[path] * depth for path in range(paths)])
        step(f"a tree of {len(tree.tokens)} nodes", kernel, [tree.chunk(256, list(range(32)))])
    provider.shutdown()


def moe():
    print("A quarter of Qwen3-30B-A3B's layers at tp 2, ep 8")
    model = resized(find_model("Qwen/Qwen3-30B-A3B"), layers=12)
    provider, kernel = load(model, tp=2, ep=8, attention_dp=4)
    for requests in (1, 32):
        step(f"batch {requests}, context 256", kernel, batch(requests, 256, groups=4))
    graph, config = find_model(model).graph(), find_model(model).config
    weights = graph.parameters(active=True) - 2 * config.vocabulary * config.hidden
    step("prefill of 2,048 tokens", kernel, batch(1, 0, 2048), 2048 * 2 * weights)
    provider.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["products", "ranks", "dense", "moe"])
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    print(open_device().name)
    for part in arguments.parts:
        {"products": products, "ranks": ranks, "dense": dense, "moe": moe}[part]()
