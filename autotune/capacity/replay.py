"""Replays real requests in the simulation: to fit its step times, and to measure what it still gets wrong.

Both sides get the very same arrivals and lengths, so the luck of the draw cancels, as with a control variate. A short
probe then says far more of a tail than counting its late requests would.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import OptimizeResult, approx_fprime, least_squares

from autotune.capacity.load import Terms, point_at
from autotune.capacity.requests import Observed, Times
from autotune.capacity.scheduler import simulate
from autotune.capacity.steps import FACTORS, StepPrior
from autotune.estimates import EngineModel
from autotune.sizing.roofline import Floats
from autotune.spec.limits import Statistic

# Neighbouring requests share their steps, so they are compared in blocks, which are about independent.
_BLOCKS, _LEAST_BLOCK = 6, 3
_METRICS = ("ttft", "tpot")
# The scatter of a block's mean beforehand, in launch noises, and how many blocks that belief counts for.
_SCATTER, _PRIOR_BLOCKS = {"ttft": 3.0, "tpot": 1.0}, 3
_NUDGE = 0.04  # Of a factor, for derivatives. A smaller one would only see requests move from one step to the next.
_STARTS: list[dict[str, float]] = [{}, {"launching": 1.5}, {"cache": -2.5}]  # In standard deviations.
_SURPRISE = 3
_TAIL_LEAST = 8
# A queue shows as a wait that is this many times the simulated one, or that grows by this share of the time passed.
_UNEXPLAINED, _GROWTH = 3, 0.1
_OUTLIER = 2.0  # In standard deviations.
_TTFT_REPRODUCED, _REPRODUCED = 0.5, 0.15  # How far the logarithm of a request's latency may be off.
_cost = attrgetter("cost")


@dataclass(frozen=True, eq=False)
class Replay:
    observed: Observed

    @cached_property
    def measured(self) -> NDArray[np.intp]:
        """The places of the ordinary requests that were sent inside the window."""
        seen = self.observed
        return np.flatnonzero(~seen.midway & (seen.opened <= seen.times.sent) & (seen.times.sent < seen.closed))

    @cached_property
    def _blocks(self) -> list[NDArray[np.intp]]:
        """For each metric, each request's block, from 1. Those that are left out have 0.

        TPOT goes by time of arrival. TTFT goes by the prompt's length, which tells a fixed cost from that of a token.
        """
        midway, inputs = np.flatnonzero(self.observed.midway), self.observed.requests.inputs
        found = []
        for ordered in self.measured[np.argsort(inputs[self.measured], kind="stable")], self.measured:
            found.append(blocks := np.zeros(len(inputs), dtype=np.intp))
            for places, most in (ordered, _BLOCKS), (midway, _BLOCKS // 2):
                count = min(max(len(places) // _LEAST_BLOCK, 1), most)
                blocks[places] = blocks.max() + 1 + np.arange(len(places)) * count // max(len(places), 1)
        return found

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

    def completed(self, model: EngineModel, metric: str) -> Floats:
        """The measured requests' real latencies. A wait that was cut off counts as at least the simulated one."""
        seen, real = self.observed, self.pair(self.observed.times, metric)[0]
        if metric == "ttft":
            replayed = self.simulated(model).latencies_ms(metric, seen.requests.outputs)
            real = np.where(np.isnan(seen.times.first), np.maximum(real, replayed), real)
        return real[self.measured][real[self.measured] > 0]

    def saturation(self, model: EngineModel) -> float:
        """The rate at which requests were taken on, if their wait grew or is unlike the simulated one. Else endless."""
        seen, (earlier, later) = self.observed, np.array_split(self.measured, 2)
        if seen.is_closed or len(later) < _TAIL_LEAST:
            return math.inf
        real, replayed = self.pair(self.simulated(model), "ttft")
        since, wait_ms = seen.times.sent[later[0]], np.median(real[later])
        has_grown = wait_ms - np.median(real[earlier]) > _GROWTH * 1000 * (since - seen.opened)
        if not has_grown and wait_ms < _UNEXPLAINED * np.median(replayed[later]):
            return math.inf
        return max(int((seen.times.first >= since).sum()), 1) / float(seen.ended - since)

    def residuals(self, model: EngineModel) -> list[Floats]:
        """For TTFT and TPOT, the logarithm of each block's real time over its simulated time."""
        simulated, found = self.simulated(model), []
        weights = np.ones(1), self.observed.requests.outputs - 1
        for metric, blocks, weight in zip(_METRICS, self._blocks, weights, strict=True):
            real, replayed = (np.bincount(blocks, weight * ms)[1:] for ms in self.pair(simulated, metric))
            found.append(np.log(real[real > 0] / np.maximum(replayed[real > 0], 1e-9)))
        return found


@dataclass(frozen=True)
class Posterior:
    """The posterior of a launch's factors, by Laplace's approximation."""

    factors: Floats
    covariance: Floats


def fit(
    prior: StepPrior, expected: Floats, weights: Mapping[Replay, float], noise: float, start: Floats | None
) -> Posterior:
    """`expected` are the factors beforehand, and `noise` is how much a launch's speed varies by chance.

    `start` is an earlier fit that only needs refining.
    """
    whiten = np.linalg.inv(np.linalg.cholesky(prior.covariance))

    def residuals(factors: Floats) -> list[Floats]:
        model = prior.model(factors)
        found = ([weight * each for each in replay.residuals(model)] for replay, weight in weights.items())
        return [np.concatenate(each) for each in zip(*found, strict=True)]

    def scatters(factors: Floats) -> list[float]:
        pairs = zip(_METRICS, residuals(factors), strict=True)
        return [_moderated(found, _SCATTER[metric] * noise) for metric, found in pairs]

    def scaled(factors: Floats, scales: list[float]) -> Floats:
        misses = np.concatenate([found / scale for found, scale in zip(residuals(factors), scales, strict=True)])
        # A stall of the host is no reason to move a factor, so large misses count for less (a soft L1 loss).
        misses *= np.sqrt(2 / (1 + np.sqrt(1 + (misses / _OUTLIER) ** 2)))
        # An engine may be nothing like the roofline, so the prior has heavy tails (Student's t).
        surprises = whiten @ (factors - expected)
        return np.append(misses, np.sign(surprises) * _OUTLIER * np.sqrt(np.log1p((surprises / _OUTLIER) ** 2)))

    def slopes(factors: Floats, scales: list[float]) -> Floats:
        return np.asarray(approx_fprime(factors, scaled, _NUDGE, scales))

    def solved(start: Floats, scales: list[float]) -> OptimizeResult:
        return least_squares(scaled, start, slopes, args=(scales,), ftol=0.02, xtol=1e-3, max_nfev=12)

    # A launching time or a cache that does not bind has no slope, so the fit also starts from where each may bind.
    deviations = np.sqrt(prior.covariance.diagonal())
    starts = [expected + deviations * [binding.get(name, 0) for name in FACTORS] for binding in _STARTS]
    scales = [_SCATTER[metric] * noise for metric in _METRICS]
    if start is None:
        found = [solved(each, scales) for each in starts]
        # Nor has a decode's own cost, which the roofline takes to be tiny.
        if np.abs(whiten @ min(found, key=_cost).x).max() > _SURPRISE:
            found.append(solved(deviations * [2 * _SURPRISE * (name == "decode") for name in FACTORS], scales))
        start = min(found, key=_cost).x
    factors = solved(start, scatters(start)).x
    scales = scatters(factors)
    jacobian = slopes(factors, scales)
    return Posterior(factors, np.asarray(np.linalg.inv(jacobian.T @ jacobian), dtype=float))


def corrections(
    model: EngineModel, replays: Sequence[Replay], statistics: Iterable[Statistic], noise: float
) -> tuple[dict[str, float], dict[str, float]]:
    """Each metric's real tail over its simulated tail, and the standard error of that ratio's logarithm."""
    simulated, ratios, errors = {replay: replay.simulated(model) for replay in replays}, {}, {}
    for statistic in sorted(statistics, key=lambda each: each.percentile):
        metric = statistic.metric
        real, replayed = _paired(simulated, metric)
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
    return ratios, errors


def reproduces(model: EngineModel, replays: Sequence[Replay], statistics: Iterable[Statistic]) -> bool:
    """Whether the simulation gives the real requests about their real latencies, in the metrics that matter."""
    simulated = {replay: replay.simulated(model) for replay in replays}
    misses = {each.metric: np.subtract(*_paired(simulated, each.metric)) for each in statistics}
    return all(
        _moderated(each, 0) < (_TTFT_REPRODUCED if name == "ttft" else _REPRODUCED) for name, each in misses.items()
    )


def _paired(simulated: dict[Replay, Times], metric: str) -> Floats:
    """A row of the measured requests' real latencies and one of their simulated ones, as logarithms."""
    both = np.hstack([np.array(each.pair(times, metric))[:, each.measured] for each, times in simulated.items()])
    return np.asarray(np.log(both[:, (both > 0).all(axis=0)]))


def closed_corrections(model: EngineModel, replays: Sequence[Replay], terms: Terms) -> dict[str, float]:
    """Of a closed loop, against the long run itself.

    Its load has no luck for a replay to cancel, and users with equal lengths fall into waves that a replay may lack.
    """
    logs: dict[str, list[float]] = {}
    streamed = [each for each in terms.statistics if each.metric in _METRICS]
    points = {load: point_at(model, terms, load) for load in {each.observed.load for each in replays}}
    for replay in replays:
        seen, point = replay.observed, points[replay.observed.load]
        real = {metric: replay.completed(model, metric) for metric in _METRICS}
        for each in (each for each in streamed if len(real[each.metric])):
            ratio = np.percentile(real[each.metric], each.percentile) / point.latencies_ms[each]
            logs.setdefault(each.metric, []).append(math.log(ratio))
        ttft_ms, tpot_ms = (ms.mean() if len(ms) else 0 for ms in real.values())
        life_s = (ttft_ms + tpot_ms * (terms.requests.outputs.mean() - 1)) / 1000 + terms.requests.think_s.mean()
        if ttft_ms and (tpot_ms or not model.streams or terms.requests.outputs.max() == 1):
            logs.setdefault("rate", []).append(math.log(seen.load / life_s / point.requests_per_s))
    return {name: math.exp(np.mean(values)) for name, values in logs.items()}


def _moderated(misses: Floats, expected: float) -> float:
    """Their root mean square, drawn towards what was expected where they are few."""
    return math.sqrt((float(misses @ misses) + _PRIOR_BLOCKS * expected**2) / (len(misses) + _PRIOR_BLOCKS))
