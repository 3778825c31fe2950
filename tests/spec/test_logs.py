"""What is tuned on stands for the user's whole log, whatever its size, order, times and flaws."""

import itertools
import json
import re
import statistics
from datetime import datetime, timedelta

import numpy as np
import pytest
from pyarrow import Table
from pyarrow.parquet import write_table

from autotune import load
from autotune.errors import InputError
from autotune.measure.client.session import sessions
from autotune.measure.requests.served import for_adapters
from autotune.measure.requests.workload import prepare, read_rows
from autotune.report import render
from autotune.spec.study import StudySpec, TrafficSpec
from autotune.spec.traffic import selection
from autotune.spec.workload import Rates
from autotune.store.folder import Folder
from autotune.study.prepare.request import Request
from tests import samples

ASKED = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 999}
USAGE = {"usage": {"prompt_tokens": 9, "completion_tokens": 7}}


@pytest.fixture
def read(tmp_path):
    def read(records, name="a.jsonl", encoding="utf-8", **settings):
        text = records if isinstance(records, str) else "\n".join(map(json.dumps, records))
        (tmp_path / name).write_text(text, encoding)
        return read_rows(TrafficSpec(workload=str(tmp_path / name), **settings))

    return read


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr(selection, "MAX_ROWS", 1000)
    monkeypatch.setattr(selection, "SAMPLE_ROWS", 1000)


def table(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)])


def profile(lengths):
    return [*np.mean(lengths, axis=0), *np.percentile(lengths, 95, axis=0)]


def said(traffic):
    return " ".join(traffic.notes)


@pytest.mark.parametrize("order", ["rising", "falling", "random", "periodic"])
@pytest.mark.parametrize("form", ["csv", "usage", "text"])
def test_a_sample_has_the_whole_files_lengths_in_any_order(read, small_samples, order, form):
    lengths = np.random.default_rng(0).lognormal((4, 5), (1.2, 1), (32_000, 2)).astype(int) + 1
    rising = np.argsort(lengths[:, 0])
    orders = {"rising": rising, "falling": rising[::-1], "periodic": rising.reshape(32, -1).T.ravel()}
    pairs = lengths[orders.get(order, slice(None))].tolist()
    if form == "csv":
        traffic = read(table("input_tokens,output_tokens", pairs), "a.csv")
    elif form == "usage":
        traffic = read({"response": {"usage": {"prompt_tokens": n, "completion_tokens": m}}} for n, m in pairs)
    else:
        traffic = read({"prompt": "x" * n, "max_tokens": m} for n, m in pairs)
    kept = [(row.input_tokens or len(row.prompt), row.output_tokens) for row in traffic.rows]
    assert profile(kept) == pytest.approx(profile(lengths), rel=0.05)
    assert 900 < len(kept) < 1100
    assert f"A sample of {len(kept):,} of its 32,000 records" in said(traffic)


@pytest.mark.parametrize("name", ["a.json", "a.parquet"])
def test_a_json_list_and_parquet_are_sampled_too(tmp_path, small_samples, name):
    records = [{"created": 1.7e9 + n, "usage": {"prompt_tokens": n + 1, "completion_tokens": 5}} for n in range(9000)]
    file = tmp_path / name
    file.write_text(json.dumps(records)) if name == "a.json" else write_table(Table.from_pylist(records), file)
    traffic = read_rows(TrafficSpec(workload=str(file)))
    assert statistics.fmean(row.input_tokens for row in traffic.rows) == pytest.approx(4500, rel=0.05)
    assert (len(traffic.rows) < 1100, traffic.rates.mean_per_s) == (True, 1)


@pytest.mark.parametrize(("longest", "is_kept"), [(2000, True), (900_000, False)])
def test_the_longest_request_is_kept_unless_it_would_skew_the_sample(read, small_samples, longest, is_kept):
    lengths = [(longest if place == 777 else 100, 5) for place in range(40_000)]
    traffic = read(table("input_tokens,output_tokens", lengths), "a.csv")
    assert any(row.input_tokens == longest for row in traffic.rows) == is_kept
    assert ("--context" in said(traffic)) != is_kept


def test_a_sample_keeps_sessions_whole_and_counts_images(read, monkeypatch):
    monkeypatch.setattr(selection, "MAX_CHARACTERS", 10_000)
    records = [{"session_id": n % 100, "image": "data:image/png;base64," + "A" * 800} for n in range(400)]
    kept = [row.session for row in read(records).rows]
    assert 30 < len(kept) < 70
    assert sum(kept.count(session) == 4 for session in kept) >= len(kept) - 1


def test_a_long_trace_keeps_its_peak_and_tells_its_rates(read, small_samples):
    """A request each 4 s for a day, and at 14:00 a minute of ten a second."""
    times = [*range(0, 86_400, 4), *(50_400.05 + np.arange(600) / 10)]
    rows = np.random.default_rng(0).permutation([(1.7e9 + at, 100 + at // 100, 5) for at in times])
    traffic = read(table("timestamp,input_tokens,output_tokens", rows), "a.csv", arrivals="trace")
    assert (traffic.rates.mean_per_s, traffic.rates.peak_per_s) == pytest.approx((22_200 / 86_400, 10.25), rel=0.01)
    assert str(traffic.rates) == "22,200 requests in 24h: 0.257 requests/s on average, and 10.2 in the busiest minute"
    kept = np.array([row.at_s for row in traffic.rows])
    assert (kept.searchsorted(kept + 60) - np.arange(len(kept))).max() == pytest.approx(615, abs=1)
    assert statistics.fmean(row.input_tokens for row in traffic.rows) == pytest.approx(rows[:, 1].mean(), rel=0.05)


def test_rates_say_how_many_replicas_they_need():
    needs = Rates(1000, 500, 2, 9).needs(replica_per_s=4)
    assert needs == "Your log's peak of 9 requests/s needs 3 replicas, and its mean of 2 needs 1."


def test_even_a_short_probe_of_a_sorted_file_has_its_lengths(read):
    traffic = read(table("input_tokens,output_tokens", ((10 + n, 5) for n in range(2000))), "a.csv")
    workload = prepare(TrafficSpec(workload="a.csv"), traffic, None)
    first = [len(each.request()[0].prompt) for each in itertools.islice(sessions(workload, 0), 50)]
    assert statistics.fmean(first) == pytest.approx(1010, rel=0.05)


START = datetime(2024, 2, 1, 10)
HOUR = [START + timedelta(minutes=minutes) for minutes in range(0, 61, 10)]
TIMES = {
    "HTTP": [f'"{at:%a, %d %b %Y %H:%M:%S} GMT"' for at in HOUR],
    "month first": [f"{at.month}/{at.day}/{at:%Y %H:%M}" for at in HOUR],
    "12 hours": [f"{at + timedelta(hours=2.5):%m/%d/%y %I:%M:%S %p}" for at in HOUR],
    "day first, over a month's end": [f"{at - timedelta(hours=10.5):%d/%m/%Y %H:%M}" for at in HOUR],
    "dotted": [f"{at - timedelta(hours=10.5):%d.%m.%Y %H:%M:%S}" for at in HOUR],
    "zones": [f"{at:%Y-%m-%dT%H:%M:%S}Z" for at in HOUR[:-1]] + ["2024-02-01T13:00:00+02:00"],
    "a spreadsheet's days": [46000 + minutes / 1440 for minutes in range(0, 61, 10)],
    "0 among days": [46000.5, 0, *(46000.5 + minutes / 1440 for minutes in range(20, 61, 10))],
    "0 among dates": [HOUR[0], 0, *HOUR[2:]],
    "0 among milliseconds": [0 if at == HOUR[3] else int(at.timestamp() * 1000) for at in HOUR],
    "a blank and a word": [HOUR[0], "", "soon", *HOUR[3:]],
}


@pytest.mark.parametrize("name", TIMES)
def test_an_hour_is_an_hour_however_its_times_are_written(read, name):
    traffic = read(table("time,input_tokens", ((at, 5) for at in TIMES[name])), "a.csv", arrivals="trace")
    assert (len(traffic.rows), traffic.rows[-1].at_s) == (7, pytest.approx(3600))
    assert traffic.rates.span_s == pytest.approx(3600)
    assert ("no usable time" in said(traffic)) == name.startswith(("0", "a blank"))


@pytest.mark.parametrize(
    ("header", "times", "remedy", "unit", "span_s"),
    [
        ("time,input_tokens", ["1/2/2024 10:00", "1/3/2024 10:00"], "timestamp=dmy", "dmy", 29 * 86400),
        ("time,input_tokens", ["1/2/2024 10:00", "1/3/2024 10:00"], "timestamp=dmy", "mdy", 86400),
        ("time,input_tokens", [46000.5, 46002.5], "timestamp=UNIT", "days", 2 * 86400),
        ("time,input_tokens", [5e10, 5.0001e10], "timestamp=UNIT", "us", 1),
        ("timestamp,input_length", [0, 0.5], "timestamp=UNIT", "s", 0.5),
        ("time,input_tokens", ["15:46.7", "15:48.2"], "Write seconds", None, None),
    ],
)
def test_unclear_times_refuse_only_a_trace(read, header, times, remedy, unit, span_s):
    text = table(header, ((at, 5) for at in times))
    traffic = read(text, "a.csv")
    assert [row.at_s for row in traffic.rows] == [None, None]
    assert remedy in said(traffic) and traffic.rates is None
    with pytest.raises(InputError, match=remedy):
        read(text, "a.csv", arrivals="trace")
    if unit:
        assert read(text, "a.csv", columns={"timestamp": unit}).rows[-1].at_s == pytest.approx(span_s)


@pytest.mark.parametrize("delay", [{"delay": "none"}, {"delay": "soon"}, {"delay": -1}, {"think_time": 2}])
def test_a_delay_that_is_not_needed_refuses_nothing(read, delay):
    assert [(row.prompt, row.think_s) for row in read([{"prompt": "a"} | delay]).rows] == [("a", None)]


@pytest.mark.parametrize(
    "failure",
    [
        {"status": 500},
        {"Status": "429 Too Many Requests"},
        {"status": "failed"},
        {"http_status": 503},
        {"success": False},
        {"response": {"status": 502}},
        {"error": "upstream timed out"},
    ],
    ids=str,
)
@pytest.mark.parametrize("asked", [ASKED, {"prompt": "a", "max_tokens": 999}], ids=["chat", "prompt"])
def test_a_failed_request_is_left_out_and_counted(read, failure, asked):
    traffic = read([{"request": asked} | failure, {"request": asked, "status": 200, "error": "none"} | USAGE])
    assert [row.output_tokens for row in traffic.rows] == [7]
    assert "1 of 2 records are of requests that failed" in said(traffic)


BAD_LINES = [
    '{"prompt": ""}',
    '{"prompt": null}',
    '{"prompt": NaN}',
    '{"input_tokens": NaN, "output_tokens": 5}',
    '{"input_tokens": 5, "output_tokens": null}',
    '{"input_tokens": -1, "output_tokens": 5}',
    '{"prompt": "a", "image": "http://127.0.0.1:9/a.png"}',
    '{"prompt": "cut off',
    '{"level": "info"}',
    '{"prompt": ' + "[" * 5000,
]


@pytest.mark.parametrize("line", BAD_LINES, ids=lambda line: line[:40])
def test_one_bad_row_is_left_out_and_counted(read, line):
    traffic = read("\n".join([line, *['{"input_tokens": 9, "output_tokens": 7}'] * 9]))
    assert [row.input_tokens for row in traffic.rows] == [9] * 9
    assert "1 of 10 " in said(traffic) and "left out" in said(traffic)


@pytest.mark.parametrize("row", [",5", "NaN,5", "null,5", "N/A,5", "5,", "5,NaN", "5", "5,5,x", "five,5"])
def test_one_bad_row_of_a_table_is_left_out_and_counted(read, row):
    traffic = read("\n".join(["input_tokens,output_tokens", *["9,7"] * 9, row]), "a.csv")
    assert [row.input_tokens for row in traffic.rows] == [9] * 9
    assert "1 of 10 " in said(traffic)


def test_a_spreadsheets_totals_are_no_request(read):
    traffic = read("time,input_tokens\n1,5\n2,5\nTotal,10", "a.csv")
    assert [row.input_tokens for row in traffic.rows] == [5, 5] and "line 4" in said(traffic)


def test_many_bad_rows_or_an_ambiguous_one_refuse_the_file(read):
    with pytest.raises(InputError, match=r"line 1: an image .* 10 of 100 records cannot be sent"):
        read("\n".join([BAD_LINES[6]] * 10 + ['"a"'] * 90))
    with pytest.raises(InputError, match=r"line 101: '1\.200'"):
        read("\n".join(["input_tokens", *["9"] * 99, "1.200"]), "a.csv")


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1251", "Привет, как дела?"),
        ("gbk", "请介绍一下北京的天气"),
        ("cp1252", "Où est le café?"),
        ("utf-8", "né 你"),
    ],
)
@pytest.mark.parametrize("plain_rows", [0, 1000], ids=["early", "late"])
def test_a_table_reads_the_same_in_a_local_encoding(read, encoding, prompt, plain_rows):
    traffic = read("\n".join(["prompt", *["a plain row " * 20] * plain_rows, f'"{prompt}"']), "a.csv", encoding)
    assert traffic.rows[-1].prompt == prompt
    assert ("was read as" in said(traffic)) == (encoding != "utf-8")


def test_rows_of_several_lines_keep_their_numbers_across_batches(read):
    rows = [f'"{"word " * 30}\n{n}",5' for n in range(2000)]
    traffic = read("\n".join(["prompt,max_tokens", *rows, "a,many"]), "a.csv")
    assert [row.prompt.split()[-1] for row in traffic.rows] == list(map(str, range(2000)))
    assert "line 4002" in said(traffic)


def test_the_list_of_requests_may_follow_anything(read):
    requests = [{"t": at, "in": 64 * n, "out": 5, "hash_ids": list(range(n))} for at, n in ((0, 4), (7, 6))]
    trace = {"id": "s", "models": ["m"], "about": {"items": [1]}, "requests": requests}
    traffic = read([trace], "a.json", columns="input_tokens=in,output_tokens=out,timestamp=t")
    assert [(row.input_tokens, row.at_s) for row in traffic.rows] == [(256, 0), (384, 7)]
    assert [row.prompt for row in read([{"id": 1, "items": ["x"], "prompt": "a"}]).rows] == ["a"]


def test_a_served_name_is_no_unknown_adapter(read):
    request = Request.of(StudySpec(baseline="vllm serve org/m --served-model-name chat prod"))
    traffic = read({"model": name, "input_tokens": 5, "output_tokens": 5} for name in ("chat", "prod", "other"))
    workload = for_adapters(prepare(TrafficSpec(), traffic, None), request.adapters(), *request.served_names())
    assert [note for note in workload.notes if "LoRA" in note] == [
        "1 requests name a model that is not served as a LoRA adapter ('other'), so they go to the model itself."
    ]


def test_one_damaged_image_is_left_out_and_counted(read):
    traffic = read([{"prompt": "a", "image": "data:image/png;base64,AAAA"}, *[USAGE] * 9])
    workload = prepare(TrafficSpec(workload="a.jsonl"), traffic, None)
    assert len(workload.items) == 9 and "1 of 10 requests were left out. A data URL" in workload.notes[-1]


def test_a_study_says_how_many_replicas_its_log_needs(tmp_path):
    result = samples.study(tmp_path)
    replica = result.winner.requests_per_s / result.winner.replicas
    samples.amend(result, rates=Rates(1000, 500, 1.5 * replica, 6.5 * replica))
    Folder(tmp_path).save(result.manifest)
    assert re.search("peak of .* needs 7 replicas, and its mean of .* needs 2", render(load(tmp_path), "markdown"))
