"""The launches and probes so far, and the surrogate that they give."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from autotune.records import Config, Probe
from autotune.search.domain import Candidate, Domain
from autotune.search.goal import Goal
from autotune.search.model import priors
from autotune.search.model.kernel import Kernel, Points
from autotune.search.model.surrogate import Estimate, Observation, Surrogate
from autotune.sizing.roofline import Curve, Floats

_OBSERVATIONS = 128
_RECENT = 8
_COARSE = 4  # A first look at a long list of loads takes every fourth.
_RATES_AN_OCTAVE = 12

Part = tuple[Candidate, Floats, Curve]


@dataclass
class Evaluation:
    """One configuration, with its probes."""

    config: Config
    replicas: int
    probes: list[Probe] = field(default_factory=list)
    running: bool = True
    failed: bool = False
    # Above 0 for a launch of an earlier study.
    staleness: float = 0.0
    # The trial whose engine it ran on.
    launch: int | None = None


class History:
    """A view of the launches as they stand. It goes out of date with the next probe."""

    def __init__(self, domain: Domain, kernel: Kernel, goal: Goal, launches: Sequence[Evaluation]) -> None:
        """`launches` are in the order of their starts."""
        self.domain, self._kernel, self._launches = domain, kernel, launches
        self._best_users: dict[str, float] = {}
        self._likely_users: dict[str, float] = {}
        self.goal = goal if goal.limits is not None else goal.derived_from(self._unloaded())

    @property
    def loads_are_users(self) -> bool:
        """Whether a load is the number of requests in flight. A rate is not, nor are users who pause to think."""
        return not (self.goal.open_loop or self.domain.lengths.think_s)

    @cached_property
    def leaders(self) -> list[Evaluation]:
        """The launches that met the limits, best first."""
        bests = ((each, self.goal.best(each.probes, each.replicas)) for each in self._launches if not each.failed)
        scored = [(self.goal.score(best, each.replicas) or 0, each) for each, best in bests if best]
        return [launch for _, launch in sorted(scored, key=lambda entry: -entry[0])]

    @cached_property
    def observations(self) -> list[Observation]:
        """Where there are too many to fit quickly, those of the latest and the best launches."""
        running = [each for each in self._launches if each.running]
        ordered = [*running, *self._launches[: -_RECENT - 1 : -1], *self.leaders, *reversed(self._launches)]
        probes = [(each, probe) for each in {id(each): each for each in ordered}.values() for probe in each.probes]
        return [
            Observation(self.domain.candidate(launch.config), self.users(probe), probe, launch.staleness, launch.launch)
            for launch, probe in probes[:_OBSERVATIONS]
        ]

    @cached_property
    def surrogate(self) -> Surrogate:
        return Surrogate(self.domain, self._kernel, self.goal, self.observations)

    def ucbs(self, candidates: Sequence[Candidate], sigmas: float) -> list[float]:
        """The upper confidence bound of each one's log score, at its best load."""
        ucbs, users = self._bests(candidates, sigmas)
        self._best_users |= dict(zip((each.key for each in candidates), users, strict=True))
        return list(ucbs)

    def _bests(self, candidates: Sequence[Candidate], sigmas: float) -> tuple[Floats, Floats]:
        points = Points.of([self.open_loads(each) for each in candidates])
        first = np.searchsorted(points.owner, points.owner)
        places = np.arange(len(first)) - first
        long = np.bincount(points.owner)[points.owner] > _COARSE**2
        coarse = np.flatnonzero(~long | (places % _COARSE == 0))
        best = coarse[points[coarse].best_of_each(self._ucb(points[coarse], sigmas))]
        fine = points[np.flatnonzero(np.abs(places - places[best][points.owner]) < _COARSE)]
        ucbs = self._ucb(fine, sigmas)
        best = fine.best_of_each(ucbs)
        return ucbs[best], fine.users[best]

    def is_fine(self, users: Floats) -> NDArray[np.bool_]:
        """Whether a confirmation could move these loads in small steps, until they just meet the limits."""
        return (users >= priors.FINE_LOAD) & bool(self.domain.any_load and self.goal.limits and not self.goal.load)

    def likely_users(self, candidate: Candidate) -> float:
        """At its best load, by the posterior's mean."""
        if candidate.key not in self._likely_users:
            alike = [candidate, *(self.domain.candidate(each.config) for each in self.leaders[:_RECENT])]
            self._likely_users |= dict(zip((each.key for each in alike), self._bests(alike, 0)[1], strict=True))
        return float(self._likely_users[candidate.key])

    def best_users(self, candidate: Candidate) -> float:
        if candidate.key not in self._best_users:
            self.ucbs([candidate], sigmas=1)
        return self._best_users[candidate.key]

    def _ucb(self, points: Points, sigmas: float) -> Floats:
        return self.surrogate.estimate(points).ucb(sigmas, priors.BREACH_CHARGE) + np.log(self.penalty(points))

    def penalty(self, points: Points) -> Floats:
        """A factor on the score that ends the climb to higher loads at the knee, and keeps idle changes out."""
        plain = (1 - priors.MINOR_LEVER_CHARGE) ** np.array([each.minor_changes for each in points.candidates])
        if self.goal.load:
            return np.asarray(plain[points.owner])
        gpus = np.array([each.gpus for each in points.candidates])[points.owner]
        charge = 0 if self.goal.limits else priors.LOAD_CHARGE
        return np.asarray(
            plain[points.owner] * (points.users / gpus) ** -charge * (1 - points.prior.queued) ** priors.QUEUE_CHARGE
        )

    def open_loads(self, candidate: Candidate) -> Part:
        if not self.goal.load:
            return candidate, candidate.users, candidate.curve
        share = self.goal.load / candidate.replicas
        users = np.array([float(math.ceil(share))])
        if not self.loads_are_users:
            points = Points.of([(candidate, candidate.users, candidate.curve)])
            rates = self.loads(points, self.surrogate.estimate(points))
            users = np.interp([share], np.maximum.accumulate(rates), candidate.users)
        return candidate, users, candidate.roofline(users)

    def users(self, probe: Probe) -> float:
        """An open loop acts like the closed one with as many requests in flight (Little's law)."""
        if self.loads_are_users:
            return probe.load
        if not self.goal.open_loop:
            busy_s = (probe.e2e_ms.mean or 0) / 1000
            return max(probe.load * busy_s / (busy_s + self.domain.lengths.think_s), 1) if busy_s else probe.load
        served = probe.output_tok_per_s / self.domain.lengths.output_tokens if probe.overloaded else probe.load
        return max(served * (probe.e2e_ms.mean or probe.e2e_ms.p50 or 0) / 1000, 1)

    def loads(self, points: Points, estimate: Estimate) -> Floats:
        """What to ask of the bench for each point. Rates lie on a grid, so that one can be probed again."""
        if self.loads_are_users:
            return points.users
        rates = points.prior.output_tok_per_s * np.exp(-estimate.slowdown) / self.domain.lengths.output_tokens
        if self.goal.objective in ("goodput", "throughput"):
            replicas = np.array([each.replicas for each in points.candidates])[points.owner]
            rates = np.exp(estimate.mean[0]) / replicas / self.domain.lengths.output_tokens
        loads = rates if self.goal.open_loop else points.users + rates * self.domain.lengths.think_s
        on_grid = 2 ** (np.round(np.log2(loads) * _RATES_AN_OCTAVE) / _RATES_AN_OCTAVE)
        return np.array([float(f"{rate:.3g}") for rate in on_grid]) if self.goal.open_loop else np.round(on_grid)

    def _unloaded(self) -> Probe:
        layouts = list(map(self.domain.candidate, self.domain.layouts()))
        return self.domain.unloaded(next((each for each in layouts if not each.ruled_out), layouts[0]))
