import pytest

from autotune.engines import ENGINES
from autotune.measure.client.endpoint import Endpoint
from autotune.measure.client.telemetry import POWER_WINDOW_S, Monitor, _Moment, scrape
from autotune.sizing.hardware import Reading


def sampled(window_s):
    """A GPU goes from 100 to 700 W as the window opens, and NVML gives the mean of the last second."""
    monitor = Monitor(Endpoint("", "m"), gpus=[0])
    for at in (0, 0.125, 0.375, 0.875, 1.875, 2.875, 3.875):
        monitor._moments.append(_Moment(at, [Reading(0.9, 0.5, 70, 100 + 600 * min(at, 1), 1, [], [])], {}, 0.1))
    return monitor.over(0, window_s)


def test_power_leaves_out_the_readings_that_still_hold_idle_time():
    assert sampled(POWER_WINDOW_S).power_w == 700
    assert sampled(0.5).power_w is None
    assert sampled(0.5).gpu_busy == pytest.approx(0.9)


COUNTERS = """{0}:generation_tokens_total 400
{0}:spec_decode_num_draft_tokens_total{{engine="0"}} 300
{0}:spec_decode_num_draft_tokens_total{{engine="1"}} 300
{0}:spec_decode_num_accepted_tokens_total 240
{0}:spec_decode_num_accepted_tokens_per_pos_total{{position="0"}} 120
"""
GAUGES = """sglang:spec_accept_rate{dp_rank="0"} 0.3
sglang:spec_accept_rate{dp_rank="1"} 0.5
sglang:spec_accept_length{dp_rank="0"} 2
sglang:spec_accept_length{dp_rank="1"} 3
"""


@pytest.mark.parametrize(
    ("engine", "page", "expected"),
    [
        ("vllm", COUNTERS.format("vllm"), (0.4, 2.5)),
        ("lmdeploy", COUNTERS.format("lmdeploy"), (0.4, 2.5)),
        ("sglang", GAUGES, (0.4, 2.5)),
        ("vllm", "vllm:generation_tokens_total 400", (None, None)),
        ("lmdeploy", "lmdeploy:generation_tokens_total 4\nlmdeploy:spec_decode_num_draft_tokens_total 0", (None, None)),
        ("sglang", "sglang:spec_accept_rate 0\nsglang:spec_accept_length 0", (None, None)),
    ],
)
def test_acceptance_is_read_from_each_engines_metrics(engine, page, expected, monkeypatch):
    monkeypatch.setattr("autotune.measure.client.telemetry.call", lambda *_, **__: (200, page))
    monitor = Monitor(Endpoint("", "m", engine))
    monitor._moments += [_Moment(0, [], {}, 0), *(_Moment(at, [], scrape("", ENGINES[engine]), 0) for at in (1, 2))]
    seen = monitor.over(0, 2)
    assert (seen.acceptance, seen.tokens_per_step) == expected


def test_lmdeploys_queue_is_read_whole_and_only_once_its_gauges_have_moved(monkeypatch):
    page = "lmdeploy:num_requests_waiting 1\nlmdeploy:num_api_requests_waiting 40\n"
    monkeypatch.setattr("autotune.measure.client.telemetry.call", lambda *_, **__: (200, page))
    monitor, now = Monitor(Endpoint("", "m", "lmdeploy")), scrape("", ENGINES["lmdeploy"])
    monitor._moments += [_Moment(at, [], now if at >= 10 else {"waiting": 500}, 0) for at in range(16)]
    assert (monitor.over(0, 15).waiting, monitor.over(0, 8).waiting) == (41, None)
