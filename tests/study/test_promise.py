"""The promise, through the real loop on the simulated bench, against the truth of a long run."""

import pytest

from autotune.export import export
from autotune.report import render
from autotune.report.simulated import what_if
from benchmarks.simulation import preset_workload, run_study
from tests.standin.world import Scripted, SmallEngine, by_flavour, long_run, setup_of, step_s, study, true_capacity

FAST = {"flavour": ["fast"]}


@pytest.fixture(scope="module")
def result():
    return study(FAST, Scripted(by_flavour(fast=1.5)), nodes=[2], slo="tpot_p95=20ms,ttft_p95=500ms")


def test_by_default_the_promise_holds_under_poisson_arrivals_and_gives_little_away(result):
    for deployment, speed in (result.baseline, 1), (result.winner, 1.5):
        promise, truth = deployment.promise, 2 * true_capacity(speed)
        assert 0.88 * truth < deployment.requests_per_s == promise.requests_per_s <= truth
        assert promise.low < truth < promise.high
    assert result.gain.low < true_capacity(1.5) / true_capacity(1) < result.gain.high


def test_the_load_per_replica_stays_a_number_of_users_unless_the_user_named_arrivals(result):
    winner = result.winner
    life_s = winner.probe.e2e_ms.mean / 1000
    assert winner.load_per_replica == pytest.approx(winner.requests_per_s / 2 * life_s, rel=0.2)
    named = study({}, Scripted(), arrivals="poisson").winner
    assert named.load_per_replica == named.requests_per_s


def test_every_output_says_under_which_arrivals_it_holds_and_on_how_many_requests_it_rests(result):
    promise, fields = result.winner.promise, result.to_dict()
    assert promise.requests > 200
    assert (fields["arrivals"], fields["winner"]["promise"]["requests"]) == ("poisson", promise.requests)
    for text in render(result), render(result, "markdown"), export(result, result.winner, "shell").replace("\n# ", " "):
        assert "Poisson" in text and f"{promise.requests:,} real requests" in text
    assert "90% interval" in render(result) and "Winner, simulated" in render(result)


def test_other_limits_are_estimated_without_a_launch(result):
    fast, plain = what_if(result, "tpot_p95=15ms", None)
    assert (fast.trial, plain.trial) == (1, 0)
    assert fast.requests_per_s == pytest.approx(2 * true_capacity(1.5, 15), rel=0.1)
    assert what_if(result, None, "bursty")[0].requests_per_s < result.winner.requests_per_s
    assert what_if(result, "tpot_p95=1ms", None)[0].requests_per_s is None


def test_at_twice_the_promised_rate_the_requests_that_the_queue_limit_lets_in_keep_the_limits(result):
    promise = result.winner.promise
    shed, unshed = (long_run(1.5, 2 * promise.load, most_in_flight=most) for most in (promise.queue_limit, 10**6))
    assert shed["ttft"] <= 500 and shed["tpot"] <= 21 < unshed["tpot"]
    assert shed["served"] > 0.45


@pytest.mark.slow
def test_an_engine_that_the_simulation_cannot_reproduce_is_measured_for_longer_and_the_result_says_so():
    class Erratic(Scripted):
        def engine(self, launch):
            return SmallEngine(lambda now, *work: step_s(1, *work) * (1.7 if now % 9 < 3 else 0.6))

    plain, erratic = (study({}, world) for world in (Scripted(), Erratic()))
    assert erratic.winner.promise.requests > 1.5 * plain.winner.promise.requests
    assert [any("did not reproduce" in each for each in found.warnings) for found in (plain, erratic)] == [False, True]


def test_a_queue_that_no_limit_covers_and_the_simulation_does_not_foresee_still_bounds_the_promise():
    class OneAtATime(Scripted):
        def engine(self, launch):
            return SmallEngine(lambda now, decodes, prompt: 0.05 if prompt else 0.004, prompts=1)

    assert 17 < study({}, OneAtATime(), slo="tpot_p95=60ms").winner.requests_per_s < 20, "it takes on 20 a second"


def test_long_answers_need_not_build_up_or_end():
    setup = setup_of({}, workload=preset_workload(256, 8000, 0.3))
    result = run_study(setup, Scripted(kv_cache_tokens=10**7))
    life_s = result.winner.probe.e2e_ms.mean / 1000
    assert sum(each.probing_s for each in result.trials) < 2 * life_s
    assert 17 < long_run(1, result.winner.requests_per_s, setup.domain.workload)["tpot"] <= 21


def test_a_promise_from_few_requests_says_so():
    result = study({}, Scripted(start_s=60), set={"max-num-seqs": 1}, slo="ttft_p95=2s", budget="3m30s")
    assert result.winner.promise.requests < 60
    assert any("rests on only" in warning for warning in result.warnings)


@pytest.mark.parametrize("arrivals", ["closed", "bursty"])
def test_under_the_users_own_arrivals_the_capacity_is_another(arrivals):
    rate = study({}, Scripted(), arrivals=arrivals).winner.promise.estimate
    assert (rate > 1.05 * true_capacity(1)) if arrivals == "closed" else (rate < 0.95 * true_capacity(1))


def test_users_who_wait_longer_than_a_probe_for_their_first_token_are_not_taken_to_be_served_quickly():
    own = {"max-num-seqs": 1}
    result = study({}, Scripted(), set=own, slo=None, objective="latency", concurrency=16, probe_time="2s")
    life_s = step_s(1, 0, 512) + 127 * step_s(1, 1, 0)
    assert result.winner.promise.estimate == pytest.approx(1 / life_s, rel=0.15)
