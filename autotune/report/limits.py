"""The limits in words: what they are, which one a probe broke, and what else held it back."""

from autotune.records import MAX_FAILED_SHARE, Probe
from autotune.report.words import counted, figure, statistic_name
from autotune.search.domain import MAX_GAP_MS
from autotune.search.goal import Goal
from autotune.spec.limits import Limit, parse_limits
from autotune.store.result import Result

_BOTTLENECKS = {"batch cap": "batch size", "KV cache": "KV cache size", "too little load": "none at this load"}


def goal_of(result: Result) -> Goal:
    """A goal that holds the study's limits and nothing else."""
    return Goal(limits=tuple(parse_limits(result.manifest.limits or "")))


def limits_words(goal: Goal) -> str:
    def words(limit: Limit) -> str:
        return f"{_name(limit)} {'at least' if _is_speed(limit) else 'at most'} {_bound(limit)}"

    return ", ".join(map(words, goal.limits or ())) or "none"


def breach(goal: Goal, probe: Probe) -> str | None:
    """Why a probe's load is too high. None if it is not."""
    if goal.meets(probe):
        return None
    sent = probe.requests_ok + probe.requests_failed
    if probe.requests_failed > MAX_FAILED_SHARE * sent:
        error = "".join(f" ({' '.join(text.split()):.80})" for text in list(probe.errors)[:1])
        return f"{probe.requests_failed:,} of {counted(sent, 'request')} failed{error}"
    judged = [(limit, probe.judged_ms.get(limit.statistic.name)) for limit in goal.limits or ()]
    if over := [_over(limit, ms) for limit, ms in judged if ms and ms > limit.max_ms]:
        return ", and ".join(over)
    if probe.overloaded:
        gap_ms = probe.gap_ms.p95 or 0
        gap = f", with {figure(gap_ms)} ms between the chunks of an answer" if gap_ms > MAX_GAP_MS else ""
        return f"the engine did not keep up{gap}"
    unknown = [_name(limit) for limit, ms in judged if ms is None]
    return f"too few requests were answered to judge {' and '.join(unknown)}" if unknown else "no request was answered"


def first_miss(goal: Goal, probes: list[Probe]) -> Probe | None:
    """For a launch that broke the limits at every load: its worst probe at the lowest load."""
    return min(probes, key=lambda probe: (probe.load, -goal.excess(probe)), default=None)


def bottleneck_words(bottleneck: str | None, goal: Goal, probe: Probe | None) -> str | None:
    """It was named at the search's load, and `probe` may be of a higher one that a relaunch reached."""
    if bottleneck == "too little load" and probe and goal.limits and goal.is_near_a_limit(probe):
        tightest = max(goal.limits, key=lambda limit: (probe.judged_ms.get(limit.statistic.name) or 0) / limit.max_ms)
        return f"the limit on {_name(tightest)}"
    return _BOTTLENECKS.get(bottleneck or "", bottleneck)


def _is_speed(limit: Limit) -> bool:
    return limit.statistic.metric == "user_tok_per_s"


def _name(limit: Limit) -> str:
    return f"p{limit.statistic.percentile:g} speed per user" if _is_speed(limit) else statistic_name(limit.statistic)


def _as_written(limit: Limit, ms: float) -> float:
    return 1000 / ms if _is_speed(limit) else ms


def _unit(limit: Limit) -> str:
    return "tokens/s" if _is_speed(limit) else "ms"


def _bound(limit: Limit) -> str:
    return f"{_as_written(limit, limit.max_ms):,.7g} {_unit(limit)}"


def _over(limit: Limit, ms: float) -> str:
    """A broken limit in words. The latency has enough digits to differ from the limit."""
    value, bound = _as_written(limit, ms), _as_written(limit, limit.max_ms)
    digits = next((count for count in range(3, 8) if figure(value, count) != figure(bound, count)), 8)
    side = "under" if _is_speed(limit) else "over"
    return f"{_name(limit)} is {figure(value, digits)} {_unit(limit)}, {side} its limit of {_bound(limit)}"
