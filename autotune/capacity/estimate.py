"""One launch's capacity with its error, from the requests that it really served."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autotune.capacity.load import LONG, SHORT, Point, Terms, best_point
from autotune.capacity.replay import Replay, closed_corrections, corrections, fit, reproduces
from autotune.capacity.requests import Observed
from autotune.capacity.steps import FACTORS, IS_A_TIME, StepPrior
from autotune.estimates import Capacity, EngineModel, Estimate
from autotune.sizing.roofline import Floats

# How much the speed of two launches of one command differs, as the standard deviation of its logarithm.
GPU_NOISE, CPU_NOISE = 0.02, 0.06
# Replicas that are launched together share a machine and a moment, so four count as 2.3 (Kish 1965).
_CLUSTER_CORRELATION = 0.25
_RELEVANT, _NEAR = 2, 1.25  # Probes within these factors of a load fit the simulation there, and correct it.
_FAR_WEIGHT = 0.2
_MOST_FITTED = 8  # More replays would only make the fit slow. All of them correct it.
_STEADY = 0.03  # So much under its saturation, a queue comes down again.
_EXTRAPOLATION = 0.4  # The error that the simulation adds, as a share of the way from a measured load to its answer.


def estimate(
    prior: StepPrior,
    expected: Floats,
    terms: Terms,
    observed: Sequence[Observed],
    noise: float,
    replicas: int = 1,
    size: int = LONG,
    start: Floats | None = None,
) -> Capacity:
    """`observed` has every probe of the launch's `replicas`. Its score is requests per second, or 1000 over a latency.

    The error comes from the factors, the corrections, the way from the measured load, and the launch's luck.
    """
    replays = [Replay(each) for each in observed]
    alike = [each for each in replays if each.observed.is_closed == terms.is_closed] or replays
    centre = alike[-1].observed.load
    # Far from its capacity an engine may have other habits. Probes there still tell a fixed cost from a growing one.
    far = set(alike) - set(_around(alike, centre, _RELEVANT))
    chosen = (replays[round(place)] for place in np.linspace(0, len(replays) - 1, _MOST_FITTED))
    fitted = fit(prior, expected, {each: _FAR_WEIGHT if each in far else 1 for each in chosen}, noise, start)

    if all(limit.statistic.metric == "tpot" for limit in terms.limits):  # No limit would show a queue that only grows.
        saturation = min(each.saturation(prior.model(fitted.factors)) for each in alike)
        terms = replace(terms, most_load=min(terms.most_load, saturation / (1 + _STEADY)))

    def corrected(factors: Floats) -> EngineModel:
        model = prior.model(factors)
        ratios = corrections(model, near := _around(alike, centre, _NEAR), terms.statistics, noise)[0]
        ratios |= closed_corrections(model, near, terms) if terms.is_closed else {}
        return model.changed(corrections=ratios, corrected_at=centre)

    def figures(point: Point) -> Floats:
        return np.array([point.load, point.requests_per_s, point.score(terms)]) if point.holds else np.zeros(3)

    def variance_from(other: EngineModel, slower: float = 0) -> Floats:
        """Of the figures, given a model that is one standard deviation off."""
        return np.square(
            figures(best_point(other, replace(terms, most_load=terms.most_load / (1 + slower)), SHORT, rough.load))
            - figures(rough)
        )

    # The probes that correct the simulation are those nearest to its answer.
    guess = best_point(corrected(fitted.factors), terms, SHORT, centre)
    centre = min((each.observed.load for each in reversed(alike)), key=lambda load: abs(math.log(load / guess.load)))
    model = corrected(fitted.factors)
    # A correction fades under its probe. So a poor fit may hold nothing there, though the probe itself really held.
    rough = best_point(model, terms, SHORT, guess.load if guess.holds else centre)
    best = best_point(model, terms, size, rough.load)

    # What matters is how much slower it may be; or if it holds no load, how much faster.
    side, slower = 1 if rough.holds else -1, np.array([-1 if name == "cache" else 1 for name in FACTORS])
    variances, directions = np.linalg.eigh(fitted.covariance)
    steps = (step * side * math.copysign(1, step @ slower) for step in (directions * np.sqrt(variances)).T)
    variance = sum(variance_from(corrected(fitted.factors + step)) for step in steps)
    errors = corrections(prior.model(fitted.factors), _around(alike, centre, _NEAR), terms.statistics, noise)[1]
    shifted = {name: model.corrections.get(name, 1) * math.exp(side * error) for name, error in errors.items()}
    variance += variance_from(model.changed(corrections=model.corrections | shifted))
    variance += (_EXTRAPOLATION * (max(best.load / centre, centre / best.load) - 1) * figures(best)) ** 2
    unlucky = prior.model(fitted.factors + side * noise * IS_A_TIME)
    luck = variance_from(unlucky.changed(corrections=model.corrections, corrected_at=centre), side * noise)
    luck *= (1 + (replicas - 1) * _CLUSTER_CORRELATION) / replicas

    load, rate, score = map(Estimate, figures(best).tolist(), np.sqrt(variance + luck).tolist())
    return Capacity(
        load=load,
        requests_per_s=rate,
        score=score,
        luck=math.sqrt(luck[-1]),
        nearest_load=best.load,
        excess=best.excess,
        in_flight=best.in_flight,
        requests=sum(int((~np.isnan(each.observed.times.first)).sum()) for each in alike),
        reproduced=reproduces(model, _around(alike, centre, _NEAR), terms.statistics),
        factors=fitted.factors.tolist(),
        factor_errors=np.sqrt(fitted.covariance.diagonal()).tolist(),
        model=model,
    )


def _around(replays: list[Replay], load: float, factor: float) -> list[Replay]:
    return [each for each in replays if load / factor <= each.observed.load <= load * factor]
