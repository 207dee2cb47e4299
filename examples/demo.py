"""Generates text with SmolLM2 on 12 virtual GB200 GPUs: tp 3, pp 2, dp 2."""

import subprocess
import sys

from runtime.weights.hub import HubError, fetch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ("The capital of France is", "def fibonacci(n):", "Water boils at 100 degrees because")

command = [sys.executable, "-m", "emulator", "run", MODEL, "--chip", "gb200-nvl72"]
command += ["--tp", "3", "--pp", "2", "--dp", "2", "--osl", "24"]
command += [word for prompt in PROMPTS for word in ("--prompt", prompt)]
try:
    fetch(MODEL, ["config.json", "tokenizer.json", "model.safetensors"])
except HubError:
    print("The Hugging Face Hub cannot be reached, so the demo uses seeded random weights.")
    print("Its tokens mean nothing; the sharding, kernels and times are the same.\n", flush=True)
    command.append("--random-weights")
sys.exit(subprocess.call(command))
