"""Many possible worlds, drawn from the surrogate, and what each step would gain in them.

In each world a point is worth 1 if it is that world's best, and next to nothing if it is 10% short of that. A step's
gain is the worth that it adds to the current pick, averaged over the worlds.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.search.evidence import Evidence, Launch
from autotune.search.failures import cache_brinks, own_brinks
from autotune.search.kernel import Indices, Normals, Points
from autotune.search.terrain import Candidate
from autotune.sizing.roofline import Floats

_WORLDS = 1024
_TOLERANCE = 0.05  # A point this far under the best is worth 37% of it.
_POWER = 4
_RISE = 0.2  # What a rise in the score counts for beside worth.
_LUCKS = np.linspace(-2, 2, 9)  # An untried launch is weighed at the load that would be best with each of these.
_FINE_LUCKS = np.linspace(-3, 3, 25)
_LEADERS = 12
_DOUBTFUL = 0.08
_CONTENDER = 0.1
_BROKEN = 1.12  # No noise explains a latency this many times its limit.


class Draws:
    """The same random numbers for every choice, so that chance does not make the search change its mind."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._normals = np.empty((0, _WORLDS), dtype=np.float32)
        self.starts, self.caches, self.brinks = (rng.permutation(_WORLDS) / _WORLDS for _ in range(3))

    def normals(self, matrices: int, rows: int) -> Normals:
        if (missing := matrices * rows - len(self._normals)) > 0:
            half = self._rng.standard_normal((missing, _WORLDS // 2), dtype=np.float32)
            self._normals = np.vstack([self._normals, np.hstack([half, -half])])
        return self._normals[: matrices * rows].reshape(matrices, rows, _WORLDS)


@dataclass(frozen=True)
class Gain:
    worth: float
    # The expected rise in the score, as a share of the best. It still tells where the best is far off.
    rise: float

    @property
    def merit(self) -> float:
        return self.worth + _RISE * self.rise

    def reaches(self, needed: "Gain") -> bool:
        return self.worth >= needed.worth or self.rise >= needed.rise


class Outlook:
    """Worlds over the best probed points, and over the likely loads of running and untried configurations."""

    def __init__(
        self,
        evidence: Evidence,
        draws: Draws,
        launches: Sequence[Launch],
        untried: Sequence[Candidate] = (),
        chance: Callable[[Candidate], float] = lambda _: 1.0,
    ) -> None:
        self._evidence, terrain, goal = evidence, evidence.terrain, evidence.goal
        running = [each for each in launches if each.running]
        mine = {id(each) for each in launches}
        leaders = [each for each in evidence.leaders if id(each) in mine]
        leaders = leaders[:_LEADERS] + [each for each in leaders[_LEADERS:] if each.running]
        held = [
            (terrain.candidate(launch.config), probe.load, np.array([evidence.users(probe)], dtype=float))
            for launch in leaders
            for probe in {probe.load: probe for probe in launch.probes if goal.meets(probe)}.values()
        ]
        candidates = [*(terrain.candidate(each.config) for each in running), *untried]
        parts = [(candidate, users, candidate.roofline(users)) for candidate, _, users in held]
        parts += map(evidence.open_loads, candidates)
        self.pick: int | None = None
        if not parts:
            return
        points = Points.of(parts)
        estimate = evidence.surrogate.estimate(points)
        loads = evidence.loads(points, estimate).copy()
        loads[: len(held)] = [load for _, load, _ in held]
        handicap = evidence.handicap(points)
        brinks = self._cache_brinks(draws)

        prospects = np.log(handicap) - 10 * np.log(np.maximum(points.prior.cache_demand / brinks.max(), 1))
        chosen = [np.arange(len(held))]
        for place, launch in enumerate(running, len(held)):
            broken = [probe.load for probe in launch.probes if goal.excess(probe) > _BROKEN]
            own = np.flatnonzero((points.owner == place) & (loads < min(broken, default=math.inf)))
            if len(own):
                # The lower loads stay in, for the worlds in which the engine gives way early.
                top = max(own[(estimate.hope(luck) + prospects)[own].argmax()] for luck in _FINE_LUCKS)
                own = own[own <= top + 1]
                chosen.append(own[np.unique(loads[own], return_index=True)[1]][-32 if len(running) < 3 else -16 :])
        for luck in _LUCKS:
            for safety in (0, 10 * np.log(np.maximum(points.prior.cache_demand / brinks.min(), 1))):
                best = points.best_of_each(estimate.hope(luck) + prospects - safety)
                chosen.append(best[len(held) + len(running) :])
        rows = np.unique(np.concatenate(chosen))
        self.points, self.loads, self._held = points[rows], loads[rows], len(held)
        if not len(rows):
            return

        scores = evidence.surrogate.sample(self.points, draws.normals(2 + len(goal.limits or ()), len(rows)))
        scores *= handicap[rows, None]
        scores[len(held) :] *= self.points.prior.cache_demand[len(held) :, None] <= brinks
        for launch in running:
            own = self.rows(terrain.candidate(launch.config))
            scores[own] *= self.loads[own, None] <= _own_brinks(launch, evidence, draws)
        for candidate in untried:
            scores[self.rows(candidate)] *= draws.starts < chance(candidate)
        self.shares = scores / np.maximum(scores.max(axis=0), 1e-30)
        if held:
            probed = self.shares[: len(held)]
            self.pick = int((_worth(probed) + probed).mean(axis=1).argmax())

    @property
    def held(self) -> Floats:
        """The pick's share of each world's best."""
        return np.zeros(_WORLDS) if self.pick is None else self.shares[self.pick]

    @property
    def probed(self) -> Floats:
        """The share of the best probed point of each world."""
        return np.zeros(_WORLDS) if self.pick is None else np.asarray(self.shares[: self._held].max(axis=0))

    def doubted_load(self, candidate: Candidate) -> float | None:
        """Its best probed load, if another probe there may well change the pick or show that it breaks a limit."""
        mine = [row for row in range(self._held) if self.points.candidates[row].key == candidate.key]
        if self.pick is None or not mine:
            return None
        worths = _worth(self.shares[: self._held] / np.maximum(self.probed, 1e-30))
        row = max(mine, key=lambda row: worths[row].mean())
        rivals = worths if row == self.pick else worths[[row]]
        at_stake = np.maximum(rivals - worths[self.pick], 0).mean(axis=1).max()
        at_stake = max(at_stake, (self.held == 0).mean() if row == self.pick else 0)
        return float(self.loads[row]) if at_stake > _DOUBTFUL and _worth(self.shares[row]).mean() > _CONTENDER else None

    def rows(self, candidate: Candidate) -> Indices:
        """Its points that are open to a probe."""
        places = [place for place, each in enumerate(self.points.candidates) if each.key == candidate.key]
        return np.flatnonzero((self.points.owner == places[-1]) & (self.points.owner >= self._held))

    def best(self, candidate: Candidate) -> Floats:
        """Its share of each world's best, at the load that suits that world."""
        return np.asarray(self.shares[self.rows(candidate)].max(axis=0, initial=0))

    def _cache_brinks(self, draws: Draws) -> Floats:
        demands: dict[bool, list[float]] = {False: [], True: []}
        seen = self._evidence.surrogate.seen
        for each, demand in zip(self._evidence.observations, seen.prior.cache_demand, strict=False):
            demands[each.probe.overloaded].append(demand)
        return cache_brinks(demands[False], demands[True], draws.caches)


def gain(shares: Floats, held: Floats, probed: Floats) -> Gain:
    worth = np.maximum(_worth(shares) - _worth(held), 0)
    return Gain(float(worth.mean()), float(np.maximum(shares - probed, 0).mean()))


def _worth(shares: Floats) -> Floats:
    return np.asarray(np.exp(-np.minimum(((1 - shares) / _TOLERANCE) ** _POWER, 50)))


def _own_brinks(launch: Launch, evidence: Evidence, draws: Draws) -> Floats:
    failing = [probe.load for probe in launch.probes if evidence.goal.excess(probe) == math.inf]
    if not failing:
        return np.full(_WORLDS, np.inf)
    held = max((probe.load for probe in launch.probes if probe.load < min(failing)), default=0)
    return own_brinks(held, min(failing), draws.brinks)
