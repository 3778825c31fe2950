"""What failed launches and overloaded probes say about those not yet tried."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from autotune.search.domain import Candidate, arithmetic
from autotune.sizing.roofline import Floats

_TIGHT = 0.05  # With less than this share of the GPU to spare, a failure of unknown cause is put down to memory.
_MEMORY_CAUSES = ("kv_too_small", "out_of_memory", "context_truncated")
# Log demands for KV cache, over the estimated capacity, at which an engine may give way. Half of them only queue.
_CAPACITIES = np.concatenate([np.linspace(-0.15, 0.15, 16), np.linspace(0.2, 1, 4), np.full(12, np.inf)])
CACHE_BOUND = 0.5  # An overload at a lower demand than this had another cause.
_FALL = 16  # With no load known to hold, how far under an overloaded one the capacity may lie.


@dataclass
class Failures:
    _failed: list[tuple[Candidate, str]] = field(default_factory=list)
    # The (dimension, value) pairs that some working launch had, and the least memory that one had to spare.
    _proven: set[tuple[int, int]] = field(default_factory=set)
    _least_spare_gib: float = math.inf
    # How many failures had each pair.
    _accused: Counter[tuple[int, int]] = field(default_factory=Counter)

    def worked(self, candidate: Candidate) -> None:
        self._proven |= _values(candidate)
        self._least_spare_gib = min(self._least_spare_gib, candidate.fit.spare_gib)

    def failed(self, candidate: Candidate, cause: str) -> None:
        self._failed.append((candidate, cause))
        self._accused.update(_values(candidate))

    def chance(self, candidate: Candidate) -> float:
        """The probability that it starts and passes the quality gate."""
        spare_gib = candidate.fit.spare_gib
        doubt_gib = 0.01 * candidate.fit.memory.total_gib
        chance = 1.0 if spare_gib >= self._least_spare_gib else min(max(0.5 + spare_gib / doubt_gib / 4, 0.3), 1)
        for failed, cause in self._failed[-100:]:
            if failed.config.engine == candidate.config.engine:
                chance *= 1 - self._blame(failed, cause, candidate)
        return chance

    def _blame(self, failed: Candidate, cause: str, candidate: Candidate) -> float:
        """The probability that what broke one would break the other."""
        old, new = failed.fit, candidate.fit
        if cause == "quality":
            return float(arithmetic(failed.config, old.shape) == arithmetic(candidate.config, new.shape))
        as_short = new.spare_gib <= old.spare_gib + 0.02 * old.memory.total_gib
        tight = old.spare_gib < _TIGHT * old.memory.total_gib
        memory = 0.9 if cause in _MEMORY_CAUSES or (tight and cause == "unknown") else 0.25 * (cause == "unknown")
        memory *= old.spare_gib < self._least_spare_gib
        # A value that several failures had in common is far likelier to be the culprit.
        suspects = {each: self._accused[each] ** 3 for each in _values(failed) - self._proven}
        shared = sum(suspects.get(each, 0) for each in _values(candidate))
        # Until a launch has worked, every value is suspect, even those that all configurations have.
        by_value = 0.95 * (shared / sum(suspects.values())) ** (1 if self._proven else 4) if suspects else 0.0
        return memory * as_short + (1 - memory) * by_value


def _values(candidate: Candidate) -> set[tuple[int, int]]:
    return set(enumerate(candidate.codes.tolist()))


def cache_capacities(held: list[float], overloaded: list[float], draws: Floats) -> Floats:
    """For each uniform draw, a demand for KV cache beyond which a probe is overloaded, given those seen."""
    lowest = min((demand for demand in overloaded if demand > CACHE_BOUND), default=math.inf)
    highest = max((demand for demand in held if demand < lowest), default=0)
    capacities = np.exp(_CAPACITIES)
    capacities = capacities[(capacities > highest) & ((capacities < lowest) | (lowest == math.inf))]
    return (
        capacities[(draws * len(capacities)).astype(int)]
        if len(capacities)
        else own_capacities(highest, [lowest], draws)
    )


def own_capacities(held: float, overloaded: list[float], draws: Floats) -> Floats:
    """For each uniform draw, a capacity between the highest load that held (0 if none did) and the overloaded ones."""
    high = min(overloaded)
    low = held or high / _FALL
    # That load was expected to hold, so the capacity likely lies near it, until a second overload says otherwise.
    return np.asarray(high * (low / high) ** (draws**2 if len(overloaded) == 1 else draws))
