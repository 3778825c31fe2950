"""Who won, judged on fresh launches alone: a group sequential t-test on the logarithms of the scores.

The chance of a false win is split over the rounds after which we may stop (Bonferroni). The variance is pooled over
both arms and with a prior, as in a moderated t-test (Smyth 2004). Replicas of one launch share a machine and a moment,
so they count as a cluster (Kish 1965).
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

from autotune.records import Gain

MAX_ROUNDS = 6
LEAST_GAIN = 1.02  # Less than this is not worth a change in production.
WELL_AHEAD = 1.1
# No two launches of one command have been seen this far apart on a GPU, so a single round can settle such a gain.
FAR_GAIN = 1.2
# The chance of a false win after each round. With the later finalists' shares, they add up to under 2.5%.
ALPHAS = (0.008, *(0.0026,) * (MAX_ROUNDS - 1))
LATER_FINALIST_SHARE = 0.09
# Between launches of one command, as the standard deviation of the logarithm, and how many launches that counts for.
GPU_NOISE, CPU_NOISE, _PRIOR_FREEDOM = 0.03, 0.08, 3
_CLUSTER_CORRELATION = 0.25
_FUTILITY_ALPHA, _WORTH_WAITING_FOR = 0.1, 1.05
_ONE_SIDE = 0.025
_LEAST_LOSS = 0.95


@dataclass(frozen=True)
class Samples:
    # The scores of each fresh launch's replicas.
    launches: Sequence[Sequence[float]]
    # The search's own launch. It was chosen for being good, so it tells of the noise and not of the mean.
    searched: float | None = None

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(score for launch in self.launches for score in launch)

    @property
    def size(self) -> float:
        """How many independent samples they are worth."""
        return sum(len(each) / (1 + (len(each) - 1) * _CLUSTER_CORRELATION) for each in self.launches)


@dataclass(frozen=True)
class Comparison:
    ratio: float
    error: float
    freedom: float

    def margin(self, alpha: float) -> float:
        """The factor that chance exceeds this seldom."""
        return math.exp(min(-stdtrit(self.freedom, alpha) * self.error, 50))

    def gain(self, alpha: float) -> Gain:
        return Gain(self.ratio, self.ratio / self.margin(alpha), self.ratio * self.margin(alpha))

    def is_futile(self, rounds: int) -> bool:
        return self.ratio * self.margin(_FUTILITY_ALPHA) < (_WORTH_WAITING_FOR if rounds > 1 else 1)


def compare(before: Samples, after: Samples, prior_noise: float, prior_freedom: float = _PRIOR_FREEDOM) -> Comparison:
    squares, freedom = prior_freedom * prior_noise**2, prior_freedom
    for samples in before, after:
        logs = [math.log(score) for launch in samples.launches for score in launch]
        own = samples.size - 1
        if samples.searched:
            logs, own = [*logs, math.log(samples.searched)], own + 1
        if len(logs) > 1:
            squares, freedom = squares + own * statistics.variance(logs), freedom + own
    error = math.sqrt(squares / freedom * (1 / before.size + 1 / after.size))
    return Comparison(after.mean / before.mean, error, freedom)


def change(before: Sequence[float], after: Sequence[float]) -> Gain:
    """How a score moved between two studies. Days differ more than launches do, so the prior weighs more."""
    old, new = (Samples([[score] for score in scores]) for scores in (before, after))
    return compare(old, new, GPU_NOISE, 2 * _PRIOR_FREEDOM).gain(_ONE_SIDE)


def is_regression(moved: Gain) -> bool:
    return moved.high < 1 and moved.ratio < _LEAST_LOSS
