"""The client against a stand-in whose delays are known."""

import itertools
import json
import tempfile
from contextlib import contextmanager
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.bench.simulated import serve
from autotune.engines.launch import render
from autotune.measure.client import prober
from autotune.measure.client.prober import Prober
from autotune.measure.client.stream import Sample, take_in
from autotune.measure.client.summary import summarise
from autotune.measure.client.window import Plan, Run
from autotune.measure.requests.workload import prepare, read_rows
from autotune.measure.runtime.server import Order, Server
from autotune.records import Installed, Telemetry
from autotune.spec.limits import Statistic
from autotune.spec.study import TrafficSpec
from tests.standin.world import SmallEngine

SPEC = TrafficSpec(input_tokens=20, output_tokens=12)
WORKLOAD = prepare(SPEC, read_rows(SPEC), None)
TTFT_P95 = Statistic("ttft", 95)


@contextmanager
def serving(lab, engine="vllm", flags=None, **script):
    installed = Installed(str(lab.engine(engine, **script)), "0")
    with tempfile.TemporaryFile() as log:
        environment = lab.environment | {"VLLM_API_KEY": script.get("api_key", "")}
        server = Server(Order(render(engine, flags or {}, "model", None, installed), installed, environment, 30), log)
        try:
            yield Prober(server.wait_until_ready()[0], WORKLOAD, max_processes=1)
        finally:
            server.stop()


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "running_usage"), [("vllm", True), ("vllm", False), ("lmdeploy", False)])
def test_latencies_are_measured_through_chunks_of_several_tokens_split_anywhere(lab, engine, running_usage):
    script = {"ttft_ms": 300, "tpot_ms": 20, "per_user_ms": 0, "tokens_per_chunk": 4, "split_chunks": True}
    with serving(lab, engine, running_usage=running_usage, **script) as server:
        probe = server.probe(Plan(4, window_s=1.5))
    # How near these are to the stand-in's delays depends on the host, so only their bounds and proportions count here.
    assert probe.ttft_ms.p50 >= 300
    assert probe.gap_ms.p50 == pytest.approx(4 * probe.tpot_ms.p50)
    assert probe.e2e_ms.mean == pytest.approx(probe.ttft_ms.mean + 8 * probe.tpot_ms.mean)
    assert probe.output_tokens == 12 * probe.requests_ok
    assert (probe.requests_failed, probe.telemetry.waiting) == (0, 0 if engine == "vllm" else None)


def test_a_load_is_warmed_up_with_as_many_requests_before_its_window(lab):
    with serving(lab, "lmdeploy", record_prompts=True) as server:
        for load in 48, 50:
            server.warm_up_at(Plan(load))
    lengths = [request["max_tokens"] for request in lab.events("request")]
    assert len(lengths) == 48, "a load that is barely higher needs no more"
    assert len(set(lengths)) > 4, "they end one after another, so the smaller batches run too"


def test_throughput_and_latencies_are_those_of_the_steady_state():
    run = Run(Plan(8, window_s=1, statistics=(Statistic("ttft", 99),)), 0)
    serve(SmallEngine(lambda *_: 0.02), run, WORKLOAD)
    probe = summarise(run, Telemetry())
    assert (probe.ttft_ms.p50, probe.tpot_ms.p95) == pytest.approx((20, 20))
    assert probe.output_tok_per_s == pytest.approx(8 / 0.02, rel=0.05)
    assert "too few for ttft_p99" in probe.notes[0]


@given(st.lists(st.integers(0, 600)))
def test_a_stream_reads_the_same_wherever_it_is_cut(cuts):
    events = [{"choices": [{"text": "é" * n}], "usage": {"completion_tokens": n}} for n in (2, 3, 7)]
    data = "".join(f": ping\r\ndata: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in events).encode()
    sample, rest = Sample(1, 7, 0), b""
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), len(data)], strict=True):
        rest = take_in(sample, rest + data[start:end], 1)
    assert (sample.tokens, sample.chunks, sample.opening_tokens, sample.error) == (7, 3, 2, None)


def test_latency_counts_from_the_intended_time_and_failures_count_as_endless():
    late = Sample(1, 2, intended=1, sent=1.5, first=1.6, last=1.7, chunks=2, tokens=2, done=True)
    plan = Plan(1, "poisson", statistics=(TTFT_P95, Statistic("ttft", 50)))
    probe = summarise(Run(plan, 0, [late] * 9 + [replace(late, error="cut short")], 0, 2), Telemetry())
    assert probe.judged_ms == {"ttft_p95": None, "ttft_p50": pytest.approx(600)}
    assert (probe.requests_ok, probe.requests_failed) == (9, 1)
    assert "client may be the bottleneck" in probe.notes[-1]


def test_a_brief_probe_begins_in_the_steady_state_and_cuts_long_answers_off(lab):
    spec = TrafficSpec(input_tokens=20, output_tokens=5000)
    with serving(lab, record_prompts=True, ttft_ms=10, tpot_ms=20, per_user_ms=0) as server:
        server.workload = prepare(spec, read_rows(spec), None)
        measured = server.measure(Plan(10, "poisson", in_flight=6, window_s=0.6, least_s=0.6, tail_s=0.2))
    requests, seen = lab.events("request"), measured.observed
    assert {len(each["prompt"]) + each["max_tokens"] for each in requests} == {5020}, "earlier output is sent as prompt"
    assert sorted(each["max_tokens"] < 5000 for each in requests)[::-1] == seen.midway.tolist()
    assert seen.midway.sum() == 6 and seen.requests.outputs.max() < 1000
    assert seen.times.sent[6] > seen.times.first[:6].max(), "arrivals begin once those are decoding"
    assert (measured.probe.requests_failed, measured.probe.output_tokens) == (0, 5000 * measured.probe.requests_ok)


def test_an_answer_that_was_cut_off_counts_at_its_pace_so_far():
    def sample(**fields):
        return Sample(10, 101, intended=1, first=1.5, **fields)

    run = Run(Plan(1, "poisson", statistics=(Statistic("e2e", 50),)), 0, [sample(last=1.7, chunks=11)], 0, 2)
    run.finish(2)
    assert summarise(run, Telemetry()).judged_ms == {"e2e_p50": pytest.approx(500 + 100 * 20)}
    run.samples = [sample(last=1.7, chunks=6), sample(last=1.8, chunks=50, tokens=101, done=True)]
    run.finish(2)
    assert run.samples[0].tokens == 11, "an engine that counts only at the end is judged by its other answers' chunks"


def test_one_request_that_hangs_times_out_while_the_others_go_on(lab):
    with serving(lab, fault="one_hangs") as server:
        probe = server.probe(Plan(3, fixed=(0, 1), stall_s=1))
    assert (probe.errors, probe.overloaded) == ({"timed out": 1}, False)


def test_open_arrivals_keep_their_rate(lab):
    with serving(lab) as server:
        probe = server.probe(Plan(100, "poisson", fixed=(0.5, 2)))
    times = itertools.takewhile(lambda at: at < 2, itertools.accumulate(WORKLOAD.gaps("poisson", 100)))
    assert probe.requests_ok == sum(at >= 0.5 for at in times)
    assert not probe.overloaded


def test_a_busy_client_spreads_over_processes(lab, monkeypatch):
    monkeypatch.setattr(prober, "CLIENT_BOUND", 0)
    with serving(lab, record_prompts=True) as server:
        server.max_processes = 2
        probe = server.probe(Plan(4, requests=10))
    assert (server.processes, probe.requests_ok) == (2, 10)
    assert len({tuple(event["prompt"]) for event in lab.events("request")}) == 20


def test_bench_measures_a_server_with_a_key_and_a_command(lab):
    lengths = ["--input-tokens", 20, "--output-tokens", 5, "--requests", 6, "--concurrency", 2]
    with serving(lab, api_key="a-long-secret", record_prompts=True) as server:
        assert "AUTOTUNE_API_KEY" in lab.autotune("bench", "--url", server.endpoint.url, code=1).stderr
        lab.environment["AUTOTUNE_API_KEY"] = "a-long-secret"
        measured = lab.json("bench", "--url", f"{server.endpoint.url}/v1", *lengths)
    assert (measured["requests_ok"], measured["requests_failed"], measured["output_tokens"]) == (6, 0, 30)
    assert {len(event["prompt"]) for event in lab.events("request")} == {20}
    lab.engine("vllm", fault="short_output")
    assert lab.json("bench", "--command", f"vllm serve {lab.model}", *lengths, code=1)["requests_failed"] == 6
