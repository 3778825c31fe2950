"""The highest load at which a long simulated run keeps the limits."""

import itertools
import math
from dataclasses import dataclass, field, replace

import numpy as np

from autotune.capacity.requests import BURSTY_SHAPE, Requests, Times
from autotune.capacity.scheduler import simulate
from autotune.estimates import EngineModel
from autotune.sizing.roofline import Floats
from autotune.spec.limits import Limit, Statistic

# The length of a run, in requests: to rank configurations, and to promise a figure.
SHORT, LONG = 2048, 16384
# Where many are in flight a run is longer, so that even a short one spans this many lives of a request.
_LIVES, _LONGEST = 20, 2**17
_WARM_UP, _DRAIN = 0.15, 0.05  # The shares of a run that do not count.
_MOST_BACKLOG = 0.003  # A wait that grows by this share of the whole run will not stop growing.
_LEAST_IN_FLIGHT, _MOST_USERS = 0.02, 20_000
_BRACKET, _LONGEST_STEP = 1.05, 1.0
_FAR_INSIDE = 0.7
_FLOODED = 3  # Beyond this excess a latency says nothing of where the limit is met.
# Past saturation, more users only queue. So a load must give 1% more throughput for each doubling.
_FEWER_USERS, _LOAD_CHARGE = 0.8, 0.015


@dataclass(frozen=True, eq=False)
class Terms:
    """What one replica is asked to serve."""

    requests: Requests
    arrivals: str = "poisson"
    limits: tuple[Limit, ...] = ()
    # Of a trace: the time after each request, in any unit.
    gaps: Floats | None = None
    # The load, if it is fixed. The aim is then the lowest `latency`.
    load: float | None = None
    latency: Statistic | None = None
    most_load: float = math.inf
    _draws: dict[tuple[str, int], tuple[Requests, Floats]] = field(default_factory=dict)

    @property
    def is_closed(self) -> bool:
        return self.arrivals == "closed"

    @property
    def statistics(self) -> list[Statistic]:
        return [*(limit.statistic for limit in self.limits), *filter(None, [self.latency])]

    def draw(self, count: int) -> tuple[Requests, Floats]:
        """Requests, and their times at one a second. Every run of a length has the same, so differences are real."""
        if (key := (self.arrivals, count)) not in self._draws:
            rng, known = np.random.default_rng(0), len(self.requests.inputs)
            if self.arrivals == "trace" and self.gaps is not None:
                places = np.arange(max(count, known)) % known
                gaps = self.gaps[places]
            else:
                places = rng.permutation(np.arange(count) * known // count)
                gaps = rng.gamma(BURSTY_SHAPE if self.arrivals == "bursty" else 1, size=count)
            requests = self.requests.at(places)
            if self.is_closed:  # Answers of equal length would lock into waves, whose size changes with every user.
                requests = requests._replace(outputs=np.round(requests.outputs * rng.uniform(0.85, 1.15, len(places))))
            self._draws[key] = requests, (np.cumsum(gaps) - gaps) / gaps.mean()
        return self._draws[key]


@dataclass(frozen=True)
class Point:
    """One replica under one load: requests per second, or the users of a closed loop."""

    load: float
    requests_per_s: float
    in_flight: float
    latencies_ms: dict[Statistic, float]
    # The largest ratio of a latency to its limit.
    excess: float

    @property
    def holds(self) -> bool:
        return self.excess <= 1

    def score(self, terms: Terms) -> float:
        """Limits aside."""
        return 1000 / self.latencies_ms[terms.latency] if terms.latency else self.requests_per_s


def point_at(
    model: EngineModel, terms: Terms, load: float, size: int = SHORT, most_in_flight: float = math.inf
) -> Point:
    # A request under load takes about three times as long as it does alone.
    crowd = load if terms.is_closed else min(3 * load * alone_s(model, terms.requests), model.batch)
    # A closed loop has no luck of arrivals to average out, so a short run will do.
    length = max(SHORT, _LIVES * crowd / 2) if terms.is_closed else min(size * max(_LIVES * crowd / SHORT, 1), _LONGEST)
    requests, due = terms.draw(2 ** math.ceil(math.log2(length)))
    if terms.is_closed:  # Each user begins at another point of an answer, or all would move in waves.
        due, outputs = np.zeros(round(load)), requests.outputs.copy()
        outputs[: len(due)] = np.ceil(outputs[: len(due)] * (np.arange(len(due)) + 0.5) / len(due))
        requests = requests._replace(outputs=outputs)
    times = simulate(model, requests, due / load, terms.is_closed, most_in_flight)
    count = len(times.sent)
    counted = np.arange(int(_WARM_UP * count), int((1 - _DRAIN) * count))
    counted = counted[times.last[counted] > 0]
    times, outputs = Times(*(column[counted] for column in times)), requests.outputs[counted]
    latencies_ms = {
        each: _percentile(times.latencies_ms(each.metric, outputs), each) * model.correction(each.metric, load)
        for each in terms.statistics
    }
    excess = max((latencies_ms[limit.statistic] / limit.max_ms for limit in terms.limits), default=0)
    life_s = float(np.mean(times.last - times.sent))
    if terms.is_closed:  # Little's law.
        rate = load / (life_s + float(requests.think_s[counted].mean()))
        return Point(load, rate * model.correction("rate", load), rate * life_s, latencies_ms, excess)
    earlier, *_, later = (float(each.mean()) for each in np.array_split(times.first - times.sent, 4))
    backlog_s = later - earlier
    return Point(load, load, load * life_s, latencies_ms, max(excess, backlog_s / (_MOST_BACKLOG * count / load)))


def best_point(model: EngineModel, terms: Terms, size: int = SHORT, guess: float | None = None) -> Point:
    """At the highest load that holds, or at the fixed load. If none holds, it is at the lowest that was tried."""
    if terms.load:
        return point_at(model, terms, terms.load, size)
    life_s = alone_s(model, terms.requests)
    if not terms.is_closed:
        return _highest(model, terms, size, guess or min(model.batch / 2, 8) / life_s, _LEAST_IN_FLIGHT / life_s)
    away_s = float(terms.requests.think_s.mean()) + model.request_s  # In which a user holds no place in the batch.
    most = min(2 * model.batch * (1 + away_s / (life_s - model.request_s)), _MOST_USERS, terms.most_load)
    best = _highest(model, replace(terms, most_load=most), size, guess or min(most, 32), 1)
    while best.holds and best.load > 1:
        lower = point_at(model, terms, math.floor(_FEWER_USERS * best.load), size)
        if lower.requests_per_s / best.requests_per_s < (lower.load / best.load) ** _LOAD_CHARGE:
            break
        best = lower
    return best


def queue_limit(model: EngineModel, terms: Terms, capacity: float) -> int | None:
    """The most requests in flight with which those that get in keep the limits, at twice the capacity."""
    overload = replace(terms, arrivals="poisson")
    held, broke = 0, math.ceil(4 * point_at(model, overload, capacity).in_flight) + 8
    while broke - held > max(held / 50, 1):
        middle = (held + broke) // 2
        holds = point_at(model, overload, 2 * capacity, 2 * SHORT, middle).holds
        held, broke = (middle, broke) if holds else (held, middle)
    return held or None


def alone_s(model: EngineModel, requests: Requests) -> float:
    """How long the mean request takes on an idle replica."""
    mean = Requests(*(column.mean(keepdims=True) for column in requests))
    return float(simulate(model, mean, np.zeros(1)).last[0])


def _highest(model: EngineModel, terms: Terms, size: int, load: float, least: float) -> Point:
    """Brackets the load at which the limits are just met, narrows the bracket, and interpolates inside it."""
    held: Point | None = None
    broke: Point | None = None
    for tries in itertools.count():
        load = max(min(round(load) if terms.is_closed else load, terms.most_load), least)
        load = math.floor(load) if terms.is_closed else load
        if any(each and each.load == load for each in (held, broke)):
            break
        point = point_at(model, terms, load, size)
        held, broke = (point, broke) if point.holds else (held, point)
        if held and broke:
            if round(broke.load / held.load, 3) <= _BRACKET:
                break
            share = min(max(_crossing(held, broke), 0.25), 0.75) if broke.excess < _FLOODED else 0.5
            load = held.load * (broke.load / held.load) ** share
            load = min(max(load, held.load + 1), broke.load - 1) if terms.is_closed else load
        else:
            # The guess is often close, so the steps begin small.
            shortest, longest = (min(growth**tries * math.log(_BRACKET), _LONGEST_STEP) for growth in (2, 6))
            step = min(max(abs(math.log(max(point.excess, 1e-9))), shortest), longest)
            load *= math.exp(step if held else -step)
            load += (0.5 if held else -0.5) if terms.is_closed else 0
    if not (held and broke):
        return point
    load = held.load * (broke.load / held.load) ** _crossing(held, broke)
    load = math.floor(load) if terms.is_closed else load
    rate = float(np.interp(load, [held.load, broke.load], [held.requests_per_s, broke.requests_per_s]))
    return replace(held, load=load, requests_per_s=rate)


def _crossing(held: Point, broke: Point) -> float:
    """How far from one to the other the limit is met, on a straight line between their logarithms.

    One that is far inside the limits was judged by another latency, or by no queue, and would tilt the line.
    """
    below, above = -math.log(max(held.excess, _FAR_INSIDE)), math.log(broke.excess)
    return below / (below + above)


def _percentile(values: Floats, statistic: Statistic) -> float:
    place = min(int(len(values) * statistic.percentile / 100), len(values) - 1)
    return max(float(np.partition(values, place)[place]), 1e-6)
