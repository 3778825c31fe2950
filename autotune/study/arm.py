"""One side of a confirmation: its fresh launches, the load that they agree on, and its scores at that load."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from autotune.records import Probe, Trial
from autotune.search.goal import Goal
from autotune.study.verdict import LEAST_GAIN, Samples

# Latencies over their limits: the one aimed at, one that leaves nothing worth having, and one that no noise explains.
_AIM, _SNUG, _PLAINLY_OVER = 0.99, 0.965, 1.25
_ELASTICITY = 0.5  # Of latency to load, until two loads bracket the limit.
_LEAST_STEP, _LONGEST_STEP, _LONGEST_FALL, _CHALLENGE_STEP = 1.03, 1.5, 2, 4
_NEAR = 1.12  # A launch counts at a load this near to one of its probes.


@dataclass(frozen=True)
class Point:
    """The probes at one load, averaged over all their replicas."""

    load: float
    score: float
    excess: float


@dataclass
class Arm:
    trial: Trial
    goal: Goal
    launches: list[Trial] = field(default_factory=list)

    @property
    def served(self) -> list[Trial]:
        return [launch for launch in self.launches if launch.probes and launch.state != "dropped"]

    @property
    def curve(self) -> list[Point]:
        """A load that has killed two launches is too high."""
        crashes = [load for launch in self.launches for load in launch.crashed_at]
        points = _curve(self.goal, self.served)
        fatal = {load for load in crashes if crashes.count(load) > 1} - {point.load for point in points}
        return sorted([*points, *(Point(load, 0, math.inf) for load in fatal)], key=lambda point: point.load)

    @property
    def best(self) -> Point | None:
        """The best load that met the limits on average in fresh launches."""
        return _best(self.curve)

    @property
    def is_infeasible(self) -> bool:
        """Whether it broke the limits down to the least load that there is."""
        return bool(self.curve) and self.best is None and self._target() is None

    @property
    def is_at_its_best(self) -> bool:
        return self.best is not None and self.best.load == self._target()

    def next_load(self, probed: Iterable[float], reach: float = 0) -> float | None:
        """For a launch that has been probed at these loads. The baseline is also tried as far as its rival's `reach`.

        Otherwise, if noise had left it at too low a load, an equal rival would beat it in every round.
        """
        crashed = [load for launch in self.launches[-2:-1] for load in launch.crashed_at]
        target = self._target() or next((point.load for point in self.curve), None)
        wanted = [*crashed, target, self._challenge(reach)]
        return next((load for load in wanted if load and load not in probed), None)

    def samples(self, generous: bool) -> Samples | None:
        """At its best load. Throughput rises with the load, at most in proportion, which bounds a nearby probe's."""
        if (best := self.best) is None:
            return None
        launches = []
        for launch in self.served:
            probes = [(probe, scores) for probe, scores in _by_replica(self.goal, launch) if scores]
            load = min((probe.load for probe, _ in probes), key=lambda load: _distance(load, best.load), default=0)
            if load and _distance(load, best.load) <= math.log(_NEAR):
                scale = (max if generous else min)(best.load / load, 1)
                repeats = [scores for probe, scores in probes if probe.load == load]
                launches.append([scale * statistics.fmean(column) for column in zip(*repeats, strict=False)])
        return Samples(launches, self._searched_at(best.load)) if launches else None

    def trails(self, rival: "Arm", margin: float) -> bool:
        """Whether it loses at the higher loads too, even if it were faster by this margin."""
        ahead, own = rival.best, self.best
        if ahead is None or own is None or self.goal.load:
            return ahead is not None
        reach, last = rival.reach(self.trial.replicas), own
        for point in (point for point in self.curve if point.load >= own.load):
            if point.excess > max(margin * ahead.excess, 1):
                return True
            if point.score * margin >= ahead.score:
                return False
            if point.load >= self._whole(reach) or (point is not own and point.score < LEAST_GAIN * last.score):
                return True
            last = point
        return False

    def reach(self, replicas: int) -> float:
        """Its load, if the same users were spread over this many replicas."""
        return (self._target() or 0) * self.trial.replicas / replicas

    def _target(self) -> float | None:
        """The load most likely to be its best: the search's until there are fresh probes, refined by those."""
        if self.goal.load:
            return None if self.curve and self.best is None else self.goal.share(self.trial.replicas)
        searched = _curve(self.goal, [self.trial])
        if not (curve := self.curve):
            return self._refined(searched) or (searched[0].load if searched else 1)
        overloads = [point for point in searched if point.excess == math.inf and point.load > curve[-1].load]
        return self._refined(curve + overloads) if self._is_rising(searched) or not self.best else self.best.load

    def _refined(self, curve: list[Point]) -> float | None:
        if (best := _best(curve)) is None:
            if not curve or (curve[0].load <= 1 and not self.goal.open_loop):
                return None
            fall = min(max((curve[0].excess / _AIM) ** (1 / _ELASTICITY), _LEAST_STEP), _LONGEST_FALL)
            return self._below(curve[0].load / fall, curve[0].load)
        above = next((point for point in curve if point.load > best.load), None)
        if best.excess >= _SNUG or not best.excess or not self._is_rising(curve):
            return best.load
        aim = best.load * min((_AIM / best.excess) ** (1 / _ELASTICITY), _LONGEST_STEP)
        if above and above.excess == math.inf:
            aim = min(aim, math.sqrt(best.load * above.load))
        elif above:
            aim = math.exp(
                np.interp(math.log(_AIM), np.log([best.excess, above.excess]), np.log([best.load, above.load]))
            )
        aim = self._below(aim, above.load if above else math.inf)
        return aim if aim >= _LEAST_STEP * best.load else best.load

    def _is_rising(self, curve: list[Point]) -> bool:
        """False once more load within the limits has been seen to bring no more."""
        best = _best(curve)
        return best is None or not any(point.excess <= 1 and point.load > _NEAR * best.load for point in curve)

    def _challenge(self, reach: float) -> float | None:
        """The load, up to the rival's, at which it is plainly too slow."""
        if self.goal.load or (best := self.best) is None:
            return None
        last, reach = best, self._whole(reach)
        for point in (point for point in self.curve if point.load > best.load):
            if point.excess > _PLAINLY_OVER or (
                point.load > _NEAR * last.load and point.score < LEAST_GAIN * last.score
            ):
                return None
            last = point
        if last.load >= reach:
            return last.load
        return min(reach, self._whole(_CHALLENGE_STEP * last.load))

    def _searched_at(self, load: float) -> float | None:
        points = [point for point in _curve(self.goal, [self.trial]) if point.score and point.excess < math.inf]
        if not points or not points[0].load / _NEAR <= load <= points[-1].load * _NEAR:
            return None
        loads, scores = np.log([[point.load, point.score] for point in points]).T
        outside = math.log(load) - float(np.clip(math.log(load), loads[0], loads[-1]))
        return math.exp(np.interp(math.log(load), loads, scores) + outside / 2)

    def _whole(self, load: float) -> float:
        return float(f"{load:.3g}") if self.goal.open_loop else float(max(math.floor(load + 0.5), 1))

    def _below(self, load: float, ceiling: float) -> float:
        return self._whole(load) if self.goal.open_loop else min(self._whole(load), ceiling - 1)


def slowdown(goal: Goal, earlier: list[Trial], later: list[Trial]) -> float:
    """Of the later launches, at the loads that both had."""
    before, after = ({each.load: each.score for each in _curve(goal, side) if each.score} for side in (earlier, later))
    return statistics.geometric_mean([before[load] / after[load] for load in before.keys() & after.keys()] or [1])


def _by_replica(goal: Goal, launch: Trial) -> list[tuple[Probe, list[float]]]:
    """Each probe with its replicas' scores. A trial of the search has one replica."""
    if len(launch.replica_scores) == len(launch.probes):
        return list(zip(launch.probes, launch.replica_scores, strict=True))
    scores = (None if probe.overloaded else goal.score(probe, launch.replicas) for probe in launch.probes)
    return [(probe, [score] if score else []) for probe, score in zip(launch.probes, scores, strict=True)]


def _curve(goal: Goal, launches: Iterable[Trial]) -> list[Point]:
    by_load: dict[float, list[tuple[float, float]]] = {}
    for launch in launches:
        for probe, scores in _by_replica(goal, launch):
            by_load.setdefault(probe.load, []).extend((score, goal.excess(probe)) for score in scores or [0])
    return [Point(load, *map(statistics.fmean, zip(*by_load[load], strict=True))) for load in sorted(by_load)]


def _best(curve: list[Point]) -> Point | None:
    """A higher load that happened to pass does not count while a lower one fails."""
    failing = min((point.load for point in curve if point.excess > 1), default=math.inf)
    passing = [point for point in curve if point.load < failing and point.score]
    return max(passing, key=lambda point: point.score, default=None)


def _distance(load: float, other: float) -> float:
    return abs(math.log(load / other))
