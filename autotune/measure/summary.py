"""Turns a run's samples into a probe's figures."""

import math
from collections import Counter

import numpy as np

from autotune.measure.stream import Sample
from autotune.measure.window import Run, least_ms
from autotune.records import Percentiles, Probe, Telemetry
from autotune.secrets import redact
from autotune.spec.limits import Statistic

CLIENT_BOUND = 0.85
_LATE_MS = 20
_BACKLOG = 0.85  # An open loop that gets less than this share of its tokens out is falling behind.
_CUT_NOTES = {
    "hopeless": "Ended part-way: the limits were plainly broken.",
    "deadline": "Ended at its deadline, with requests unanswered.",
    "errors": "Ended part-way: most requests failed.",
    "stalled": "Ended part-way: the server stopped answering.",
}


def summarise(run: Run, telemetry: Telemetry) -> Probe:
    plan = run.plan
    # When a run ends in errors or silence, its warm-up is all that there is to show.
    measured = run.samples if run.cut in ("errors", "stalled") else run.measured
    ok = [sample for sample in measured if sample.done and not sample.error]
    errors = Counter(redact(sample.error) for sample in measured if sample.error)
    if run.cut in ("deadline", "stalled"):
        errors += Counter({"timed out": sum(not sample.done for sample in measured)})
    window_s = run.closed - run.opened
    tokens = sum(_tokens_within(sample, run.opened, run.closed) for sample in run.samples if not sample.error)
    offered = sum(sample.asked_tokens for sample in measured)
    behind = not plan.users and not plan.requests and tokens < _BACKLOG * offered and _queue_grows(ok)

    notes = [_CUT_NOTES[run.cut]] if run.cut else []
    notes += [
        f"{len(ok)} requests are too few for {each.name}, which needs {each.requests_needed}."
        for each in plan.statistics
        if 0 < len(ok) < each.requests_needed
    ]
    late_ms = _percentile([1000 * (sample.sent - sample.intended) for sample in ok], 99) or 0
    if run.client_busy > CLIENT_BOUND or late_ms > _LATE_MS:
        notes.append(
            f"The client may be the bottleneck: it used {run.client_busy:.0%} of a core, "
            f"and sent requests up to {late_ms:.0f} ms late. Give it more cores."
        )
    return Probe(
        load=plan.load,
        output_tok_per_s=tokens / window_s if window_s > 0 else 0.0,
        ttft_ms=_spread([sample.ttft_ms for sample in ok]),
        tpot_ms=_spread([tpot for sample in ok if (tpot := sample.tpot_ms) is not None]),
        e2e_ms=_spread([sample.e2e_ms for sample in ok]),
        judged_ms={each.name: _judged(each, ok, errors.total()) for each in plan.statistics},
        requests_ok=len(ok),
        requests_failed=errors.total(),
        output_tokens=sum(sample.tokens for sample in ok),
        window_s=window_s,
        overloaded=bool(run.cut or behind),
        errors=dict(errors.most_common(5)),
        notes=notes,
        telemetry=telemetry,
    )


def _tokens_within(sample: Sample, opened: float, closed: float) -> float:
    """The engine's count, spread evenly from the first chunk to the last."""
    if not sample.chunks:
        return 0
    opening = sample.opening_tokens * (opened <= sample.first <= closed)
    overlap = min(sample.last, closed) - max(sample.first, opened)
    share = overlap / (sample.last - sample.first) if sample.last > sample.first else overlap == 0
    return opening + max(sample.tokens - sample.opening_tokens, 0) * max(share, 0)


def _queue_grows(ok: list[Sample]) -> bool:
    third = len(ok) // 3
    paces = [sample.e2e_ms / sample.tokens for sample in ok]
    return third == 0 or bool(np.median(paces[-third:]) > 1.2 * np.median(paces[:third]))


def _judged(statistic: Statistic, ok: list[Sample], failed: int) -> float | None:
    values = sorted(least_ms(sample, statistic.metric, 0) for sample in ok) + [math.inf] * failed
    if not values:
        return None
    place = (len(values) - 1) * statistic.percentile / 100
    low, high = values[math.floor(place)], values[math.ceil(place)]
    return max(low + (high - low) * (place % 1), 1e-6) if high < math.inf else None


def _percentile(values: list[float], percentile: float) -> float | None:
    return float(np.percentile(values, percentile)) if values else None


def _spread(values: list[float]) -> Percentiles:
    p50, p95, p99 = (_percentile(values, percentile) for percentile in (50, 95, 99))
    return Percentiles(p50, p95, p99, sum(values) / len(values) if values else None)
