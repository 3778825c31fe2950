"""Decides what to launch next, by Bayesian optimization.

A launch is worth what it is expected to add to the best configuration, given that its own measurement is noisy: its
knowledge gradient (Frazier, Powell and Dayanik 2009). The search goes on while some launch is worth its time.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from autotune.estimates import Estimate, expected_excess, is_worth
from autotune.records import Cause, Config, Trial
from autotune.search.domain import Candidate, Domain
from autotune.search.goal import Goal
from autotune.search.model import priors
from autotune.search.model.failures import Failures
from autotune.search.model.forecast import Forecast
from autotune.search.model.kernel import Kernel
from autotune.search.model.surrogate import Observation, Surrogate
from autotune.search.pool import Pool
from autotune.sizing.roofline import Floats

_SCAN = 4096

Allowed = Callable[[Candidate], bool]
# The seconds for which a launch would hold the study up.
Price = Callable[[Candidate], float]


class Optimizer:
    def __init__(self, domain: Domain, goal: Goal, seed: int = 0) -> None:
        self.domain, self.forecast = domain, Forecast(domain, goal)
        self._rng, self._kernel = np.random.default_rng(seed), Kernel(domain.dimensions)
        self._pool = Pool(domain, lambda candidates: self._posterior(candidates)[0], self._rng)
        self._trials: dict[str, Trial] = {}
        self._recalled: list[tuple[Trial, float]] = []
        self._fitted: tuple[object, Surrogate] | None = None

    @property
    def goal(self) -> Goal:
        return self.forecast.goal

    def update(self, trials: Iterable[Trial]) -> None:
        """Take these trials as the whole history."""
        told = (each for each in trials if not (each.failure and each.failure.cause == Cause.OUT_OF_TIME))
        self._trials = {each.config.key: each for each in told}
        self.domain.learn_acceptance((each.config, each.probes) for each in self._trials.values())

    def recall(self, trial: Trial, staleness: float) -> None:
        """Take an earlier study's trial as a prior. It can suggest a launch, but never be the leader."""
        self._recalled += [(trial, staleness)] if trial.capacity else []

    def tried(self, config: Config) -> bool:
        return config.key in self._trials

    def expected_factors(self, candidate: Candidate) -> Floats:
        self._surrogate()
        return self.forecast.factors(candidate)

    def predict(self, candidates: Sequence[Candidate]) -> list[float]:
        """The score that is expected of each."""
        return list(map(math.exp, self._surrogate().posterior(candidates)[0])) if candidates else []

    def advantage(self, config: Config, other: Config) -> Estimate:
        """The logarithm of one's score over the other's."""
        mean, covariance = self._surrogate().posterior([self.domain.candidate(config), self.domain.candidate(other)])
        return Estimate(float(mean[0] - mean[1]), math.sqrt(max(covariance.trace() - 2 * covariance[0, 1], 0)))

    def merit_over(self, config: Config, other: Config) -> Estimate:
        """Its advantage, less the charge for each further change."""
        found, more = self.advantage(config, other), self.domain.changes(config) - self.domain.changes(other)
        return Estimate(found.value - priors.CHANGE_CHARGE * more, found.error)

    def tells_apart(self, config: Config, other: Config) -> bool:
        """Whether their capacities would differ in the simulation, either way, if their steps had the same factors."""
        both = list(map(self.domain.candidate, (config, other)))
        factors = self.expected_factors(both[0])
        mine, theirs = (self.forecast.merit(each, each.steps.model(factors)) for each in both)
        return abs(mine - theirs) > priors.CHANGE_CHARGE

    def differs_idly(self, config: Config, other: Config) -> bool:
        """Whether they differ only in limits of the scheduler that the simulated traffic never reaches."""
        space = self.domain.spaces[config.engine]
        limits = {space.engine.roles.get(role) for role in ("token_budget", "batch")}
        if config.engine != other.engine or space.differences(config, space.choices(other)) - limits:
            return False
        mine, theirs = map(self.domain.candidate, (config, other))
        return self.forecast.serve_alike(theirs, mine, self.expected_factors(theirs))

    def ranked(self, configs: Sequence[Config]) -> list[Config]:
        """Best first. This allows for noise, whereas the top score may be a lucky one."""
        worths = self._posterior(list(map(self.domain.candidate, configs)))[0] if configs else np.zeros(0)
        return [configs[place] for place in np.argsort(-worths)]

    def gains(self, allowed: Allowed = lambda _: True, among: Iterable[Config] | None = None) -> dict[Candidate, float]:
        """What the launch of each untried candidate is expected to add, as a share of the best score."""
        working = [each for each in self._trials.values() if not each.failure]
        found = self._pool.around(self._leaders()) if among is None else map(self.domain.candidate, among)
        untried = [each for each in found if not (each.ruled_out or self.tried(each.config)) and allowed(each)]
        known = [self.domain.candidate(each.config) for each in working if each.capacity or each.state == "running"]
        # All launches of one way to speculate stand or fall with its acceptance, so the others wait for the first.
        ways = [(_drafting(each), self._is_awaited(each)) for each in known if _drafting(each)]
        untried = [each for each in untried if (_drafting(each), True) not in ways or (_drafting(each), False) in ways]
        known += [self.domain.candidate(trial.config) for trial, _ in self._recalled if not known]
        if not untried:
            return {}
        mean, covariance = self._posterior([*known, *untried])
        noise = self._surrogate().noise ** 2
        # What the launches under way will show need not be asked twice.
        for place in (at for at, each in enumerate(known) if self._is_awaited(each)):
            column = covariance[:, place].copy()
            covariance -= np.outer(column, column) / (column[place] + noise)
        best = int(mean[: len(known)].argmax() if known else mean.argmin())
        variance = covariance.diagonal()
        spread = np.abs(variance - covariance[best]) / np.sqrt(variance + noise)
        gains = np.array(list(map(expected_excess, mean - mean[best], spread)))
        failures = Failures.of(self.domain, self._trials.values())
        owed = self._owed_values()
        bonuses = [priors.REQUIRED_GAIN * any(each.codes[at] == code for at, code in owed) for each in untried]
        nearby = [priors.NEIGHBOUR_GAIN * self._is_one_step(each, known[best]) if known else 0 for each in untried]
        gains = np.maximum(gains[len(known) :], nearby) + bonuses
        return {each: gain * failures.chance(each) for each, gain in zip(untried, gains, strict=True)}

    def proposals(
        self,
        allowed: Allowed = lambda _: True,
        insist: bool = False,
        price: Price = lambda _: 0,
        among: Iterable[Config] | None = None,
    ) -> list[Candidate]:
        """The launches that are worth their time, best first. With `insist`, also those that are not."""
        gains = self.gains(allowed, among)
        # While another launch promises far more, the leader is about to change, and these can be tried on the new one.
        least = priors.DETOUR_SHARE * max(self.gains(allowed).values(), default=0) if among and gains else 0
        wanted = [each for each, gain in gains.items() if insist or (gain >= least and is_worth(gain, price(each)))]
        for leader in () if insist else self._leaders():
            wanted = [each for each in wanted if not self.differs_idly(each.config, leader)]
        wanted.sort(key=lambda each: -gains[each] / each.gpus**priors.GPU_COST_POWER)
        if wanted or not insist or among is not None:
            return wanted
        rest = (each for each in self.scan() if not (each.ruled_out or self.tried(each.config)) and allowed(each))
        return list(itertools.islice(rest, 1))

    def scan(self) -> Iterator[Candidate]:
        """Every configuration, or as many at random as a moment allows."""
        scattered = (self.domain.at_random(self._rng) for _ in range(_SCAN))
        return map(self.domain.candidate, self.domain.everything() if self.domain.size <= _SCAN else scattered)

    def _leaders(self) -> list[Config]:
        """The best so far, if there is one."""
        return self.ranked([each.config for each in self._trials.values() if each.capacity and not each.failure])[:1]

    def _owed_values(self) -> list[tuple[int, int]]:
        """The required values that no launch has had, on an earlier night either: as dimension and code."""
        fresh = (trial for trial, staleness in self._recalled if staleness <= priors.FRESH)
        had = [self.domain.candidate(each.config).codes for each in [*self._trials.values(), *fresh]]
        required = (
            (at, each.values.index(value)) for at, each in enumerate(self.domain.dimensions) for value in each.required
        )
        return [(at, code) for at, code in required if all(codes[at] != code for codes in had)]

    def _is_one_step(self, candidate: Candidate, other: Candidate) -> bool:
        """Whether they differ only by the next value of one knob, of those that are tried for their own sake."""
        pairs = zip(self.domain.dimensions, candidate.codes, other.codes, strict=True)
        apart = [abs(mine - theirs) if each.prior_scale else math.inf for each, mine, theirs in pairs if mine != theirs]
        return apart == [1]

    def _is_awaited(self, candidate: Candidate) -> bool:
        trial = self._trials.get(candidate.key)
        return trial is not None and trial.capacity is None

    def _posterior(self, candidates: Sequence[Candidate]) -> tuple[Floats, Floats]:
        """Of their merits, less a charge for each change."""
        mean, covariance = self._surrogate().posterior(candidates)
        return mean - [priors.CHANGE_CHARGE * self.domain.changes(each.config) for each in candidates], covariance

    def _surrogate(self) -> Surrogate:
        measured = [each for each in self._trials.values() if each.capacity and not each.failure]
        state = self.goal, self.domain.revision, [(each.number, each.capacity) for each in measured]
        if self._fitted is None or self._fitted[0] != state:
            every = [*((each, 0.0) for each in measured), *self._recalled]
            observations = [
                Observation(self.domain.candidate(each.config), each.capacity, place if stale else _launch(each), stale)
                for place, (each, stale) in enumerate(every)
                if each.capacity
            ]
            self._fitted = state, Surrogate(self.forecast, self._kernel, observations)
        return self._fitted[1]


def _drafting(candidate: Candidate) -> str | None:
    speculation = candidate.fit.shape.speculation
    return speculation.method if speculation else None


def _launch(trial: Trial) -> str:
    return f"trial {trial.number if trial.live_on is None else trial.live_on}"
