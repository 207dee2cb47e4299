"""Every feature, through the command line and through Python, on a small and a large input.

    python benchmarks/features.py              all of them, in about 5 minutes on 2 cores
    python benchmarks/features.py plan trace   those whose names have one of these words

The command's time is the whole process's. Python's is the call's, in a new process that has loaded
the function. The memory is the command's peak, without worker processes.
"""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from replay import measure, trace

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
SMOL, QWEN, KIMI = "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-32B", "moonshotai/Kimi-K2.5"
OSS, DEEPSEEK, RACK = "openai/gpt-oss-120b", "deepseek-ai/DeepSeek-R1", "--chip gb200-nvl72"
MIXED = "--min-length-ratio 0.3"
BUSY = f"{KIMI} {RACK} --ep 48 {MIXED} --concurrency 3000"
NAMES = {"graph export": "export_graph", "graph expand": "expand_graph"}
CALL = """
import json, sys, time, emulator
name, subjects, options = json.loads(sys.argv[1])
function, started = getattr(emulator, name), time.perf_counter()
function(*subjects, **options)
print(time.perf_counter() - started)
"""
ONNX = """
import sys, time, numpy as np, onnx.parser, emulator
model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> net (float[N, 16, 64, 64] '
    'x, float[32, 16, 3, 3] w) => (float[N, 32, 62, 62] y) { c = Conv(x, w) y = Relu(c) }')
arrays = [np.ones(shape, np.float32) for shape in ((int(sys.argv[1]), 16, 64, 64), (32, 16, 3, 3))]
function, started = emulator.run_onnx, time.perf_counter()
function(model, arrays, chip="gb200-8gpu")
print(time.perf_counter() - started)
"""


def cases(folder):
    """A name, the command, and its arguments for each size. Later ones read what earlier saved."""
    short, long = (trace(folder, requests, 256) for requests in (1000, 300_000))
    header, *rows = (EXAMPLES / "hopper.csv").read_text().split("\n\n")[-1].splitlines()
    (folder / "few.csv").write_text("\n".join([header, *rows[2:4]]))
    (folder / "many.csv").write_text("\n".join([header, *rows * 10]))
    graph = [sys.executable, "-m", "emulator", "graph", "export"]
    for name, model in (("small", SMOL), ("large", KIMI)):
        (folder / f"{name}-graph.json").write_bytes(subprocess.check_output([*graph, model]))

    def sizes(common, small, large):
        return f"{common} {small}", f"{common} {large}"

    pools = f"{OSS} {RACK} --tp 2 --dp 6 --prefill-tp 1 --prefill-dp 8 {MIXED}"
    seeded, served = f"{SMOL} --random-weights", f"{QWEN} --gpus 8 --tp 1"
    users = ("--concurrency 50", "--concurrency 3000")
    out = f"{folder}/out"
    return [
        ("chips", "chips", "gh200", ""),
        ("models", "models", KIMI, ""),
        ("simulate", "simulate", f"{QWEN} --save {out}-s.json", f"{BUSY} --save {out}-l.json"),
        ("trace", "simulate", *sizes(served, f"--trace {short}", f"--trace {long}")),
        ("pools", "simulate", *sizes(pools, *users)),
        ("pipeline", "simulate", *sizes(f"{KIMI} {RACK} --tp 4 --pp 6 {MIXED}", *users)),
        ("offload", "simulate", *sizes(f"{OSS} --cpu-offload-gb 20 --kv-offload-gb 200", *users)),
        (
            "speculation",
            "simulate",
            *sizes(f"{DEEPSEEK} {RACK} --ep 36 --draft mtp {MIXED}", *users),
        ),
        (
            "csv",
            "simulate",
            *sizes(f"{served} --csv {out}.csv", f"--trace {short}", f"--trace {long}"),
        ),
        ("timeline", "simulate", f"{QWEN} --timeline {out}.json", f"{BUSY} --timeline {out}.json"),
        ("report", "report", *sizes(f"--html {out}.html", f"{out}-s.json", f"{out}-l.json")),
        ("plan", "plan", f"{QWEN} --chip gh200-nvl2 --tpot 25", f"{KIMI} {RACK} --tpot 40 {MIXED}"),
        ("validate", "validate", f"{folder}/few.csv", f"{folder}/many.csv"),
        (
            "calibrate",
            "calibrate",
            *sizes(f"--save {out}.json", f"{folder}/few.csv", EXAMPLES / "hopper.csv"),
        ),
        ("run", "run", *sizes(seeded, "--isl 8 --osl 8", "--isl 100 --osl 32 --requests 8")),
        (
            "run, NumPy",
            "run",
            *sizes(
                f"{seeded} --provider numpy", "--isl 8 --osl 8", "--isl 100 --osl 32 --requests 8"
            ),
        ),
        (
            "run, drafts",
            "run",
            *sizes(f"{seeded} --draft ngram --draft-paths 3", "--isl 8 --osl 8", "--osl 64"),
        ),
        ("verify", "verify", *sizes(f"{OSS} {RACK} --miniature", "--tp 2", "--tp 2 --ep 64")),
        ("graph export", "graph export", SMOL, KIMI),
        (
            "graph expand",
            "graph expand",
            *(f"{folder}/{size}-graph.json" for size in ("small", "large")),
        ),
        ("bench", "bench", "--in-channels 64 --out-channels 64 --columns 64 --tile 64", ""),
    ]


def through_python(command, words):
    subjects, options = [], {}
    while words:
        word, *words = words
        if not word.startswith("--"):
            subjects.append(word)
        else:
            is_switch = word in ("--miniature", "--random-weights")
            options[word[2:].replace("-", "_")] = is_switch or words.pop(0)
    options |= {"tile": [options["tile"]]} if "tile" in options else {}
    call = json.dumps([NAMES.get(command, command), subjects, options])
    return float(
        subprocess.run([sys.executable, "-c", CALL, call], capture_output=True, check=True).stdout
    )


def main(folder, wanted):
    program = [sys.executable, "-m", "emulator"]
    print(f"--help: {measure([*program, '--help'], 5).wall:.2f} s")
    print("| Feature | Small: command, Python, memory | Large: command, Python, memory |")
    for name, command, *sizes in cases(folder):
        if not wanted or any(word in name for word in wanted):
            cells = []
            for words in map(shlex.split, sizes):
                usage = measure([*program, *command.split(), *words], 1)
                seconds = through_python(command, words)
                cells.append(f"{usage.wall:.1f} s, {seconds:.2f} s, {usage.megabytes:,.0f} MB")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if not wanted or "onnx" in wanted:  # It has no command.
        scripts = [[sys.executable, "-c", ONNX, batch] for batch in ("1", "200")]
        cells = [
            f"-, {float(subprocess.check_output(s)):.2f} s, {measure(s, 1).megabytes:,.0f} MB"
            for s in scripts
        ]
        print(f"| onnx | {' | '.join(cells)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:])
