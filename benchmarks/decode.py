"""Batch-1 decode speed of `superchip run` in host time, beside compiled transformers.

    python benchmarks/decode.py            both shapes; needs a GPU with 20 GB
    python benchmarks/decode.py --small    SmolLM2 only, which suits a CPU adapter

transformers is timed if PyTorch sees a CUDA device: unsharded, bf16, static cache, compiled.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
from statistics import median
from time import perf_counter

from runtime.models.catalog import find_model

CASES = (("HuggingFaceTB/SmolLM2-135M-Instruct", 3), ("meta-llama/Llama-3.1-8B", 8))
TOKENS_IN, TOKENS_OUT = 128, 256


def superchip(model, tp):
    """The real command in a process of its own, so that nothing is warm."""
    options = f"--chip gb200-nvl72 --tp {tp} --isl {TOKENS_IN} --osl {TOKENS_OUT} --mode timed"
    command = [sys.executable, "-m", "emulator", "run", model, *options.split()]
    command += ["--random-weights", "--provider", "wgpu", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def transformers(model):
    """Tokens a second after the first, from the best of three warm runs."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    shape = find_model(model).config
    config = LlamaConfig(
        hidden_size=shape.hidden,
        intermediate_size=shape.ffn,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
        eos_token_id=None,
    )
    with torch.device("cuda"):
        network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(shape.vocabulary, (1, TOKENS_IN))

    def seconds(tokens):
        started = perf_counter()
        network.generate(
            prompt, max_new_tokens=tokens, do_sample=False, cache_implementation="static"
        )
        torch.cuda.synchronize()
        return perf_counter() - started

    whole = min(seconds(TOKENS_OUT) for _ in range(5))  # The first two compile and capture.
    return (TOKENS_OUT - 1) / (whole - min(seconds(1) for _ in range(3)))


def has_cuda():
    if importlib.util.find_spec("torch") and importlib.util.find_spec("transformers"):
        import torch

        return torch.cuda.is_available()
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for model, tp in CASES[: 1 if arguments.small else None]:
        results = [superchip(model, tp) for _ in range(arguments.repeats)]
        providers = [result["provider"] for result in results]
        speeds = [provider["decode_tokens_per_s"] for provider in providers]
        print(f"{model} at tp {tp} on {providers[0]['adapter']}")
        print(
            f"  superchip     {median(speeds):7.1f} tokens/s ({min(speeds):.1f} to "
            f"{max(speeds):.1f}); loading {providers[-1]['load_time_ms'] / 1e3:.1f} s, "
            f"whole run {results[-1]['stats']['wall_clock_time_ms'] / 1e3:.1f} s",
            flush=True,
        )
        if has_cuda():
            peer = transformers(model)
            print(f"  transformers  {peer:7.1f} tokens/s; ratio {median(speeds) / peer:.2f}")


if __name__ == "__main__":
    main()
