import math
import random

import pytest

from autotune.estimates import Estimate
from autotune.measure.client.pooling import Measurement, pooled
from autotune.records import Probe
from autotune.spec.limits import Statistic
from autotune.study.confirm.verdict import MAX_ROUNDS, Standing, change, is_regression, log_ratio
from tests.standin.world import Scripted, study


def ratio(value, error=0.04):
    return Estimate(math.log(value), error)


def test_over_all_its_rounds_chance_wins_less_than_once_in_forty():
    rng, wins = random.Random(0), 0
    for _ in range(2000):
        rounds = [ratio(math.exp(rng.gauss(0, 0.04))) for _ in range(MAX_ROUNDS)]
        wins += any(Standing.of(ratio(1.11), rounds[:count]).is_won for count in range(1, MAX_ROUNDS + 1))
    assert 0 < wins <= 50


def test_the_gains_interval_holds_the_error_of_both_capacities():
    sure, unsure = Estimate(100, 1), Estimate(100, 5)
    errors = [
        log_ratio(before, after.times(2)).error for before, after in [(sure, sure), (unsure, sure), (sure, unsure)]
    ]
    assert errors == pytest.approx([0.014, 0.048, 0.051], abs=0.001)


def test_one_round_settles_only_a_gain_that_the_search_showed_too():
    assert Standing.of(ratio(1.3), [ratio(1.25)]).is_won
    assert not Standing.of(ratio(1.08), [ratio(1.2)]).is_won
    assert Standing.of(ratio(1.08), [ratio(1.2), ratio(1.18)]).is_won


def test_a_round_that_disagrees_with_the_one_before_neither_wins_nor_loses():
    for searched, first in (1.1, 3.07), (1.35, 0.7):
        standing = Standing.of(ratio(searched), [ratio(first)])
        assert not (standing.is_won or standing.is_lost)
    settled = Standing.of(ratio(1.35), [ratio(0.7), ratio(1.33), ratio(1.37)])
    assert settled.is_won and settled.gain.ratio == pytest.approx(1.35, abs=0.01)
    assert Standing.of(ratio(5), [ratio(10)]).is_won, "either figure is a clear gain"


def rough_flat_study(seed, gpus):
    """No rival is faster. Launches fail or are slow, the host drifts, and at some moment it slows by 30%."""
    rng = random.Random(seed)
    slows_at, speeds, faults = rng.uniform(0, 900), {}, {}

    def speed(launch):
        return speeds.setdefault(id(launch), 0.9 if rng.random() < 0.1 else 1)

    def fails(launch, load):
        fault = faults.setdefault(id(launch), rng.choice(["port_in_use", "crash"]) if rng.random() < 0.1 else None)
        return fault if (fault == "crash") == bool(load) else None

    def slowdown(now):
        return 1.03 ** (now / 600) * (1.3 if now > slows_at else 1)

    world = Scripted(speed, fails=fails, slowdown=slowdown, noise=0.02, seed=seed)
    return study({"flavour": ["a", "b"]}, world, nodes=[gpus], seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "most"), [(2, 0), pytest.param(100, 5, marks=pytest.mark.verify)])
def test_flat_worlds_with_faults_drift_and_a_sudden_slowdown_seldom_give_a_win(seeds, most):
    verdicts = [rough_flat_study(seed, gpus).verdict for seed in range(seeds) for gpus in (1, 8)]
    print({verdict: verdicts.count(verdict) for verdict in set(verdicts)})
    assert verdicts.count("better") <= most
    assert verdicts.count("no_clear_gain") > len(verdicts) * 0.7


def test_a_regression_needs_a_clear_loss():
    assert is_regression(change(Estimate(100, 2), Estimate(80, 2)))
    assert not is_regression(change(Estimate(100, 1), Estimate(96, 1)))
    assert not is_regression(change(Estimate(120, 15), Estimate(100, 15)))


def test_the_replicas_latencies_are_pooled_and_not_the_first_or_the_worst():
    def replica(rate, latencies):
        return Measurement(Probe(4, rate, requests_ok=len(latencies)), {"e2e": latencies})

    probe = pooled([replica(100, [10] * 30), replica(80, [20] * 40), replica(60, [30] * 30)], [Statistic("e2e", 50)])
    assert (probe.judged_ms, probe.e2e_ms.p95, probe.output_tok_per_s) == ({"e2e_p50": 20}, 30, 80)
    assert probe.requests_ok == 100
