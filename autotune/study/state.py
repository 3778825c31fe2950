"""What the threads of a running study share."""

import statistics
import threading
from dataclasses import dataclass
from time import monotonic

import structlog

from autotune.bench.placement import Placer
from autotune.bench.ray.cluster import Cluster
from autotune.records import Config, Trial
from autotune.search.domain import Candidate, is_lossy
from autotune.search.goal import Goal
from autotune.search.optimizer import Optimizer
from autotune.spec.limits import parse_seconds
from autotune.store.journal import Journal
from autotune.store.result import Result
from autotune.study.prepare import Setup
from autotune.study.verdict import MIN_ROUNDS

_PROBES_IN_A_BUDGET = 80
_PROBE_RANGE_S = (1.0, 60.0)
_RESERVE, _MOST_RESERVE = 1 / 3, 0.55
_SHUTDOWN_SHARE, _SHUTDOWN_S = 0.05, 10
log = structlog.get_logger()


@dataclass(frozen=True)
class Prior:
    """What earlier nights found."""

    champion: Config
    # The champion's scores when it was crowned.
    scores: list[float]
    # Earlier studies, each with how far things may have moved since.
    studies: list[tuple[Result, float]]


class Study:
    def __init__(self, setup: Setup, journal: Journal, cluster: Cluster, prior: Prior | None = None) -> None:
        self.setup, self.journal, self.cluster, self.prior = setup, journal, cluster, prior
        self.spec, self.manifest, self.domain = setup.request.spec, journal.manifest, setup.domain
        self.optimizer = Optimizer(setup.domain, Goal.of(self.spec, self.manifest.limits), self.spec.seed)
        self.placer = Placer()
        # Guards the optimizer, the domain and the placer.
        self.lock = threading.RLock()
        self.halt = threading.Event()
        self._zero = monotonic() - self.manifest.spent_s
        self._probe_seconds: list[float] = []

    @property
    def now(self) -> float:
        """The budget's clock, which goes on from where an earlier run left it."""
        return monotonic() - self._zero

    @property
    def end_s(self) -> float:
        return self.spec.budget_s - min(_SHUTDOWN_SHARE * self.spec.budget_s, _SHUTDOWN_S)

    @property
    def search_end_s(self) -> float:
        """A third of the budget is kept for confirmation, or more if the fewest relaunches take more."""
        least = 2 * MIN_ROUNDS * 1.15 * self.relaunch_s
        return self.end_s - min(max(_RESERVE * self.end_s, least), _MOST_RESERVE * self.end_s)

    @property
    def window_s(self) -> float:
        if self.spec.probe_time:
            return parse_seconds(self.spec.probe_time, "probe_time")
        return min(max(self.spec.budget_s / _PROBES_IN_A_BUDGET, _PROBE_RANGE_S[0]), _PROBE_RANGE_S[1])

    @property
    def start_s(self) -> float:
        starts = [trial.startup.seconds for trial in self.journal.trials[-20:] if trial.startup]
        return statistics.median(starts) if starts else 0.0

    @property
    def probe_s(self) -> float:
        return statistics.median(self._probe_seconds[-20:]) if self._probe_seconds else self.window_s

    @property
    def relaunch_s(self) -> float:
        return 1.1 * self.start_s + self.probe_s

    def probed_in(self, seconds: float) -> None:
        self._probe_seconds.append(seconds)

    @property
    def baseline(self) -> Trial | None:
        return None if self.manifest.baseline is None else self.journal.trials[self.manifest.baseline]

    def is_lossy(self, candidate: Candidate) -> bool:
        """Against the first engine's start, so that a lossy champion does not become the standard."""
        first = next(iter(self.domain.spaces.values()))
        return is_lossy(candidate.fit.shape, self.domain.candidate(next(first.first_configs())).fit.shape)

    def save(self, trial: Trial | None = None, send: bool = True) -> None:
        if trial:
            trial.ended_s = self.now
            self.journal.save(trial, send)
        self.manifest.spent_s = self.now
        self.journal.save(self.manifest, send=trial is None and send)

    def note(self, text: str) -> None:
        if text not in self.manifest.notes:
            self.manifest.notes = [*self.manifest.notes, text]
            log.warning(text)
