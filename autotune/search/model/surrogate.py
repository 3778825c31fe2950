"""One log-capacity for each configuration: the simulation's forecast, plus a Gaussian process for what that misses.

This is calibration with a discrepancy term (Kennedy and O'Hagan 2001).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.estimates import Capacity
from autotune.search.domain import Candidate
from autotune.search.model import priors
from autotune.search.model.forecast import Forecast
from autotune.search.model.gp import GaussianProcess
from autotune.search.model.kernel import Kernel
from autotune.sizing.roofline import Floats


@dataclass(frozen=True)
class Observation:
    candidate: Candidate
    capacity: Capacity
    # Trials that ran on one engine have the same, and share its luck.
    launch: object
    # Of an earlier study's trial: how far things may have moved since.
    staleness: float = 0.0

    def relative(self, error: float) -> float:
        score = self.capacity.score.value
        return min(error / score, priors.MOST_ERROR) if score else priors.MOST_ERROR / 2


class Surrogate:
    def __init__(self, forecast: Forecast, kernel: Kernel, observations: Sequence[Observation]) -> None:
        self._forecast, self._kernel = forecast, kernel
        self._measured = [each.candidate for each in observations]
        forecast.learn([(each.candidate, each.capacity) for each in observations])
        merits = [self._merit(each) for each in observations]
        self._hopeless = max(merits, default=-math.inf) - priors.HOPELESS
        misses = self._squeezed(merits) - self._squeezed([forecast.merit(each) for each in self._measured])
        luck = np.array([each.relative(each.capacity.luck) for each in observations])
        own = np.array([each.relative(each.capacity.measurement_error) for each in observations])
        stale = np.array([each.staleness for each in observations])
        together = np.array([[one.launch == other.launch for other in observations] for one in observations])
        noise = (
            np.outer(luck, luck) * together + np.diag(own**2 + 1e-6) + np.outer(stale, stale) + np.diag(stale**2) / 4
        )
        # What one more launch would be measured to.
        self.noise = float(np.median(np.hypot(luck, own))) if observations else priors.LEAST_KNOB_SCALE
        # Where latency hardly grows with the load, a little speed makes much capacity, be it by luck or by a knob.
        on_gpus = [
            each for each, seen in zip(luck, observations, strict=True) if not seen.candidate.setting.card.is_cpu
        ]
        self._leverage = float(np.clip(np.median(on_gpus or [0]) / priors.USUAL_LUCK, 1, priors.MOST_LEVERAGE))
        terms = [*self._between(self._measured, self._measured), noise]
        options = [priors.KNOB_FACTORS, priors.INTERACTION_SCALES, {priors.LEVEL_SCALE: 1.0}, {1.0: 1.0}]
        self._process = GaussianProcess(terms, options, misses)

    def posterior(self, candidates: Sequence[Candidate]) -> tuple[Floats, Floats]:
        """The mean and the covariance of their merits."""
        cross, own = self._between(candidates, self._measured), self._between(candidates, candidates)
        misses, covariance = self._process.posterior(cross, own)
        return misses + self._squeezed([self._forecast.merit(each) for each in candidates]), covariance

    def _between(self, some: Sequence[Candidate], others: Sequence[Candidate]) -> list[Floats]:
        return [self._leverage**2 * term for term in self._kernel.between(some, others)]

    def _squeezed(self, merits: list[float]) -> Floats:
        return np.array([each + (1 - priors.HOPELESS_SHARE) * max(self._hopeless - each, 0) for each in merits])

    def _merit(self, observation: Observation) -> float:
        capacity = observation.capacity
        if capacity.score.value and not observation.staleness:
            return math.log(capacity.score.value)
        return self._forecast.merit(observation.candidate, capacity.model)
