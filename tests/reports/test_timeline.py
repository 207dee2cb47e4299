import json
from collections import defaultdict
from itertools import pairwise

import pytest

import emulator
from emulator.serving import recorder
from tests.support import MOE

WORKLOAD = {"chip": "gb200-8gpu", "isl": 300, "osl": 12, "min_length_ratio": 0.3}
WORKLOAD |= {"concurrency": 4, "requests": 10}
PLANS = [{"tp": 2, "dp": 2}, {"pp": 2, "micro_batches": 1}, {"pp": 3, "micro_batches": 4}]


@pytest.fixture
def traced(tiny, tmp_path):
    """Returns the result, and its slices by the name of their track."""

    def trace(command=emulator.simulate, model=None, **options):
        path = tmp_path / "trace.json"
        result = command(model or tiny(num_hidden_layers=3), timeline=path, **WORKLOAD | options)
        events = json.loads(path.read_text())["traceEvents"]
        names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
        tracks = defaultdict(list)
        for event in events:
            if event["ph"] == "X":
                tracks[names[event.pop("tid")]].append(event)
        return result, tracks

    return trace


def end(event):
    return event["ts"] + event["dur"]


def assert_agrees(result, tracks):
    for replica in result.stats.replica_stats:
        pool = result.plan.prefill if replica.pool == "prefill" else result.plan
        for stage, ms in enumerate(replica.stage_busy_ms):
            events = tracks[f"GPU {replica.first_gpu + stage * pool.tp * pool.attention_dp}"]
            assert sum(event["dur"] for event in events) == pytest.approx(ms * 1e3, rel=1e-4)
    for events in tracks.values():
        assert all(end(a) <= b["ts"] + 0.0015 for a, b in pairwise(events))
    last = max(end(events[-1]) for events in tracks.values() if events)
    assert last == pytest.approx(result.metrics.duration_s * 1e6, abs=0.01)


@pytest.mark.parametrize("plan", PLANS)
def test_the_timeline_is_the_simulation_op_by_op(traced, plan):
    result, tracks = traced(**plan)
    assert_agrees(result, tracks)
    assert sum(name.startswith("GPU") for name in tracks) == result.plan.gpus
    on_links = {e["name"] for name in tracks if name.startswith("NVLink of") for e in tracks[name]}
    assert ("all_reduce" if "tp" in plan else "send") in on_links
    assert emulator.simulate(**result.inputs).metrics == result.metrics


def test_a_run_is_traced_with_its_real_routing(traced, tiny):
    options = {"random_weights": True, "provider": "numpy", "isl": 20, "requests": 2}
    model = tiny(**MOE, hidden_size=256, intermediate_size=256)
    assert_agrees(*traced(emulator.run, model, ep=2, memory_scale=1000, **options))


@pytest.mark.parametrize("plan", PLANS)
def test_a_window_is_that_part_of_the_whole(traced, plan):
    result, whole = traced(**plan)
    start, stop = (result.metrics.duration_s * 1e3 * share for share in (0.41, 0.57))
    _, part = traced(timeline_window=f"{start}:{stop}", **plan)
    for name, events in whole.items():
        inside = [e for e in events if end(e) > start * 1e3 and e["ts"] < stop * 1e3]
        assert [e["name"] for e in part[name]] == [e["name"] for e in inside]
        assert [e["ts"] for e in part[name]] == pytest.approx([e["ts"] for e in inside], abs=0.002)


def test_kv_transfers_are_on_link_tracks(traced):
    result, tracks = traced(tp=1, prefill_tp=1, nvlink_scale=1000)
    lanes = [events for name, events in tracks.items() if name.startswith("NVLink lane")]
    transfers = [event["args"] for events in lanes for event in events]
    assert len(lanes) > 1
    assert [transfer["gpus"] for transfer in transfers] == ["GPU 1 to GPU 0"] * 10
    carried = result.stats.nvlink_stats.total_bytes_transferred
    assert sum(transfer["bytes"] for transfer in transfers) == carried
    assert_agrees(result, tracks)


def test_events_and_replicas_are_bounded(traced, monkeypatch, caplog):
    _, whole = traced(dp=8, requests=40)
    monkeypatch.setattr(recorder, "OPEN_WINDOW_EVENTS", 1000)
    monkeypatch.setattr(recorder, "MAX_POOL_GPUS", 6)
    _, tracks = traced(dp=8, requests=40)
    assert 500 < sum(map(len, tracks.values())) <= 1000
    assert all(events == whole[name][: len(events)] for name, events in tracks.items())
    assert "GPU 6" not in tracks
    assert "leaves out the last 2 replicas" in caplog.text


def test_a_window_after_the_end_says_so(traced, caplog):
    assert not traced(timeline_window="1e6:")[1]
    assert "Nothing ran in the timeline's window" in caplog.text
