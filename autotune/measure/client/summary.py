"""Turns a run's samples into a probe's figures."""

from collections import Counter

import numpy as np

from autotune.measure.client.pooling import judged_ms, spread
from autotune.measure.client.stream import Sample
from autotune.measure.client.window import Run
from autotune.records import Probe, Telemetry
from autotune.secrets import redact

CLIENT_BOUND = 0.85
_LATE_MS = 20
_BACKLOG = 0.85  # An open loop that gets less than this share of its tokens out is falling behind.
_LEAST_THIRD = 8  # Fewer requests than this differ by chance.
_PHRASE_CHARACTERS = 32  # About eight tokens. Prose seldom says so many twice.
_CUT_NOTES = {
    "errors": "Ended part-way: most requests failed.",
    "stalled": "Ended part-way: the server stopped answering.",
}


def summarise(run: Run, telemetry: Telemetry) -> Probe:
    plan = run.plan
    # When a run ends in errors or silence, its warm-up is all that there is to show.
    measured = run.samples if run.cut else run.measured
    ok = [sample for sample in measured if not sample.error and (sample.done or not run.cut)]
    errors = Counter(redact(sample.error) for sample in measured if sample.error)
    if run.cut == "stalled":
        errors += Counter({"timed out": sum(not sample.done for sample in measured)})
    window_s = run.closed - run.opened
    tokens = sum(_tokens_within(sample, run.opened, run.closed) for sample in run.samples if not sample.error)
    offered = sum(sample.asked_tokens for sample in measured)
    behind = not plan.users and not plan.requests and tokens < _BACKLOG * offered and _queue_grows(ok, run.ended)

    notes = [_CUT_NOTES[run.cut]] if run.cut else []
    notes += [
        f"{len(ok)} requests are too few for {each.name}, which needs {each.requests_needed}."
        for each in plan.statistics
        if 0 < len(ok) < each.requests_needed
    ]
    late_ms = spread([1000 * (sample.sent - sample.intended) for sample in ok if sample.sent]).p99 or 0
    if run.client_busy > CLIENT_BOUND or late_ms > _LATE_MS:
        notes.append(
            f"The client may be the bottleneck: it used {run.client_busy:.0%} of a core, "
            f"and sent requests up to {late_ms:.0f} ms late. Give it more cores."
        )
    per_s = tokens / window_s if window_s > 0 else 0.0
    return Probe(
        load=plan.load,
        output_tok_per_s=per_s,
        inputs_per_s=None if all(sample.is_streamed for sample in run.samples) else per_s,
        ttft_ms=spread([sample.latency_ms("ttft", run.ended) for sample in ok if sample.is_streamed]),
        tpot_ms=spread([tpot for sample in ok if (tpot := sample.tpot_ms) is not None]),
        e2e_ms=spread(run.latencies_ms(ok, "e2e")),
        judged_ms={
            each.name: judged_ms(each, run.latencies_ms(ok, each.metric), errors.total()) for each in plan.statistics
        },
        gap_ms=spread([gap for sample in ok if (gap := sample.gap_ms) is not None]),
        requests_ok=len(ok),
        requests_failed=errors.total(),
        output_tokens=sum(sample.tokens if sample.done else sample.asked_tokens for sample in ok),
        window_s=window_s,
        overloaded=bool(run.cut or behind),
        errors=dict(errors.most_common(5)),
        notes=notes,
        telemetry=telemetry,
        repeated=repeated_share([sample for sample in run.samples if sample.text is not None and sample.tokens]),
    )


def repeated_share(answers: list[Sample]) -> float | None:
    """The share of their tokens that say again what the same answer has said, or that have no text at all."""
    repeated = 0.0
    for answer in answers:
        text = "".join(answer.text or [])
        phrases = [text[at : at + _PHRASE_CHARACTERS] for at in range(len(text) - _PHRASE_CHARACTERS + 1)]
        said_again = (len(phrases) - len(set(phrases))) / max(len(text), 1)
        repeated += max(said_again * answer.tokens, answer.tokens - len(text))
    return repeated / sum(answer.tokens for answer in answers) if answers else None


def _tokens_within(sample: Sample, opened: float, closed: float) -> float:
    """The engine's count, spread evenly from the first chunk to the last."""
    if not sample.chunks:
        return 0
    opening = sample.opening_tokens * (opened <= sample.first <= closed)
    overlap = min(sample.last, closed) - max(sample.first, opened)
    share = overlap / (sample.last - sample.first) if sample.last > sample.first else overlap == 0
    return opening + max(sample.tokens - sample.opening_tokens, 0) * max(share, 0)


def _queue_grows(ok: list[Sample], now: float) -> bool:
    third = len(ok) // 3
    paces = [sample.latency_ms("user_tok_per_s", now) for sample in ok]
    return third >= _LEAST_THIRD and bool(np.median(paces[-third:]) > 1.2 * np.median(paces[:third]))
