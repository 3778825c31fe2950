"""Decides, while a probe runs, when its window opens and closes."""

import math
import statistics
from dataclasses import dataclass, field

from autotune.measure.client.stream import Sample
from autotune.spec.limits import Statistic

PRECISION = 0.02
_LEAST_REQUESTS = 8
_LEAST_ARRIVALS = 50
_LEAST_WINDOW_SHARE = 0.15
_MANY_FAILURES = 6
# A probe that does not wait for its answers gives its warm-up, and a window with too few requests, so many windows.
_WARM_UP_WINDOWS, _MOST_WINDOWS = 2, 4


@dataclass(frozen=True)
class Plan:
    """One probe. `load` is users in a closed loop, else requests per second."""

    load: float
    arrivals: str = "closed"
    salt: int = 0
    # Which of the workload's requests and gaps come first.
    draw: int = 0
    # The deployment's replicas. The turns of a conversation fall on them at random.
    replicas: int = 1
    # An open loop begins with so many requests that are part-way through their answers, as in its steady state.
    in_flight: int = 0
    # The window closes when the estimate is tight, and at the latest after this long.
    window_s: float = 45.0
    # It stays open this long whatever else holds.
    least_s: float = 0.0
    # Answers that have not ended this long after the window are cut off, and count with their pace so far.
    tail_s: float = math.inf
    stall_s: float = 300.0
    statistics: tuple[Statistic, ...] = ()
    # Send exactly this many and measure the whole run, ramp-up and drain included.
    requests: int | None = None
    # A window fixed beforehand, in seconds from the start.
    fixed: tuple[float, float] | None = None

    @property
    def users(self) -> int:
        return max(round(self.load), 1) if self.arrivals == "closed" else 0

    @property
    def midway(self) -> int:
        """How many requests begin part-way. A closed loop's users all do, or they would move in waves."""
        return self.users if self.users > 1 and not self.requests else self.in_flight

    @property
    def is_brief(self) -> bool:
        return self.tail_s < math.inf


@dataclass
class Run:
    """Requests sent inside the window are measured. The load stays on until they are answered or cut off."""

    plan: Plan
    started: float
    samples: list[Sample] = field(default_factory=list)
    opened: float = math.inf
    closed: float = math.inf
    ended: float = math.inf
    # Why it ended early: "errors" or "stalled".
    cut: str | None = None
    client_busy: float = 0.0
    # The mean pause before a request.
    think_s: float = 0.0

    @property
    def measured(self) -> list[Sample]:
        return [each for each in self.samples if self.opened <= each.intended < self.closed and not each.is_midway]

    def latencies_ms(self, samples: list[Sample], metric: str) -> list[float]:
        """A request that has yet to show a pace has no TPOT. If none of these has, the other requests stand in."""
        if metric == "tpot" and samples:
            paced = [each for each in samples if each.done or each.chunks > 1]
            samples = paced or [each for each in self.samples if each.tpot_ms] or samples
        return [each.latency_ms(metric, self.ended) for each in samples]

    def advance(self, now: float) -> bool:
        """Move the window on, and say whether the run is over."""
        plan = self.plan
        if plan.requests:
            self.opened = self.started
            if len(self.samples) == plan.requests and all(sample.done for sample in self.samples):
                self.closed = max(sample.last or now for sample in self.samples) + 1e-9
        elif plan.fixed:
            self.opened, self.closed = (self.started + offset for offset in plan.fixed)
        elif self.opened > now and self._is_warm(now):
            self.opened = now
        elif self.opened < now < self.closed and self._has_enough(now):
            self.closed = now
        if now >= self.closed and self._is_answered(now):
            return True
        if not plan.requests and self._mostly_fails():
            self.cut = "errors"
        return self.cut is not None

    def finish(self, now: float) -> None:
        """An engine may count an answer's tokens only at its end. One that was cut off is then judged by its chunks."""
        self.opened, self.closed, self.ended = min(self.opened, now), min(self.closed, now), now
        counted = [each for each in self.samples if each.tokens and each.chunks]
        per_chunk = sum(each.tokens for each in counted) / sum(each.chunks for each in counted) if counted else 1
        for sample in (each for each in self.samples if each.chunks and not (each.tokens or each.done)):
            sample.tokens = 1 + round((sample.chunks - 1) * per_chunk)

    def _is_warm(self, now: float) -> bool:
        """Once the requests that began part-way are decoding. Without any, after a request's whole life."""
        plan = self.plan
        if plan.midway:
            begun = sum(each.is_midway and (each.done or each.chunks > 0) for each in self.samples)
            is_late = plan.is_brief and now - self.started > _WARM_UP_WINDOWS * plan.window_s
            return begun >= (1 if is_late else plan.midway)
        if plan.is_brief or plan.users:
            return True
        first = self.samples[:2]
        if self.think_s and now - max((each.last for each in first), default=now) < self.think_s:
            return False  # Until the first conversations come back, every request opens a new one.
        return len(first) == 2 and all(sample.done for sample in first)

    def _has_enough(self, now: float) -> bool:
        plan, measured, elapsed = self.plan, self.measured, now - self.opened
        if elapsed < plan.least_s:
            return False
        if elapsed >= plan.window_s and plan.is_brief:
            return len(measured) >= (2 if elapsed < _MOST_WINDOWS * plan.window_s else 1)
        if elapsed >= plan.window_s:
            return len(measured) >= max(plan.users, 2)
        needed = [2 * plan.users or _LEAST_ARRIVALS, *(each.requests_needed for each in plan.statistics)]
        paces = [sample.e2e_ms / sample.tokens for sample in measured if sample.done and not sample.error]
        if elapsed < _LEAST_WINDOW_SHARE * plan.window_s or len(measured) < max(needed) or len(paces) < _LEAST_REQUESTS:
            return False
        mean = statistics.fmean(paces)
        return math.dist(paces, [mean] * len(paces)) / len(paces) <= PRECISION * mean

    def _is_answered(self, now: float) -> bool:
        plan, measured = self.plan, self.measured
        # A request with no first token tells little, so the tail is longer while most have none.
        is_mute = 2 * sum(each.done or each.chunks > 0 for each in measured) < len(measured)
        tail_s = max(plan.tail_s, is_mute * plan.window_s * (_MOST_WINDOWS if plan.users else 1))
        if now >= self.closed + tail_s and any(each.done or each.chunks > 1 for each in self.samples):
            return True
        return all(sample.done for sample in self.samples if sample.intended < self.closed)

    def _mostly_fails(self) -> bool:
        failed = sum(bool(sample.error) for sample in self.samples)
        return failed >= _MANY_FAILURES and 2 * failed > sum(sample.done for sample in self.samples)
