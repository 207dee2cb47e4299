"""Commands for a plan: ours that reproduces it, and the engines' that serve one replica of it."""

import shlex
from typing import Any

from emulator.options import flag
from parallelism.plan import Plan
from topologies.units import GB, ceil_div

GIB = 2**30


def simulate_command(given: dict[str, Any]) -> str:
    options = {flag(name): value for name, value in given.items() if name != "model"}
    return _command(["superchip", "simulate", str(given["model"])], options)


def launch_commands(plan: Plan, inputs: dict[str, Any], node_gpus: int) -> dict[str, str]:
    """Across nodes, each also needs the engine's rank and address flags. vLLM spreads experts over
    all of a stage's GPUs or none, so it has no command for an `ep` in between."""
    model, groups, nodes = (
        str(inputs["model"]),
        plan.attention_dp,
        ceil_div(plan.replica_gpus, node_gpus),
    )
    offload_gib = inputs["cpu_offload_gb"] * GB / GIB
    fp8_cache = inputs["kv"] == "fp8"
    commands = {}
    if plan.ep in (1, plan.stage_gpus):
        commands["vllm"] = _command(
            ["vllm", "serve", model],
            {
                "--tensor-parallel-size": plan.tp,
                "--pipeline-parallel-size": plan.pp > 1 and plan.pp,
                "--data-parallel-size": groups > 1 and groups,
                "--enable-expert-parallel": plan.ep > 1,
                "--max-num-seqs": inputs["max_num_seqs"],
                "--max-num-batched-tokens": inputs["max_num_batched_tokens"],
                "--max-model-len": inputs["max_model_len"],
                "--kv-cache-dtype": fp8_cache and "fp8",
                "--cpu-offload-gb": round(offload_gib, 2),
            },
        )
    commands["sglang"] = _command(
        ["python", "-m", "sglang.launch_server", "--model-path", model],
        {
            "--tp-size": plan.stage_gpus,  # It counts all of a stage's GPUs.
            "--pp-size": plan.pp > 1 and plan.pp,
            "--dp-size": groups > 1 and groups,
            "--enable-dp-attention": groups > 1,
            "--ep-size": plan.ep > 1 and plan.ep,
            "--nnodes": nodes > 1 and nodes,
            "--context-length": inputs["max_model_len"],
            "--kv-cache-dtype": fp8_cache and "fp8_e4m3",
            "--cpu-offload-gb": int(-(-offload_gib // 1)),
        },
    )
    return commands


def _command(words: list[str], options: dict[str, Any]) -> str:
    """An option that is False or zero is left out, unless zero is what was asked for."""
    for name, value in options.items():
        if value is True:
            words.append(name)
        elif value or name == "--step-overhead-ms":
            words += [name, str(value)]
    return shlex.join(words)
