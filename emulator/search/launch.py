"""Commands for a plan: ours that reproduces it, and the engines' that serve one replica of it."""

import json
import shlex
from typing import Any

from emulator.options import flag
from emulator.speculation.choice import draft_method
from parallelism.plan import Plan
from topologies.units import GB, ceil_div

GIB = 2**30
DRAFTERS = {
    "ngram": ("ngram", "NGRAM"),
    "mtp": ("mtp", "EAGLE"),
    "model": ("draft_model", "STANDALONE"),
}
"""As vLLM and SGLang name them."""


def simulate_command(given: dict[str, Any]) -> str:
    options = {flag(name): value for name, value in given.items() if name != "model"}
    return _command(["superchip", "simulate", str(given["model"])], options)


def launch_commands(plan: Plan, inputs: dict[str, Any], node_gpus: int) -> dict[str, str]:
    """Across nodes, each also needs the engine's rank and address flags. vLLM spreads experts over
    all of a stage's GPUs or none, so it has no command for an `ep` in between, nor for a tree."""
    model, groups, nodes = (
        str(inputs["model"]),
        plan.attention_dp,
        ceil_div(plan.replica_gpus, node_gpus),
    )
    offload_gib = inputs["cpu_offload_gb"] * GB / GIB
    fp8_cache = inputs["kv"] == "fp8"
    vllm_drafts, sglang_drafts = _speculation(inputs) if "draft" in inputs else (None, {})
    commands = {}
    if plan.ep in (1, plan.stage_gpus) and inputs.get("draft_paths", 1) == 1:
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
                "--speculative-config": vllm_drafts,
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
        }
        | sglang_drafts,
    )
    return commands


def _speculation(inputs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """vLLM's configuration, and SGLang's options."""
    draft, depth, paths = (inputs[name] for name in ("draft", "draft_tokens", "draft_paths"))
    method, algorithm = DRAFTERS[draft_method(draft) or ""]
    separate = method == "draft_model"
    config = {"method": method, "num_speculative_tokens": depth}
    return json.dumps(config | ({"model": draft} if separate else {})), {
        "--speculative-algorithm": algorithm,
        "--speculative-draft-model-path": separate and draft,
        "--speculative-num-steps": method != "ngram" and depth,
        "--speculative-eagle-topk": method != "ngram" and paths,
        "--speculative-num-draft-tokens": depth * paths + 1,
    }


def _command(words: list[str], options: dict[str, Any]) -> str:
    """An option that is False or zero is left out, unless zero is what was asked for."""
    for name, value in options.items():
        if value is True:
            words.append(name)
        elif value or name == "--step-overhead-ms":
            words += [name, str(value)]
    return shlex.join(words)
