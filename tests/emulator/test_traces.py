import numpy as np
import pytest

import emulator
from emulator.workloads.traces import read_trace
from topologies.errors import SuperchipError
from topologies.tables import read_table

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens\n"
MOONCAKE = '{"timestamp": 0, "input_length": 1200, "output_length": 7, "hash_ids": [0, 1, 2]}\n'
SAME = {
    "azure": AZURE + "2023-11-16 23:59:59.0000000,1200,7\r\n2023-11-17 00:00:00.5000000,30,8\r\n",
    "zones": AZURE + "2023-11-16T10:00:00Z,1200,7\n2023-11-16T12:00:01.5+02:00,30,8\n",
    "us dates": AZURE + "11/16/2023 11:59:59 PM,1200,7\n11/17/2023 12:00:00.5 AM,30,8\n",
    "day first": AZURE + "16.11.2023 23:59:59,1200,7\n17.11.2023 00:00:00.5,30,8\n",
    "vidur": VIDUR + "0.0,1200,7\n1.5,30,8",
    "unsorted": VIDUR + "11.5,30,8\n10,1200.0,7\n",
    "burstgpt": "Timestamp,Model,Request tokens,Response tokens\n5,a,1200,7\n6.5,a,30,8\n",
    "spreadsheet": "\ufeffMy trace;;\n;;\nArrived At;NUM_PREFILL_TOKENS;num_decode_tokens;\n"
    "0;1.200;7;\n;;\n1,5; 30 ;8;\n",
    "thousands": VIDUR + '0,"1,200",7\n1.5,30,8\n',
    "tabs": VIDUR.replace(",", "\t") + "0\t1200\t7\n\n1.5\t30\t8\n",
    "mooncake": MOONCAKE
    + '\n{"timestamp": 1500, "input_length": 30, "output_length": 8, "hash_ids": [0]}',
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_one_trace_in_many_spellings(tmp_path, text):
    (tmp_path / "trace").write_bytes(text.encode())
    trace = read_trace(tmp_path / "trace")
    assert [list(trace.arrivals), list(trace.prompts), list(trace.outputs)] == [
        [0, 1.5],
        [1200, 30],
        [7, 8],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VIDUR + "0,5,5\n\n1,-5,5\n", "line 4: num_prefill_tokens is '-5'"),
        (VIDUR + "0,5.5,5\n", "line 2: .* whole number"),
        (VIDUR + "0,5,many\n", "line 2: num_decode_tokens is 'many'"),
        (VIDUR + "nan,5,5\n", "line 2: arrived_at .* finite"),
        (VIDUR + "0,5\n", "line 2: num_decode_tokens is missing"),
        (VIDUR + "0,5,5,5\n", "line 2: 4 values under 3 columns"),
        (VIDUR + "0,1.000,5\n", "ambiguous"),
        (VIDUR.replace("arrived", "arived") + "0,5,5\n", "no column arrived_at"),
        (VIDUR, "no rows"),
        ("a,b\n1,2\n", "no known trace"),
        ("", "no known trace"),
        (AZURE + "2023-11-16 10:00:00,5,5\nyesterday,5,5\n", "line 3: TIMESTAMP"),
        (AZURE + "2023-11-16 10:00:00,5,5\n,5,5\n", "line 3: TIMESTAMP is missing"),
        (AZURE + "01/02/2024 10:00,5,5\n02/02/2024 10:00,5,5\n", "day and month"),
        (MOONCAKE + MOONCAKE.replace("timestamp", "timestmp"), "line 2: timestamp is missing"),
        (MOONCAKE.replace("hash_ids", "hashids_x"), "no column hash_ids"),
        (MOONCAKE.replace("1, 2]", "1]"), "line 1: hash_ids .* 512"),
        (MOONCAKE.replace("7", "true"), "line 1: output_length"),
        (MOONCAKE + MOONCAKE[:40], "line 2: each line must be one JSON object"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(tmp_path, text, message):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(SuperchipError, match=message):
        read_trace(tmp_path / "trace")


def test_a_long_file_keeps_its_line_numbers_and_its_late_columns(tmp_path):
    text = MOONCAKE * 1000 + " \n" + MOONCAKE * 1000
    (tmp_path / "trace").write_text(text + MOONCAKE.replace("{", '{"late": 1, '))
    table = read_table(tmp_path / "trace", ["late"], "")
    assert list(table.lines) == [*range(1, 1001), *range(1002, 2003)]
    assert table.cells("late") == [None] * 2000 + [1]
    (tmp_path / "trace").write_text(text + "{\n" + MOONCAKE)
    with pytest.raises(SuperchipError, match="line 2002: each line"):
        read_trace(tmp_path / "trace")


def test_requests_that_can_never_be_served_fail_visibly(tmp_path):
    (tmp_path / "trace").write_text(VIDUR + "0,5,5\n1,5,0\n2,50000,5\n3,5,5\n")
    result = emulator.simulate("Qwen/Qwen3-0.6B", trace=tmp_path / "trace")
    assert (result.metrics.completed, result.metrics.failed) == (2, 2)
    assert [failure.reason for failure in result.failures] == [
        "asks for no output tokens",
        "is longer than --max-model-len (40,960 tokens)",
    ]


def test_poisson_arrivals_lengths_and_warm_up():
    options = {"rate": 50, "requests": 4000, "warmup_requests": 100, "min_length_ratio": 0.8}
    result = emulator.simulate("Qwen/Qwen3-0.6B", isl=100, osl=10, **options)
    columns = result.requests.columns
    gaps = np.diff(columns["arrival_s"])
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.06)
    assert set(columns["input_tokens"]) == set(range(80, 101))
    assert result.metrics.completed == 4000
    assert result.metrics.mean_ttft_ms == pytest.approx(columns["ttft_ms"][100:].mean())


PUBLISHED = {
    "azure_2023_conv.csv": (424.3, 2_209_565, 529_807),
    "azure_2023_code.csv": (853.1, 3_973_157, 59_024),
    "mooncake_conversation.jsonl": (669.0, 27_441_774, 704_602),
    "mooncake_synthetic.jsonl": (532.8, 24_732_716, 382_951),
    "vidur_splitwise_conv.csv": (424.3, 2_209_565, 529_807),
    "vidur_arxiv_lengths.csv": (None, 5_079_765, 625_186),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_traces(shared_data, name):
    trace = read_trace(shared_data / "traces" / name)
    span = None if trace.arrivals is None else round(trace.arrivals[-1], 1)
    assert (span, trace.prompts.sum(), trace.outputs.sum()) == PUBLISHED[name]


def test_burstgpts_failed_request_is_counted(shared_data):
    trace = shared_data / "traces" / "burstgpt_first30.csv"
    metrics = emulator.simulate("Qwen/Qwen3-0.6B", trace=trace).metrics
    assert (metrics.completed, metrics.failed) == (29, 1)


@pytest.mark.parametrize(("name", "rate"), [("conversation", 0.294), ("synthetic", 0.336)])
def test_hit_rates_with_an_unlimited_cache(shared_data, name, rate):
    trace = shared_data / "traces" / f"mooncake_{name}.jsonl"
    options = {"concurrency": 1, "kv_cache_tokens": 10**9, "max_model_len": 200_000}
    metrics = emulator.simulate("Qwen/Qwen3-0.6B", trace=trace, **options).metrics
    assert metrics.prefix_hit_rate == pytest.approx(rate, abs=0.005)
