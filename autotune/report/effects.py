"""Which knobs mattered: a ridge regression of the log score on each knob's value, all knobs at once."""

import math
from dataclasses import dataclass

import numpy as np

from autotune.records import Trial, Value
from autotune.report.words import setting

MIN_TRIALS = 8
_MAX_LEVELS = 5
_MAX_FALL = 4
_RIDGE = 0.3
_MIN_EXPLAINED = 0.2


@dataclass(frozen=True)
class Effect:
    knob: str
    # The score with its best value over the score with its worst, the other knobs being equal.
    ratio: float
    best: str
    worst: str


@dataclass(frozen=True)
class Effects:
    remark: str
    knobs: list[Effect]


def effects(trials: list[Trial]) -> Effects:
    """`trials` are of one engine, and have scores."""
    if len(trials) < MIN_TRIALS:
        return Effects(f"Too few trials to tell: {len(trials)} met the limits, and it takes {MIN_TRIALS}.", [])
    names = dict.fromkeys(name for trial in trials for name in trial.config.knobs)
    levels = {name: _levels([trial.config.knobs.get(name) for trial in trials]) for name in names}
    columns = [(name, level) for name in names if len(set(levels[name])) > 1 for level in sorted(set(levels[name]))]
    scores = np.log([trial.score or 1 for trial in trials])
    # A trial that only just misses a limit falls to a tiny load, and would outweigh all the others.
    scores = np.maximum(scores, np.median(scores) - math.log(_MAX_FALL))
    if not columns or not np.ptp(scores):
        return Effects("The trials do not differ in their settings, or not in their scores.", [])

    x = np.array([[each == level for each in levels[name]] for name, level in columns], dtype=float).T
    x, y = x - x.mean(axis=0), scores - scores.mean()
    solver = np.linalg.solve(x.T @ x + _RIDGE * np.eye(len(columns)), x.T)
    weights = solver @ y
    # Each trial's error had it been left out of the fit, so that fitting noise explains nothing.
    errors = (y - x @ weights) / (1 - 1 / len(y) - np.einsum("ij,ji->i", x, solver))
    explained = 1 - float(errors @ errors / (y @ y))
    if explained < _MIN_EXPLAINED:
        return Effects(
            f"These {len(trials)} trials cannot tell: noise, or settings acting together, hide any one effect.", []
        )

    found = []
    for name in dict(columns):
        own = [(float(weight), level) for weight, (knob, level) in zip(weights, columns, strict=True) if knob == name]
        (low, worst), (high, best) = min(own), max(own)
        found.append(Effect(name, math.exp(high - low), best, worst))
    remark = (
        f"Estimated from {len(trials)} trials, by a fit that predicts {explained:.0%} of the variation in trials "
        "left out of it. Settings that the search changed together share their credit."
    )
    return Effects(remark, sorted(found, key=lambda effect: -effect.ratio))


def _levels(values: list[Value]) -> list[str]:
    """A number with many values is cut into thirds."""
    numbers = sorted({value for value in values if isinstance(value, int | float)})
    if len(numbers) <= _MAX_LEVELS:
        return list(map(setting, values))
    thirds = [numbers[len(numbers) * part // 3 : len(numbers) * (part + 1) // 3] for part in range(3)]
    ranges = {number: f"{third[0]} to {third[-1]}" for third in thirds for number in third}
    return [ranges[value] if isinstance(value, int | float) else setting(value) for value in values]
