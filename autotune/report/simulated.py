"""What the stored model of an engine says of other loads, limits and arrivals. These are estimates, and need no GPU."""

from dataclasses import dataclass

import numpy as np

from autotune.capacity.load import LONG, Terms, best_point, point_at
from autotune.capacity.requests import Requests
from autotune.errors import InputError
from autotune.estimates import EngineModel
from autotune.records import Trial
from autotune.spec.limits import Limit, Statistic, parse_limits
from autotune.store.result import Result

_CURVE = 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.87, 0.94, 1, 1.05, 1.1  # Shares of the capacity.


@dataclass(frozen=True)
class WhatIf:
    """One trial's deployment under other terms. Its figures are None if it would hold no load."""

    trial: int
    requests_per_s: float | None
    in_flight_per_replica: float | None
    latencies_ms: dict[str, float]


def what_if(result: Result, slo: str | None, arrivals: str | None) -> list[WhatIf]:
    """Each measured trial's capacity under other limits or arrivals, best first."""
    limits, pattern = parse_limits(slo or result.manifest.limits or ""), arrivals or result.manifest.spec.pattern
    if not result.outcome.requests:
        raise InputError("This study holds no model of its engine, so it cannot answer that. Run it anew, to its end.")
    if pattern == "trace" and not result.outcome.gaps:
        raise InputError("This study did not replay a trace, so it has no times for one. Use poisson or bursty.")
    terms, found = _terms(result, tuple(limits), pattern), []
    for trial in result.trials:
        if model := _model(result, trial):
            # A correction was measured at a load of the study's own kind.
            point = best_point(
                model if terms.is_closed == (result.load_unit == "users") else model.changed(corrected_at=0),
                terms,
                LONG,
            )
            latencies_ms = {statistic.name: ms for statistic, ms in point.latencies_ms.items()}
            rate, in_flight = (trial.replicas * point.requests_per_s, point.in_flight) if point.holds else (None, None)
            found.append(WhatIf(trial.number, rate, in_flight, latencies_ms))
    return sorted(found, key=lambda each: -(each.requests_per_s or 0))


def latency_curve(
    result: Result, trial: Trial, statistics: list[Statistic]
) -> list[tuple[float, dict[Statistic, float]]]:
    """One replica's loads around its capacity, each with its latencies. Empty if the study holds no model of it."""
    model, promise = _model(result, trial), result.promise(trial)
    if not (model and promise and result.outcome.requests):
        return []
    terms = _terms(result, tuple(Limit(each, 1) for each in statistics), result.manifest.spec.pattern)
    users = sorted({max(round(share * promise.load), 1) for share in _CURVE})
    loads = users if terms.is_closed else [share * promise.estimate / trial.replicas for share in _CURVE]
    return [(load, point_at(model, terms, load, LONG).latencies_ms) for load in loads]


def _model(result: Result, trial: Trial) -> EngineModel | None:
    """The model of the engine that was fitted in the trial's median relaunch, or else in the search."""
    capacities = [each.capacity for each in result.relaunches(trial) or [trial] if each.capacity and not each.failure]
    capacities.sort(key=lambda each: each.score.value)
    return capacities[len(capacities) // 2].model if capacities else None


def _terms(result: Result, limits: tuple[Limit, ...], arrivals: str) -> Terms:
    gaps = np.array(result.outcome.gaps) if result.outcome.gaps else None
    return Terms(Requests.of(result.outcome.requests), arrivals, limits, gaps)
