import pytest

from autotune.records import Probe
from autotune.search.goal import Goal
from autotune.spec.limits import parse_limits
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
