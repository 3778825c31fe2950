"""Holds a study's promise against a long Poisson run that it has not seen: `promise.py STUDY URL`.

Start one replica of the study's export first. The last line is JSON: for each limit, the share of late requests, the
chance of so many if the limit is just met, and the simulation's error on those very requests.
"""

import argparse
import json
import os

import numpy as np
from scipy.stats import binom

import autotune
from autotune.capacity.replay import Replay
from autotune.measure.client.endpoint import discover
from autotune.measure.client.prober import Prober
from autotune.measure.client.window import Plan
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import prepare, read_rows
from autotune.sizing.hub import locate
from autotune.spec.limits import parse_limits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("url")
    parser.add_argument("--requests", type=int, default=240)
    options = parser.parse_args()
    result = autotune.load(options.study)
    spec, winner = result.manifest.spec, result.winner
    if not (winner and winner.promise and (relaunches := result.relaunches(result.trial(winner.trial)))):
        parser.error("the study has no confirmed promise")
    capacity, rate = relaunches[-1].capacity, winner.promise.requests_per_s / winner.replicas
    assert capacity

    prober = Prober(
        discover(options.url), prepare(spec, read_rows(spec), Tokens.of(locate(spec.tokenizer or spec.model)))
    )
    plan = Plan(rate, "poisson", salt=int.from_bytes(os.urandom(4)), draw=1, requests=options.requests)
    prober.warm_up(plan.salt, spec.stall_s)
    measurement = prober.measure(plan)
    assert measurement.observed, measurement.probe.errors
    replay, found = Replay(measurement.observed), {}
    for limit in parse_limits(result.manifest.limits or ""):
        metric, percentile = limit.statistic.metric, limit.statistic.percentile
        real, simulated = replay.pair(replay.simulated(capacity.model), metric)
        simulated = simulated * capacity.model.correction(metric, rate)
        late = int((real > limit.max_ms).sum()) + measurement.probe.requests_failed
        found[limit.statistic.name] = {
            "limit_ms": limit.max_ms,
            "real_ms": np.percentile(real, percentile),
            "late": late / options.requests,
            "chance": binom.sf(late - 1, options.requests, 1 - percentile / 100),
            "error_of_the_median": np.median(simulated) / np.median(real) - 1,
            "error_of_the_percentile": np.percentile(simulated, percentile) / np.percentile(real, percentile) - 1,
        }
    print(json.dumps({"requests_per_s": rate, "requests": options.requests, "limits": found}))


if __name__ == "__main__":
    main()
