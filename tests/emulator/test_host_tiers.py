"""The host's tiers decide where real bytes are kept, and never change a result."""

import re

import pytest

import emulator
from emulator.values.session import ValueSession
from reports.summaries.result import show_result
from runtime.providers.webgpu.memory import WgpuMemory
from runtime.providers.webgpu.native import Mapper
from runtime.store.store import Store
from tests.support import MOE, tokens_of
from topologies.errors import SuperchipError
from topologies.units import MIB, parse_size

DEEP = {"num_hidden_layers": 8, "hidden_size": 64, "intermediate_size": 96, "head_dim": 8}
LOAD = {"chip": "gb200-nvl72", "tp": 2, "isl": 4, "osl": 5, "temperature": 0.7}


def run(model, **options):
    return emulator.run(model, **{"random_weights": True} | LOAD | options)


def checked_store(result, plain):
    assert tokens_of(result) == tokens_of(plain)
    assert result.metrics == plain.metrics
    store, gpus = result.stats.vram_store, result.stats.gpu_stats
    tiers = store.vram_used_bytes + store.ram_used_bytes + store.disk_used_bytes
    assert tiers == store.total_allocated_bytes == sum(gpu.vram_allocated_bytes for gpu in gpus)
    assert store.vram_used_bytes == sum(gpu.vram_used_bytes for gpu in gpus)
    assert store.vram_used_bytes <= store.vram_peak_bytes <= (store.vram_budget_bytes or 2**62)
    assert store.ram_used_bytes <= store.ram_peak_bytes <= (store.ram_budget_bytes or 2**62)
    return store


@pytest.mark.usefixtures("device")
def test_smollm2_in_three_tiers(download, tmp_path, capsys):
    model = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    options = {"chip": "gb200-nvl72", "tp": 3, "prompt": "Once", "osl": 4}
    result = emulator.run(
        model, vram_budget="96MiB", ram_budget="64MiB", spill_dir=tmp_path, **options
    )
    store = checked_store(result, emulator.run(model, **options))
    assert (store.vram_budget_bytes, store.ram_budget_bytes) == (96 * MIB, 64 * MIB)
    assert min(store.vram_used_bytes, store.ram_used_bytes, store.disk_used_bytes) > 32 * MIB
    assert store.spill_peak_bytes == 0
    show_result(result)
    assert re.search("Spilled .* on the device, .* in RAM, .* on disk", capsys.readouterr().out)


def test_the_smallest_budget_that_is_named_works(tiny, provider, tmp_path):
    """It holds so little that the KV cache goes through spill files."""
    model, option = tiny(**DEEP), {"wgpu": "vram_budget", "numpy": "ram_budget"}[provider]
    options = {"provider": provider, "spill_dir": tmp_path, "ram_budget": 0, "requests": 4}
    with pytest.raises(SuperchipError, match="The smallest that works is") as refusal:
        run(model, **options | {option: 1000})
    smallest = parse_size(str(refusal.value).split()[-1].rstrip("."))
    with pytest.raises(SuperchipError, match="The smallest that works is"):
        run(model, **options | {option: smallest - 1024})

    result = run(model, **options | {option: smallest})
    assert checked_store(result, run(model, provider="numpy", requests=4)).spill_peak_bytes > 0
    assert not list(tmp_path.iterdir())


def test_two_pools_of_experts_share_the_budgets_as_their_caches_grow(tiny, provider):
    model = tiny(**DEEP | MOE | {"num_hidden_layers": 3})
    options = {"ep": 2, "prefill_tp": 1, "prefill_pp": 2, "isl": 520, "osl": 2, "requests": 2}
    budgets = {"vram_budget": "600KiB"} if provider == "wgpu" else {}
    result = run(model, provider=provider, ram_budget="600KiB", **budgets, **options)
    assert checked_store(result, run(model, provider="numpy", **options)).eviction_count > 0


def test_a_run_that_fits_does_no_store_work_for_a_token(tiny, provider, monkeypatch):
    calls, use = [], Store._use
    monkeypatch.setattr(Store, "_use", lambda *arguments: calls.append(1) or use(*arguments))
    counts = []
    for osl in (3, 12):
        calls.clear()
        assert run(tiny(**DEEP), provider=provider, osl=osl).stats.vram_store.eviction_count == 0
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0


def test_a_full_device_spills_with_no_budget(device, tiny, monkeypatch, caplog):
    model, held = tiny(**DEEP), {}
    plain, create, destroy = run(model, provider="numpy"), WgpuMemory.create, WgpuMemory.destroy

    def create_if_room(memory, size, texture):
        if sum(held.values()) + size > 600_000:
            return None
        held[storage := create(memory, size, texture)] = size
        return storage

    monkeypatch.setattr(WgpuMemory, "create", create_if_room)
    monkeypatch.setattr(WgpuMemory, "destroy", lambda m, s: held.pop(s) and destroy(m, s))
    store = checked_store(run(model, provider="wgpu"), plain)
    assert store.vram_used_bytes < store.total_allocated_bytes
    assert not held
    # Beside a device with memory of its own, RAM takes the rest.
    assert ("read again for every token" in caplog.text) == device.shares_ram


def test_ctrl_c_removes_the_spill_folder(tiny, tmp_path, monkeypatch):
    def interrupt(*_):
        assert list(tmp_path.glob("*/*.bin"))
        raise KeyboardInterrupt

    monkeypatch.setattr(ValueSession, "release", interrupt)
    with pytest.raises(KeyboardInterrupt) as interruption:  # This keeps the run's objects alive.
        run(tiny(**DEEP), provider="numpy", ram_budget="48KiB", spill_dir=tmp_path, requests=4)
    assert not list(tmp_path.iterdir()), interruption


def test_ctrl_c_while_waiting_for_the_device_is_not_lost(device):
    class Interrupted(list):
        """Python raises a pending signal in the first code that it runs, which is the callback."""

        def append(self, status):
            super().append(status)
            if len(self) == 1:
                raise KeyboardInterrupt

    mapper = Mapper(device.gpu, spin=False)
    mapper._statuses = Interrupted()
    with pytest.raises(KeyboardInterrupt):
        mapper.read(device.readback_buffer(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vram_budget": "1GiB"}, "--vram-budget contradicts --provider numpy"),
        ({"ram_budget": "lots"}, "--ram-budget must be a size such as"),
        ({"ram_budget": -1}, "--ram-budget must be a size such as"),
        ({"spill_dir": __file__}, "--spill-dir .* must be a folder"),
    ],
)
def test_bad_options(tiny, options, message):
    with pytest.raises(SuperchipError, match=message):
        run(tiny(), provider="numpy", **options)


def test_sizes():
    sizes = {"4096": 4096, "64MiB": 2**26, "1.5 gb": 1_500_000_000, "2K": 2000, "1iB": None}
    assert {text: parse_size(text) for text in sizes} == sizes
