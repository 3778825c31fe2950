"""From the capacities of a configuration's launches to what is promised of it."""

from collections.abc import Sequence

from autotune.capacity.load import LONG, Terms, point_at, queue_limit
from autotune.estimates import Capacity, Estimate, Promise


def promise_of(
    capacities: Sequence[Capacity], terms: Terms, highest_sent: float, replicas: int, are_fresh: bool
) -> Promise | None:
    """The lower end of the capacity's interval, and no more than real requests were sent at. None if none holds."""
    if not any(each.score.value for each in capacities):
        return None
    figures = zip(*((each.load, each.requests_per_s, each.score) for each in capacities), strict=True)
    load, rate, score = map(Estimate.mean, figures)
    # Users who wait cannot build up a queue, so a slow launch costs them little, and their number needs little margin.
    safe = terms.load or min(load.value - load.error / 4 if terms.is_closed else load.low, highest_sent)
    safe = max(round(safe), 1) if terms.is_closed else safe
    typical = sorted(capacities, key=lambda each: each.score.value)[len(capacities) // 2]
    point = point_at(typical.model, terms, safe, LONG)
    is_open_ended = are_fresh and not (terms.is_closed or terms.load)
    return Promise(
        requests_per_s=replicas * min(point.requests_per_s, rate.low if terms.is_closed else rate.value),
        estimate=replicas * rate.value,
        low=replicas * rate.low,
        high=replicas * rate.high,
        score=score,
        load=safe,
        in_flight=point.in_flight,
        output_tokens=float(terms.requests.outputs.mean()),
        requests=sum(each.requests for each in capacities),
        launches=len(capacities) if are_fresh else 0,
        reproduced=all(each.reproduced for each in capacities),
        latencies_ms={statistic.name: ms for statistic, ms in point.latencies_ms.items()},
        queue_limit=queue_limit(typical.model, terms, safe) if is_open_ended else None,
    )
