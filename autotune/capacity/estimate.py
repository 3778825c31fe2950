"""One launch's capacity with its error, from the requests that it really served."""

import math
from collections.abc import Sequence

import numpy as np

from autotune.capacity.load import SHORT, Point, Terms, best_point
from autotune.capacity.replay import Replay, corrections, fit
from autotune.capacity.requests import Observed
from autotune.capacity.steps import IS_A_TIME, StepPrior
from autotune.estimates import Capacity, EngineModel, Estimate
from autotune.sizing.roofline import Floats

# How much the speed of two launches of one command differs, as the standard deviation of its logarithm.
GPU_NOISE, CPU_NOISE = 0.02, 0.06
# Replicas that are launched together share a machine and a moment, so four count as 2.3 (Kish 1965).
_CLUSTER_CORRELATION = 0.25
_NEAR = 1.25  # Probes within this factor of the last one's load correct the simulation.
_EXTRAPOLATION = 0.2  # The error that the simulation adds, as a share of the way from a measured load to its answer.


def estimate(
    prior: StepPrior,
    expected: Floats,
    terms: Terms,
    observed: Sequence[Observed],
    noise: float,
    replicas: int = 1,
    size: int = SHORT,
) -> Capacity:
    """`observed` has every probe of the launch's `replicas`. Its score is requests per second, or 1000 over a latency.

    The error comes from the factors, the corrections, the way from the measured load, and the launch's luck.
    """
    replays = [Replay(each) for each in observed]
    fitted = fit(prior, expected, replays, noise)
    alike = [each for each in replays if each.observed.is_closed == terms.is_closed] or replays
    last = alike[-1].observed.load
    near = [each for each in alike if max(each.observed.load / last, last / each.observed.load) <= _NEAR]

    def corrected(factors: Floats) -> EngineModel:
        model = prior.model(factors)
        return model.changed(corrections=corrections(model, near, terms.statistics, noise)[0])

    def figures(point: Point) -> Floats:
        return np.array([point.load, point.requests_per_s, point.score(terms)]) if point.holds else np.zeros(3)

    def spread(*models: EngineModel) -> Floats:
        """The variance of the figures, from models that lie one standard deviation to either side."""
        moved = [figures(best_point(each, terms, SHORT, rough.load)) - figures(rough) for each in models]
        return np.asarray(np.mean(np.square(moved), axis=0))

    model = corrected(fitted.factors)
    rough = best_point(model, terms, SHORT, last)
    best = best_point(model, terms, size, rough.load) if size > SHORT else rough

    variances, directions = np.linalg.eigh(fitted.covariance)
    steps = (directions * np.sqrt(variances)).T
    variance = sum(spread(corrected(fitted.factors + step), corrected(fitted.factors - step)) for step in steps)
    errors = corrections(prior.model(fitted.factors), near, terms.statistics, noise)[1]
    variance += spread(*(_shifted(model, errors, sign) for sign in (1, -1)))
    variance += (_EXTRAPOLATION * math.log(best.load / last) * figures(best)) ** 2
    others = (prior.model(fitted.factors + sign * noise * IS_A_TIME) for sign in (1, -1))
    luck = spread(*(each.changed(corrections=model.corrections) for each in others))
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
        reproduced=fitted.reproduces,
        factors=fitted.factors.tolist(),
        factor_errors=np.sqrt(fitted.covariance.diagonal()).tolist(),
        model=model,
    )


def _shifted(model: EngineModel, errors: dict[str, float], sign: int) -> EngineModel:
    moved = {name: model.corrections.get(name, 1) * math.exp(sign * error) for name, error in errors.items()}
    return model.changed(corrections=model.corrections | moved)
