"""Which load a running launch is probed at next, and when it has had enough."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.records import Probe
from autotune.search.domain import Candidate, Domain
from autotune.search.goal import Goal
from autotune.search.model import priors
from autotune.search.model.acquisition import Acquisition, Improvement
from autotune.search.model.history import Evaluation, History
from autotune.search.model.kernel import Points

MAX_PROBES = 8
_A_PROBE = Improvement(*priors.PROBE_THRESHOLD)
_REPEATS = 2  # Of one launch's probes, how many may serve only to average out noise.


@dataclass(frozen=True)
class LoadSearch:
    domain: Domain
    goal: Goal
    history: History
    # The untried candidates that a launch is held against.
    rivals: list[Candidate]
    # Over these untried candidates and these launches, or all; and over all launches alone.
    acquisition: Callable[[Sequence[Candidate], Sequence[Evaluation] | None], Acquisition]
    among_tried: Callable[[], Acquisition]

    def next_load(self, launch: Evaluation, thorough: bool) -> float | None:
        if self.goal.load:
            return None if launch.probes else self.goal.share(launch.replicas)
        if len(launch.probes) >= MAX_PROBES:
            return None
        return self._telling_load(launch, thorough) or self._leaders_load(launch)

    def _predict(self, candidates: Sequence[Candidate], sigmas: float = 0) -> list[float]:
        return list(map(math.exp, self.history.ucbs(candidates, sigmas)))

    def _telling_load(self, launch: Evaluation, thorough: bool) -> float | None:
        config, candidate = launch.config, self.domain.candidate(launch.config)
        if self._is_pinned(launch, thorough):
            return self._repeated_load(self.among_tried(), launch)
        if thorough and self._is_far_behind(launch):
            return None
        thorough = thorough or self._needs_a_score(launch)
        rivals = [] if thorough else self.rivals
        acquisition = self.acquisition(rivals, [launch] if thorough else None)
        load = self._promising_load(acquisition, launch)
        if load is None or any(probe.load == load for probe in launch.probes):
            load = self._plain_step(launch) or load
        if load is None and (thorough or not launch.probes or acquisition.pick is None):
            load = self._bracketing_load(launch)
        if load and self.domain.spaces[config.engine].setting.card.is_cpu and not self.goal.open_loop:
            probed = (each.probe.load for each in self.history.observations)
            load = min(load, max(priors.CPU_STEP * max(probed, default=1), float(candidate.users[0])))
        return load

    def _leaders_load(self, launch: Evaluation) -> float | None:
        """A simpler launch is not given up at a load far under the leader's while it might hold at that one."""
        history = self.history
        leader, top = next(iter(history.leaders), launch), max(launch.probes, key=lambda each: each.load, default=None)
        best = history.goal.best(leader.probes, leader.replicas)
        if not (top and best and self.domain.any_load and history.goal.meets(top)) or leader.staleness:
            return None
        step, changes = best.load / top.load, self.domain.changes
        might_hold = history.goal.excess(top) * step**priors.LEAST_ELASTICITY <= 1
        is_simpler = leader.replicas == launch.replicas and changes(launch.config) < changes(leader.config)
        return best.load if is_simpler and step > priors.NEAR_LOAD and might_hold else None

    def _is_pinned(self, launch: Evaluation, thorough: bool) -> bool:
        """Whether a load that holds lies near enough to the limits. A confirmation will find the very one."""
        history = self.history
        best = history.goal.best(launch.probes, launch.replicas)
        if best is None or not history.is_fine(np.array(users := history.users(best))):
            return False
        # A baseline that leads may be exported as it stands.
        step = priors.FINAL_PIN if thorough and launch.config == history.leaders[0].config else priors.PIN
        too_high = min((probe.load for probe in launch.probes if probe.load > best.load), default=math.inf)
        return (
            too_high <= priors.PIN * best.load
            or history.likely_users(self.domain.candidate(launch.config)) <= step * users
        )

    def _is_far_behind(self, launch: Evaluation) -> bool:
        """Whether it has a load that holds, and none could catch the leader. A confirmation will find its best."""
        history, goal = self.history, self.history.goal
        if not self.domain.any_load or goal.best(launch.probes, launch.replicas) is None:
            return False
        leader = history.leaders[0]
        to_beat = goal.score(goal.best(leader.probes, leader.replicas) or Probe(0), leader.replicas) or 0
        return self._predict([self.domain.candidate(launch.config)], sigmas=3)[0] < to_beat

    def _needs_a_score(self, launch: Evaluation) -> bool:
        """Whether it needs a load that holds though it cannot win: as the best lossless one, or as a simpler equal."""
        domain, history = self.domain, self.history
        if not launch.probes or not history.leaders or history.goal.best(launch.probes, launch.replicas):
            return False
        candidate, leaders = (
            domain.candidate(launch.config),
            [domain.candidate(each.config) for each in history.leaders],
        )
        lossless = [each for each in leaders if not domain.is_lossy(each)][:1]
        mine, leading, *others = self._predict([candidate, leaders[0], *lossless])
        if mine > priors.NEAR_MISS * leading and domain.changes(launch.config) < domain.changes(leaders[0].config):
            return True
        return not domain.is_lossy(candidate) and all(mine > priors.STEP_ABOVE * other for other in others)

    def _promising_load(self, acquisition: Acquisition, launch: Evaluation) -> float | None:
        candidate = self.domain.candidate(launch.config)
        probed = [probe.load for probe in launch.probes]
        met = {probe.load for probe in launch.probes if self.history.goal.meets(probe)}
        # In an open loop the rate is the score, so a lower one than has held gains nothing.
        least = max(met, default=0) if self.goal.open_loop else 0
        gains = {}
        for row in acquisition.rows(candidate):
            load, gain = (
                float(acquisition.loads[row]),
                Improvement.of(acquisition.shares[row], acquisition.incumbent, acquisition.probed),
            )
            is_open = load > least and load not in met and probed.count(load) < 2
            if is_open and (gain.reaches(_A_PROBE) or (not probed and gain.relative > 0)):
                gains[load] = gain.value
        if not gains:
            return self._repeated_load(acquisition, launch)
        if self.domain.any_load:  # Any load near the limits tells as much, and only one that holds can be a finalist.
            holding = {load for load in acquisition.likely_to_hold(candidate) if load > max(met, default=0)} - {*probed}
            gains = {load: gain for load, gain in gains.items() if load in holding} or (
                {max(holding): 1} if holding else gains
            )
        return max(gains, key=gains.__getitem__)

    def _repeated_load(self, acquisition: Acquisition, launch: Evaluation) -> float | None:
        repeats = len(launch.probes) - len({probe.load for probe in launch.probes})
        repeats = max(repeats, len(launch.probes) - _REPEATS) if self.domain.any_load else repeats
        return acquisition.doubted_load(self.domain.candidate(launch.config)) if repeats < _REPEATS else None

    def _plain_step(self, launch: Evaluation) -> float | None:
        """One more user for the best measured launch, if its limits would hold with latencies in proportion."""
        history = self.history
        if not history.loads_are_users or launch is not next(iter(history.leaders), None):
            return None
        top = max(launch.probes, key=lambda probe: probe.load)
        load, offered = top.load + 1, self.domain.candidate(launch.config).users
        is_plain = load >= priors.LONG_STEP * top.load and 0 < history.goal.excess(top) * load / top.load <= 1
        return load if is_plain and load in offered else None

    def _bracketing_load(self, launch: Evaluation) -> float | None:
        """The step above this launch's best load, or with no best, a lower load that may meet the limits."""
        history, candidate = self.history, self.domain.candidate(launch.config)
        points = Points.of([history.open_loads(candidate)])
        estimate = history.surrogate.estimate(points)
        loads, probed = history.loads(points, estimate), [probe.load for probe in launch.probes]
        alone = self.acquisition([], [launch])
        if alone.pick is not None:
            best = alone.loads[alone.pick]
            above = loads[loads > priors.STEP_ABOVE * best]
            return float(above.min()) if len(above) and max(probed) <= best else None
        lowest = min(probed, default=math.inf)
        likely = np.flatnonzero((loads <= lowest / priors.RETREAT) & (estimate.mean[1:] <= 0).all(axis=0))
        if not len(likely):
            return float(loads.min()) if loads.min() < lowest else None
        return float(loads[likely[(estimate.mean[0] + np.log(history.penalty(points)))[likely].argmax()]])
