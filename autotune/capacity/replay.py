"""Replays real requests in the simulation: to fit its step times, and to measure what it still gets wrong.

Both sides get the very same arrivals and lengths, so the luck of the draw cancels, as with a control variate. A short
probe then says far more of a tail than counting its late requests would.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import approx_fprime, least_squares

from autotune.capacity.requests import Observed, Times
from autotune.capacity.scheduler import simulate
from autotune.capacity.steps import StepPrior
from autotune.estimates import EngineModel
from autotune.sizing.roofline import Floats
from autotune.spec.limits import Statistic

# Neighbouring requests share their steps, so they are compared in blocks, which are about independent.
_BLOCKS, _LEAST_BLOCK = 6, 3
_METRICS = ("ttft", "tpot")
# The scatter of a block's mean beforehand, in launch noises, and how many blocks that belief counts for.
_SCATTER, _PRIOR_BLOCKS = {"ttft": 3.0, "tpot": 1.0}, 3
_NUDGE = 0.04  # Of a factor, for derivatives. A smaller one would only see requests move from one step to the next.
_TAIL_LEAST = 8
_OUTLIER = 2.0  # In standard deviations.
_REPRODUCED = {"ttft": 0.35, "tpot": 0.12}


@dataclass(frozen=True, eq=False)
class Replay:
    observed: Observed

    @cached_property
    def measured(self) -> NDArray[np.intp]:
        """The places of the ordinary requests that were sent inside the window."""
        seen = self.observed
        return np.flatnonzero(~seen.midway & (seen.opened <= seen.times.sent) & (seen.times.sent < seen.closed))

    @cached_property
    def _blocks(self) -> NDArray[np.intp]:
        """Each request's block, from 1. Those that are left out have 0."""
        blocks = np.zeros(len(self.observed.midway), dtype=np.intp)
        for places, most in (self.measured, _BLOCKS), (np.flatnonzero(self.observed.midway), _BLOCKS // 2):
            count = min(max(len(places) // _LEAST_BLOCK, 1), most)
            blocks[places] = blocks.max(initial=0) + 1 + np.arange(len(places)) * count // max(len(places), 1)
        return blocks

    def simulated(self, model: EngineModel) -> Times:
        seen = self.observed
        due = seen.times.sent[: round(seen.load)] if seen.is_closed else seen.times.sent
        return simulate(model, seen.requests, due, seen.is_closed)

    def pair(self, simulated: Times, metric: str) -> tuple[Floats, Floats]:
        """Each request's real and simulated latency. Of one that was still waiting, only that much is known."""
        seen = self.observed
        is_waiting = np.isnan(seen.times.first)
        if metric != "ttft":
            real, replayed = (times.latencies_ms(metric, seen.requests.outputs) for times in (seen.times, simulated))
            return np.where(is_waiting, 0, real), np.where(is_waiting | (real == 0), 0, replayed)
        waited = 1000 * (seen.ended - seen.times.sent)
        real, replayed = (times.latencies_ms(metric, seen.requests.outputs) for times in (seen.times, simulated))
        return np.where(is_waiting, waited, real), np.where(is_waiting, np.minimum(replayed, waited), replayed)

    def residuals(self, model: EngineModel) -> list[Floats]:
        """For TTFT and TPOT, the logarithm of each block's real time over its simulated time."""
        simulated, found = self.simulated(model), []
        for metric, weights in zip(_METRICS, (np.ones(1), self.observed.requests.outputs - 1), strict=True):
            real, replayed = (np.bincount(self._blocks, weights * ms)[1:] for ms in self.pair(simulated, metric))
            found.append(np.log(real[real > 0] / np.maximum(replayed[real > 0], 1e-9)))
        return found


@dataclass(frozen=True)
class Fit:
    """The posterior of a launch's factors, by Laplace's approximation."""

    factors: Floats
    covariance: Floats
    # Whether the simulation, with these factors, gives the real requests about their real latencies.
    reproduces: bool


def fit(prior: StepPrior, expected: Floats, replays: Sequence[Replay], noise: float) -> Fit:
    """`expected` are the factors beforehand, and `noise` is how much a launch's speed varies by chance."""
    whiten = np.linalg.inv(np.linalg.cholesky(prior.covariance))

    def residuals(factors: Floats) -> list[Floats]:
        model = prior.model(factors)
        return [np.concatenate(each) for each in zip(*(replay.residuals(model) for replay in replays), strict=True)]

    def scatters(factors: Floats) -> list[float]:
        pairs = zip(_METRICS, residuals(factors), strict=True)
        return [_moderated(found, _SCATTER[metric] * noise) for metric, found in pairs]

    def scaled(factors: Floats, scales: list[float]) -> Floats:
        misses = np.concatenate([found / scale for found, scale in zip(residuals(factors), scales, strict=True)])
        # A stall of the host is no reason to move a factor, so large misses count for less (a soft L1 loss).
        softened = misses * np.sqrt(2 / (1 + np.sqrt(1 + (misses / _OUTLIER) ** 2)))
        return np.append(softened, whiten @ (factors - expected))

    def slopes(factors: Floats, scales: list[float]) -> Floats:
        return np.asarray(approx_fprime(factors, scaled, _NUDGE, scales))

    factors, scales = expected, [_SCATTER[metric] * noise for metric in _METRICS]
    for _ in range(2):
        found = least_squares(scaled, factors, slopes, args=(scales,), ftol=0.02, xtol=1e-3, max_nfev=12)
        factors, scales = found.x, scatters(found.x)
    jacobian = slopes(factors, scales)
    reproduces = all(scale < _REPRODUCED[metric] for metric, scale in zip(_METRICS, scales, strict=True))
    return Fit(factors, np.asarray(np.linalg.inv(jacobian.T @ jacobian), dtype=float), reproduces)


def corrections(
    model: EngineModel, replays: Sequence[Replay], statistics: Iterable[Statistic], noise: float
) -> tuple[dict[str, float], dict[str, float]]:
    """Each metric's real tail over its simulated tail, and the standard error of that ratio's logarithm."""
    simulated, ratios, errors = {replay: replay.simulated(model) for replay in replays}, {}, {}
    for statistic in sorted(statistics, key=lambda each: each.percentile):
        metric = statistic.metric
        both = np.hstack([np.array(each.pair(times, metric))[:, each.measured] for each, times in simulated.items()])
        real, replayed = np.log(both[:, (both > 0).all(axis=0)])
        scatter = _SCATTER.get(metric, 1) * noise
        if not len(real):  # No request says anything of it yet.
            errors[metric] = 10 * scatter
            continue
        # Twice the share beyond the percentile, so that the percentile itself lies in their middle.
        beyond = 2 * len(real) * (1 - statistic.percentile / 100)
        size = min(max(round(beyond), _TAIL_LEAST), len(real))
        worst, simulated_worst = np.argsort(real)[-size:], np.argsort(replayed)[-size:]
        ratio = float(real[worst].mean() - replayed[simulated_worst].mean())
        misses = (real - replayed)[np.union1d(worst, simulated_worst)] - ratio
        independent = min(max(beyond, len(real) / 10), _BLOCKS * len(replays))
        ratios[metric], errors[metric] = math.exp(ratio), _moderated(misses, scatter) / math.sqrt(independent)
    if replays[0].observed.is_closed:
        paces = [_paces(each, times) for each, times in simulated.items()]
        ratios["rate"] = float(np.divide(*np.sum(paces, axis=0)))
    return ratios, errors


def _paces(replay: Replay, simulated: Times) -> tuple[float, float]:
    """The simulated and the real time that a closed loop took to send all its requests."""
    since = replay.measured[0] if len(replay.measured) >= _TAIL_LEAST else 0
    real, replayed = (float(times.sent[-1] - times.sent[since]) for times in (replay.observed.times, simulated))
    return (replayed, real) if len(replay.measured) and real > 0 else (1e-9, 1e-9)


def _moderated(misses: Floats, expected: float) -> float:
    """Their root mean square, drawn towards what was expected where they are few."""
    return math.sqrt((float(misses @ misses) + _PRIOR_BLOCKS * expected**2) / (len(misses) + _PRIOR_BLOCKS))
