"""The verdict in words: what was found, how many candidates ran, and why the study stopped."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from autotune.errors import AutotuneError
from autotune.records import Blame, Outcome, Stop
from autotune.store.folder import Folder
from autotune.store.journal import Journal
from autotune.study.budget import Budget, rounded_up
from autotune.study.confirm.race import Confirmation, Finish
from autotune.study.confirm.relaunch import Arm
from autotune.study.confirm.verdict import WELL_AHEAD

_UNTRIED_SHOWN = 4
_STOPS: dict[Stop, str] = {
    "converged": "no other looked promising enough to be worth its time",
    "exhausted": "none was left to try",
    "trials": "--trials allowed no more",
    "budget": "it ran out of time",
    "no_gpu": "the GPUs that it needed were lost or taken by someone else",
    "environment": "launches kept failing for reasons outside the engine",
}
_CUT_OFF = {
    "budget": "the budget ran out",
    "no_gpu": _STOPS["no_gpu"],
    "environment": _STOPS["environment"],
    "baseline_broke": "the baseline kept failing",
}
_RESUME = "Fix that, and run the same command to go on."
_LOOSEN = "Loosen them with --slo, or use more or faster GPUs."


@dataclass(frozen=True)
class Searched:
    """How the search ended."""

    stop: Stop
    # The settings that still promised much when its time ran out.
    untried: list[str]
    had_rivals: bool


def outcome(journal: Journal, budget: Budget, searched: Searched, confirmation: Confirmation) -> Outcome:
    count, finish, stop = journal.result().candidates, confirmation.finish, searched.stop
    baseline = confirmation.baseline
    kept = baseline.trial.number if baseline and (baseline.score if baseline.served else baseline.trial.score) else None
    found = _of_the_race(finish, baseline, kept, budget) if finish else _without_a_race(journal, budget, searched, kept)
    ran = f"The search tried {count} candidate{'s' * (count > 1)}, and" if count else "No candidate ran: the search"
    reason = f"{found.reason} {ran} stopped because {_STOPS[stop]}."
    if searched.untried:
        reason += f" It had yet to try {', '.join(searched.untried[:_UNTRIED_SHOWN])}."
        # That nothing beat the baseline means little while the likeliest settings are untried.
        found = found if found.verdict == "better" else replace(found, verdict="unfinished")
        found = replace(found, needed_s=budget.needed_s(min(len(searched.untried), _UNTRIED_SHOWN)))
    if found.needed_s:
        reason += f" To go on, run the same command with --budget {rounded_up(found.needed_s)}."
    elif found.verdict == "unfinished":
        reason += " Raise --trials to go on." if stop == "trials" and not finish else f" {_RESUME}"
    return replace(found, reason=reason, stopped=stop)


def _of_the_race(finish: Finish, baseline: Arm | None, kept: int | None, budget: Budget) -> Outcome:
    rival, gain = finish.rival.trial, finish.gain
    if finish.ending == "won":
        reason = f"Trial {rival.number} stayed clearly ahead when it and the baseline were relaunched to rule out luck."
        return Outcome("better", reason, rival.number, gain)
    if finish.ending == "won_alone":
        fate = "broke them at every load" if baseline and baseline.served else "does not run"
        reason = f"Trial {rival.number} met the limits again when it was relaunched, and the baseline {fate}."
        return Outcome("better", reason, rival.number)
    if finish.ending in ("lost", "broke"):
        if kept is None:
            reason = f"Trial {rival.number} met the limits in the search, but not reliably when it was relaunched."
            return Outcome("none_feasible", f"{reason} {_LOOSEN}")
        fate = "failed or broke the limits" if finish.ending == "broke" else "was not clearly ahead of the baseline"
        reason = f"Trial {rival.number} looked better in the search, but when relaunched to rule out luck it {fate}."
        return Outcome("no_clear_gain", reason, kept, gain)

    why, needed_s = _CUT_OFF[finish.ending], budget.needed_s(1) if finish.ending == "budget" else None
    to_beat = baseline.to_beat if baseline else 0
    ratio = gain.ratio if gain else (rival.score or 0) / to_beat if to_beat else math.inf
    if ratio < WELL_AHEAD and finish.ending == "budget":
        reason = f"Trial {rival.number} measured {ratio:.2f}x the baseline, and {why} before noise could be ruled out."
        return Outcome("no_clear_gain", reason, kept, gain, needed_s=needed_s)
    measured = f"measured {ratio:.2f}x the baseline" if to_beat else "met the limits"
    reason = f"Trial {rival.number} {measured}, but {why} before relaunches could confirm that."
    return Outcome("unfinished", reason, rival.number if ratio > 1 else kept, gain, needed_s=needed_s)


def _without_a_race(journal: Journal, budget: Budget, searched: Searched, kept: int | None) -> Outcome:
    baseline, stop = journal.baseline, searched.stop
    needed_s = budget.needed_s(1 if kept is not None else 2) if stop == "budget" else None
    if not any(trial.capacity for trial in journal.trials):
        if stop in ("exhausted", "trials"):
            _raise_first_failure(journal)
        return Outcome("unfinished", "The baseline could not be measured.", needed_s=needed_s)
    if not searched.had_rivals or (baseline and baseline.blame is Blame.ENVIRONMENT):
        return Outcome("unfinished", "Nothing has been compared with the baseline yet.", kept, needed_s=needed_s)
    if kept is None:
        return Outcome("none_feasible", f"Every configuration broke the limits, even at a low load. {_LOOSEN}")
    is_alone = stop == "exhausted" and not journal.result().candidates
    alone = "There is no other configuration that could run here."
    return Outcome("no_clear_gain", alone if is_alone else "No candidate beat the baseline in the search.", kept)


def _raise_first_failure(journal: Journal) -> None:
    for trial in journal.trials:
        if failure := trial.failure:
            raise AutotuneError(
                f"No launch worked. The first failed with {failure.cause}: {failure.evidence} {failure.remedy} "
                f"Its log is {Folder(journal.path).log_path(trial)}."
            )
