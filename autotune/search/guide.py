"""Decides what to launch and which load to probe next, by the gain expected for each GPU-minute.

Each choice draws many possible worlds from the surrogate. In each world a point is worth its share of that world's
best score, to a high power, so only points near the best count. A step's gain is the worth that it adds to the
current pick, averaged over the worlds.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from autotune.records import Config, Probe
from autotune.search.failures import Failures
from autotune.search.goal import Goal
from autotune.search.pool import pool
from autotune.search.surrogate import Observation, Points, Surrogate
from autotune.search.terrain import Candidate, Terrain
from autotune.sizing.roofline import Curve, Floats

MAX_PROBES = 8
_WORLDS = 512
_POINTS = 320
_CONFIGS = 64
_OBSERVATIONS = 200
_SHARPNESS = 15  # A point 5% under the best is worth under half of it.
_WORTH_A_LAUNCH = 0.06
_WORTH_A_PROBE = 0.03
_DOUBTFUL = 0.1  # A pick that breaks a limit in this share of the worlds is probed again.
_CHANGE_FACTOR = 0.98  # Between equals, prefer the one that moves fewer knobs,
_COMPILED_FACTOR = 1.1  # and the one that hits the compile cache.
_BLIND_STEP = 4  # On unknown hardware, the most that a load may exceed those already probed.


@dataclass
class _Launch:
    config: Config
    probes: list[Probe] = field(default_factory=list)
    running: bool = True
    failed: bool = False


@dataclass(frozen=True)
class _Outlook:
    points: Points
    loads: Floats
    worth: Floats
    # The best point that has been probed and met the limits, if any.
    pick: int | None

    def of(self, key: str) -> np.ndarray:
        return np.flatnonzero(np.array([each.key == key for each in self.points.candidates])[self.points.owner])

    @property
    def held(self) -> Floats:
        return np.zeros(self.worth.shape[1]) if self.pick is None else self.worth[self.pick]


class Guide:
    def __init__(self, terrain: Terrain, goal: Goal, seed: int = 0) -> None:
        self.terrain, self.goal = terrain, goal
        self._rng = np.random.default_rng(seed)
        self._launches: dict[str, _Launch] = {}
        self._history: list[tuple[Config, Probe, float]] = []
        self._failures = Failures()
        self._fitted: tuple[Goal, Surrogate] | None = None

    def begin(self, config: Config) -> None:
        self._launches.setdefault(config.key, _Launch(config)).running = True

    def observe(self, config: Config, probe: Probe) -> None:
        self._launches[config.key].probes.append(probe)
        self._fitted = None

    def end(self, config: Config, failure: str | None = None) -> None:
        """`failure` is the cause, if the configuration itself was at fault."""
        launch, candidate = self._launches[config.key], self.terrain.candidate(config)
        launch.running, launch.failed = False, failure is not None
        if failure:
            self._failures.failed(candidate, failure)
        elif launch.probes:
            self._failures.worked(candidate)

    def forget(self, config: Config) -> None:
        """A launch that the environment broke teaches nothing."""
        self._launches.pop(config.key, None)
        self._fitted = None

    def recall(self, config: Config, probes: list[Probe], staleness: float) -> None:
        """Take an earlier study's probes as a prior. They can suggest a launch, but never be the pick."""
        self._history += [(config, probe, staleness) for probe in probes]
        self._fitted = None

    def tried(self, config: Config) -> bool:
        return config.key in self._launches

    def wishes(self, allowed: Callable[[Candidate], bool] = lambda _: True, insist: bool = False) -> list[Candidate]:
        """The launches worth making, best first. With `insist`, also those that promise too little."""
        untried = [each for each in self._pool() if each.key not in self._launches and allowed(each)]
        if not untried:
            return []
        outlook = self._outlook(untried[:_CONFIGS])
        running = [outlook.of(key) for key, launch in self._launches.items() if launch.running]
        held = np.max([outlook.held, *outlook.worth[np.concatenate([np.arange(0), *running])]], axis=0)
        compiled = {self.terrain.compile_key(launch.config) for launch in self._launches.values()}
        ranked = []
        for place, candidate in enumerate(untried[:_CONFIGS]):
            best = outlook.worth[outlook.of(candidate.key)].max(axis=0, initial=0)
            gain = float(np.maximum(best - held, 0).mean()) * self._failures.chance(candidate)
            rate = gain / candidate.gpus * _CHANGE_FACTOR ** self.terrain.changes(candidate.config)
            rate *= _COMPILED_FACTOR if self.terrain.compile_key(candidate.config) in compiled else 1
            if gain >= _WORTH_A_LAUNCH or insist or (outlook.pick is None and not running and gain > 0):
                ranked.append((-rate, place, candidate))
        return [candidate for *_, candidate in sorted(ranked)]

    def next_load(self, config: Config, thorough: bool = False) -> float | None:
        """None once no load of this launch is likely to be the best of all, or if `thorough` the best of its own."""
        candidate, probes = self.terrain.candidate(config), self._launches[config.key].probes
        if self.goal.load:
            share = self.goal.load / candidate.replicas
            return None if probes else share if self.goal.open_loop else math.ceil(share)
        if len(probes) >= MAX_PROBES:
            return None
        rivals = [each for each in self._pool() if each.key not in self._launches][:_CONFIGS]
        outlook = self._outlook([] if thorough else rivals, alone=candidate if thorough else None)
        mine = outlook.of(candidate.key)
        if outlook.pick in mine and (outlook.held == 0).mean() > _DOUBTFUL:
            doubted = float(outlook.loads[outlook.pick])
            if sum(probe.load == doubted for probe in probes) < 3:
                return doubted
        gains = np.maximum(outlook.worth[mine] - outlook.held, 0).mean(axis=1)
        gains[[sum(probe.load == load for probe in probes) >= 2 for load in outlook.loads[mine]]] = 0
        if len(mine) and gains.max() >= (_WORTH_A_PROBE if probes else 1e-3):
            return float(outlook.loads[mine[gains.argmax()]])
        if probes and (self.goal.best(probes, candidate.replicas) or (outlook.pick is not None and not thorough)):
            return None
        return self._own_best_load(candidate, probes)

    def pick(self) -> tuple[Config, float] | None:
        """The configuration and load most likely to be the best, of those seen to meet the limits."""
        if not any(launch.probes for launch in self._launches.values()):
            return None
        outlook = self._outlook([])
        if outlook.pick is None:
            return None
        return outlook.points.candidates[outlook.points.owner[outlook.pick]].config, float(outlook.loads[outlook.pick])

    def promise(self, candidates: Sequence[Candidate]) -> list[float]:
        """The score expected of each at its best load."""
        return [math.exp(hope) for hope in self._hopes(candidates, sigmas=0)]

    def _own_best_load(self, candidate: Candidate, probes: list[Probe]) -> float | None:
        """With nothing better to go on: the load expected to do best, under all that broke the limits."""
        points = Points.of([(candidate, candidate.users, candidate.curve)])
        estimate = self._surrogate().estimate(points)
        loads = self._loads(points, estimate.log_tpot_error)
        below = np.flatnonzero(loads < min((probe.load for probe in probes), default=np.inf))
        return float(loads[below[estimate.hope(0)[below].argmax()]]) if len(below) else None

    def _pool(self) -> list[Candidate]:
        scored = [(self._score(launch), launch.config) for launch in self._launches.values()]
        leaders = [config for score, config in sorted(scored, key=lambda entry: -entry[0])[:3] if score]
        return pool(self.terrain, lambda candidates: self._hopes(candidates, sigmas=1), leaders, self._rng)

    def _score(self, launch: _Launch) -> float:
        replicas = self.terrain.candidate(launch.config).replicas
        best = None if launch.failed else self.goal.best(launch.probes, replicas)
        return (best and self.goal.score(best, replicas)) or 0

    def _hopes(self, candidates: Sequence[Candidate], sigmas: float) -> list[float]:
        points = Points.of([self._open_loads(each) for each in candidates])
        hopes = np.full(len(candidates), -np.inf)
        np.maximum.at(hopes, points.owner, self._surrogate().estimate(points).hope(sigmas))
        return list(hopes + [math.log(_CHANGE_FACTOR) / 10 * self.terrain.changes(each.config) for each in candidates])

    def _open_loads(self, candidate: Candidate) -> tuple[Candidate, Floats, Curve]:
        if not self.goal.load:
            return candidate, candidate.users, candidate.curve
        users = np.array([max(self.goal.load / candidate.replicas, 1)])
        if self.goal.open_loop:
            rates = np.maximum.accumulate(candidate.curve.output_tok_per_s) / self.terrain.lengths.output_tokens
            users = np.interp([self.goal.load / candidate.replicas], rates, candidate.users)
        return candidate, users, self.terrain.curve(candidate, users)

    def _users(self, probe: Probe) -> float:
        """An open loop acts like the closed one with as many requests in flight (Little's law)."""
        return max(probe.load * (probe.e2e_ms.mean or 0) / 1000, 1) if self.goal.open_loop else probe.load

    def _loads(self, points: Points, log_tpot_error: Floats) -> Floats:
        if not self.goal.open_loop:
            return points.users
        rates = points.prior.output_tok_per_s * np.exp(-log_tpot_error) / self.terrain.lengths.output_tokens
        return np.array([float(f"{rate:.3g}") for rate in rates])

    def _surrogate(self) -> Surrogate:
        if self._fitted is None or self._fitted[0] is not self.goal:
            launches = sorted(self._launches.values(), key=lambda launch: (launch.running, self._score(launch)))
            seen = [*self._history, *((each.config, probe, 0.0) for each in launches for probe in each.probes)]
            observations = [
                Observation(self.terrain.candidate(config), self._users(probe), probe, staleness)
                for config, probe, staleness in [each for each in seen if each[1].requests_ok][-_OBSERVATIONS:]
            ]
            self._fitted = self.goal, Surrogate(self.terrain, self.goal, observations)
        return self._fitted[1]

    def _outlook(self, untried: list[Candidate], alone: Candidate | None = None) -> _Outlook:
        """Possible worlds over the loads of untried and running configurations, and the best probed points."""
        launches = [self._launches[alone.key]] if alone else [e for e in self._launches.values() if not e.failed]
        running = [self.terrain.candidate(launch.config) for launch in launches if launch.running]
        parts = [self._open_loads(each) for each in [*untried, *running]]
        held: list[float] = []
        for launch in sorted(launches, key=self._score)[-20:]:
            candidate = self.terrain.candidate(launch.config)
            for probe in {probe.load: probe for probe in launch.probes if self.goal.meets(probe)}.values():
                users = np.array([self._users(probe)])
                parts.append((candidate, users, self.terrain.curve(candidate, users)))
                held.append(probe.load)
        points, surrogate = Points.of(parts), self._surrogate()
        estimate = surrogate.estimate(points)
        loads = self._loads(points, estimate.log_tpot_error).copy()
        first_held = len(loads) - len(held)
        loads[first_held:] = held

        hopes = estimate.hope(2)[:first_held]
        ceilings = np.array([self._ceiling(each) for each in points.candidates])[points.owner]
        hopes[(loads >= ceilings)[:first_held]] = -np.inf
        hopes -= 0.01 * np.log(points.users[:first_held])  # Past saturation, more load only adds a queue.
        for place in range(len(untried), len(untried) + len(running)):
            hopes[points.owner[:first_held] == place] += 0.3
        likely = np.argsort(-hopes)[: min(_POINTS, np.isfinite(hopes).sum())]
        chosen = np.concatenate([likely, np.arange(first_held, len(loads))])
        if not len(chosen):
            return _Outlook(points[chosen], loads[chosen], np.zeros((0, _WORLDS)), None)
        scores = surrogate.sample(points[chosen], _WORLDS, self._rng)
        worth = (scores / np.maximum(scores.max(axis=0), 1e-12)) ** _SHARPNESS
        merit = worth.mean(axis=1) + 1e-3 * scores.mean(axis=1) / max(scores.max(), 1e-12)
        pick = len(likely) + int(merit[len(likely) :].argmax()) if held else None
        return _Outlook(points[chosen], loads[chosen], worth, pick)

    def _ceiling(self, candidate: Candidate) -> float:
        """The least load that is not worth probing."""
        launch = self._launches.get(candidate.key)
        broken = [probe.load for probe in (launch.probes if launch else []) if self.goal.excess(probe) > 1.1]
        if not self.terrain.spaces[candidate.config.engine].setting.card.known and not self.goal.open_loop:
            probed = (probe.load for each in self._launches.values() for probe in each.probes)
            broken.append(_BLIND_STEP * max(probed, default=1) + 1)
        return min(broken, default=np.inf)
