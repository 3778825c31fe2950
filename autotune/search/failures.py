"""What failed launches say about the ones not yet tried."""

from dataclasses import dataclass, field

from autotune.search.terrain import Candidate, arithmetic

_TIGHT = 0.05  # With less than this share of the GPU to spare, a failure of unknown cause is put down to memory.


@dataclass
class Failures:
    _failed: list[tuple[Candidate, str]] = field(default_factory=list)
    # The (dimension, value) pairs that some working launch had.
    _proven: set[tuple[int, int]] = field(default_factory=set)

    def worked(self, candidate: Candidate) -> None:
        self._proven |= set(enumerate(candidate.codes.tolist()))

    def failed(self, candidate: Candidate, cause: str) -> None:
        self._failed.append((candidate, cause))

    def chance(self, candidate: Candidate) -> float:
        """The probability that it starts and passes the quality gate."""
        chance = 1.0 if candidate.fit.spare_gib > 0 else 0.4
        for failed, cause in self._failed[-100:]:
            if failed.config.engine == candidate.config.engine:
                chance *= 1 - self._blame(failed, cause, candidate)
        return chance

    def _blame(self, failed: Candidate, cause: str, candidate: Candidate) -> float:
        old, new = failed.fit, candidate.fit
        if cause == "quality":
            return float(arithmetic(failed.config, old.shape) == arithmetic(candidate.config, new.shape))
        tight = old.spare_gib < _TIGHT * old.memory.total_gib
        if tight and cause in ("unknown", "kv_too_small", "out_of_memory", "context_truncated"):
            return 0.9 if new.spare_gib <= old.spare_gib + 0.01 * old.memory.total_gib else 0.0
        suspects = set(enumerate(failed.codes.tolist())) - self._proven
        shared = suspects & set(enumerate(candidate.codes.tolist()))
        return 0.95 * (len(shared) / len(suspects)) ** 2 if suspects else 0.0
