"""Decides, while a probe runs, when its window opens and closes and when it is hopeless."""

import math
import statistics
from dataclasses import dataclass, field

from autotune.measure.client.stream import Sample
from autotune.spec.limits import Limit, Statistic

PRECISION = 0.02
_LEAST_REQUESTS = 8
_LEAST_ARRIVALS = 50
_LEAST_WINDOW_SHARE = 0.15
_HOPELESS_REQUESTS = 6
_HOPELESS_EXCESS = 1.25
_DEADLINE_PAUSES = 5


@dataclass(frozen=True)
class Plan:
    """One probe. `load` is users in a closed loop, else requests per second."""

    load: float
    arrivals: str = "closed"
    salt: int = 0
    # Which of the workload's requests and gaps come first.
    draw: int = 0
    # The window closes when the estimate is tight, and at the latest after this long.
    window_s: float = 45.0
    # It stays open this long whatever else holds.
    least_s: float = 0.0
    # Whatever is unanswered by then has timed out.
    deadline_s: float = math.inf
    stall_s: float = 300.0
    statistics: tuple[Statistic, ...] = ()
    # The probe ends part-way once one of these is plainly broken.
    limits: tuple[Limit, ...] = ()
    # Send exactly this many and measure the whole run, ramp-up and drain included.
    requests: int | None = None
    # A window fixed beforehand, in seconds from the start.
    fixed: tuple[float, float] | None = None

    @property
    def users(self) -> int:
        return max(round(self.load), 1) if self.arrivals == "closed" else 0


@dataclass
class Run:
    """Requests sent inside the window are measured. The load stays on until the last of them is answered."""

    plan: Plan
    started: float
    samples: list[Sample] = field(default_factory=list)
    opened: float = math.inf
    closed: float = math.inf
    # Why it ended before its requests were answered: "hopeless", "deadline", "errors" or "stalled".
    cut: str | None = None
    client_busy: float = 0.0
    # The mean pause before a request.
    think_s: float = 0.0

    @property
    def measured(self) -> list[Sample]:
        return [sample for sample in self.samples if self.opened <= sample.intended < self.closed]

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
        if now >= self.closed and all(sample.done for sample in self.samples if sample.intended < self.closed):
            return True
        if now - self.started > plan.deadline_s + _DEADLINE_PAUSES * self.think_s:
            self.cut = "deadline"
        elif not plan.requests and self._mostly_fails():
            self.cut = "errors"
        elif any(self._plainly_breaks(limit, now) for limit in plan.limits):
            self.cut = "hopeless"
        return self.cut is not None

    def _is_warm(self, now: float) -> bool:
        """A closed loop is steady once the opening burst is prefilled; an open one, after a request's whole life."""
        users = self.plan.users
        first = self.samples[: users or 2]
        if not users and self.think_s and now - max((each.last for each in first), default=now) < self.think_s:
            return False  # Until the first conversations come back, every request opens a new one.
        return len(first) == (users or 2) and all(sample.done or (users and sample.chunks) for sample in first)

    def _has_enough(self, now: float) -> bool:
        plan, measured, elapsed = self.plan, self.measured, now - self.opened
        if elapsed < plan.least_s:
            return False
        if elapsed >= plan.window_s:
            return len(measured) >= max(plan.users, 2)
        needed = [2 * plan.users or _LEAST_ARRIVALS, *(each.requests_needed for each in plan.statistics)]
        paces = [sample.e2e_ms / sample.tokens for sample in measured if sample.done and not sample.error]
        if elapsed < _LEAST_WINDOW_SHARE * plan.window_s or len(measured) < max(needed) or len(paces) < _LEAST_REQUESTS:
            return False
        mean = statistics.fmean(paces)
        return math.dist(paces, [mean] * len(paces)) / len(paces) <= PRECISION * mean

    def _mostly_fails(self) -> bool:
        failed = sum(bool(sample.error) for sample in self.samples)
        return failed >= _HOPELESS_REQUESTS and 2 * failed > sum(sample.done for sample in self.samples)

    def _plainly_breaks(self, limit: Limit, now: float) -> bool:
        bound = _HOPELESS_EXCESS * limit.max_ms
        so_far = [(least_ms(sample, limit.statistic.metric, now), sample.done) for sample in self.measured]
        broken = [ms > bound for ms, done in so_far if done or ms > bound]
        # Requests that may yet do well are counted in the probe's favour.
        allowed = 1 - limit.statistic.percentile / 100
        return sum(broken) >= _HOPELESS_REQUESTS and sum(broken) > (allowed + 0.25) * len(so_far)


def least_ms(sample: Sample, metric: str, now: float) -> float:
    """A request's latency; for one still running, the least that it can come to."""
    if sample.error:
        return math.inf
    end = sample.last if sample.done else now
    if metric == "ttft":
        return 1000 * ((sample.first or now) - sample.intended)
    if metric == "tpot":
        running = 1000 * (now - sample.first) / sample.asked_tokens if sample.chunks else 0
        return sample.tpot_ms or 0 if sample.done else running
    return 1000 * (end - sample.intended) / (1 if metric == "e2e" else sample.asked_tokens)
