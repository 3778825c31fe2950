"""One side of a confirmation: its fresh launches, the load that they agree on, and its scores at that load."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from autotune.records import Trial
from autotune.search.goal import Goal
from autotune.study.curve import Point, best_of, by_replica, curve_of
from autotune.study.verdict import LEAST_GAIN, Samples

_AIM, _PLAINLY_OVER = 0.998, 1.25  # Latencies over their limits: the one aimed at, and one that no noise explains.
_LEAST_STEP, _LONGEST_STEP, _LONGEST_FALL, _CHALLENGE_STEP = 1.025, 1.5, 2, 4
_SATURATED = 1.4  # So much more load, with nothing more to show for it, ends the climb.
_NEAR_ENOUGH = 1.05  # Of a baseline that is far behind, to its best load.
_NEAR = 1.12  # A launch counts at a load this near to one of its probes.


@dataclass
class Arm:
    trial: Trial
    goal: Goal
    launches: list[Trial] = field(default_factory=list)
    # How the search expects its latency to grow with the load.
    elasticity: float | None = None
    # More users than this would only queue behind its batch cap.
    most_users: float = math.inf
    _curve: tuple[object, list[Point]] | None = None

    @property
    def served(self) -> list[Trial]:
        return [launch for launch in self.launches if launch.probes and launch.state != "dropped"]

    @property
    def curve(self) -> list[Point]:
        state = [(len(launch.probes), launch.state, launch.crashed_at) for launch in self.launches]
        if self._curve is None or self._curve[0] != state:
            self._curve = state, self._fresh_curve()
        return self._curve[1]

    def _fresh_curve(self) -> list[Point]:
        """A load that has killed two launches is too high."""
        crashes = [load for launch in self.launches for load in launch.crashed_at]
        points = curve_of(self.goal, self.served, self.trial, self.elasticity)
        fatal = {load for load in crashes if crashes.count(load) > 1} - {point.load for point in points}
        return sorted([*points, *(Point(load, 0, math.inf) for load in fatal)], key=lambda point: point.load)

    @property
    def best(self) -> Point | None:
        """The best load that met the limits on average in fresh launches."""
        return best_of(self.curve)

    @property
    def is_infeasible(self) -> bool:
        """Whether it broke the limits down to the least load that there is."""
        return bool(self.curve) and self.best is None and self._target() is None

    @property
    def is_at_its_best(self) -> bool:
        return self.best is not None and (self._target() or 0) <= _NEAR_ENOUGH * self.best.load

    def next_load(self, probed: Iterable[float], reach: float = 0) -> float | None:
        """For a launch that has been probed at these loads. The baseline is also tried as far as its rival's `reach`.

        Otherwise, if noise had left it at too low a load, an equal rival would beat it in every round.
        """
        crashed = [load for launch in self.launches[-2:-1] for load in launch.crashed_at]
        target = self._target() or next((point.load for point in self.curve), None)
        challenge = self._challenge(reach)  # It comes early if it is far off, since it then gives the slope too.
        early = [challenge] if challenge and target and challenge > _LONGEST_STEP * target else []
        wanted = [*crashed, *early, target, self.best.load if self.best else None, challenge]
        return next((load for load in wanted if load and load not in probed), None)

    def samples(self, generous: bool) -> Samples | None:
        """At its best load. Throughput rises with the load, at most in proportion, which bounds a nearby probe's."""
        if (best := self.best) is None:
            return None
        launches = []
        for launch in self.served:
            probes = [(probe, scores) for probe, scores in by_replica(self.goal, launch) if scores]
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
        reach = min(rival.reach(self.trial.replicas), self.most_users)
        theirs = ahead.load * rival.trial.replicas / self.trial.replicas
        for point in (point for point in self.curve if point.load >= own.load):
            # Above the rival's load, the load itself may explain a latency, at most in proportion.
            if point.excess * min(theirs / point.load, 1) > max(margin * ahead.excess, 1):
                return True
            if point.score * margin >= ahead.score:
                return False
            if point.load >= self._whole(reach) or self._adds_nothing(point, own):
                return True
        return False

    def reach(self, replicas: int) -> float:
        """Its load, if the same users were spread over this many replicas."""
        return (self._target() or 0) * self.trial.replicas / replicas

    def _target(self) -> float | None:
        """The load most likely to be its best: the search's until there are fresh probes, refined by those."""
        if self.goal.load:
            return None if self.curve and self.best is None else self.goal.share(self.trial.replicas)
        searched = curve_of(self.goal, [self.trial], usual=self.elasticity)
        if not (curve := self.curve):
            return self._refined(searched, searched) or (searched[0].load if searched else 1)
        return self._refined(curve, searched)

    def _refined(self, curve: list[Point], searched: list[Point]) -> float | None:
        if (best := best_of(curve)) is None:
            if not curve or (curve[0].load <= 1 and not self.goal.open_loop):
                return None
            lowest = curve[0]
            fall = min(max((lowest.excess / _AIM) ** (1 / lowest.elasticity), _LEAST_STEP), _LONGEST_FALL)
            return self._below(lowest.load / fall, lowest.load)
        higher = [point for point in curve + searched if point.load > best.load]
        if not best.excess or any(
            each.holds and each.load > _SATURATED * best.load and each.score < best.score for each in higher
        ):
            return best.load
        aim = best.load * min((_AIM / best.excess) ** (1 / best.elasticity), _LONGEST_STEP)
        if above := next((each for each in curve if each.load > best.load and 1 < each.excess < math.inf), None):
            secant = np.interp(math.log(_AIM), np.log([best.excess, above.excess]), np.log([best.load, above.load]))
            aim = min(aim, math.exp(secant))
        # Before a cliff, bisect.
        cliff = min((point.load for point in higher if point.excess > _PLAINLY_OVER), default=math.inf)
        aim = self._below(min(aim, math.sqrt(best.load * cliff)), cliff)
        if aim < _LEAST_STEP * best.load:
            return best.load
        # One that has been probed will do, so that the launches agree on a load.
        near = (
            point.load
            for point in curve
            if point.load > best.load and _distance(point.load, aim) < math.log(_LEAST_STEP) / 2
        )
        return next(near, aim)

    def _challenge(self, reach: float) -> float | None:
        """The load, up to the rival's, at which it is plainly too slow."""
        if self.goal.load or not reach or (best := self.best) is None:
            return None
        last, reach = best, self._whole(min(reach, self.most_users))
        for point in (point for point in self.curve if point.load > best.load):
            if point.excess > _PLAINLY_OVER or self._adds_nothing(point, best):
                return None
            last = point
        if last.load >= reach:
            return last.load
        return min(reach, self._whole(_CHALLENGE_STEP * last.load))

    def _adds_nothing(self, point: Point, best: Point) -> bool:
        """Whether it is saturated there. Between near loads, noise would often make it seem so."""
        lower = (each for each in self.curve if best.load <= each.load <= point.load / _SATURATED)
        return any(point.score < LEAST_GAIN * each.score for each in lower)

    def _searched_at(self, load: float) -> float | None:
        points = [point for point in curve_of(self.goal, [self.trial]) if point.score and point.excess < math.inf]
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
    """Of the later launches, at the nearest loads that both had. A lower load explains a loss in proportion at most."""
    before, after = ([each for each in curve_of(goal, side) if each.score] for side in (earlier, later))
    pairs = [(_distance(old.load, new.load), old, new) for old in before for new in after]
    nearest = min([math.log(_LONGEST_STEP), *(distance for distance, _, _ in pairs)])
    near = [(old, new) for distance, old, new in pairs if distance <= nearest]
    return statistics.geometric_mean([old.score * min(new.load / old.load, 1) / new.score for old, new in near] or [1])


def _distance(load: float, other: float) -> float:
    return abs(math.log(load / other))
