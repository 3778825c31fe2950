"""A study with the simulation off, to show what that is worth: a capacity from the real latencies alone.

The search keeps the roofline's forecast, since it must start somewhere. But nothing is fitted or replayed.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import numpy as np

from autotune.capacity.load import Terms
from autotune.capacity.requests import Observed
from autotune.capacity.steps import StepPrior
from autotune.estimates import Capacity, Estimate
from autotune.sizing.roofline import Floats

_BLOCKS, _RESAMPLES = 4, 60
# How a tail grows with the load, as an exponent: beforehand, and how much that counts for.
_SLOPE, _SLOPE_WEIGHT = 1.5, 0.05
_NEAR, _EXTRAPOLATION, _LUCK = 1.5, 0.3, 1.7


def without_the_simulation() -> AbstractContextManager[Any]:
    return mock.patch("autotune.measure.gauge.estimate", counted)


def counted(
    prior: StepPrior,
    expected: Floats,
    terms: Terms,
    observed: Sequence[Observed],
    noise: float,
    replicas: int,
    *_: object,
) -> Capacity:
    """A line through the probes' tails, in logarithms. Its error comes from resampling blocks of requests."""
    last, rng = observed[-1].load, np.random.default_rng(0)
    near = [each for each in observed if abs(math.log(each.load / last)) < math.log(_NEAR)]
    blocks = {
        load: [block for each in near if each.load == load for block in _blocks(each, terms)]
        for load in {e.load for e in near}
    }

    def crossing(resample: bool) -> float:
        excesses = []
        for own in blocks.values():
            ms = np.hstack([own[at] for at in (rng.integers(len(own), size=len(own)) if resample else range(len(own)))])
            pairs = zip(ms, terms.limits, strict=True)
            excesses.append(max(np.percentile(row, each.statistic.percentile) / each.max_ms for row, each in pairs))
        x, y, weights = (
            np.log(list(blocks)),
            np.log(excesses),
            np.array([len(own) for own in blocks.values()]) / _BLOCKS,
        )
        middle = np.average(x, weights=weights), np.average(y, weights=weights)
        apart = weights * (x - middle[0])
        slope = max((apart @ y + _SLOPE_WEIGHT * _SLOPE) / (apart @ x + _SLOPE_WEIGHT), 0.5)
        return float(middle[0] - np.clip(middle[1] / slope, -1, 1))

    load, luck = math.exp(crossing(False)), _LUCK * noise * math.sqrt((1 + (replicas - 1) / 4) / replicas)
    spread = float(np.std([crossing(True) for _ in range(_RESAMPLES)]))
    rate = Estimate(load, load * math.hypot(spread, _EXTRAPOLATION * math.log(load / last), luck))
    count, zeros = sum(len(each.midway) for each in observed), [0.0] * len(expected)
    return Capacity(rate, rate, rate, load * luck, load, 1, 0, count, False, zeros, zeros, prior.model())


def _blocks(seen: Observed, terms: Terms) -> list[Floats]:
    times = seen.times._replace(first=np.fmin(seen.times.first, seen.ended), last=np.fmin(seen.times.last, seen.ended))
    inside = ~seen.midway & (times.sent < seen.closed)
    ms = np.array([times.latencies_ms(each.statistic.metric, seen.requests.outputs)[inside] for each in terms.limits])
    return [block for block in np.array_split(ms, _BLOCKS, axis=1) if block.size]
