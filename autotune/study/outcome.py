"""The verdict in words: what was found, how many candidates ran, and why the study stopped."""

import math

from msgspec.structs import replace

from autotune.errors import AutotuneError
from autotune.records import Blame, Outcome, Stop, Trial
from autotune.spec.limits import format_seconds
from autotune.store.folder import Folder
from autotune.store.journal import Journal
from autotune.study.budget import Budget
from autotune.study.confirm import Finish
from autotune.study.verdict import WELL_AHEAD

_DRIFT = 1.15
_STOPS: dict[Stop, str] = {
    "converged": "no other looked promising enough to be worth its time",
    "exhausted": "none was left to try",
    "trials": "--trials allowed no more",
    "budget": "its part of the budget was used up",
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


def outcome(journal: Journal, budget: Budget, stop: Stop, finish: Finish | None, has_prior: bool) -> Outcome:
    count = journal.result().candidates
    found = _of_the_race(finish, budget) if finish else _without_a_race(journal, budget, stop, count > 0 or has_prior)
    ran = f"The search tried {count} candidate{'s' * (count > 1)}, and" if count else "No candidate ran: the search"
    reason = f"{found.reason} {ran} stopped because {_STOPS[stop]}."
    if found.needed_s:
        reason += f" To go on, run the same command with --budget {_rounded_up(found.needed_s)}."
    elif found.verdict == "unfinished":
        reason += " Raise --trials to go on." if stop == "trials" and not finish else f" {_RESUME}"
    return replace(found, reason=reason, stopped=stop)


def _of_the_race(finish: Finish, budget: Budget) -> Outcome:
    rival, baseline, gain = finish.rival.trial, finish.baseline, finish.gain
    if finish.ending == "won":
        reason = f"Trial {rival.number} stayed clearly ahead when it and the baseline were relaunched to rule out luck."
        return Outcome("better", reason, rival.number, gain)
    if finish.ending == "won_alone":
        fate = "broke them at every load" if baseline and baseline.served else "does not run"
        reason = f"Trial {rival.number} met the limits again when it was relaunched, and the baseline {fate}."
        return Outcome("better", reason, rival.number)

    kept = baseline.trial.number if baseline and (baseline.best or baseline.trial.score) else None
    if finish.ending in ("lost", "broke"):
        if kept is None:
            reason = f"Trial {rival.number} met the limits in the search, but not reliably when it was relaunched."
            return Outcome("none_feasible", f"{reason} {_LOOSEN}")
        fate = "failed or broke the limits" if finish.ending == "broke" else "was not clearly ahead of the baseline"
        reason = f"Trial {rival.number} looked better in the search, but when relaunched to rule out luck it {fate}."
        return Outcome("no_clear_gain", reason, kept, gain)

    why, needed_s = _CUT_OFF[finish.ending], budget.needed_s(1) if finish.ending == "budget" else None
    to_beat = baseline and (baseline.best.score if baseline.best else baseline.trial.score)
    ratio = gain.ratio if gain else (rival.score or 0) / to_beat if to_beat else math.inf
    if ratio < WELL_AHEAD and finish.ending == "budget":
        reason = f"Trial {rival.number} measured {ratio:.2f}x the baseline, and {why} before noise could be ruled out."
        return Outcome("no_clear_gain", reason, kept, gain, needed_s=needed_s)
    measured = f"measured {ratio:.2f}x the baseline" if to_beat else "met the limits"
    reason = f"Trial {rival.number} {measured}, but {why} before relaunches could confirm that."
    return Outcome("unfinished", reason, rival.number if ratio > 1 else kept, gain, needed_s=needed_s)


def _without_a_race(journal: Journal, budget: Budget, stop: Stop, had_rivals: bool) -> Outcome:
    baseline = journal.baseline
    kept = baseline.number if baseline and baseline.score else None
    needed_s = budget.needed_s(1 if kept is not None else 2) if stop == "budget" else None
    if not any(trial.probes for trial in journal.trials):
        if stop in ("exhausted", "trials"):
            _raise_first_failure(journal)
        return Outcome("unfinished", "The baseline could not be measured.", needed_s=needed_s)
    was_broken = any(trial.blame is Blame.ENVIRONMENT for trial in journal.trials)
    if (not had_rivals and (stop != "exhausted" or was_broken)) or (baseline and baseline.blame is Blame.ENVIRONMENT):
        return Outcome("unfinished", "Nothing has been compared with the baseline yet.", kept, needed_s=needed_s)
    if kept is None:
        return Outcome("none_feasible", f"Every configuration broke the limits, at each load that it had. {_LOOSEN}")
    alone = "There is no other configuration that could run here."
    return Outcome("no_clear_gain", "No candidate beat the baseline in the search." if had_rivals else alone, kept)


def _raise_first_failure(journal: Journal) -> None:
    for trial in journal.trials:
        if failure := trial.failure:
            raise AutotuneError(
                f"No launch worked. The first failed with {failure.cause}: {failure.evidence} {failure.remedy} "
                f"Its log is {Folder(journal.path).log_path(trial)}."
            )


def _rounded_up(seconds: float) -> str:
    return format_seconds(60 * math.ceil(seconds / 60) if seconds > 60 else math.ceil(seconds))


def flag_disturbances(journal: Journal, winner: Trial | None) -> None:
    seen = [launch.best.telemetry for launch in journal.trials + journal.confirmations if launch.best]
    # A busy GPU sits at its power cap by design.
    if reasons := sorted({reason for each in seen for reason in each.throttled} - {"power cap"}):
        journal.note(f"The GPUs were throttled ({', '.join(reasons)}), so figures may be low. Check cooling and power.")
    if any(each.other_processes for each in seen):
        journal.note("Another process used the GPUs during a measurement. Rerun on idle GPUs before trusting it.")
    result = journal.result()
    if (baseline := journal.baseline) and (drift := _drift([baseline, *result.relaunches(baseline)])) > _DRIFT:
        journal.note(
            f"At one and the same load, the baseline's throughput drifted by {drift - 1:.0%} between measurements. "
            "The machine is noisy, so the figures are less certain. Rerun when nothing else uses it."
        )
    launches = [each for each in journal.trials + journal.confirmations if winner and each.config == winner.config]
    crashes = sum(
        len(each.crashed_at) if each is winner else sum(m.is_crash for m in each.mishaps) for each in launches
    )
    if crashes:
        times = "once" if crashes == 1 else f"{crashes} times"
        journal.note(f"The winner's engine died {times} under load, and may do so in production. See the study's logs.")


def _drift(launches: list[Trial]) -> float:
    """The widest ratio between two throughputs at one load."""
    rates: dict[float, list[float]] = {}
    for probe in (probe for launch in launches for probe in launch.probes):
        if probe.output_tok_per_s and not probe.overloaded:
            rates.setdefault(probe.load, []).append(probe.output_tok_per_s)
    return max((max(each) / min(each) for each in rates.values()), default=1)
