from types import SimpleNamespace

import pytest

from autotune.records import Config, Probe, Trial
from autotune.search.goal import Goal
from autotune.spec.limits import parse_limits
from autotune.study import confirm
from autotune.study.confirm import next_load

GOAL = Goal(limits=tuple(parse_limits("tpot_p95=50ms")))


def loads_probed(start, reach):
    """On an engine that keeps the limit up to 40 users."""
    probes, load = [], start
    while load:
        probes.append(Probe(load, judged_ms={"tpot_p95": 10 + load}, requests_ok=9))
        load = next_load(GOAL, probes, reach)
    return [probe.load for probe in probes]


@pytest.mark.parametrize(
    ("start", "reach", "expected"),
    [(30, 0, [30]), (30, 36, [30, 36]), (20, 100, [20, 30, 38, 40]), (48, 100, [48, 41, 38]), (40, 100, [40])],
)
def test_a_relaunch_steps_down_to_the_limit_and_the_baseline_up_to_its_rival(start, reach, expected):
    assert loads_probed(start, reach) == expected


@pytest.mark.parametrize(("launches", "verdict"), [(3, "no_clear_gain"), (4, "no_clear_gain"), (5, "better")])
def test_a_round_that_the_budget_cuts_short_is_still_judged(monkeypatch, launches, verdict):
    """The scores are those of real vLLM on a noisy machine."""
    scores = {"slow": [5.8, 8.4, 7.4], "fast": [39.4, 31.9, 38.0]}
    baseline, rival = (Trial(n, Config(name, {}), "candidate", {}, 1, 1, score=1) for n, name in enumerate(scores))
    journal = SimpleNamespace(trials=[baseline, rival], confirmations=[])
    study = SimpleNamespace(baseline=baseline, journal=journal, prior=None, now=0, relaunch_s=1, end_s=launches)

    def relaunch(study, arm, *_):
        if study.now == study.end_s:
            return False
        study.now += 1
        score = scores[arm.config.engine].pop(0)
        journal.confirmations.append(Trial(0, arm.config, "confirmation", {}, 1, 1, score=score, after_trials=2))
        return True

    monkeypatch.setattr(confirm, "_relaunch", relaunch)
    monkeypatch.setattr(confirm, "finalists", lambda _: [rival])
    outcome = confirm.confirm(study, lambda: None)
    assert outcome.verdict == verdict
    assert ("The budget ended" in outcome.reason) == (verdict != "better")
