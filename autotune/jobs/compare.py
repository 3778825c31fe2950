"""`autotune compare`: whether one study's winner is faster or slower than another's."""

from typing import Literal

from msgspec import Struct

from autotune.records import Gain, Manifest, Trial
from autotune.store.changes import upgrades
from autotune.store.result import Result
from autotune.study.verdict import LEAST_GAIN, change, is_regression

_QUESTION = ("model", "objective", "slo", "latency", "arrivals", "concurrency", "rate")


class Comparison(Struct):
    verdict: Literal["better", "no_clear_change", "regression", "not_comparable"]
    reason: str
    # The later score over the earlier, for each GPU.
    change: Gain | None
    # Engine, driver, model revision and GPU, each as `what: before -> now`.
    what_changed: list[str]


def other_question(old: Manifest, new: Manifest) -> list[str]:
    """Why the scores of two studies do not measure the same thing."""
    pairs = {name: (old.spec.get(name, "the default"), new.spec.get(name, "the default")) for name in _QUESTION}
    pairs["context"] = old.context, new.context
    reasons = [f"{name}: {before} -> {now}" for name, (before, now) in pairs.items() if before != now]
    return reasons + (
        [f"workload: {old.workload} -> {new.workload}"] if old.workload_digest != new.workload_digest else []
    )


def scores(result: Result, trial: Trial | None) -> list[float]:
    """Its relaunches' scores if it had any, else its score in the search."""
    return [launch.score for launch in result.relaunches(trial) or [trial] if launch.score] if trial else []


def winning_trial(result: Result) -> Trial | None:
    return result.trial(result.winner.trial) if result.winner else None


def compare(old: Result, new: Result, trial: Trial | None = None) -> Comparison:
    """The earlier study's winner against the later one's, or against this trial of the later one."""
    changed = upgrades(old.manifest, new.manifest)
    before, after = scores(old, winning_trial(old)), scores(new, trial or winning_trial(new))
    reasons = other_question(old.manifest, new.manifest)
    reasons += [f"{each.study.name} is unfinished" for each in (old, new) if each.was_cut_short and not trial]
    reasons += [] if before else [f"{old.study.name} has no winner"]
    if reasons:
        return Comparison("not_comparable", f"The studies are not comparable ({'; '.join(reasons)}).", None, changed)
    if not after:
        return Comparison("regression", "It no longer starts, or meets the limits at no load.", None, changed)
    if old.objective in ("goodput", "throughput"):
        after = [score * max(old.manifest.gpus, 1) / max(new.manifest.gpus, 1) for score in after]
    moved = change(before, after)
    reason = f"It scores {moved.ratio:.2f}x as much (95% interval {moved.low:.2f}x to {moved.high:.2f}x)."
    if old.manifest.limits != new.manifest.limits:
        reason += f" Each derived its own limits ({old.manifest.limits}, then {new.manifest.limits}); --slo fixes them."
    better = moved.low > 1 and moved.ratio >= LEAST_GAIN
    return Comparison(
        "regression" if is_regression(moved) else "better" if better else "no_clear_change", reason, moved, changed
    )
