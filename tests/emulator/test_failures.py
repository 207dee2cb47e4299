"""When the surroundings fail: the Hub, the device, the disk, or the user's patience."""

import os
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from runtime.providers.webgpu.device import open_device
from tests.support import DEEPSEEK

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "emulator"]


def start(*arguments, program=COMMAND, **environment):
    return subprocess.Popen(
        [*program, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background jobs ignore Ctrl-C, and would pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def refusal(process):
    out, err = process.communicate(timeout=120)
    assert (process.returncode, out, "Traceback" in err) == (2, "", False), err
    return err.splitlines()[-1]


class Gate(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()

    def log_message(self, *_):
        pass


def ask_hub(port, home):
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": home, "NO_PROXY": "127.0.0.1"}
    return refusal(start("simulate", "someone/model", **hub))


def test_a_gated_model(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert "someone/model is gated" in ask_hub(server.server_port, tmp_path)
        server.shutdown()


def test_an_unreachable_hub(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "Check the id and the network" in ask_hub(deaf.getsockname()[1], tmp_path)


LOSE_DEVICE = """
from emulator.cli.main import main
from emulator.values.session import ValueSession
from runtime.providers.webgpu.device import open_device
ValueSession._count = lambda *_, **__: open_device().gpu.destroy()
main()
"""


@pytest.mark.usefixtures("device")
def test_a_lost_device(tiny):
    program = [sys.executable, "-c", LOSE_DEVICE]
    process = start("run", tiny(), "--random-weights", "--isl", 1, "--osl", 4, program=program)
    assert "device was lost" in refusal(process)


def test_an_adapter_that_gives_no_device(device, tiny, superchip, monkeypatch):
    """As NVIDIA's OpenGL driver does without a display."""
    refuse = Mock(side_effect=RuntimeError("Request device failed (3): Validation Error"))
    monkeypatch.setattr(type(device.gpu.adapter), "request_device_sync", refuse)
    monkeypatch.setattr("runtime.providers.webgpu.provider.open_device", open_device.__wrapped__)
    status, _, error = superchip("run", tiny(), "--random-weights", "--provider", "wgpu")
    assert status == 2
    assert "wgpu cannot compute on" in error


def test_a_full_disk_leaves_the_old_file(tmp_path):
    (saved := tmp_path / "result.json").write_text("old")
    limited = ["sh", "-c", 'ulimit -f 1 && exec "$@"', "sh", *COMMAND]
    process = start("simulate", DEEPSEEK, "--gpus", 8, "--save", saved, program=limited)
    assert "Cannot write" in refusal(process)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(saved.name, "old")]


def busy(tmp_path):
    """A long validation, once its workers are at it, and the processes that it started."""
    rows = tmp_path / "rows.csv"
    slow, quick = (f"{DEEPSEEK},gb200-nvl72,2,4,{users},30\n" for users in (100_000, 1))
    rows.write_text("model,chip,pp,tp,concurrency,tpot_ms\n" + (slow + quick) * 2)
    process = start("validate", rows, "--save", tmp_path / "out.json", LOKY_MAX_CPU_COUNT=2)
    family = []
    while process.poll() is None and sum(p.cpu_times().user > 1 for p in family) < 2:
        psutil.wait_procs([psutil.Process(process.pid)], timeout=0.1)
        family = psutil.Process(process.pid).children(recursive=True)
    return process, family


def test_a_worker_that_dies(tmp_path):
    process, family = busy(tmp_path)
    max(family, key=lambda child: child.cpu_times().user).kill()
    assert "A worker or the scheduler died" in refusal(process)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_stopping_takes_the_workers_along_and_writes_nothing(tmp_path, ending):
    process, family = busy(tmp_path)
    (os.killpg if ending is signal.SIGINT else os.kill)(process.pid, ending)
    _, err = process.communicate(timeout=30)
    assert (process.returncode, "Traceback" in err) == (128 + ending, False), err
    _, alive = psutil.wait_procs(family, timeout=10)
    assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []
    assert [file.name for file in tmp_path.iterdir()] == ["rows.csv"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--trace HUGE", "over the limit of 2.0 GB"),
        ("--config HUGE", "over the limit of 64.0 MB"),
        ("--config /dev/zero", "over the limit of 64.0 MB"),
        ("--chip DEEP", "not valid JSON"),
        ("--gpus 100001", "--gpus"),
        ("--requests 20000001", "--requests"),
        ("--isl 100000001", "--isl"),
        ("--tp 128 --attention-dp 32 --gpus 4096", "over the limit, 2,048"),
    ],
)
def test_input_past_a_limit_is_refused_within_a_cap(tmp_path, arguments, message):
    huge, deep = tmp_path / "huge", tmp_path / "deep.json"
    with huge.open("w") as file:
        file.truncate(3 * 10**9)
    deep.write_text('{"gpu":' * 10**5)
    capped = ["sh", "-c", 'ulimit -v 1500000; ulimit -t 20; exec "$@"', "sh", *COMMAND]
    given = arguments.replace("HUGE", str(huge)).replace("DEEP", str(deep)).split()
    process = start("simulate", DEEPSEEK, *given, program=capped, OPENBLAS_NUM_THREADS=1)
    assert message in refusal(process)
