import shutil

import pytest

import emulator
from tests.conftest import unavailable
from tests.reports.browser import Browser
from tests.support import DEEPSEEK


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    if not (program := shutil.which("chromium")):
        unavailable("There is no chromium on PATH.")
    opened = Browser(program, tmp_path_factory.mktemp("chromium"))
    yield opened
    opened.close()


@pytest.fixture(scope="session")
def one_gpu():
    return emulator.simulate("Qwen/Qwen3-32B", min_length_ratio=0.5, warmup_requests=32)


@pytest.fixture(scope="session")
def rack():
    prefill = {"prefill_ep": 4, "prefill_pp": 4, "prefill_dp": 2}
    return emulator.simulate(DEEPSEEK, chip="gb200-nvl72", ep=40, requests=200, **prefill)
