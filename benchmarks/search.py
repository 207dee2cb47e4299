"""Plan search: `superchip plan` beside NVIDIA's aiconfigurator, in the same run.

python benchmarks/search.py --peer /tmp/peer/bin/aiconfigurator    (see replay.py to install it)
"""

import argparse
import json
import subprocess
import sys

from replay import measure

SEARCHES = (
    ("Qwen/Qwen3-32B-FP8", "h200-sxm", "h200_sxm", 32, "--isl 4000 --osl 500 --ttft 300 --tpot 10"),
    (
        "deepseek-ai/DeepSeek-R1",
        "gb200-nvl72",
        "gb200",
        72,
        "--isl 4000 --osl 1000 --ttft 2000 --tpot 30",
    ),
)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--peer", help="the aiconfigurator program")
peer = parser.parse_args().peer
for model, chip, system, gpus, goal in SEARCHES:
    ours = [
        sys.executable,
        "-m",
        "emulator",
        "plan",
        model,
        *f"--chip {chip} --gpus {gpus} {goal}".split(),
    ]
    found = json.loads(subprocess.run([*ours, "--json"], capture_output=True, check=True).stdout)
    seconds = measure(ours, 2).wall
    print(f"{model}: {seconds:.1f} s for {found['layouts']:,} layouts", flush=True)
    if peer:
        options = f"cli default --model-path {model} --total-gpus {gpus} --system {system} {goal}"
        theirs = measure([peer, *options.split()], 1).wall
        print(f"  aiconfigurator: {theirs:.1f} s; ratio {seconds / theirs:.2f}", flush=True)
