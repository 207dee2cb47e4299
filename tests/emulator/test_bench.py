"""`superchip bench`, on a small product. Its checks must be able to fail."""

import json
from functools import partial

import numpy as np
import pytest

import emulator
from emulator.benchmark import matmul
from emulator.benchmark.tiers import measure_tiers
from emulator.commands import bench as command
from runtime.providers.reference.provider import NumpyProvider
from topologies.errors import SuperchipError

SMALL = ("--in-channels", 24, "--out-channels", 20, "--columns", 9, "--provider", "numpy")


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(matmul, "LOOP_SECONDS", 0)
    monkeypatch.setattr(command, "measure_tiers", partial(measure_tiers, size=4096))


@pytest.mark.parametrize(("dtype", "limit"), [("f16", 2e-3), ("f32", 1e-5)])
def test_a_swap_compiles_nothing_and_a_sweep_two_shapes_at_most(device, dtype, limit):
    sides = {"in_channels": 24, "out_channels": 20, "columns": 9}
    result = emulator.bench(**sides, tile=[6, 99], dtype=dtype, provider="wgpu")
    assert result.passed
    assert [measured.name for measured in result.providers] == ["wgpu", "numpy"]
    for measured in result.providers:
        sweep = [
            (row.tile, row.tiles, row.last_tile, row.shapes_compiled) for row in measured.sweep
        ]
        assert sweep == [(6, 4, 2, 2), (20, 1, 20, 1)]
        assert all(0 < row.relative_error <= limit for row in measured.sweep)
        assert {c.name: c.value for c in measured.checks}["weight swap: compilations"] == 0
        speed = measured.single.resident
        assert speed.gflops == pytest.approx(2 * 24 * 20 * 9 / (speed.time_ms * 1e6))
        assert not measured.fallbacks
    assert any(shader.template.startswith("matmul_") for shader in device.pipelines)
    assert {(t.source, t.target) for t in result.tiers} >= {("ram", "device"), ("disk", "ram")}


@pytest.mark.parametrize(
    ("wrong", "failed"),
    [
        (lambda a, b: np.zeros_like(a @ b), 3),
        (lambda a, b: a @ b * np.nan, 3),
        (lambda a, b: a @ b * (1.01 if b.shape[1] == 2 else 1), 1),
    ],
    ids=["zeros", "nan", "the ragged tile"],
)
def test_a_wrong_kernel_fails(superchip, monkeypatch, wrong, failed):
    monkeypatch.setattr(NumpyProvider, "matmul", staticmethod(wrong))
    status, out, _ = superchip("bench", *SMALL, "--tile", 6)
    assert (status, out.count("FAIL")) == (1, failed)


def test_a_failed_compile_is_shown_and_the_sweep_goes_on(superchip, monkeypatch):
    def compile_(self, graph, real=NumpyProvider._compile_subgraph):
        if graph.inputs[1].shape[1] == 7:
            raise SuperchipError("Not seven.")
        return real(self, graph)

    monkeypatch.setattr(NumpyProvider, "_compile_subgraph", compile_)
    status, out, _ = superchip("bench", *SMALL, "--tile", 7, "--tile", 5, "--json")
    sweep = json.loads(out)["providers"][0]["sweep"]
    assert (status, [row["failure"] for row in sweep]) == (1, ["Not seven.", None])


def test_the_command(superchip, tmp_path):
    status, out, _ = superchip("bench", *SMALL, "--save", tmp_path / "bench.json")
    assert status == 0
    assert max(map(len, out.splitlines())) <= 100
    assert json.loads((tmp_path / "bench.json").read_text())["schema"] == "superchip.bench/1"
    for bad in (("--tile", 0), ("--columns", 10**6), ("--provider", "cuda")):
        status, _, err = superchip("bench", *bad)
        assert (status, bad[0] in err) == (2, True)
