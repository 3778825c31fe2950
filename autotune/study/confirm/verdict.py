"""Who won: a group sequential test on the logarithm of the ratio of two capacities.

In each round both sides are launched once, so a change of the host's speed cancels unless it falls between the two.
Such a round disagrees with the one before it, and then another is needed.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.estimates import Estimate
from autotune.records import Gain

MAX_ROUNDS = 6
LEAST_GAIN = 1.02  # Less than this is not worth a change in production.
WELL_AHEAD = 1.1
# In standard errors. Chance gives a false win in 0.8% of first rounds and 0.26% of the others, which adds up to 2.1%.
_FIRST_Z, _LATER_Z = 2.41, 2.79
_DISAGREEMENT_Z, _FUTILITY_Z, _WORTH_WAITING_FOR = 2.5, 1.28, 1.05
# Between two days, a score differs by this much more than between two launches.
_DAY_NOISE, _TWO_SIDED_Z, _LEAST_LOSS = 0.02, 1.96, 0.95


def log_ratio(before: Estimate, after: Estimate) -> Estimate:
    """A win hangs on how high the first may be, and its error is on a linear scale."""
    upward = math.log1p(_FIRST_Z * before.relative_error) / _FIRST_Z
    return Estimate(math.log(after.value / before.value), math.hypot(upward, after.relative_error))


@dataclass(frozen=True)
class Standing:
    """How a finalist stands against the baseline."""

    ratio: Estimate
    # The rounds that count, which are those since the last disagreement.
    rounds: int
    # Whether the last round agrees with the one before it, or with the search.
    is_steady: bool
    # Whether the search by itself had shown a clear gain.
    was_clear: bool
    z: float

    @classmethod
    def of(cls, searched: Estimate | None, rounds: Sequence[Estimate]) -> "Standing":
        """From the `log_ratio` in the search, and in each round."""
        every = [*filter(None, [searched]), *rounds]
        breaks = [at for at, (one, other) in enumerate(itertools.pairwise(every), 1) if _disagree(one, other)]
        kept = every[max([len(every) - len(rounds), *breaks]) :]
        ratio, is_steady = Estimate.mean(kept), len(every) - 1 not in breaks
        if not is_steady:  # The truth may lie at either, or between them.
            ratio = Estimate(ratio.value, abs(every[-1].value - every[-2].value) / 2)
        was_clear = searched is not None and searched.value > _FIRST_Z * searched.error
        return cls(ratio, len(kept), is_steady, was_clear, _LATER_Z if rounds[1:] else _FIRST_Z)

    @property
    def gain(self) -> Gain:
        return _gain(self.ratio, self.z)

    @property
    def is_won(self) -> bool:
        """One launch may be slow for reasons that no error foresees, so the gain must have shown twice."""
        return self.gain.low > 1 and self.gain.ratio >= LEAST_GAIN and (self.rounds > 1 or self.was_clear)

    @property
    def is_lost(self) -> bool:
        at_best = _gain(self.ratio, _FUTILITY_Z).high
        return self.is_steady and not self.is_won and at_best < _WORTH_WAITING_FOR


def change(before: Estimate, after: Estimate) -> Gain:
    """How a score moved between two studies."""
    ratio = log_ratio(before, after)
    return _gain(Estimate(ratio.value, math.hypot(ratio.error, _DAY_NOISE)), _TWO_SIDED_Z)


def seems_slower(before: Estimate, after: Estimate) -> bool:
    return after.value < _LEAST_LOSS * before.value


def is_regression(moved: Gain) -> bool:
    return moved.high < 1 and moved.ratio < _LEAST_LOSS


def _disagree(one: Estimate, other: Estimate) -> bool:
    return abs(one.value - other.value) > _DISAGREEMENT_Z * math.hypot(one.error, other.error)


def _gain(ratio: Estimate, z: float) -> Gain:
    margin = min(z * ratio.error, 50)
    return Gain(math.exp(ratio.value), math.exp(ratio.value - margin), math.exp(ratio.value + margin))
