"""What the probes so far say about every load of every configuration.

A Gaussian process learns how far TPOT lies from the roofline, in logarithms. One part of its kernel scales each of
the roofline's terms, so a single probe corrects every configuration. The score and the limited latencies follow
TPOT, and a second process learns what is left of each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from autotune.records import Probe
from autotune.search.goal import Goal
from autotune.search.terrain import Candidate, Dimension, Terrain
from autotune.sizing.roofline import Curve, Floats
from autotune.spec.limits import Statistic

Indices = NDArray[np.intp]

# Standard deviations of logarithms.
_NOISE = 0.02
_LEVEL = 0.1
_PART_SPREADS = np.array([0.15, 0.3, 0.3, 0.5, 0.5])  # In the order of roofline.PARTS.
_LOAD = 0.06
_INTERACTION = 0.04
_POINT = 0.015
_UNKNOWN_CARD_FACTOR = 4
_LOAD_REACH = 1.5  # How far, in the logarithm of the load, a probe's lesson carries.
# How wrong the roofline may be overall, each with its prior probability. The probes choose one.
_SCALES = {1.0: 0.8, 2.0: 0.15, 4.0: 0.05}
_REST_NOISE = 0.1
_REST_TRUST = 4  # The prior size of what is left counts as this many probes.
_TAILS = {"tpot": 0.08, "ttft": 0.4, "e2e": 0.4, "user_tok_per_s": 0.1}
_WATTS = 400


@dataclass(frozen=True)
class Observation:
    candidate: Candidate
    users: float
    probe: Probe
    # For a probe of an earlier study: how far things may have moved since. 0 for this study's own.
    staleness: float = 0.0


@dataclass(frozen=True)
class Points:
    """Configurations at loads. `owner` tells which of the candidates each point belongs to."""

    candidates: Sequence[Candidate]
    owner: Indices
    users: Floats
    prior: Curve

    @classmethod
    def of(cls, parts: Sequence[tuple[Candidate, Floats, Curve]]) -> "Points":
        candidates, users, curves = zip(*parts, strict=True)
        owner = np.repeat(np.arange(len(parts)), [len(each) for each in users])
        columns = (np.concatenate(column) for column in zip(*(vars(curve).values() for curve in curves), strict=True))
        return cls(candidates, owner, np.concatenate(users), Curve(*columns))

    def __getitem__(self, chosen: Indices) -> "Points":
        prior = Curve(*(column[chosen] for column in vars(self.prior).values()))
        return Points(self.candidates, self.owner[chosen], self.users[chosen], prior)


@dataclass(frozen=True)
class Estimate:
    """Logarithms, a row for each point. Column 0 is the score; the others are latencies over their limits."""

    mean: Floats
    deviation: Floats
    log_tpot_error: Floats

    def hope(self, sigmas: float) -> Floats:
        """The log score with this much luck, less a steep charge for each limit that it would still break."""
        lucky = self.mean[:, 1:] - sigmas * self.deviation[:, 1:]
        return np.asarray(self.mean[:, 0] + sigmas * self.deviation[:, 0] - 3 * np.maximum(lucky, 0).sum(axis=1))


class Surrogate:
    def __init__(self, terrain: Terrain, goal: Goal, observations: Sequence[Observation]) -> None:
        self._terrain, self._goal = terrain, goal
        self._similarities = [_similarity(dimension) for dimension in terrain.dimensions]
        known = all(space.setting.card.known and space.setting.model.known for space in terrain.spaces.values())
        self._doubt = 1 if known else _UNKNOWN_CARD_FACTOR
        self._signs = np.array([-1.0] + [1.0] * len(goal.limits or ()))
        self._scale, self._rest_scales = 1.0, np.ones(len(self._signs))
        self._seen: Points | None = None
        if observations:
            self._fit(observations)

    def estimate(self, points: Points) -> Estimate:
        return self._posterior(points, joint=False)[0]

    def sample(self, points: Points, count: int, rng: np.random.Generator) -> Floats:
        """Scores in `count` possible worlds, a column each. A point that breaks a limit there scores 0."""
        estimate, tpot, rest = self._posterior(points, joint=True)
        amplitudes = self._channels(points)[1] * self._rest_scales
        jitter = 1e-8 * np.eye(len(points.users))
        tpot_draws = np.linalg.cholesky(tpot + jitter) @ rng.standard_normal((len(jitter), count))
        rest_root = np.linalg.cholesky(rest + jitter)
        worlds = [
            estimate.mean[:, [channel]]
            + sign * tpot_draws
            + amplitudes[:, [channel]] * (rest_root @ rng.standard_normal(tpot_draws.shape))
            for channel, sign in enumerate(self._signs)
        ]
        return np.asarray(np.exp(worlds[0]) * np.all([world <= 0 for world in worlds[1:]], axis=0))

    def _fit(self, observations: Sequence[Observation]) -> None:
        users = [np.array([each.users]) for each in observations]
        curves = [self._terrain.curve(each.candidate, at) for each, at in zip(observations, users, strict=True)]
        seen = self._seen = Points.of(list(zip((each.candidate for each in observations), users, curves, strict=True)))
        tpot_ms = [each.probe.tpot_ms.p50 or each.probe.e2e_ms.p50 for each in observations]
        errors = np.log(np.array(tpot_ms, dtype=float) / seen.prior.tpot_ms)
        stale = np.array([each.staleness for each in observations])
        keys = np.array([each.candidate.key for each in observations])
        drift = np.outer(stale, stale) * (1 + 0.1 * (keys[:, None] == keys))
        tpot_kernel, rest_kernel = self._kernels(seen, seen)
        identity = np.eye(len(errors))

        def fitted(scale: float) -> tuple[float, float, Floats]:
            root = np.linalg.cholesky(scale**2 * tpot_kernel + drift + _NOISE**2 * identity)
            fit = -0.5 * np.sum(np.linalg.solve(root, errors) ** 2) - np.log(root.diagonal()).sum()
            return float(fit + np.log(_SCALES[scale])), scale, root

        _, self._scale, root = max(map(fitted, _SCALES), key=lambda fit: fit[0])
        self._tpot_inverse = np.linalg.inv(root)
        self._tpot_white = self._tpot_inverse @ errors

        priors, amplitudes = self._channels(seen)
        measured = np.log([self._measured(each) for each in observations])
        rests = (measured - priors - np.outer(errors, self._signs)) / np.maximum(amplitudes, 1e-6)
        self._rest_inverse = np.linalg.inv(np.linalg.cholesky(rest_kernel + drift + _REST_NOISE**2 * identity))
        self._rest_white = self._rest_inverse @ rests
        self._rest_scales = np.sqrt((_REST_TRUST + (self._rest_white**2).sum(axis=0)) / (_REST_TRUST + len(errors)))

    def _measured(self, observation: Observation) -> list[float]:
        probe = observation.probe
        limits = self._goal.limits or ()
        ratios = [(probe.judged_ms.get(limit.statistic.name) or 2 * limit.max_ms) / limit.max_ms for limit in limits]
        return [self._goal.score(probe, observation.candidate.replicas) or 1e-6, *ratios]

    def _posterior(self, points: Points, joint: bool) -> tuple[Estimate, Floats, Floats]:
        """The estimate, and both processes' covariances if `joint`, else their variances."""
        tpot, rest = self._kernels(points, points) if joint else self._variances(points)
        tpot = self._scale**2 * tpot
        mean, amplitudes = self._channels(points)
        error = np.zeros(len(mean))
        if self._seen is not None:
            tpot_cross, rest_cross = self._kernels(points, self._seen)
            tpot_weights = self._scale**2 * tpot_cross @ self._tpot_inverse.T
            rest_weights = rest_cross @ self._rest_inverse.T
            error = tpot_weights @ self._tpot_white
            mean = mean + np.outer(error, self._signs) + amplitudes * (rest_weights @ self._rest_white)
            tpot = tpot - (tpot_weights @ tpot_weights.T if joint else (tpot_weights**2).sum(axis=1))
            rest = rest - (rest_weights @ rest_weights.T if joint else (rest_weights**2).sum(axis=1))
        own_tpot, own_rest = (tpot.diagonal(), rest.diagonal()) if joint else (tpot, rest)
        variance = own_tpot[:, None] + (amplitudes * self._rest_scales) ** 2 * own_rest[:, None]
        return Estimate(mean, np.sqrt(np.maximum(variance, 1e-12)), error), tpot, rest

    def _channels(self, points: Points) -> tuple[Floats, Floats]:
        """The roofline's logarithm of each column, and how far that column may stray from following TPOT."""
        goal, prior = self._goal, points.prior
        waiting = prior.ttft_ms / (prior.ttft_ms + prior.tpot_ms * self._terrain.lengths.output_tokens)
        sizes = np.array([[each.replicas, each.gpus] for each in points.candidates])[points.owner]
        if goal.latency:
            ms, amplitude = self._latency(goal.latency, prior, waiting)
            columns = [(1000 / ms, amplitude + 0.02)]
        elif goal.objective == "energy":
            columns = [(prior.output_tok_per_s / sizes[:, 1] / _WATTS, np.full_like(waiting, 0.3))]
        else:
            columns = [(prior.output_tok_per_s * sizes[:, 0], 0.02 + 0.6 * np.minimum(waiting, 0.3))]
        for limit in goal.limits or ():
            ms, amplitude = self._latency(limit.statistic, prior, waiting)
            columns.append((ms / limit.max_ms, amplitude))
        values, amplitudes = zip(*columns, strict=True)
        return np.log(np.column_stack(values)), np.column_stack(amplitudes)

    def _latency(self, statistic: Statistic, prior: Curve, waiting: Floats) -> tuple[Floats, Floats]:
        output = self._terrain.lengths.output_tokens
        e2e = prior.ttft_ms + prior.tpot_ms * output
        medians = {"tpot": prior.tpot_ms, "ttft": prior.ttft_ms, "e2e": e2e, "user_tok_per_s": e2e / output}
        tail = _TAILS[statistic.metric] * NormalDist().inv_cdf(min(statistic.percentile, 99.9) / 100)
        share_of_ttft = {"tpot": 0 * waiting, "ttft": 1 + 0 * waiting}.get(statistic.metric, waiting)
        return medians[statistic.metric] * np.exp(tail), 0.5 * share_of_ttft + 0.6 * abs(tail)

    def _kernels(self, a: Points, b: Points) -> tuple[Floats, Floats]:
        codes_a, codes_b = (np.array([each.codes for each in points.candidates]) for points in (a, b))
        summed, alike = np.zeros((len(codes_a), len(codes_b))), np.ones((len(codes_a), len(codes_b)))
        for column, (dimension, similarity) in enumerate(
            zip(self._terrain.dimensions, self._similarities, strict=True)
        ):
            if len(dimension.values) > 1:
                same = similarity[np.ix_(codes_a[:, column], codes_b[:, column])]
                summed += dimension.spread**2 * same
                alike *= 1 - min(dimension.spread / 0.15, 0.7) * (1 - same)
        pairs = np.ix_(a.owner, b.owner)
        summed, alike = summed[pairs], alike[pairs]
        apart = np.abs(np.log(a.users)[:, None] - np.log(b.users)) / _LOAD_REACH
        near = (1 + apart) * np.exp(-apart)
        parts = (a.prior.shares * (self._doubt * _PART_SPREADS) ** 2) @ b.prior.shares.T
        return self._combine(summed, alike, near, (apart == 0) * alike, parts)

    def _variances(self, points: Points) -> tuple[Floats, Floats]:
        one = np.ones(len(points.users))
        summed = sum(each.spread**2 for each in self._terrain.dimensions if len(each.values) > 1) * one
        return self._combine(summed, one, one, one, points.prior.shares**2 @ (self._doubt * _PART_SPREADS) ** 2)

    def _combine(
        self, summed: Floats, alike: Floats, near: Floats, same: Floats, parts: Floats
    ) -> tuple[Floats, Floats]:
        """From each knob's own effect, the knobs' joint effect, closeness in load, and the roofline's terms."""
        local = alike * (0.5 + 0.5 * near)
        tpot = summed * (0.7 + 0.3 * near) + _INTERACTION**2 * local + _POINT**2 * same
        tpot += self._doubt**2 * (_LEVEL**2 + _LOAD**2 * near) + parts
        return tpot, 0.3 + 0.3 * near + 0.4 * local


def _similarity(dimension: Dimension) -> Floats:
    """Neighbouring numbers act alike. The last row stands for a value that is not among the dimension's."""
    ordered = np.array([type(value) in (int, float) for value in dimension.values] + [False])
    places = np.arange(len(ordered))
    if ordered.sum() < 3:
        return np.eye(len(ordered))
    apart = np.abs(places[:, None] - places) / max(ordered.sum() / 5, 1)
    return np.where(np.outer(ordered, ordered), (1 + apart) * np.exp(-apart), np.eye(len(ordered)))
