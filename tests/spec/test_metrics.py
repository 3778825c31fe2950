"""A workload from /metrics. Names and buckets are those in the source of vLLM 0.32, SGLang 1.0 and LMDeploy 0.18."""

import itertools
import json
import os
import random
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from autotune.errors import AutotuneError, InputError
from autotune.measure.requests.workload import prepare, read_rows
from autotune.records import Served
from autotune.spec.files import validate
from autotune.spec.study import StudySpec, TrafficSpec
from autotune.spec.traffic import metrics, read_traffic
from tests.spec.savings import SAVINGS

SERIES = [mantissa * 10**power for power in range(4) for mantissa in (1, 2, 5)]
ENGINES = {
    "vllm": ("request_prompt_tokens", "request_generation_tokens", SERIES),
    "sglang": ("prompt_tokens_histogram", "generation_tokens_histogram", [100, 300, 500, 700, 1000, 1500, 2000]),
    "lmdeploy": ("request_prompt_tokens", "request_generation_tokens", SERIES),
}


def scrape(inputs, outputs, engine="vllm", hit_rate=0.0):
    """The requests are dealt out to two ranks."""
    *names, buckets = ENGINES[engine]
    registry = CollectorRegistry()
    for name, lengths in zip(names, (inputs, outputs), strict=True):
        histogram = Histogram(f"{engine}:{name}", "Tokens.", ["engine"], registry=registry, buckets=buckets)
        for place, length in enumerate(lengths):
            histogram.labels(place % 2).observe(length)
    hits, whole = (
        ("prefix_cache_hits", "prefix_cache_queries") if engine == "vllm" else ("cached_tokens", "prompt_tokens")
    )
    lines = [line for line in generate_latest(registry).decode().splitlines() if "_created" not in line]
    return "\n".join(
        [*lines, f"{engine}:{hits}_total {hit_rate * sum(inputs)}", f"{engine}:{whole}_total {sum(inputs)}\n"]
    )


def workload(source):
    spec = TrafficSpec(workload=str(source))
    return prepare(spec, read_rows(spec), None)


@contextmanager
def serving(answer):
    """`answer` gives the pieces of the whole HTTP response."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Authorization"]))
            with suppress(OSError):
                for piece in answer():
                    self.wfile.write(piece.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


OK = "HTTP/1.0 200 OK\r\n\r\n"
SMALL = scrape([300] * 200, [40] * 200)


@pytest.mark.parametrize("engine", ENGINES)
def test_lengths_and_hits_are_those_of_the_servers_traffic(tmp_path, engine):
    rng = random.Random(0)
    inputs = [int(rng.lognormvariate(6.5, 0.8)) + 1 for _ in range(500)]
    outputs = [int(rng.lognormvariate(5, 0.6)) + 1 for _ in inputs]
    (tmp_path / "saved").write_text(scrape(inputs, outputs, engine, 0.6))
    made = workload(tmp_path / "saved")
    assert made.lengths.input_tokens == pytest.approx(sum(inputs) / 500, rel=0.001)
    assert made.lengths.output_tokens == pytest.approx(sum(outputs) / 500, rel=0.001)
    assert made.lengths.shared == pytest.approx(0.6, abs=0.005)
    for edge in 500, 1000, 2000:
        share = sum(item.input_tokens <= edge for item in made.items) / len(made.items)
        assert share == pytest.approx(sum(length <= edge for length in inputs) / 500, abs=0.02)
    first = [item.input_tokens for item in made.items[:50]]
    assert sum(first) / 50 == pytest.approx(made.lengths.input_tokens, rel=0.15), "a short probe is typical"


@settings(max_examples=20)
@given(st.lists(st.integers(1, 200_000), min_size=1, max_size=20), st.sampled_from(list(ENGINES)))
def test_the_mean_holds_for_any_lengths(tmp_path_factory, lengths, engine):
    file = tmp_path_factory.mktemp("scrape") / "saved"
    file.write_text(scrape(lengths, lengths, engine))
    rows = read_traffic(file).rows
    assert sum(row.input_tokens for row in rows) / len(rows) == pytest.approx(sum(lengths) / len(lengths), rel=0.02)


def test_equal_lengths_stay_near_one_another_in_a_wide_bucket(tmp_path):
    (tmp_path / "saved").write_text(scrape([2048] * 10, [0] * 10))
    rows = read_traffic(tmp_path / "saved").rows
    assert {2000 < row.input_tokens < 2100 for row in rows} == {True}
    assert {row.output_tokens for row in rows} == {None}, "an embedding model generates nothing"


def test_a_scrape_reads_the_same_however_it_was_saved(tmp_path):
    (file := tmp_path / "metrics.txt").write_text(SMALL)
    rows = read_traffic(file).rows
    renamed = SMALL.replace("vllm:", "ray_vllm_")
    for data in (
        *(save(SMALL) for save in SAVINGS.values()),
        renamed.encode(),
        (SMALL + "vllm:x NaN\n" + SMALL).encode(),
    ):
        file.write_bytes(data)
        assert read_traffic(file).rows == rows


def test_a_saved_scrape_tells_its_rate_and_what_lengths_do_not_show(tmp_path):
    (file := tmp_path / "saved").write_text(SMALL + "process_start_time_seconds 1000\nvllm:mm_cache_queries_total 3\n")
    os.utime(file, (1100, 1100))
    notes = " ".join(read_traffic(file).notes)
    assert "2 requests/s" in notes
    assert "Left out: the server also has images" in notes


def test_without_histograms_the_counters_give_the_means(tmp_path):
    counters = {"prompt_tokens": 3000, "generation_tokens": 500, "num_requests": 10}
    (tmp_path / "saved").write_text("\n".join(f"sglang:{name}_total {value}" for name, value in counters.items()))
    traffic = read_traffic(tmp_path / "saved")
    assert {(row.input_tokens, row.output_tokens) for row in traffic.rows} == {(300, 50)}
    assert "no histograms" in " ".join(traffic.notes)


@pytest.mark.parametrize("path", ["", "/", "/v1", "/metrics"])
def test_a_server_is_read_once_and_gives_its_rate(path):
    with serving(lambda: [OK, SMALL, f"process_start_time_seconds {time.time() - 400}"]) as (address, asked):
        made = workload(address + path)
    assert [asked_for for asked_for, _ in asked] == ["/metrics"]
    assert made.recorded_rate == pytest.approx(0.5, rel=0.02)


def test_a_server_that_does_not_tell_its_start_is_read_twice(monkeypatch):
    clock = itertools.count(step=5)
    monkeypatch.setattr(
        metrics, "time", type("Clock", (), {"monotonic": clock.__next__, "sleep": id, "time": time.time})
    )
    scrapes = (scrape([300] * count, [40] * count, "sglang") for count in (100, 120))
    with serving(lambda: [OK, next(scrapes)]) as (address, _):
        assert workload(f"http://{address}").recorded_rate == pytest.approx(4)


def test_a_login_is_sent_but_not_stored_and_a_study_resumes_without_the_server():
    with serving(lambda: [OK, SMALL, "process_start_time_seconds 1000"]) as (address, asked):
        spec = validate(StudySpec, {"model": "m", "workload": f"http://me:s%40cret@{address}/metrics?k=hidden"})
        traffic = read_rows(spec.with_absolute_paths())
    assert asked == [("/metrics?k=hidden", "Basic bWU6c0BjcmV0")]
    assert spec.stored() == StudySpec(model="m", workload=f"http://{address}/metrics").stored()
    kept = json.dumps([repr(spec), traffic.notes, str(prepare(spec, traffic, None))])
    assert "cret" not in kept and "hidden" not in kept
    stored = msgspec.json.decode(msgspec.json.encode(traffic.served), type=Served)
    assert read_rows(StudySpec(**spec.stored()), stored) == traffic
    with pytest.raises(AutotuneError, match=f"^http://{address}/metrics does not answer"):
        read_rows(spec)


@pytest.mark.slow
def test_a_whole_study_goes_on_after_its_server_is_gone(lab):
    body = scrape([32] * 200, [12] * 200, hit_rate=0.5) + "process_start_time_seconds 1000"
    with serving(lambda: [OK, body]) as (address, _):
        study = lab.study("ab", workload=f"http://me:s3cret@{address}", input_tokens=None, output_tokens=None)
        assert len(lab.json("run", study, "--trials", 1)["trials"]) == 1
    assert len(lab.json("run", study, "--trials", 2)["trials"]) == 2
    assert not [file for file in lab.path.glob("runs/**/*") if file.is_file() and b"s3cret" in file.read_bytes()]


def dripping(start):
    yield start
    for _ in range(60):
        time.sleep(0.01)
        yield "x"


ANSWERS = {
    "over the limit": (lambda: itertools.chain([OK], itertools.repeat("x" * 2**20)), "limit of 64 MiB"),
    "an endless body": (lambda: dripping(OK), "did not end in"),
    "an endless header": (lambda: dripping("HTTP/1.0 200 OK\r\nX: "), "did not end in"),
    "cut short": (lambda: ["HTTP/1.0 200 OK\r\nContent-Length: 99999\r\n\r\n", SMALL], "IncompleteRead"),
    "not HTTP": (lambda: ["hello\r\n"], "does not answer"),
    "a key": (lambda: ["HTTP/1.0 401 No\r\n\r\n"], "AUTOTUNE_API_KEY"),
    "a redirect": (lambda: ["HTTP/1.0 307 Moved\r\nLocation: /other\r\n\r\n"], "HTTP 307"),
    "a page": (lambda: [OK, "<html>"], "metrics of no engine"),
    "idle": (lambda: [OK, scrape([], [])], "no request yet"),
    "NaN": (lambda: [OK, SMALL.replace("30000.0", "NaN")], "request_prompt_tokens_sum is 'NaN'"),
    "infinite": (lambda: [OK, SMALL.replace("100.0\n", "+Inf\n")], "no count"),
    "two engines": (lambda: [OK, SMALL, "sglang:x 1"], "sglang and vllm"),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_a_bad_answer_ends_in_a_clear_message(monkeypatch, name):
    answer, refusal = ANSWERS[name]
    if "endless" in name:
        monkeypatch.setattr(metrics, "TIMEOUT_S", 0.2)
    with serving(answer) as (address, asked), pytest.raises(AutotuneError, match=refusal):
        read_traffic(f"http://{address}")
    assert len(asked) == 1


@pytest.mark.parametrize("url", ["http://[::1", "http://", "http://h:port", "ftp://me:pw@h", "http://me:1/pw@h"])
def test_a_bad_address_is_refused_without_its_password(url):
    with pytest.raises(InputError, match="not a server's address") as refused:
        validate(TrafficSpec, {"workload": url})
    assert "pw" not in str(refused.value)
