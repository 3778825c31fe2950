"""Finds the capacity of one launch: each probe is at the load that the ones before it suggest."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from autotune.capacity.estimate import estimate
from autotune.capacity.load import LONG, Terms, alone_s, best_point, point_at
from autotune.capacity.requests import Observed
from autotune.capacity.steps import StepPrior
from autotune.estimates import PROMISE_Z, Capacity, is_worth
from autotune.measure.client.pooling import Measurement
from autotune.measure.client.window import Plan
from autotune.records import Probe
from autotune.sizing.roofline import Floats
from autotune.spec.limits import Statistic

_FIRST_WINDOW_SHARE, _TAIL_SHARE = 1 / 3, 0.25
_LEAST_IN_FLIGHT = 0.3  # A lower load than this would show too few requests.
_LONGEST_STEP = 4  # The most that a load may rise over those that held, or fall under all that were tried.
# A probe this near to a load stands for it. A closed loop has less luck, so another probe tells it more.
_NEAR, _NEAR_USERS = 1.15, 1.06
_AMPLE_REQUESTS, _AMPLE_LIVES = 400, 5  # A first window needs no more than this.
# No luck moves a latency by this factor: under open arrivals, and in a closed loop.
_PLAINLY = {False: 3, True: 1.25}
_USERS_PER_LATENCY = 1.5  # An exponent. Part of a step's time is fixed, so latency grows more slowly than the users.
_STILL_RISING = 0.1  # An exponent too. Where throughput grows more slowly than this, more users only queue.
_FRESH_FITS, _REFITS = 2, (3, 6, 12)
_BEYOND, _ENOUGH_REQUESTS = 3, 300


@dataclass
class Gauge:
    prior: StepPrior
    # The factors that other launches suggest.
    expected: Floats
    terms: Terms
    # How much a launch's speed varies by chance.
    noise: float
    # The longest window of a probe.
    window_s: float
    # Of its first probe, if an earlier launch tells that.
    first_load: float | None = None
    # It may begin with those of an earlier attempt, which still show what load is too high.
    probes: list[Probe] = field(default_factory=list)
    capacity: Capacity | None = None
    _observed: list[Observed] = field(default_factory=list)
    _probed_s: float = 0.0

    def plan(self) -> Plan:
        """Windows begin short, since the first probe is at a guessed load, and then grow."""
        model = self.capacity.model if self.capacity else self.prior.model(self.expected)
        load, terms = self._next_load(), self.terms
        point = point_at(model, terms, load)
        ample_s = max(_AMPLE_REQUESTS, _AMPLE_LIVES * point.in_flight) / point.requests_per_s
        window_s = min(max(self._probed_s, min(_FIRST_WINDOW_SHARE * self.window_s, ample_s)), self.window_s)
        in_flight = (
            0
            if terms.is_closed
            else round(min(point.in_flight, _NEAR * best_point(model, terms, guess=load).in_flight))
        )
        return replace(self._plan(load, terms.arrivals, window_s), in_flight=in_flight)

    def plan_alone(self) -> Plan:
        """One user, which no engine is too slow for."""
        return self._plan(1, "closed", _FIRST_WINDOW_SHARE * self.window_s)

    def tell(self, plan: Plan, probe: Probe, measurements: Sequence[Measurement], size: int = LONG) -> None:
        """`probe` is that of all the replicas together, and there is a measurement for each."""
        self.probes += [probe] if plan.arrivals == self.terms.arrivals else []
        self._probed_s += probe.window_s
        observed = [each.observed for each in measurements if each.observed and not probe.is_too_high]
        self._observed += observed
        if drafted := [
            each.telemetry.tokens_per_step for each in [*self.probes, probe] if each.telemetry.tokens_per_step
        ]:
            scheduler = self.prior.scheduler.changed(tokens_per_step=statistics.fmean(drafted))
            self.prior = replace(self.prior, scheduler=scheduler)
        if self._observed:
            terms = replace(self.terms, most_load=self._bracket[1])
            self.capacity = estimate(
                self.prior, self.expected, terms, self._observed, self.noise, len(measurements), size, self._last_fit
            )

    @property
    def has_measured(self) -> bool:
        return self.capacity is not None and highest_sent(self.probes) > 0

    def is_worth_more(self, share: float = 1, least_requests: int = 0) -> bool:
        """Whether probing for as long again would raise the promise enough, of which this `share` counts."""
        if self.capacity is None or not self.has_measured:
            return not self.probes or self._next_load() < min(each.load for each in self.probes)
        capacity, load = self.capacity, self._next_load()
        near = _NEAR_USERS if self.terms.is_closed else _NEAR
        is_new = not any(load / near <= each.load <= load * near for each in self.probes)
        if is_new or capacity.requests < least_requests:
            return True
        if not capacity.score.value:
            return capacity.score.error > 0
        halved = math.hypot(capacity.measurement_error / math.sqrt(2), capacity.luck)
        return is_worth(share * PROMISE_Z * (capacity.score.error - halved) / capacity.score.value, self._probed_s)

    @property
    def headroom(self) -> float:
        """How many times the estimated users the real latencies leave room for. No simulation can rule that out."""
        served = sorted((each for each in self.probes if not each.is_too_high), key=lambda each: each.load)
        if not (self.capacity and served and self.terms.is_closed and self.terms.limits) or self.terms.load:
            return 1
        *lower, top = served
        if any(
            each.output_tok_per_s * (top.load / each.load) ** _STILL_RISING > top.output_tok_per_s for each in lower
        ):
            return 1
        room = min(max(self._excess(top), 1e-9) ** -_USERS_PER_LATENCY, _LONGEST_STEP)
        return max(top.load * room / self.capacity.nearest_load, 1) if room > 1 else 1

    @property
    def _last_fit(self) -> Floats | None:
        """Factors that only need refining. A fit that fails to reproduce the requests begins anew as they double."""
        if self.capacity is None:
            return self.expected if self.first_load else None
        is_anew = len(self.probes) <= _FRESH_FITS or (not self.capacity.reproduced and len(self.probes) in _REFITS)
        return None if is_anew else np.array(self.capacity.factors)

    @property
    def _bracket(self) -> tuple[float, float]:
        """Whatever the simulation says, the capacity lies between loads that plainly held and that plainly broke.

        Where requests failed, it is taken to lie at most half-way there.
        """
        plainly = _PLAINLY[self.terms.is_closed]
        failed = min((each.load for each in self.probes if each.is_too_high), default=math.inf)
        served = highest_sent([each for each in self.probes if each.load < failed])
        # A few requests say less, so their excess counts by its square root.
        needed = least_requests(self.terms.statistics) / _BEYOND
        judged = [
            (each.load, self._excess(each) ** (1 if each.requests_ok >= needed else 0.5))
            for each in self.probes
            if each.load < failed and self.terms.limits
        ]
        kept = max((load for load, excess in judged if excess <= 1), default=0)
        broke = [load / _NEAR for load, excess in judged if load > kept and plainly < excess < math.inf]
        most = min([math.sqrt(served * failed) if served else failed / _LONGEST_STEP, *broke])
        return max((load for load, excess in judged if excess < 1 / plainly and load < most), default=0), most

    def _excess(self, probe: Probe) -> float:
        """The largest ratio of a real latency to its limit."""
        return max((probe.judged_ms.get(each.statistic.name) or math.inf) / each.max_ms for each in self.terms.limits)

    def _next_load(self) -> float:
        """About where the promise will be."""
        terms, capacity = self.terms, self.capacity
        if terms.load:
            return terms.load
        model = capacity.model if capacity else self.prior.model(self.expected)
        load = capacity.nearest_load * self.headroom if capacity else self.first_load or best_point(model, terms).load
        if capacity and not terms.is_closed:
            load *= math.exp(-min(capacity.load.relative_error, math.log(_NEAR)) / 2)
        # A probe far over the capacity shows a flood, and little of what a low load would do.
        if lowest := min(self.probes, key=lambda each: each.load, default=None):
            excess = self._excess(lowest) if terms.limits and terms.is_closed else 0
            load = max(load, lowest.load / max(_LONGEST_STEP, excess))
            if excess > 1 and capacity and not capacity.reproduced:  # Then only its real latencies tell how far.
                load = min(load, lowest.load / min(_LONGEST_STEP, excess))
        least, most = self._bracket
        load = math.sqrt(least * most) if load < least and most < math.inf else load
        load = min(load, most, self.prior.is_rough * _LONGEST_STEP * highest_sent(self.probes) or math.inf)
        if terms.is_closed:
            return max(min(round(load), math.floor(min(most, 1e9))), 1)
        return float(f"{max(load, _LEAST_IN_FLIGHT / alone_s(model, terms.requests)):.3g}")

    def _plan(self, load: float, arrivals: str, window_s: float) -> Plan:
        judged = tuple(self.terms.statistics)
        return Plan(
            load, arrivals, window_s=window_s, least_s=window_s, tail_s=_TAIL_SHARE * window_s, statistics=judged
        )


def least_requests(judged: Sequence[Statistic]) -> int:
    """A promise should rest on enough real requests for a few of them to lie beyond each percentile."""
    return min(_BEYOND * max((each.requests_needed for each in judged), default=1), _ENOUGH_REQUESTS)


def highest_sent(probes: Sequence[Probe]) -> float:
    """The highest load at which requests were served, or 0."""
    return max((each.load for each in probes if not each.is_too_high), default=0)
