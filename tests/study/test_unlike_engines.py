"""Studies of an engine that neither the roofline nor the simulation describes, in windows of half a second."""

import pytest
from msgspec.structs import replace

from autotune.report import render
from autotune.report.simulated import latency_curve
from autotune.spec.limits import Statistic
from benchmarks.simulation import workload_of
from tests.standin.world import Scripted, UnbatchedEngine, study

# The baseline holds 36 users at a TPOT of 60 ms. The rival is twice as fast, and runs 16 at a TPOT of 20 ms.
BASELINE, GAIN = 635, 1.32


class Unlike(Scripted):
    def engine(self, launch):
        speed, batch = (2, 16) if launch.flags.get("flavour") else (1, 1024)
        return UnbatchedEngine(
            lambda running: 0.01 + self.rng.expovariate(1 / (0.0004 * running)),
            lambda running: (0.024 + 0.001 * running) * launch.slower / speed,
            batch,
        )


def unlike_study(seed):
    space = {"rival": {"bundle": True, "values": [{"flavour": "fast", "max-num-seqs": 16}]}}
    settings = {"slo": "tpot_p95=60ms", "arrivals": "closed", "probe_time": "0.5s", "budget": "10m", "seed": seed}
    return study(space, Unlike(start_s=2, noise=0.01, seed=seed), workload=workload_of([(32, 12)] * 50), **settings)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 8))
def test_relaunches_measure_the_baseline_and_the_gain_is_confirmed(seed):
    result = unlike_study(seed)
    assert result.verdict == "better" and result.gain.low < GAIN < result.gain.high
    assert all(launch.score == pytest.approx(BASELINE, rel=0.3) for launch in result.relaunches(result.baseline_trial))


@pytest.mark.slow
def test_a_report_is_drawn_around_the_users_that_held_however_little_is_promised():
    result = unlike_study(0)
    promises, number = result.outcome.promises, result.baseline_trial.number
    promises[number] = replace(promises[number], requests_per_s=1e-30, low=1e-30)
    assert result.promise(result.baseline_trial).requests_per_s == 1e-30
    loads = [load for load, _ in latency_curve(result, result.baseline_trial, [Statistic("tpot", 95)])]
    assert loads[0] < 10 and 33 < loads[-1] < 45
    assert "<html" in render(result)
