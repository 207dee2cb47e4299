"""The store, on a device made of arrays."""

import errno
import signal
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    initialize,
    invariant,
    multiple,
    rule,
)

from runtime.store import budgets
from runtime.store.allocation import Allocation, Tier
from runtime.store.budgets import Budgets, available_ram
from runtime.store.cycle import Cycle
from runtime.store.spill import SpillFolder
from runtime.store.store import Store
from topologies.errors import SuperchipError

ROOT = Path(__file__).parents[2]


class ArrayDevice:
    shares_ram = False

    def __init__(self, capacity=10**9):
        self.capacity, self.buffers = capacity, {}
        self.uploaded = self.downloaded = self.created = self.peak = 0

    @property
    def used(self):
        return sum(buffer.size for buffer in self.buffers.values())

    def create(self, size, texture):
        if self.used + size > self.capacity:
            return None
        self.created += 1
        self.buffers[self.created] = np.zeros(size, np.uint8)
        self.peak = max(self.peak, self.used)
        return self.created

    def destroy(self, storage):
        del self.buffers[storage]

    def upload(self, storage, offset, data):
        self.uploaded += data.size
        self.buffers[storage][offset : offset + data.size] = data

    def download(self, storage, offset, size):
        self.downloaded += size
        return self.buffers[storage][offset : offset + size].copy()

    def copy(self, source, target, size):
        self.buffers[target][:size] = self.buffers[source][:size]


def noise(size, seed):
    return np.random.default_rng(seed).integers(1, 256, size, np.uint8)


def spill_files(folder):
    return sorted(Path(folder).glob("*/*.bin"))


class StoreAgainstDictionary(RuleBasedStateMachine):
    allocations = Bundle("allocations")
    sizes, seeds = st.sampled_from([4, 8, 8, 12, 20]), st.integers(0, 999)

    @initialize(
        target=allocations,
        vram=st.sampled_from([20, 32, 64]),
        ram=st.sampled_from([0, 12, 28]),
        capacity=st.sampled_from([28, 999]),
    )
    def open(self, vram, ram, capacity):
        self.folder, self.device = tempfile.TemporaryDirectory(), ArrayDevice(capacity)
        self.store = Store(Budgets(vram, ram, Path(self.folder.name)), self.device)
        self.expected, self.locks = {}, []
        # Enough to fill every tier, so that even a short example evicts.
        kinds = product([8, 8, 12], [False, True], [False, True])
        return multiple(*(self.add(size, seed, *kind) for seed, (size, *kind) in enumerate(kinds)))

    @rule(target=allocations, size=sizes, seed=seeds, clean=st.booleans(), passing=st.booleans())
    def add(self, size, seed, clean, passing):
        load = (lambda: noise(size, seed)) if clean else None
        allocation = self.store.add(Allocation(size, load=load, passing=passing))
        self.expected[allocation] = noise(size, seed)
        if not clean:
            self.store.write(allocation, 0, noise(size, seed))
        return allocation

    @rule(allocation=allocations, start=st.integers(0, 3), seed=seeds)
    def write(self, allocation, start, seed):
        if not allocation.load:
            data, tier = noise(allocation.size // 4, seed), allocation.tier
            self.store.write(allocation, start, data)
            self.expected[allocation][start : start + data.size] = data
            assert allocation.tier is tier

    @rule(allocation=allocations, start=st.integers(0, 3))
    def read(self, allocation, start):
        actual = self.store.read(allocation, start, allocation.size - start)
        assert actual.tolist() == self.expected[allocation][start:].tolist()
        actual[:] = 0

    @rule(allocation=allocations, tier=st.sampled_from(Tier))
    def grow(self, allocation, tier):
        if not allocation.load and not allocation.locks:
            self.promote(allocation, tier)
            self.store.resize(allocation, allocation.size + 4)
            self.expected[allocation] = np.pad(self.expected[allocation], (0, 4))

    @rule(allocation=allocations, tier=st.sampled_from([Tier.VRAM, Tier.VRAM, Tier.RAM]))
    def promote(self, allocation, tier):
        held = [a for a in self.expected if a.locks and self.holds(tier, a)]
        try:
            self.store.promote(allocation, tier)
        except SuperchipError:
            assert allocation.size + sum(a.size for a in held) > self.store.limits[tier]
        else:
            assert allocation.tier <= tier

    @rule(together=st.lists(allocations, min_size=2, max_size=5))
    def use_as_operands(self, together):
        for allocation in together:
            self.promote(allocation, Tier.VRAM)
            self.lock(allocation)
        self.what_is_locked_never_sinks()
        for _ in together:
            self.unlock()

    @rule(allocation=allocations, tier=st.sampled_from([Tier.VRAM, Tier.RAM]))
    def evict(self, allocation, tier):
        if allocation.locks:
            with pytest.raises(ValueError, match="locked"):
                self.store.evict(allocation, tier)
        else:
            self.store.evict(allocation, tier)
            assert not self.holds(tier, allocation)

    @rule(allocation=allocations)
    def lock(self, allocation):
        lock = self.store.locked([allocation])
        lock.__enter__()
        self.locks.append((lock, allocation, allocation.tier))

    @rule()
    def unlock(self):
        if self.locks:
            self.locks.pop()[0].__exit__(None, None, None)

    @rule(allocation=consumes(allocations))
    def free(self, allocation):
        self.store.free(allocation)
        del self.expected[allocation]

    def holds(self, tier, allocation):
        return (allocation.storage if tier is Tier.VRAM else allocation.host) is not None

    @invariant()
    def the_books_match_what_is_really_held(self):
        store, files = self.store, spill_files(self.folder.name)
        assert store.used[Tier.VRAM] == self.device.used
        assert store.used[Tier.RAM] == sum(a.host.size for a in self.expected if a.host is not None)
        assert store.used[Tier.DISK] == sum(file.stat().st_size for file in files)
        assert len(files) == sum(a.tier is Tier.DISK and not a.load for a in self.expected)
        assert store.peaks[Tier.VRAM] == self.device.peak <= store.budgets.vram
        assert store.used[Tier.RAM] <= store.peaks[Tier.RAM] <= store.budgets.ram

    @invariant()
    def what_is_locked_never_sinks(self):
        assert all(a.tier <= tier for _, a, tier in self.locks if a in self.expected)

    def teardown(self):
        if hasattr(self, "store"):
            for allocation in self.expected:
                self.read(allocation, 0)
            self.store.close()
            assert not self.device.buffers
            assert not list(Path(self.folder.name).iterdir())
            self.folder.cleanup()


TestStoreAgainstDictionary = StoreAgainstDictionary.TestCase
TestStoreAgainstDictionary.settings = settings(max_examples=100, stateful_step_count=40)


def test_eviction_takes_the_least_recently_used_and_cascades(tmp_path):
    store = Store(Budgets(20, 10, tmp_path), ArrayDevice())
    a, b, c, d = (store.add(Allocation(10)) for _ in range(4))
    for allocation in (a, b, a, c):
        store.promote(allocation, Tier.VRAM)
    assert [x.tier for x in (a, b, c, d)] == [Tier.VRAM, Tier.RAM, Tier.VRAM, None]
    store.promote(d, Tier.VRAM)
    assert [x.tier for x in (a, b, c, d)] == [Tier.RAM, Tier.DISK, Tier.VRAM, Tier.VRAM]
    assert (store.evictions, store.evicted_bytes) == (3, 30)
    with pytest.raises(ValueError, match="does not have those bytes"):
        store.read(a, 8, 4)


def layers(store, count, reads):
    """Each has a cache of 10 bytes and weights of 100, and all share 50 of scratch."""

    def weights(layer):
        return Allocation(100, load=lambda: reads.append(layer) or noise(100, layer))

    scratch = store.add(Allocation(50, scratch=True))
    return [[scratch, store.add(Allocation(10)), store.add(weights(i))] for i in range(count)]


def turn(cycle, steps, device):
    done = []

    def work(run):
        for index in run:
            assert all(allocation.storage in device.buffers for allocation in steps[index])
            assert device.buffers[steps[index][-1].storage].tolist() == noise(100, index).tolist()
            done.append(index)

    cycle.turn(work)
    assert done == list(range(len(steps)))


@pytest.mark.parametrize(("ram", "reread"), [(9999, 0), (1000, 15), (0, 25)])
def test_a_cycle_moves_only_what_does_not_fit(tmp_path, ram, reread):
    device, reads = ArrayDevice(), []
    store = Store(Budgets(2300, ram, tmp_path), device)
    steps = layers(store, 40, reads)
    cycle = Cycle(store, steps)
    turn(cycle, steps, device)
    reads.clear()
    device.uploaded, created = 0, device.created
    turn(cycle, steps, device)
    assert device.uploaded <= 2500  # 2,150 bytes cannot fit; plain LRU would move 4,400.
    assert len(reads) <= reread
    assert device.created == created
    assert device.downloaded == store.peaks[Tier.DISK] == 0


def test_a_device_that_fills_up_spills(tmp_path):
    device = ArrayDevice(capacity=1500)
    store = Store(Budgets(spill_dir=tmp_path), device)
    steps = layers(store, 20, [])
    cycle = Cycle(store, steps)
    turn(cycle, steps, device)
    assert 1200 < device.used <= store.limit <= 1500

    device.capacity = 700  # Another program takes memory, which shows when a cache grows.
    store.resize(steps[0][1], 200)
    turn(cycle, steps, device)
    assert device.used <= 700

    device.capacity = 100
    store.resize(steps[0][0], 60)
    with pytest.raises(SuperchipError, match="this machine can spare"):
        turn(cycle, steps, device)


def test_a_device_in_ram_has_the_first_call_on_it(monkeypatch):
    monkeypatch.setattr(budgets, "available_ram", lambda: 1000)
    assert Budgets().limits(shared=True) == (850, 0)
    assert Budgets(vram=100).limits(shared=True) == (100, 750)
    assert Budgets(vram=5000, ram=5000).limits(shared=False) == (5000, 850)


@pytest.mark.parametrize(("limit", "expected"), [("max", 2048), ("1500", 1100)])
def test_a_container_limits_the_available_ram(tmp_path, limit, expected):
    (tmp_path / "meminfo").write_text("MemTotal:  9 kB\nMemAvailable:    2 kB\n")
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text("anon_thp 7\nanon 400\nfile 900\n")
    assert available_ram(tmp_path, tmp_path) == expected


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda file: file.write_bytes(file.read_bytes()[:-1]),
        lambda file: file.write_bytes(b"\0" + file.read_bytes()[1:]),
    ],
    ids=["deleted", "cut short", "changed"],
)
def test_a_damaged_spill_file_is_an_error(tmp_path, damage):
    folder = SpillFolder(tmp_path)
    folder.write("key", noise(64, 0))
    damage(*spill_files(tmp_path))
    with pytest.raises(SuperchipError, match="is damaged or gone"):
        folder.read("key", 64)


def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = Store(Budgets(ram=8, spill_dir=tmp_path))
    first, second = store.add(Allocation(8)), store.add(Allocation(8))
    store.write(first, 0, noise(8, 0))
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(SuperchipError, match=r"No space left.*--spill-dir"):
        store.promote(second, Tier.RAM)
    assert store.read(first, 0, 8).tolist() == noise(8, 0).tolist()


SPILLER = """
import pathlib, signal, sys, numpy
from runtime.store.spill import SpillFolder
signal.signal(signal.SIGINT, signal.default_int_handler)
folder = SpillFolder(pathlib.Path(sys.argv[1]))
folder.write(0, numpy.ones(8, numpy.uint8))
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Uses POSIX signals and modes.")
@pytest.mark.parametrize(("ending", "left"), [("SIGINT", 0), ("SIGKILL", 1)])
def test_a_folder_lasts_as_long_as_its_process(tmp_path, ending, left):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", SPILLER, tmp_path], cwd=ROOT, **pipes) as other:
        other.stdout.readline()
        ours = SpillFolder(tmp_path)
        ours.write(0, noise(8, 0))
        assert [file.parent.stat().st_mode & 0o777 for file in spill_files(tmp_path)] == [0o700] * 2
        ours.close()
        other.send_signal(getattr(signal, ending))
        other.wait()
    assert len(list(tmp_path.iterdir())) == left
    (tmp_path / "unrelated").mkdir()
    SpillFolder(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["unrelated"]
