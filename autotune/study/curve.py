"""What several launches of one configuration say of each load."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from autotune.records import Probe, Trial
from autotune.search.goal import Goal
from autotune.sizing.roofline import Floats

# How latency grows with the load, as an exponent: beforehand, how much that counts for, and its bounds.
_ELASTICITY, _ELASTICITY_WEIGHT, _ELASTICITY_RANGE = 0.6, 0.02, (0.2, 2)
# Probes within these factors of a load, and of its latency, tell of it too.
_NEAR_LOAD, _NEAR_LATENCY = 1.3, 1.15
_ALIKE_LOAD, _ALIKE_SCORE = 1.15, 0.95


@dataclass(frozen=True)
class Point:
    load: float
    score: float
    # Latency over its limit, by a line through the probes at and near this load.
    excess: float
    elasticity: float = _ELASTICITY
    # Whether a probe at this very load met the limits.
    has_held: bool = False

    @property
    def holds(self) -> bool:
        return self.has_held and self.excess <= 1


def by_replica(goal: Goal, launch: Trial) -> list[tuple[Probe, list[float]]]:
    """Each probe with its replicas' scores. A trial of the search has one replica."""
    if len(launch.replica_scores) == len(launch.probes):
        return list(zip(launch.probes, launch.replica_scores, strict=True))
    scores = (None if probe.overloaded else goal.score(probe, launch.replicas) for probe in launch.probes)
    return [(probe, [score] if score else []) for probe, score in zip(launch.probes, scores, strict=True)]


def curve_of(
    goal: Goal, launches: Iterable[Trial], searched: Trial | None = None, usual: float | None = None
) -> list[Point]:
    """A point for each load that the launches had. The trial of the search, if given, helps with the latencies.

    `usual` is the elasticity that is expected beforehand.
    """
    usual = float(np.clip(_ELASTICITY if usual is None else usual, *_ELASTICITY_RANGE))
    own, other = _rows(goal, launches), _rows(goal, [searched] if searched else [])
    points = []
    for load in np.unique(own[:, 0]):
        _, scores, excesses = own[own[:, 0] == load].T
        excess, elasticity = float(excesses.mean()), usual
        if 0 < excess < math.inf:
            excess, elasticity = _local_fit(np.vstack([own, other]), load, excess, usual)
        points.append(Point(float(load), float(scores.mean()), excess, elasticity, bool(excesses.min() <= 1)))
    return points


def best_of(curve: list[Point]) -> Point | None:
    """Between near loads, noise hides the little that the higher one adds."""
    holding = [point for point in curve if point.holds and point.score]
    if (top := max(holding, key=lambda point: point.score, default=None)) is None:
        return None
    alike = (each for each in holding if each.load <= _ALIKE_LOAD * top.load and each.score >= _ALIKE_SCORE * top.score)
    return max(alike, key=lambda point: point.load)


def _rows(goal: Goal, launches: Iterable[Trial]) -> Floats:
    """The load, score and excess of each replica in each probe."""
    probes = (each for launch in launches for each in by_replica(goal, launch))
    rows = [(probe.load, score, goal.excess(probe)) for probe, scores in probes for score in scores or [0]]
    return np.array(rows, dtype=float).reshape(-1, 3)


def _local_fit(rows: Floats, load: float, excess: float, usual: float) -> tuple[float, float]:
    """Local linear regression in logarithms, with a ridge toward the usual slope. A cliff is not smoothed away."""
    with np.errstate(divide="ignore"):
        x, y = np.log(rows[:, 0] / load), np.log(rows[:, 2] / excess)
    near = (x == 0) | ((np.abs(x) <= math.log(_NEAR_LOAD)) & (np.abs(y) <= math.log(_NEAR_LATENCY)))
    x, y = x[near & np.isfinite(y)], y[near & np.isfinite(y)]
    apart = x - x.mean()
    slope = (apart @ y + _ELASTICITY_WEIGHT * usual) / (apart @ apart + _ELASTICITY_WEIGHT)
    slope = float(np.clip(slope, *_ELASTICITY_RANGE))
    return excess * math.exp(y.mean() - slope * x.mean()), slope
