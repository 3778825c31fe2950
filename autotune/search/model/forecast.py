"""What the simulation expects of a configuration, with the step times that the measured ones have shown."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from autotune.capacity.load import Point, Terms, best_point, point_at
from autotune.capacity.steps import FACTORS
from autotune.estimates import Capacity, EngineModel
from autotune.search.domain import Candidate, Domain
from autotune.search.goal import Goal
from autotune.search.model import priors
from autotune.sizing.roofline import Floats

_ROUNDING = 0.04  # Factors move in steps of this size, so that a small correction does not repeat every simulation.
_REMEMBERED = 7


class Forecast:
    def __init__(self, domain: Domain, goal: Goal) -> None:
        self.domain, self.goal = domain, goal
        self._measured: list[tuple[list[int], list[object], Capacity]] = []
        self._terms: dict[int, Terms] = {}
        self._points: dict[tuple[bytes, int, object], Point] = {}
        # The last loads that were found for each number of replicas. The next search begins at their median.
        self._found: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))

    def learn(self, measured: Sequence[tuple[Candidate, Capacity]]) -> None:
        self._measured = [(self.domain.opaque_choices(each), _kin(each), capacity) for each, capacity in measured]

    def factors(self, candidate: Candidate) -> Floats:
        """Each from the launches that agree with it in what decides that factor, as far as there are any.

        A knob that the simulation does not know may move any factor, so the launches must first agree in those.
        """
        factors, opaque = np.zeros(len(FACTORS)), self.domain.opaque_choices(candidate)
        apart = [sum(map(int.__ne__, opaque, theirs)) for theirs, _, _ in self._measured]
        nearest = self._measured[apart.index(min(apart))][0] if apart else None
        related = [(kin, capacity) for theirs, kin, capacity in self._measured if theirs == nearest]
        for place, mine in enumerate(_kin(candidate) if self._measured else []):
            alike = [capacity for kin, capacity in related if kin[place] == mine]
            sources = alike or [capacity for _, capacity in related]
            weights = [1 / (each.factor_errors[place] ** 2 + priors.FACTOR_SCALE**2) for each in sources]
            factors[place] = sum(w * each.factors[place] for w, each in zip(weights, sources, strict=True)) / sum(
                weights
            )
        return np.round(factors / _ROUNDING) * _ROUNDING

    def terms(self, candidate: Candidate) -> Terms:
        """What one of its replicas is asked to serve."""
        goal, replicas = self.goal, candidate.replicas
        if replicas not in self._terms:
            requests, gaps = self.domain.traffic(replicas)
            load = goal.share(replicas) or None
            self._terms[replicas] = Terms(requests, goal.arrivals, (), gaps, load, goal.latency)
        return replace(self._terms[replicas], limits=(*(goal.limits or ()), *self.domain.own_limits(candidate)))

    def scale(self, candidate: Candidate, watts: float | None = None) -> float:
        """From the score of one replica's `Point` to that of the deployment."""
        if self.goal.latency:
            return 1
        tokens = self.domain.lengths.output_tokens
        is_energy = self.goal.objective == "energy"
        return tokens / (watts or priors.WATTS * candidate.gpus) if is_energy else tokens * candidate.replicas

    def merit(self, candidate: Candidate, model: EngineModel | None = None) -> float:
        """The logarithm of its score. One that holds no load ranks by how far it is from the limits."""
        point = self._best(candidate, model or candidate.steps.model(self.factors(candidate)))
        score = point.score(self.terms(candidate)) * self.scale(candidate)
        return math.log(score) - priors.BREACH_POWER * math.log(max(point.excess, 1))

    def serve_alike(self, one: Candidate, other: Candidate, factors: Floats) -> bool:
        """Whether both would treat the same requests alike, at the capacity of the first."""
        load = self._best(one, one.steps.model(factors)).load
        points = (point_at(each.steps.model(factors), self.terms(each), load) for each in (one, other))
        mine, theirs = ((each.excess, each.in_flight, each.requests_per_s) for each in points)
        return np.allclose(mine, theirs, rtol=priors.ALIKE)

    def _best(self, candidate: Candidate, model: EngineModel) -> Point:
        terms = self.terms(candidate)
        if (key := (msgspec.msgpack.encode(model), candidate.replicas, terms.limits)) not in self._points:
            found = self._found[candidate.replicas]
            point = self._points[key] = best_point(model, terms, guess=statistics.median(found) if found else None)
            found += [point.load] if point.holds else []
        return self._points[key]


def _kin(candidate: Candidate) -> list[object]:
    """For each factor, what two configurations must have in common to share it."""
    shape, config = candidate.fit.shape, candidate.config
    engine, dtype = (config.engine, config.image), shape.dtype if candidate.setting.card.is_cpu else shape.value_bytes
    weights = engine, config.checkpoint, shape.weight_bits, dtype, shape.pp, shape.dp
    deciding = {
        "weights": weights,
        "compute": weights,
        "kv_cache": (engine, shape.kv_dtype, dtype, shape.dcp),
        "interconnect": (engine, shape.tp > 1, shape.dp > 1),
    }
    return [deciding.get(name, engine) for name in FACTORS]
