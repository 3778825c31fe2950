"""Which trial each relaunch repeats."""

from autotune.records import Trial
from autotune.store.result import Result


def repeated(result: Result, launch: Trial) -> Trial | None:
    """The trial that a relaunch is of. None if its record is lost."""
    same = [trial for trial in result.trials if trial.config == launch.config]
    return max(same, key=lambda trial: (trial.number == result.manifest.baseline, trial.score or 0), default=None)


def repeated_name(result: Result, launch: Trial) -> str:
    if (trial := repeated(result, launch)) is None:
        return "a lost trial"
    return "the baseline" if trial.number == result.manifest.baseline else f"trial {trial.number}"


def challenger(result: Result) -> Trial | None:
    """The candidate that was last relaunched against the baseline, since the search ended."""
    searched = max((trial.number + 1 for trial in result.trials), default=0)
    since = (repeated(result, each) for each in reversed(result.confirmations) if (each.after_trials or 0) >= searched)
    return next((trial for trial in since if trial and trial.number != result.manifest.baseline), None)
