import math
import random
import statistics

import pytest

from autotune.records import Probe
from autotune.search.goal import Goal
from autotune.spec.limits import parse_limits
from autotune.study.verdict import MAX_ROUNDS, change, is_regression, judge


def confirm(rng, gains, noise):
    """The rounds of a confirmation, with this much noise between launches and as much again between probes."""
    baseline, finalists = [], {number: [] for number in range(len(gains))}
    for rounds in range(1, MAX_ROUNDS + 1):
        for gain, scores in [(1, baseline), *((gains[number], scores) for number, scores in finalists.items())]:
            scores.append(gain * math.exp(rng.gauss(0, noise) + rng.gauss(0, noise)))
        standing = judge(baseline, finalists, len(gains))
        finalists = {number: finalists[number] for number in standing.contenders}
        if standing.winner is not None or not finalists:
            return standing, rounds
    return standing, MAX_ROUNDS


@pytest.mark.parametrize(("finalists", "noise"), [(1, 0.02), (3, 0.1)])
def test_noise_is_called_better_at_most_5_percent_of_the_time(finalists, noise):
    rng = random.Random(0)
    wins = sum(confirm(rng, [1] * finalists, noise)[0].winner is not None for _ in range(2000))
    assert wins <= 100


def test_a_true_gain_is_found_with_an_honest_interval_and_a_large_one_sooner():
    rng = random.Random(0)
    small, large = ([confirm(rng, [gain, 1, 1], 0.02) for _ in range(300)] for gain in (1.1, 1.5))
    found = [standing.gains[0] for standing, _ in small if standing.winner == 0]
    assert len(found) >= 0.9 * len(small)
    assert sum(gain.low < 1.1 < gain.high for gain in found) >= 0.95 * len(found)
    assert statistics.fmean(rounds for _, rounds in large) < statistics.fmean(rounds for _, rounds in small) - 1


def test_a_regression_needs_a_clear_loss():
    assert is_regression(change([100, 101], [80, 81, 79]))
    assert not is_regression(change([100], [96]))
    assert not is_regression(change([100, 140], [80, 120]))


def test_failures_and_a_repeat_that_broke_the_limit_count_against_a_load():
    def probe(load, tpot_ms, failed=0):
        return Probe(load, 10 * load, judged_ms={"tpot_p95": tpot_ms}, requests_ok=50, requests_failed=failed)

    goal = Goal(limits=tuple(parse_limits("tpot_p95=50ms")))
    probes = [probe(8, 40), probe(16, 49), probe(16, 55), probe(32, 40, failed=2), probe(64, None)]
    assert goal.best(probes, replicas=1).load == 8
