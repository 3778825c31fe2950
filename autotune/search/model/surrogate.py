"""What the probes so far say about every load of every configuration.

First each of the roofline's parts is rescaled to fit the probes, so a single probe corrects every configuration. A
Gaussian process then learns how far the pace (TPOT) still strays, in logarithms. The score and the limited latencies
follow the pace, and a process for each learns its residual. This is the calibration of a physical model with a
discrepancy term (Kennedy and O'Hagan 2001, "Bayesian calibration of computer models").
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from autotune.records import Probe
from autotune.search.domain import Candidate, Domain
from autotune.search.goal import Goal
from autotune.search.model import priors
from autotune.search.model.gp import GaussianProcess
from autotune.search.model.kernel import Correlations, Kernel, Points
from autotune.sizing.roofline import Floats
from autotune.spec.limits import Statistic

_UNMEASURED_NOISE = 100.0
# Single precision halves the time that sampling takes.
Normals = NDArray[np.float32]


@dataclass(frozen=True)
class Observation:
    candidate: Candidate
    users: float
    probe: Probe
    # For a probe of an earlier study: how far things may have moved since. 0 for this study's own.
    staleness: float = 0.0
    # Probes of one launch share some of their noise. None if that is not to be allowed for.
    launch: int | None = None


@dataclass(frozen=True)
class Estimate:
    """Logarithms, a column for each point. Row 0 is the score; the others are latencies over their limits."""

    mean: Floats
    deviation: Floats
    # The pace over the roofline's.
    slowdown: Floats

    def ucb(self, sigmas: float, charge: float = priors.STRICT_CHARGE) -> Floats:
        """The upper confidence bound of the log score, less a charge for each limit that it would still break."""
        lower_bounds = self.mean[1:] - sigmas * self.deviation[1:]
        return np.asarray(self.mean[0] + sigmas * self.deviation[0] - charge * np.maximum(lower_bounds, 0).sum(axis=0))


class Surrogate:
    def __init__(self, domain: Domain, kernel: Kernel, goal: Goal, observations: Sequence[Observation]) -> None:
        self._kernel, self._goal, self._output = kernel, goal, domain.lengths.output_tokens
        settings = [space.setting for space in domain.spaces.values()]
        is_known = all(each.card.known and each.model.known for each in settings) and not domain.is_rough
        self._causes = priors.PART_SCALES if is_known else priors.GUESSED_PART_SCALES
        self._signs = np.array([-1.0] + [1.0] * len(goal.limits or ()))
        # With no probes, a stand-in that has endless noise leaves the prior as it is.
        stand_in = Observation(domain.candidate(next(domain.layouts())), 1, Probe(1))
        self._fit(observations or [stand_in], priors.CPU_NOISES if settings[0].card.is_cpu else priors.NOISES)

    def estimate(self, points: Points) -> Estimate:
        mean, slowdown, pace, residuals = self._posterior(points, joint=False)
        return Estimate(mean, np.sqrt(np.maximum(pace + np.array(residuals), 1e-12)), slowdown)

    def sample(self, points: Points, normals: Normals, reach: Floats) -> Floats:
        """Samples of the scores from the joint posterior, a column each. A point that breaks a limit there scores 0.

        A point with `reach` stands for the loads around it, and scores what the one nearest to the limits would.
        That has a row for how far the load may fall and one for how far it may rise, as logarithms.

        `normals` has a matrix of standard normal draws for the pace, the score and each limit.
        """
        mean, _, pace, residuals = self._posterior(points, joint=True)
        jitter = 1e-7 * np.eye(len(pace))
        pace_draws, *residual_draws = (
            np.linalg.cholesky(covariance + jitter).astype(np.float32) @ draws
            for covariance, draws in zip([pace, *residuals], normals, strict=True)
        )
        score, *excesses = (
            row[:, None].astype(np.float32) + float(sign) * pace_draws + draws
            for row, sign, draws in zip(mean, self._signs, residual_draws, strict=True)
        )
        (fall, rise), (growth, slopes) = reach[:, :, None].astype(np.float32), self._elasticities(points)
        # In the logarithm of the load, up to the nearest limit.
        room = np.min(
            [rise + 0 * score, *(-each / slope for each, slope in zip(excesses, slopes, strict=True))], axis=0
        )
        broken = room < -fall
        score += growth * np.maximum(room, -fall)
        for row in np.flatnonzero(np.diff(points.owner) == 0):  # More load mends no latency.
            broken[row + 1] |= broken[row]
        return np.asarray(np.exp(np.where(broken, -np.inf, score)))

    def _elasticities(self, points: Points) -> tuple[Normals, list[Normals]]:
        """Columns: how each point's score, and each of its limited latencies, grows with the load."""
        rows = np.empty((3, len(points.users)), dtype=np.float32)
        for owner in np.unique(points.owner):
            candidate, own = points.candidates[owner], points.owner == owner
            rows[:, own] = [np.interp(points.users[own], candidate.users, row) for row in candidate.elasticities]
        growth, tpot, ttft = rows[:, :, None]
        slopes = [
            {"tpot": tpot, "ttft": ttft}.get(each.statistic.metric, 1 - growth) for each in self._goal.limits or ()
        ]
        return growth, [np.maximum(slope, priors.LEAST_ELASTICITY) for slope in slopes]

    def _fit(self, observations: Sequence[Observation], noises: dict[float, float]) -> None:
        seen = self.seen = Points.of([each.candidate.at(each.users) for each in observations])
        probes = [each.probe for each in observations]
        slowdowns = _logs([probe.tpot_ms.p50 for probe in probes]) - np.log(seen.prior.tpot_ms)
        # A single output token has no TPOT, so throughput tells the pace.
        by_rate = np.log(seen.prior.output_tok_per_s) - _logs([probe.output_tok_per_s for probe in probes])
        slowdowns = np.where(np.isnan(slowdowns), by_rate, slowdowns)
        unsteady = np.array([priors.OVERLOADED_NOISE * probe.overloaded for probe in probes])
        doubt = np.where(np.isnan(slowdowns), _UNMEASURED_NOISE, unsteady)
        slowdowns = np.nan_to_num(slowdowns)

        correlations, identity = self._kernel.between(seen, seen), np.eye(len(probes))
        launches = np.array([np.nan if each.launch is None else each.launch for each in observations])
        jitter = identity + (launches[:, None] == launches)
        stale = np.array([each.staleness for each in observations])
        drift = np.outer(stale, stale) * (1 + priors.DRIFT_BY_CONFIG * correlations.config * (1 + correlations.load))
        self._log_factors = np.zeros(self._causes.shape[1])
        for _ in range(4):  # Gauss-Newton, since the parts add up and their logarithms do not.
            base, slopes = self._linearized(seen)
            terms = [*self._pace_terms(correlations, seen, seen), drift + np.diag(doubt**2), jitter]
            covariance = terms[0] + terms[1] + terms[2] + max(noises, key=noises.__getitem__) ** 2 * jitter
            self._log_factors = np.clip(slopes.T @ np.linalg.solve(covariance, slowdowns - base), -3, 3)
        terms[:2] = self._pace_terms(correlations, seen, seen)
        options = [priors.PHYSICS_FACTORS, priors.KNOB_FACTORS, {1.0: 1.0}, noises]
        self._pace = GaussianProcess(terms, options, slowdowns - self._linearized(seen)[0])

        expected, amplitudes = self._channels(seen)
        measured = np.array([self._measured(each) for each in observations]).T
        residuals, self._residuals = measured - expected - np.outer(self._signs, slowdowns), []
        for residual, size, terms in zip(
            residuals, amplitudes, self._residual_terms(correlations, seen, seen), strict=True
        ):
            fixed = drift * np.outer(size, size) + np.diag(np.where(np.isnan(residual), _UNMEASURED_NOISE, doubt) ** 2)
            noise = np.diag(self._pace.scales[-1] ** 2 * (1 + (priors.RESIDUAL_NOISE_GROWTH * size) ** 2))
            options = [{1.0: 1.0}, priors.RESIDUAL_FACTORS, {1.0: 1.0}, priors.RESIDUAL_NOISES]
            self._residuals.append(GaussianProcess([*terms, fixed, noise], options, np.nan_to_num(residual)))

    def _measured(self, observation: Observation) -> Floats:
        probe, limits = observation.probe, self._goal.limits or ()
        ratios = [(probe.judged_ms.get(limit.statistic.name) or 0) / limit.max_ms for limit in limits]
        return _logs([self._goal.score(probe, observation.candidate.replicas), *ratios])

    def _linearized(self, points: Points) -> tuple[Floats, Floats]:
        """The log slowdown as `base + slopes @ log_factors`, for factors near the fitted ones."""
        parts = points.prior.shares * np.exp(self._causes @ self._log_factors)
        slopes = parts / parts.sum(axis=1, keepdims=True) @ self._causes
        return np.log(
            parts.sum(axis=1)
        ) + priors.QUEUE_SCALE / 2 * points.prior.queued - slopes @ self._log_factors, slopes

    def _pace_terms(self, correlations: Correlations, a: Points, b: Points | None) -> list[Floats]:
        """What all configurations share, and what sets them apart. With no `b`, of each point with itself."""
        slopes = self._linearized(a)[1]
        shared = slopes @ self._linearized(b)[1].T if b else (slopes**2).sum(axis=1)
        shared += (
            priors.LEVEL_SCALE**2 + priors.LOAD_SCALE**2 * correlations.load + priors.TILE_SCALE**2 * correlations.tile
        )
        queues = _products(
            np.minimum(a.prior.queued, priors.MOST_QUEUED),
            np.minimum(b.prior.queued, priors.MOST_QUEUED) if b else None,
        )
        shared += priors.QUEUE_SCALE**2 / 2 * queues * (correlations.load + correlations.config)
        local = priors.INTERACTION_SCALE**2 / 2 * (1 + correlations.load) + priors.POINT_SCALE**2 * correlations.tile
        by_load = 1 - priors.KNOB_EFFECT_BY_LOAD * (1 - correlations.load)
        return [shared, correlations.knobs * by_load + correlations.config * local]

    def _residual_terms(self, correlations: Correlations, a: Points, b: Points | None) -> list[list[Floats]]:
        """The same for each row's residual."""
        shared = priors.RESIDUAL_SHARED + priors.RESIDUAL_SHARED_BY_LOAD * correlations.load
        local = priors.RESIDUAL_BY_LOAD * correlations.load
        local += priors.RESIDUAL_BY_CONFIG * correlations.config * (1 + correlations.load)
        theirs = self._channels(b)[1] if b else None
        sizes = [
            _products(own, None if theirs is None else theirs[row]) for row, own in enumerate(self._channels(a)[1])
        ]
        terms = [[size * shared, size * local] for size in sizes]
        full = _products(
            np.minimum(a.prior.queued / priors.FULLY_QUEUED, 1),
            np.minimum(b.prior.queued / priors.FULLY_QUEUED, 1) if b else None,
        )
        terms[0][0] += priors.CAPACITY_SCALE**2 / 2 * full * correlations.load * (1 + correlations.config)
        return terms

    def _posterior(self, points: Points, joint: bool) -> tuple[Floats, Floats, Floats, list[Floats]]:
        """The means, the slowdown, and the covariances (else variances) of the pace and of each row's residual."""
        cross = self._kernel.between(points, self.seen), points, self.seen
        own = (
            self._kernel.between(points, points) if joint else self._kernel.within(points),
            points,
            points if joint else None,
        )
        slowdown, pace = self._pace.posterior(self._pace_terms(*cross), self._pace_terms(*own))
        slowdown += self._linearized(points)[0]
        residuals = list(
            map(GaussianProcess.posterior, self._residuals, self._residual_terms(*cross), self._residual_terms(*own))
        )
        means = self._channels(points)[0] + np.outer(self._signs, slowdown) + np.array([mean for mean, _ in residuals])
        return means, slowdown, pace, [covariance for _, covariance in residuals]

    def _channels(self, points: Points) -> tuple[Floats, Floats]:
        """The roofline's logarithm of each row, and how far that row may stray from following the pace."""
        goal, prior = self._goal, points.prior
        e2e = prior.ttft_ms + prior.tpot_ms * (self._output - 1)
        # The share of a request's time that its prefill takes, once it has a place in the batch.
        prefill = (prior.ttft_ms / e2e - prior.queued) / (1 - prior.queued) * (self._output > 1)

        def latency(statistic: Statistic) -> tuple[Floats, Floats]:
            medians = {"tpot": prior.tpot_ms, "ttft": prior.ttft_ms, "e2e": e2e, "user_tok_per_s": e2e / self._output}
            tail = priors.TAILS[statistic.metric] * NormalDist().inv_cdf(min(statistic.percentile, 99.9) / 100)
            share_of_ttft = {"tpot": 0 * e2e, "ttft": 1 + 0 * e2e}.get(statistic.metric, prefill + prior.queued)
            return medians[statistic.metric] * math.exp(
                tail
            ), priors.TTFT_SCALE * share_of_ttft + priors.TAIL_SCALE * abs(tail)

        replicas, gpus = np.array([[each.replicas, each.gpus] for each in points.candidates])[points.owner].T
        if goal.latency:
            ms, amplitude = latency(goal.latency)
            rows = [(1000 / ms, amplitude + priors.LEAST_RESIDUAL_SCALE)]
        elif goal.objective == "energy":
            rows = [(prior.output_tok_per_s / gpus / priors.WATTS, np.full_like(e2e, priors.POWER_SCALE))]
        else:
            rows = [(prior.output_tok_per_s * replicas, priors.LEAST_RESIDUAL_SCALE + priors.PREFILL_SCALE * prefill)]
        for limit in goal.limits or ():
            ms, amplitude = latency(limit.statistic)
            rows.append((ms / limit.max_ms, amplitude))
        values, amplitudes = zip(*rows, strict=True)
        return np.log(values), np.array(amplitudes)


def _products(ours: Floats, theirs: Floats | None) -> Floats:
    return ours**2 if theirs is None else np.outer(ours, theirs)


def _logs(values: Sequence[float | None]) -> Floats:
    """NaN where nothing was measured."""
    return np.array([math.log(value) if value and 0 < value < math.inf else np.nan for value in values])
