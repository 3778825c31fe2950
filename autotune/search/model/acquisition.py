"""The acquisition function: expected improvement, by Monte Carlo over the joint posterior.

A point's utility in a sample is 1 if it is that sample's best, and next to nothing if it is 8% short of that. A step's
improvement is the utility that it adds to the incumbent's, averaged over the samples.

Sampling the incumbent along with the candidates allows for noise and for limits (Letham, Karrer, Ottoni and Bakshy
2019, "Constrained Bayesian optimization with noisy experiments"), and for launches that are still running (Snoek,
Larochelle and Adams 2012, "Practical Bayesian optimization of machine learning algorithms"). What a launch would teach
through its own noise is its knowledge gradient (Frazier, Powell and Dayanik 2009, "The knowledge-gradient policy for
correlated normal beliefs").
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autotune.search.domain import Candidate
from autotune.search.model import priors
from autotune.search.model.failures import cache_capacities, own_capacities
from autotune.search.model.history import Evaluation, History
from autotune.search.model.kernel import Indices, Points
from autotune.search.model.surrogate import Estimate, Normals
from autotune.sizing.roofline import Floats

_POSTERIOR_SAMPLES = 512
_CUTS = np.geomspace(16, _POSTERIOR_SAMPLES, 11).astype(int) - 1
_RUNNING_LOADS = 32
_LEADERS = 12


class BaseSamples:
    """Common random numbers, in antithetic pairs, so that chance does not make the search change its mind."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._normals = np.empty((0, _POSTERIOR_SAMPLES), dtype=np.float32)
        self.starts, self.caches, self.capacities, self.escapes = (
            rng.permutation(_POSTERIOR_SAMPLES) / _POSTERIOR_SAMPLES for _ in range(4)
        )

    @cached_property
    def noise(self) -> Floats:
        return self._rng.standard_normal(_POSTERIOR_SAMPLES)

    def normals(self, matrices: int, rows: int) -> Normals:
        if (missing := matrices * rows - len(self._normals)) > 0:
            half = self._rng.standard_normal((missing, _POSTERIOR_SAMPLES // 2), dtype=np.float32)
            self._normals = np.vstack([self._normals, np.hstack([half, -half])])
        return self._normals[: matrices * rows].reshape(matrices, rows, _POSTERIOR_SAMPLES)


@dataclass(frozen=True)
class Improvement:
    utility: float
    # The expected improvement in the score, as a share of the best. It still tells where the best is far off.
    relative: float

    @classmethod
    def of(cls, shares: Floats, held: Floats, probed: Floats) -> "Improvement":
        """From the shares of each sample's best that a step, the pick and the best probed point have."""
        utility = np.maximum(_utility(shares) - _utility(held), 0)
        return cls(float(utility.mean()), float(np.maximum(shares - probed, 0).mean()))

    @classmethod
    def through_noise(cls, shares: Floats, held: Floats, noise: Floats) -> "Improvement":
        """The knowledge gradient: the step replaces the pick only in the samples in which it is measured well."""
        order = np.argsort(np.log(np.maximum(held, 1e-9) / np.maximum(shares, 1e-9)) + noise)
        gains = np.array([_utility(shares) - _utility(held), shares - held])[:, order]
        best = gains.cumsum(axis=1)[:, _CUTS].max(axis=1, initial=0) / len(shares)
        return cls(*map(float, best))

    @property
    def value(self) -> float:
        return self.utility + priors.RELATIVE_WEIGHT * self.relative

    def reaches(self, needed: "Improvement", price: float = 1) -> bool:
        return self.utility >= price * needed.utility or self.relative >= price * needed.relative


class Acquisition:
    """Samples over the best probed points, which come first, and the likely loads of running and untried launches."""

    def __init__(
        self,
        history: History,
        draws: BaseSamples,
        launches: Sequence[Evaluation],
        untried: Sequence[Candidate],
        chance: Callable[[Candidate], float],
    ) -> None:
        self._history, self._draws = history, draws
        running, held = [each for each in launches if each.running], _held(history, launches)
        candidates = [*(history.domain.candidate(each.config) for each in running), *untried]
        self._places = {candidate.key: place for place, candidate in enumerate(candidates, len(held))}
        self._held = len(held)
        self.pick: int | None = None
        if not held and not candidates:
            return
        parts = [candidate.at(users) for candidate, _, users in held]
        points = Points.of([*parts, *map(history.open_loads, candidates)])
        estimate = history.surrogate.estimate(points)
        loads = np.concatenate([[load for _, load, _ in held], history.loads(points, estimate)[len(held) :]])
        shared, caches = self._shared_capacities(), self._cache_capacities()
        # The most load that each launch bears in each sample, memory aside. Where it fails to start, none.
        capacities = [
            self._own_capacities(launch, shared * each.gpus) for launch, each in zip(running, candidates, strict=False)
        ]
        capacities += [np.where(draws.starts < chance(each), shared * each.gpus, 0) for each in untried]

        rows = self._likely_rows(points, estimate, loads, running, caches, shared)
        self.points, self.loads = points[rows], loads[rows]
        self._holds = estimate.mean[1:, rows].max(axis=0, initial=0) <= 0
        normals = draws.normals(1 + len(estimate.mean), len(rows))
        scores = history.surrogate.sample(self.points, normals, self._reach(len(running), launches))
        scores *= history.penalty(self.points)[:, None]
        if candidates:
            ahead = slice(len(held), None)
            scores[ahead] *= self.points.prior.cache_demand[ahead, None] <= caches
            scores[ahead] *= self.loads[ahead, None] <= np.array(capacities)[self.points.owner[ahead] - len(held)]
        self.shares = scores / np.maximum(scores.max(axis=0, initial=0), 1e-30)
        if held:
            probed = self.shares[: len(held)]
            self.pick = int((_utility(probed) + probed).mean(axis=1).argmax())

    @property
    def incumbent(self) -> Floats:
        """The pick's share of each sample's best."""
        return np.zeros(_POSTERIOR_SAMPLES) if self.pick is None else self.shares[self.pick]

    @property
    def probed(self) -> Floats:
        """The share of the best probed point of each sample."""
        return np.zeros(_POSTERIOR_SAMPLES) if self.pick is None else np.asarray(self.shares[: self._held].max(axis=0))

    def rows(self, candidate: Candidate) -> Indices:
        """Its points that are open to a probe."""
        return np.flatnonzero(self.points.owner == self._places[candidate.key])

    def standings(self) -> dict[str, float]:
        """For each configuration that met the limits, the mean of its share of the best."""
        means = self.shares[: self._held].mean(axis=1) if self._held else []
        ranked = sorted(zip(means, range(self._held), strict=True))
        return {self.points.candidates[row].key: float(mean) for mean, row in ranked}

    def noise(self, candidate: Candidate) -> Floats:
        """Of its measured log score. A slower launch must also shed load, the more the flatter its latency is."""
        users = self._history.best_users(candidate)
        growth, slope, _ = (np.interp(users, candidate.users, row) for row in candidate.elasticities)
        shed = growth / max(slope, priors.LEAST_ELASTICITY) if self._history.goal.limits else 0
        return np.asarray(priors.MEASURED_NOISE * (1 + shed) * self._draws.noise)

    def likely_to_hold(self, candidate: Candidate) -> set[float]:
        return {float(self.loads[row]) for row in self.rows(candidate) if self._holds[row]}

    def best(self, candidate: Candidate) -> Floats:
        """Its share of each sample's best, at the load that suits that sample."""
        return np.asarray(self.shares[self.rows(candidate)].max(axis=0, initial=0))

    def doubted_load(self, candidate: Candidate) -> float | None:
        """Its best probed load, if another probe there may well change the pick or show that it breaks a limit."""
        mine = [row for row in range(self._held) if self.points.candidates[row].key == candidate.key]
        if self.pick is None or not mine:
            return None
        utilities = _utility(self.shares[: self._held] / np.maximum(self.probed, 1e-30))
        row = max(mine, key=lambda row: utilities[row].mean())
        rivals = utilities if row == self.pick else utilities[[row]]
        at_stake = np.maximum(rivals - utilities[self.pick], 0).mean(axis=1).max()
        at_stake = max(at_stake, (self.incumbent == 0).mean() if row == self.pick else 0)
        return (
            float(self.loads[row])
            if at_stake > priors.REPEAT_STAKE and _utility(self.shares[row]).mean() > priors.REPEAT_CONTENDER
            else None
        )

    def _likely_rows(
        self,
        points: Points,
        estimate: Estimate,
        loads: Floats,
        running: list[Evaluation],
        caches: Floats,
        shared: Floats,
    ) -> Indices:
        """The probed points, and those that could be their launch's best."""
        gpus = np.array([each.gpus for each in points.candidates])[points.owner]
        penalty = np.log(self._history.penalty(points))

        def prospects(quantile: float) -> Floats:
            """With the capacities at this quantile, a charge that keeps the loads under them."""
            cache, load = (np.quantile(each, quantile, method="nearest") for each in (caches, shared))
            over = np.maximum(points.prior.cache_demand / cache, loads / gpus / load)
            return np.asarray(penalty - priors.STRICT_CHARGE * np.log(np.maximum(over, 1)))

        bold, wary = prospects(1), prospects(priors.WARY_QUANTILE)
        chosen = [np.arange(self._held)]
        for place, launch in enumerate(running, self._held):
            broken = [probe.load for probe in launch.probes if self._history.goal.excess(probe) > priors.PLAIN_BREACH]
            own = np.flatnonzero((points.owner == place) & (loads < min(broken, default=math.inf)))
            if len(own):
                # The lower loads stay in, for the samples in which the engine gives way early.
                top = max(own[(estimate.ucb(sigmas) + bold)[own].argmax()] for sigmas in priors.FINE_UCB_SIGMAS)
                own = own[own <= top + 1]
                most = _RUNNING_LOADS if len(running) < 3 else _RUNNING_LOADS // 2
                chosen.append(own[np.unique(loads[own], return_index=True)[1]][-most:])
        # Where a point stands for the loads around it, one is enough.
        is_coarse = ~self._history.is_fine(points.users[points.best_of_each(estimate.ucb(0) + bold)])
        for sigmas in priors.UCB_SIGMAS if is_coarse[self._held + len(running) :].any() else [0]:
            for charges in (bold, wary) if abs(sigmas) <= 1 else (bold,):
                best = points.best_of_each(estimate.ucb(sigmas) + charges)
                chosen.append(best[(is_coarse | (sigmas == 0)) & (points.owner[best] >= self._held + len(running))])
        return np.unique(np.concatenate(chosen))

    def _reach(self, running: int, launches: Sequence[Evaluation]) -> Floats:
        """How far each point's load may fall and rise to meet the limits. A running launch has a point at each step."""
        points, owner = self.points, self.points.owner - self._held
        reach = np.where((owner >= 0) & (owner < running), priors.STEP_REACH, priors.LOAD_REACH)
        reach = np.where(self._history.is_fine(points.users), reach, 0)
        overloads = {each.config.key: [p.load for p in each.probes if p.overloaded] for each in launches}
        ceilings = np.array([min(overloads.get(each.key) or [math.inf]) for each in points.candidates])[points.owner]
        tops = np.array([each.users[-1] for each in points.candidates])[points.owner]
        spare = np.min([1 / points.prior.cache_demand, tops / points.users, np.sqrt(ceilings / self.loads)], axis=0)
        return np.array([reach, np.clip(np.log(spare), 0, reach)])

    def _cache_capacities(self) -> Floats:
        demands: dict[bool, list[float]] = {False: [], True: []}
        seen = self._history.surrogate.seen.prior.cache_demand
        for each, demand in zip(self._history.observations, seen, strict=False):
            demands[each.probe.overloaded].append(demand)
        return cache_capacities(demands[False], demands[True], self._draws.caches)

    def _shared_capacities(self) -> Floats:
        """The load for each GPU that any launch bears, going by overloads that neither memory nor speed explains."""
        history, goal = self._history, self._history.goal
        seen = zip(history.observations, history.surrogate.seen.prior.cache_demand, strict=False)
        probes = [(each.probe.load / each.candidate.gpus, each, demand) for each, demand in seen if not each.staleness]
        held = max((load for load, each, _ in probes if goal.excess(each.probe) < math.inf), default=0)
        failing = [
            (load, each.candidate.key) for load, each, demand in probes if load > held and demand <= priors.CACHE_BOUND
        ]
        # In an open loop, a rate just over what has held is simply more than that launch could serve.
        if not failing or (goal.open_loop and held):
            return np.full(_POSTERIOR_SAMPLES, np.inf)
        escapes = self._draws.escapes < priors.ESCAPE ** len({key for _, key in failing})
        return np.where(escapes, np.inf, own_capacities(held, [load for load, _ in failing], self._draws.capacities))

    def _own_capacities(self, launch: Evaluation, shared: Floats) -> Floats:
        failing = [probe.load for probe in launch.probes if self._history.goal.excess(probe) == math.inf]
        if not failing:
            return shared
        held = max((probe.load for probe in launch.probes if probe.load < min(failing)), default=0)
        return np.minimum(own_capacities(held, failing, self._draws.capacities), shared)


def _held(history: History, launches: Sequence[Evaluation]) -> list[tuple[Candidate, float, float]]:
    """Each load at which a leading or running launch met the limits, with its concurrency.

    Where a confirmation will refine the load, one point stands for them: the nearby one that is likely to be best.
    """
    mine, goal = {id(each) for each in launches}, history.goal
    leaders = [each for each in history.leaders if id(each) in mine]
    held = []
    for launch in (each for place, each in enumerate(leaders) if place < _LEADERS or each.running):
        candidate, best = history.domain.candidate(launch.config), goal.best(launch.probes, launch.replicas)
        if best is None or not history.is_fine(np.array(users := history.users(best))):
            met = {probe.load: probe for probe in launch.probes if goal.meets(probe)}
            held += [(candidate, load, history.users(probe)) for load, probe in met.items()]
        elif not history.loads_are_users or any(probe.overloaded for probe in launch.probes):
            held.append((candidate, best.load, users))
        else:
            near = candidate.users[candidate.users <= users * math.exp(priors.LOAD_REACH)]
            likely = max(min(history.likely_users(candidate), float(near[-1])), users)
            held.append((candidate, likely, likely))
    return held


def _utility(shares: Floats) -> Floats:
    return np.asarray(np.exp(-np.minimum(np.square(np.square((1 - shares) / priors.TOLERANCE)), 50)))
