import math
import random

import pytest

from autotune.measure.client.pooling import Measurement, pooled
from autotune.records import Probe
from autotune.search.goal import Goal
from autotune.spec.limits import Statistic, parse_limits
from autotune.study import verdict
from autotune.study.verdict import Samples, change, compare, is_regression
from tests.standin.world import Scripted, study


def test_the_chances_of_a_false_win_add_up_to_less_than_is_promised():
    assert len(verdict.ALPHAS) == verdict.MAX_ROUNDS
    assert sum(verdict.ALPHAS) * (1 + 2 * verdict.LATER_FINALIST_SHARE) <= 0.025


def test_the_margin_is_students():
    """Each arm's logarithms have a variance of 0.0009, as the prior has. With 7 degrees of freedom, t is 2.365."""
    before, after = (Samples([[base * math.exp(step)] for step in (-0.03, 0, 0.03)]) for base in (100, 120))
    gain = compare(before, after, 0.03).gain(0.025)
    assert gain.ratio == pytest.approx(1.2)
    assert gain.high / gain.ratio == pytest.approx(math.exp(2.365 * 0.03 * math.sqrt(2 / 3)), rel=1e-4)


@pytest.mark.parametrize(("replicas", "shared"), [(1, 0), (4, 0), (4, 0.25)])
def test_a_margin_is_exceeded_no_more_often_than_it_says(replicas, shared):
    rng = random.Random(0)

    def launch():
        common = rng.gauss(0, 0.03 * shared**0.5)
        return [math.exp(common + rng.gauss(0, 0.03 * (1 - shared) ** 0.5)) for _ in range(replicas)]

    comparisons = (compare(Samples([launch(), launch()]), Samples([launch(), launch()]), 0.03) for _ in range(2000))
    assert sum(each.ratio > each.margin(0.05) for each in comparisons) <= 110


def test_a_rival_that_was_lucky_in_the_search_seldom_wins_the_real_loop():
    def speed(launch):
        return 1.3 if "flavour" in launch.flags and not launch.nth else 1

    results = [study({"flavour": ["a"]}, Scripted(speed, noise=0.02, seed=seed), nodes=[2]) for seed in range(40)]
    assert all(result.confirmations for result in results)
    assert sum(result.verdict == "better" for result in results) <= 1


def test_a_regression_needs_a_clear_loss_and_has_no_cliff():
    assert is_regression(change([100, 101], [80, 81, 79]))
    assert not is_regression(change([100], [96]))
    assert not is_regression(change([100, 140], [80, 120]))
    highs = [change([100], [80 - spread, 80 + spread]).high for spread in (1.4, 1.6, 1.8, 2.0)]
    assert highs == sorted(highs)
    assert highs[-1] < min(highs[0] + 0.02, 1)


def test_failures_and_a_repeat_that_broke_the_limit_count_against_a_load():
    def probe(load, tpot_ms, failed=0):
        return Probe(load, 10 * load, judged_ms={"tpot_p95": tpot_ms}, requests_ok=50, requests_failed=failed)

    goal = Goal(limits=tuple(parse_limits("tpot_p95=50ms")))
    probes = [probe(8, 40), probe(16, 49), probe(16, 55), probe(32, 40, failed=2), probe(64, None)]
    assert goal.best(probes, replicas=1).load == 8


def test_the_replicas_latencies_are_pooled_and_not_the_first_or_the_worst():
    def replica(rate, latencies):
        return Measurement(Probe(4, rate, requests_ok=len(latencies)), {"e2e": latencies})

    probe = pooled([replica(100, [10] * 30), replica(80, [20] * 40), replica(60, [30] * 30)], [Statistic("e2e", 50)])
    assert (probe.judged_ms, probe.e2e_ms.p95, probe.output_tok_per_s) == ({"e2e_p50": 20}, 30, 80)
    assert probe.requests_ok == 100
