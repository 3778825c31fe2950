"""The probes of several replicas, as their users see them: one deployment."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from autotune.capacity.requests import Observed, Requests, Times
from autotune.measure.client.window import Run
from autotune.records import Percentiles, Probe
from autotune.spec.limits import Statistic

_METRICS = ("ttft", "tpot", "e2e", "user_tok_per_s")


@dataclass(frozen=True)
class Measurement:
    probe: Probe
    # For each metric, the latency of every measured request that did not fail.
    latencies_ms: dict[str, list[float]]
    # All that a replay needs. None if no request got a token.
    observed: Observed | None = None

    @classmethod
    def of(cls, run: Run, probe: Probe) -> "Measurement":
        ok = [sample for sample in run.measured if not sample.error]
        latencies_ms = {metric: run.latencies_ms(ok, metric) for metric in _METRICS}
        return cls(probe, latencies_ms, None if run.cut else _observed(run))


def _observed(run: Run) -> Observed | None:
    samples = sorted((each for each in run.samples if not each.error), key=lambda each: each.intended)
    if not any(each.chunks for each in samples):
        return None
    requests = Requests.of([(each.work[0], max(each.tokens, 1), *each.work[1:]) for each in samples])
    rows = [
        (each.intended, each.first, each.last) if each.chunks else (each.intended, math.nan, math.nan)
        for each in samples
    ]
    times, midway = Times(*np.array(rows).T.copy()), np.array([each.is_midway for each in samples])
    return Observed(run.plan.load, run.plan.users > 0, requests, times, midway, run.opened, run.closed, run.ended)


def pooled(measurements: Sequence[Measurement], judged: Sequence[Statistic]) -> Probe:
    """Percentiles over all the requests, with the mean replica's throughput and power."""
    probes = [each.probe for each in measurements]
    if len(probes) == 1:
        return probes[0]
    latencies = {name: [ms for each in measurements for ms in each.latencies_ms.get(name, [])] for name in _METRICS}
    failed = sum(probe.requests_failed for probe in probes)
    watts = [probe.telemetry.power_w for probe in probes if probe.telemetry.power_w]
    telemetry = replace(
        probes[0].telemetry,
        power_w=statistics.fmean(watts) if watts else None,
        throttled=sorted({reason for probe in probes for reason in probe.telemetry.throttled}),
        other_processes=sum(probe.telemetry.other_processes for probe in probes),
    )
    per_s, is_streamed = statistics.fmean(probe.output_tok_per_s for probe in probes), probes[0].inputs_per_s is None
    return replace(
        probes[0],
        output_tok_per_s=per_s,
        inputs_per_s=None if is_streamed else per_s,
        ttft_ms=spread(latencies["ttft"] if is_streamed else []),
        tpot_ms=spread([ms for ms in latencies["tpot"] if ms]),
        e2e_ms=spread(latencies["e2e"]),
        gap_ms=max((probe.gap_ms for probe in probes), key=lambda gap: gap.p95 or 0),
        judged_ms={each.name: judged_ms(each, latencies[each.metric], failed) for each in judged},
        requests_ok=sum(probe.requests_ok for probe in probes),
        requests_failed=failed,
        output_tokens=sum(probe.output_tokens for probe in probes),
        overloaded=any(probe.overloaded for probe in probes),
        errors=dict(sum((Counter(probe.errors) for probe in probes), Counter[str]())),
        notes=list(dict.fromkeys(note for probe in probes for note in probe.notes)),
        telemetry=telemetry,
    )


def judged_ms(statistic: Statistic, latencies_ms: list[float], failed: int) -> float | None:
    """A failed request counts as endless, and None means endless."""
    values = sorted(latencies_ms) + [math.inf] * failed
    if not values:
        return None
    place = (len(values) - 1) * statistic.percentile / 100
    low, high = values[math.floor(place)], values[math.ceil(place)]
    return max(low + (high - low) * (place % 1), 1e-6) if high < math.inf else None


def spread(values: list[float]) -> Percentiles:
    if not values:
        return Percentiles()
    p50, p95, p99 = map(float, np.percentile(values, (50, 95, 99)))
    return Percentiles(p50, p95, p99, sum(values) / len(values))
