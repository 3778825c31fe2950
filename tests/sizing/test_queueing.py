import heapq
import math

import numpy as np
import pytest

from autotune.sizing.queueing import Queue
from autotune.spec.limits import Statistic, parse_limits

USERS = np.arange(1.0, 1000)


def queue(floor_ms=8.0, per_user_ms=0.3, prefill_ms=1e-3, prompts=(1,), outputs=(256,)):
    tpot_ms = floor_ms + per_user_ms * USERS
    lengths = np.broadcast_arrays(np.array(prompts, dtype=float), np.array(outputs, dtype=float))
    return Queue(1000 * USERS / tpot_ms / np.mean(outputs), tpot_ms, 0 * USERS, prefill_ms, prefill_ms, *lengths)


def expected(made, rate, *names):
    return list(made.latencies_ms(rate, map(Statistic.parse, names)).values())


def simulated_tpots(rate, floor_ms, per_user_ms, outputs):
    """Event by event. All requests in flight get a token in each step, and `steps` counts those."""
    rng, now, steps, flying, tpots = np.random.default_rng(1), 0, 0, [], []
    for gap, tokens in zip(rng.exponential(1000 / rate, 20_000), rng.choice(outputs, 20_000), strict=True):
        arrival = now + gap
        while flying and (end := now + (flying[0][0] - steps) * (floor_ms + per_user_ms * len(flying))) <= arrival:
            now, (steps, began, length) = end, heapq.heappop(flying)
            tpots.append((end - began) / length)
        now, steps = arrival, steps + (arrival - now) / (floor_ms + per_user_ms * len(flying))
        heapq.heappush(flying, (steps + tokens, now, tokens))
    return tpots[1000:]


@pytest.mark.parametrize("outputs", [[256], [32, 128, 608]])
@pytest.mark.parametrize(("per_user_ms", "users"), [(0.3, 3), (0.3, 40), (0.03, 100)])
def test_tpot_agrees_with_a_simulation(per_user_ms, users, outputs):
    made = queue(per_user_ms=per_user_ms, outputs=outputs)
    rate = made.requests_per_s[users - 1]
    simulated = np.percentile(simulated_tpots(rate, 8, per_user_ms, outputs), [50, 95])
    assert expected(made, rate, "tpot_p50", "tpot_p95") == pytest.approx(simulated, rel=0.04)


def test_prompts_queue_as_lindleys_recursion_has_it():
    rng, wait, waits = np.random.default_rng(0), 0, []
    for gap in rng.exponential(1000 / 7, 50_000):
        waits.append(wait := max(wait + 100 - gap, 0))
    (ttft_ms,) = expected(queue(1e-3, 0, prefill_ms=100), 7, "ttft_p95")
    assert ttft_ms == pytest.approx(100 + np.percentile(waits, 95), rel=0.15)


def test_open_arrivals_get_less_than_a_closed_loop_and_a_tail_less_than_the_median():
    made, closed = queue(), queue().requests_per_s[39]  # 40 users have a TPOT of 20 ms.
    median, tail = (made.capacity(parse_limits(f"tpot_p{percentile}=20ms")) for percentile in (50, 95))
    assert 0.7 * closed < tail < 0.92 * median < median < closed
    assert expected(made, tail, "tpot_p95") == pytest.approx([20], rel=0.02)


def test_a_limit_under_a_lone_requests_latency_leaves_nothing_and_no_limit_leaves_a_reserve():
    assert queue().capacity(parse_limits("tpot_p50=8ms")) == 0
    assert math.isclose(queue().capacity([]), 0.9 * queue().requests_per_s.max(), rel_tol=1e-3)


def test_long_requests_set_the_tails():
    made = queue(per_user_ms=0, prefill_ms=100, prompts=[50] * 9 + [550], outputs=[11] * 9 + [101])
    assert expected(made, 1e-6, "ttft_p50", "ttft_p95", "e2e_p95") == pytest.approx([50, 550, 1350])
