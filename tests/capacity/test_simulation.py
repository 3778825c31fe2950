"""The simulation against queueing theory, and the estimate against an engine whose truth is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.capacity.estimate import GPU_NOISE, estimate
from autotune.capacity.load import LONG, Terms, best_point, point_at
from autotune.capacity.requests import Observed, Requests
from autotune.capacity.scheduler import simulate
from autotune.capacity.steps import FACTORS, KNOTS
from autotune.estimates import EngineModel, Estimate
from autotune.measure.requests.items import Item
from autotune.measure.requests.workload import Workload
from autotune.spec.limits import parse_limits
from tests.standin.world import WORKLOAD, setup_of

LIMITS = tuple(parse_limits("ttft_p95=400ms,tpot_p95=20ms"))


def engine(fixed_s=0.01, token_s=0.0, **changes):
    limits = {"token_budget": 2048, "batch": 256, "cache_tokens": 10**6} | changes
    return EngineModel(step_s=tuple(fixed_s + token_s * KNOTS), launching_s=0, graph_tokens=0, request_s=0, **limits)


def test_a_lone_request_takes_a_step_for_each_chunk_and_each_token():
    _, first, last = simulate(engine(token_budget=100), Requests.of([(250, 11, 0, 0, 0)]), np.zeros(1))
    assert (first[0], last[0]) == pytest.approx((0.03, 0.13))
    _, first, last = simulate(
        engine(token_budget=100, tokens_per_step=2), Requests.of([(250, 11, 0, 200, 0)]), np.zeros(1)
    )
    assert (first[0], last[0]) == pytest.approx((0.01, 0.06)), "a cached prefix is skipped, and drafts save steps"


def test_with_a_batch_of_one_the_mean_wait_is_that_of_pollaczek_and_khinchine():
    point = point_at(engine(batch=1), Terms(Requests.of([(10, 10, 0, 0, 0)])), 7, LONG)
    assert point.in_flight == pytest.approx(0.7 + 0.7**2 / (2 * 0.3), rel=0.06)


def test_a_queue_that_grows_holds_no_limit_even_if_every_token_is_on_time():
    terms = Terms(Requests.of([(10, 10, 0, 0, 0)]), limits=tuple(parse_limits("tpot_p95=1s")))
    assert 36 < best_point(engine(batch=4), terms, LONG).load < 40.5


def test_without_limits_a_closed_loop_stops_at_the_knee():
    point = best_point(engine(batch=16), Terms(Requests.of([(10, 100, 0, 0, 0)]), "closed"))
    assert 16 <= point.load <= 20 and point.requests_per_s == pytest.approx(16, rel=0.02)


@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(1, 300), st.floats(0, 1)), min_size=1, max_size=40),
    st.fixed_dictionaries(
        {
            "token_budget": st.integers(1, 512),
            "batch": st.integers(1, 8),
            "cache_tokens": st.integers(100, 2000),
            "ranks": st.integers(1, 2),
            "tokens_per_step": st.sampled_from([1, 1.7]),
            "prefix_cache": st.booleans(),
        }
    ),
    st.booleans(),
)
def test_whatever_the_limits_every_request_is_answered_in_order(rows, limits, is_closed):
    requests = Requests.of([(a, b, int(a * share / 2), int(a * share), 0) for a, b, share in rows])
    due = np.zeros(3) if is_closed else np.arange(len(rows)) / 20
    sent, first, last = simulate(engine(**limits), requests, due, is_closed)
    assert (sent < first).all() and (first <= last).all() and (np.diff(first) >= 0).all()


@pytest.mark.parametrize("changes", [{"compute": 0.5}, {"weights": -0.3, "kv_cache": 0.9}, {"launching": 1.0}])
def test_a_short_probe_gives_the_capacity_of_an_engine_that_the_roofline_misjudges(changes):
    domain = setup_of({}).domain
    prior, terms = domain.candidate(domain.first_configs("vllm")[0]).steps, Terms(WORKLOAD.requests, limits=LIMITS)
    true_model = prior.model(np.array([changes.get(name, 0) for name in FACTORS]))
    truth, rng = best_point(true_model, terms, LONG).load, np.random.default_rng(1)
    requests, due = WORKLOAD.requests.at(np.arange(300)), np.cumsum(rng.exponential(1 / (0.9 * truth), 300))
    seen = Observed(0.9 * truth, False, requests, simulate(true_model, requests, due), due < 0, 0, due[-1], due[-1])
    found = estimate(prior, np.zeros(len(FACTORS)), terms, [seen], GPU_NOISE)
    assert abs(best_point(prior.model(), terms).load / truth - 1) > 0.15
    assert found.load.value == pytest.approx(truth, rel=0.04)
    assert found.reproduced and found.load.low < truth < found.load.high


def test_a_fit_that_misses_a_probe_which_held_does_not_say_that_no_load_holds():
    domain, requests = setup_of({}).domain, Requests.of([(32, 12, 0, 0, 0)] * 200)
    prior = domain.candidate(domain.first_configs("vllm")[0]).steps

    def probe(users, step_s):
        times = simulate(engine(step_s), requests, np.zeros(users), True)
        return Observed(users, True, requests, times, times.sent < 0, 0, times.sent[-1], times.last.max())

    terms = Terms(requests, "closed", LIMITS, most_load=20)
    seen = [probe(3, 0.01), probe(60, 0.04), probe(40, 0.04), probe(30, 0.04)]
    found = estimate(prior, np.zeros(len(FACTORS)), terms, seen, GPU_NOISE)
    assert not found.reproduced and found.load.low <= 3 <= found.load.value


def test_launches_that_disagree_widen_the_error():
    assert Estimate.mean([Estimate(10, 1)] * 4) == Estimate(10, 0.5)
    assert Estimate.mean([Estimate(8, 0.1), Estimate(12, 0.1)]).error == pytest.approx(2)


def test_a_turn_finds_in_the_cache_only_what_its_conversation_left_on_that_replica():
    turns = [Item(640 * (turn + 1), 64, session=number, kept=640 * turn) for number in range(200) for turn in range(4)]
    one, eight = (Workload("agent", turns, np.arange(2), 1, replicas=count).requests for count in (1, 8))
    assert one.cached[:4].tolist() == [0, 576, 1216, 1856]
    assert 0.1 < eight.cached.sum() / one.cached.sum() < 0.3
