"""What a study has learned of an engine's capacity. These records are part of its stored format."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

# The promise is the lower end of a 90% interval, so it is too high in one study of twenty.
PROMISE_Z = 1.645
_WORTH_PER_MINUTE, _LEAST_WORTH = 0.006, 0.004
_REACH = 0.5
_VAGUE = 0.25


def is_worth(gain: float, seconds: float) -> bool:
    """Whether to spend that time for this share of the promised capacity. A fleet runs for months, but a user waits."""
    return gain > max(_WORTH_PER_MINUTE * seconds / 60, _LEAST_WORTH)


def expected_excess(mean: float, deviation: float) -> float:
    """The mean of a normal variable, where whatever is under 0 counts as 0."""
    normal, ahead = statistics.NormalDist(), mean / max(deviation, 1e-9)
    return mean * normal.cdf(ahead) + deviation * normal.pdf(ahead)


class Estimate(Struct, frozen=True):
    value: float
    # Its standard error.
    error: float

    @classmethod
    def mean(cls, estimates: Sequence["Estimate"]) -> "Estimate":
        """The mean of independent estimates. If they scatter more than their errors explain, the scatter counts."""
        values = [each.value for each in estimates]
        explained = statistics.fmean(each.error**2 for each in estimates)
        seen = statistics.variance(values) if values[1:] else 0
        return cls(statistics.fmean(values), math.sqrt(max(explained, seen) / len(values)))

    @property
    def low(self) -> float:
        """Where the error is large, a capacity is about lognormal, and stays above 0."""
        return self.value * math.exp(-PROMISE_Z * self.relative_error)

    @property
    def high(self) -> float:
        return self.value + PROMISE_Z * self.error

    @property
    def relative_error(self) -> float:
        return self.error / self.value if self.value else math.inf

    @property
    def is_vague(self) -> bool:
        """Whether its error is too large to build on."""
        return self.relative_error > _VAGUE

    def updated(self, seen: "Estimate") -> "Estimate":
        """After an independent measurement of the same thing."""
        weight = self.error**2 / max(self.error**2 + seen.error**2, 1e-12)
        return Estimate(self.value + weight * (seen.value - self.value), self.error * math.sqrt(1 - weight))

    def times(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.error * factor)


class EngineModel(Struct, frozen=True, kw_only=True):
    """One replica, as the simulation of its scheduler knows it."""

    # The seconds of a step of 1, 2, 4... tokens; and what a decode, a token in the cache and an attended pair add.
    step_s: tuple[float, ...] = ()
    decode_s: float = 0.0
    cached_s: float = 0.0
    attended_s: float = 0.0
    # The least that a step takes if it has more than `graph_tokens`, since the host then launches each kernel.
    launching_s: float
    graph_tokens: int
    # What a request spends outside the scheduler.
    request_s: float
    # Of one rank. The batch and the cache are those of all ranks, which are data-parallel ranks or pipeline stages.
    token_budget: float
    batch: float
    cache_tokens: float
    ranks: int = 1
    # Under speculation, the tokens that a step computes for a request, and those that it keeps.
    width: int = 1
    tokens_per_step: float = 1.0
    # False for vectors and scores, which come all at once.
    streams: bool = True
    prefix_cache: bool = True
    # Real over simulated: the tail of each latency, and a closed loop's "rate".
    corrections: dict[str, float] = {}
    # The load at which those were measured. Far below it they fade, since what queued there need not queue here.
    corrected_at: float = 0.0

    @property
    def lone_step_s(self) -> float:
        """The seconds of a step in which one request with a short prompt decodes alone."""
        return max(self.step_s[0] + self.decode_s, 0 if self.graph_tokens else self.launching_s)

    def correction(self, name: str, load: float) -> float:
        below = math.log(max(self.corrected_at / load, 1))
        return float(self.corrections.get(name, 1) ** math.exp(-((below / _REACH) ** 2)))

    def changed(self, **fields: Any) -> "EngineModel":
        return structs.replace(self, **fields)


class Capacity(Struct, frozen=True):
    """What one replica of one launch holds within the limits. The estimates are 0 if it holds no load."""

    # Requests per second, or the users of a closed loop.
    load: Estimate
    requests_per_s: Estimate
    # By the study's objective.
    score: Estimate
    # The part of the score's error that comes from the launch's luck, which no further probe can reduce.
    luck: float
    # The load that it holds, or else the lowest; and at that load, the worst latency over its limit and mean in flight.
    nearest_load: float
    excess: float
    in_flight: float
    # The real requests that it rests on, and whether the simulation gave them about their real latencies.
    requests: int
    reproduced: bool
    # The logarithms of the factors on the roofline, in the order of `capacity.steps.FACTORS`.
    factors: list[float]
    factor_errors: list[float]
    model: EngineModel

    @property
    def measurement_error(self) -> float:
        """The part of the score's error that more requests would reduce."""
        return math.sqrt(max(self.score.error**2 - self.luck**2, 0))

    def scaled(self, factor: float) -> "Capacity":
        return structs.replace(self, score=self.score.times(factor), luck=self.luck * factor)


class Promise(Struct, frozen=True):
    """What a deployment will serve within the limits: the safe side of its capacity. Rates are of all its replicas."""

    requests_per_s: float
    # The capacity itself, in requests per second, with its 90% interval.
    estimate: float
    low: float
    high: float
    score: Estimate
    # One replica's load, in requests per second or the users of a closed loop; and its mean requests in flight.
    load: float
    in_flight: float
    output_tokens: float
    # The real requests and the fresh launches that it rests on. With no such launch it is the search's own figure.
    requests: int
    launches: int
    # Whether the simulation reproduced those requests. If not, it rests on their measured latencies alone.
    reproduced: bool = False
    # Each limited statistic at the promised load.
    latencies_ms: dict[str, float] = {}
    # The most requests that one replica may have in flight, under overload, without making them late.
    queue_limit: int | None = None
