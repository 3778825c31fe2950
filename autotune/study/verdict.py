"""Who won, judged on fresh launches alone.

Scores are compared as logarithms, with one launch as one sample and the variance pooled over all configurations.
The chance of a false win is split evenly over the finalists and over the rounds after which we may stop.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

from autotune.records import Gain

MIN_ROUNDS, MAX_ROUNDS = 2, 6
_ONE_SIDE = 0.025  # Of an interval that holds 95% of the time, for all finalists and rounds together.
LEAST_GAIN = 1.02  # Less than this is not worth a change in production.
_LEAST_NOISE = 0.005  # A few launches can agree by chance more closely than a machine ever does.
_FUTILE = 0.95
_SINGLE_LAUNCH_NOISE = 0.03
_LEAST_LOSS = 0.95

Samples = Sequence[float]


@dataclass(frozen=True)
class Standing:
    """`winner` is set once a finalist is clearly ahead; `contenders` are those that still might be."""

    winner: int | None
    contenders: list[int]
    gains: dict[int, Gain]


def judge(baseline: Samples, finalists: Mapping[int, Samples], entered: int) -> Standing:
    """`entered` counts the finalists at the start, with those that have since left."""
    ready = {number: scores for number, scores in finalists.items() if len(scores) >= MIN_ROUNDS}
    if len(baseline) < MIN_ROUNDS or not ready:
        return Standing(None, list(finalists), {})
    noise, freedom = _pooled_noise([baseline, *ready.values()])
    confidence = 1 - _ONE_SIDE / entered / (MAX_ROUNDS - MIN_ROUNDS + 1)
    gains = {number: _gain(baseline, scores, noise, freedom, confidence) for number, scores in ready.items()}
    clear = [number for number, gain in gains.items() if gain.low > 1 and gain.ratio >= LEAST_GAIN]
    hopeless = [n for n, scores in ready.items() if _gain(baseline, scores, noise, freedom, _FUTILE).high < LEAST_GAIN]
    winner = max(clear, key=lambda number: gains[number].ratio, default=None)
    return Standing(winner, [number for number in finalists if number not in hopeless], gains)


def change(before: Samples, after: Samples) -> Gain:
    """How a score moved between two studies. Days differ more than launches within an hour, hence the floor."""
    noise, freedom = _pooled_noise([before, after])
    if noise < _SINGLE_LAUNCH_NOISE:
        noise, freedom = _SINGLE_LAUNCH_NOISE, math.inf
    return _gain(before, after, noise, freedom, 1 - _ONE_SIDE)


def is_regression(moved: Gain) -> bool:
    return moved.high < 1 and moved.ratio < _LEAST_LOSS


def _pooled_noise(groups: Sequence[Samples]) -> tuple[float, float]:
    freedom = sum(len(group) - 1 for group in groups)
    squares = sum(statistics.pvariance(list(map(math.log, group))) * len(group) for group in groups)
    return max(math.sqrt(squares / max(freedom, 1)), _LEAST_NOISE), freedom


def _gain(before: Samples, after: Samples, noise: float, freedom: float, confidence: float) -> Gain:
    ratio = statistics.geometric_mean(after) / statistics.geometric_mean(before)
    margin = math.exp(
        min(stdtrit(min(freedom, 1e6), confidence) * noise * math.sqrt(1 / len(before) + 1 / len(after)), 50)
    )
    return Gain(ratio, ratio / margin, ratio * margin)
