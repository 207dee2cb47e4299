import json
import logging
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from emulator.cli.main import main
from runtime.providers.reference.provider import NumpyProvider
from runtime.providers.webgpu.device import NoAdapterError, open_device
from runtime.weights import hub, text
from tests.support import TINY

SHARED = Path(__file__).parents[2] / "shared"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def unavailable(reason):
    """CI must run everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def device():
    try:
        return open_device()
    except NoAdapterError as error:
        unavailable(str(error))


@pytest.fixture(scope="session")
def opengl_device():
    try:
        return open_device("OpenGL")
    except NoAdapterError as error:
        unavailable(str(error))


@pytest.fixture(scope="session")
def download():
    def fetch(model):
        try:
            hub.fetch(model, ["config.json", "model.safetensors", *text.FILES])
        except hub.HubError as error:
            unavailable(str(error))
        return model

    return fetch


@pytest.fixture(scope="session")
def shared_data():
    """Other people's configs, traces and measurements, which are not kept in this repository."""
    if not SHARED.is_dir():
        pytest.skip("There is no ../shared folder with third-party data.")
    return SHARED / "data"


@pytest.fixture(params=["numpy", "wgpu"])
def provider(request):
    if request.param == "wgpu":
        request.getfixturevalue("device")
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Writes the config of a tiny model, and returns its path."""

    def write(**fields):
        path = tmp_path_factory.mktemp("model") / "config.json"
        path.write_text(json.dumps(TINY | fields))
        return path

    return write


@pytest.fixture
def superchip(monkeypatch, capsys):
    """Runs the command, and returns its exit status, stdout and stderr."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["superchip", *map(str, arguments)])
        monkeypatch.setattr(logging.getLogger("superchip"), "handlers", [])
        monkeypatch.setattr(logging.getLogger("superchip"), "propagate", True)
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def kernels(monkeypatch):
    """Those that the NumPy provider compiles."""
    made, compile_ = [], NumpyProvider._compile
    monkeypatch.setattr(NumpyProvider, "_compile", lambda *a: made.append(compile_(*a)) or made[-1])
    return made
