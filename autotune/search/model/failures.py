"""What failed launches say about those not yet tried."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from autotune.records import MEMORY_CAUSES, Blame, Cause, Trial
from autotune.search.domain import Candidate, Domain
from autotune.search.model import priors


@dataclass
class Failures:
    _failed: list[tuple[Candidate, str]] = field(default_factory=list)
    # The (dimension, value) pairs that some working launch had, and the least memory that one had to spare.
    _proven: set[tuple[int, int]] = field(default_factory=set)
    _least_spare_gib: float = math.inf
    # How many failures had each pair.
    _accused: Counter[tuple[int, int]] = field(default_factory=Counter)

    @classmethod
    def of(cls, domain: Domain, trials: Iterable[Trial]) -> "Failures":
        """A trial that the environment broke teaches nothing."""
        self = cls()
        for trial in trials:
            candidate = domain.candidate(trial.config)
            if trial.failure and trial.blame is not Blame.ENVIRONMENT:
                self._failed.append((candidate, trial.failure.cause))
                self._accused.update(_values(candidate))
            elif trial.capacity:
                self._proven |= _values(candidate)
                self._least_spare_gib = min(self._least_spare_gib, candidate.fit.spare_gib)
        return self

    def chance(self, candidate: Candidate) -> float:
        """The probability that it starts and passes the quality gate."""
        spare_gib = candidate.fit.spare_gib
        doubt_gib = priors.MEMORY_DOUBT * candidate.fit.memory.total_gib
        chance = (
            1.0 if spare_gib >= self._least_spare_gib else min(max(0.5 + spare_gib / doubt_gib, priors.LEAST_CHANCE), 1)
        )
        for failed, cause in self._failed[-100:]:
            if failed.config.engine == candidate.config.engine:
                chance *= 1 - self._blame(failed, cause, candidate)
        return chance

    def _blame(self, failed: Candidate, cause: str, candidate: Candidate) -> float:
        """The probability that what broke one would break the other."""
        old, new = failed.fit, candidate.fit
        if cause == Cause.QUALITY:
            return float(failed.arithmetic == candidate.arithmetic)
        if cause == Cause.REPETITION:
            return float(new.shape.speculative)
        as_short = new.spare_gib <= old.spare_gib + priors.AS_SHORT * old.memory.total_gib
        tight = old.spare_gib < priors.TIGHT * old.memory.total_gib
        memory = 0.0
        if old.spare_gib < self._least_spare_gib and cause in (*MEMORY_CAUSES, Cause.UNKNOWN):
            memory = priors.MEMORY_BLAME if tight or cause != Cause.UNKNOWN else priors.UNKNOWN_MEMORY_BLAME
        # A value that several failures had in common is far likelier to be the culprit.
        suspects = {each: self._accused[each] ** priors.ACCUSATION_POWER for each in _values(failed) - self._proven}
        shared = sum(suspects.get(each, 0) for each in _values(candidate))
        # Until a launch has worked, every value is suspect, even those that all configurations have.
        power = 1 if self._proven else priors.UNPROVEN_POWER
        by_value = priors.VALUE_BLAME * (shared / sum(suspects.values())) ** power if suspects else 0.0
        return (memory if as_short else 0) + (1 - memory) * by_value


def _values(candidate: Candidate) -> set[tuple[int, int]]:
    return set(enumerate(candidate.codes.tolist()))
