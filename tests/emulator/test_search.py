import json
import shlex
import subprocess
import sys

import numpy as np
import pytest

import emulator
from emulator.progress import reporter
from emulator.search.launch import launch_commands
from parallelism.plan import Legality, Plan
from runtime.models.catalog import find_model
from tests.support import LLAMA_70B
from topologies.errors import SuperchipError

SMALL = "meta-llama/Llama-3.1-8B"
PAIR = {"chip": "gh200-nvl2", "isl": 2000, "osl": 200}


def exhaustive(model, gpus, ttft, tpot, **options):
    """The most tokens a second per GPU of every layout, ratio of pools and concurrency."""
    legality = Legality(find_model(model).graph())
    layouts = [plan for size in range(1, gpus + 1) for plan in legality.layouts(size)]

    def degrees(plan, dp, prefix=""):
        names = ("tp", "pp", "ep", "attention_dp")
        return {prefix + name: getattr(plan, name) for name in names} | {f"{prefix}dp": dp}

    deployments = [degrees(plan, gpus // plan.gpus) for plan in layouts] + [
        degrees(decode, dp) | degrees(prefill, prefill_dp, "prefill_")
        for decode in layouts
        for prefill in layouts
        for dp in range(1, gpus)
        for prefill_dp in range(1, (gpus - dp * decode.gpus) // prefill.gpus + 1)
    ]
    best = 0
    for deployment in deployments:
        for users in range(1, options["max_num_seqs"] * gpus + 1):
            waves = {"concurrency": users, "warmup_requests": users, "requests": 2 * users}
            try:
                metrics = emulator.simulate(
                    model, gpus=gpus, **deployment, **waves, **options
                ).metrics
            except SuperchipError:
                break
            if metrics.p90_ttft_ms <= ttft and metrics.p90_tpot_ms <= tpot:
                best = max(best, metrics.output_throughput_per_gpu)
            elif metrics.p90_ttft_ms > 2 * ttft or metrics.p90_tpot_ms > 1.3 * tpot:
                break
    return best


@pytest.mark.parametrize(
    ("model", "ttft", "tpot"),
    [(SMALL, 400, 8), ("Qwen/Qwen3-32B", 900, 18), ("Qwen/Qwen3-30B-A3B", 500, 9)],
)
def test_the_winner_is_within_2_percent_of_the_true_best(model, ttft, tpot):
    options = PAIR | {"max_num_seqs": 16, "ttft": ttft, "tpot": tpot}
    found = emulator.plan(model, **options).candidates[0]
    assert found.meets_limits
    assert found.tokens_per_s_per_gpu >= 0.98 * exhaustive(model, 2, **options) > 0


def test_each_candidates_command_reproduces_it(superchip):
    search = emulator.plan(SMALL, ttft=500, tpot=10, gpu_hour_price=3.6, kv="fp8", **PAIR)
    assert len(search.candidates) >= 3
    merits = [c.metrics.output_throughput_per_gpu for c in search.candidates if c.meets_limits]
    assert merits == sorted(merits, reverse=True)
    for candidate in search.candidates:
        _, out, _ = superchip(*shlex.split(candidate.command)[1:], "--json")
        assert json.loads(out)["metrics"] == candidate.metrics.model_dump()
        assert candidate.ttft_ms == pytest.approx(candidate.metrics.p90_ttft_ms)
        assert candidate.cost_per_million_tokens == pytest.approx(
            1e3 / candidate.tokens_per_s_per_gpu
        )
        assert candidate.tokens_per_joule == pytest.approx(candidate.tokens_per_s_per_gpu / 1000)
    front = np.array([(p.tokens_per_s_per_user, p.tokens_per_s_per_gpu) for p in search.pareto])
    assert (np.diff(front, axis=0) * [1, -1] > 0).all()


def test_given_options_are_held_fixed_and_chips_are_compared():
    search = emulator.plan(
        LLAMA_70B, chip=["h100-sxm", "b200-sxm"], pp=1, tp=2, concurrency=16, osl=64
    )
    points = [*search.candidates, *search.estimates]
    assert {(p.plan.tp, p.plan.pp) for p in points} == {(2, 1)}
    assert {c.concurrency for c in search.candidates} == {16}
    assert search.candidates[0].chip == "b200-sxm"
    assert {p.chip for p in points} == {"h100-sxm", "b200-sxm"}


def test_a_rate_is_carried_by_the_fewest_gpus():
    options = {"chip": "h200-sxm", "isl": 2000, "osl": 200, "rate": 60}
    best = emulator.plan(SMALL, ttft=300, tpot=12, **options).candidates[0]
    assert best.meets_limits
    fewer = best.plan.gpus - 1
    for tp in (tp for tp in (1, 2, 4) if tp <= fewer):
        metrics = emulator.simulate(SMALL, gpus=fewer, tp=tp, requests=1000, **options).metrics
        assert metrics.p90_ttft_ms > 300 or metrics.p90_tpot_ms > 12


def test_offload_is_used_where_it_makes_a_plan_fit():
    best = emulator.plan(LLAMA_70B, chip="gh200-96gb", osl=32).candidates[0]
    assert best.cpu_offload_gb > 50
    assert "--cpu-offload-gb" in best.command


def test_when_nothing_meets_the_limits_it_says_what_is_closest(superchip):
    status, out, _ = superchip("plan", SMALL, "--chip", "gh200-nvl2", "--tpot", 0.5)
    assert status == 1
    assert "The closest is --tp 2" in out
    status, _, err = superchip("plan", SMALL, "--chip", "gh200-nvl2", "--tp", 3)
    assert (status, "Legal sizes" in err) == (2, True)


def test_launch_flags():
    inputs = {"model": "my model", "cpu_offload_gb": 10.0, "kv": "fp8", "max_num_seqs": 8}
    inputs |= {"max_num_batched_tokens": 64, "max_model_len": 99}
    commands = launch_commands(Plan(tp=2, attention_dp=4, ep=8), inputs, node_gpus=4)
    assert commands["vllm"].startswith(
        "vllm serve 'my model' --tensor-parallel-size 2 --data-parallel-size 4 "
        "--enable-expert-parallel"
    )
    assert commands["vllm"].endswith("--cpu-offload-gb 9.31")  # in GiB
    assert (
        "--tp-size 8 --dp-size 4 --enable-dp-attention --ep-size 8 --nnodes 2" in commands["sglang"]
    )
    assert list(launch_commands(Plan(tp=4, ep=2), inputs, node_gpus=4)) == ["sglang"]


@pytest.fixture
def dask(tmp_path):
    """A real scheduler and two workers on loopback."""
    file, quiet = tmp_path / "scheduler.json", {"stderr": subprocess.DEVNULL, "cwd": tmp_path}
    command = [sys.executable, "-m", "dask"]
    common = ["--host", "127.0.0.1", "--scheduler-file", file, "--no-dashboard"]
    common += ["--dashboard-address", "127.0.0.1:0"]
    processes = [subprocess.Popen([*command, "scheduler", "--port", "0", *common], **quiet)]
    worker = [*command, "worker", "--nthreads", "1", "--no-nanny", *common]
    processes += [subprocess.Popen(worker, **quiet) for _ in range(2)]
    try:
        from distributed import Client

        with Client(scheduler_file=str(file), timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield json.loads(file.read_text())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_dask_gives_the_local_result_even_when_a_worker_is_killed(dask):
    (address, workers), options = dask, {"chip": "gb200-8gpu", "ttft": 900, "tpot": 12, "osl": 64}
    timeless = {"best": {"stats": {"wall_clock_time_ms"}}}
    local = emulator.plan("Qwen/Qwen3-30B-A3B", **options).model_dump(exclude=timeless)
    for kill in (False, True):
        token = reporter.set(
            lambda *_, kill=kill: kill and workers[0].kill()
        )  # at the first result
        try:
            remote = emulator.plan("Qwen/Qwen3-30B-A3B", scheduler=address, **options)
        finally:
            reporter.reset(token)
        assert remote.model_dump(exclude=timeless) == local
        assert (workers[0].poll() is not None) == kill


@pytest.mark.parametrize("limits", [{}, {"ttft": 5000}])
def test_a_plan_for_a_rate_carries_it_for_good(limits):
    options = {"chip": "h200-sxm", "tp": 2, "pp": 1}
    best = emulator.plan("Qwen/Qwen3-32B", rate=30, **options, **limits).best
    long = emulator.simulate(**best.inputs | {"requests": 15_000}).metrics
    assert long.request_throughput > 0.96 * 30
    assert long.p90_e2el_ms < 1.3 * best.metrics.p90_e2el_ms


def test_a_fixed_concurrency_is_not_spread_over_idle_replicas():
    options = {"chip": "h200-sxm", "concurrency": 8}
    found = emulator.plan(SMALL, **options).candidates[0]
    alone = emulator.simulate(SMALL, warmup_requests=8, requests=16, **options).metrics
    assert found.tokens_per_s_per_gpu >= alone.output_throughput_per_gpu


def test_a_pipeline_sees_a_request_no_sooner():
    options = {"chip": "gb200-8gpu", "isl": 200, "rate": 4, "requests": 100, "pp": 2}
    one, two = (emulator.simulate(SMALL, micro_batches=n, **options).metrics for n in (1, 2))
    assert two.mean_ttft_ms == pytest.approx(one.mean_ttft_ms, rel=0.15)


def test_a_search_keeps_a_runtime_profile_and_given_micro_batches(tmp_path):
    session = {"session": {"kvcache": {"pageSize": 64}}}
    emulation = {"enabled": True, "targetChip": "gh200-nvl2"}
    profile = tmp_path / "profile.json"
    profile.write_text(json.dumps({"runtime": {"emulation": emulation, "inference": session}}))
    found = emulator.plan(SMALL, config=profile, tp=1, pp=2, micro_batches=4, concurrency=8)
    assert (found.best.inputs["block_size"], found.candidates[0].plan.micro_batches) == (64, 4)
    with pytest.raises(SuperchipError, match="up to 10,000 requests a second"):
        emulator.plan(SMALL, rate=float("inf"))


def test_a_limit_that_only_idle_replicas_meet():
    options = {"chip": "gb200-8gpu", "isl": 200, "osl": 50, "rate": 8}
    best = emulator.plan("Qwen/Qwen3-32B", ttft=30, pp=1, **options).candidates[0]
    assert (best.meets_limits, best.plan.tp) == (True, 1)
