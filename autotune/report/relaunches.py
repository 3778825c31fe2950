"""Which trial each relaunch repeats, and what it measured at the load that counts."""

import statistics

from autotune.records import Probe, Trial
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


def probes_at(launch: Trial, load: float | None) -> list[Probe]:
    return [probe for probe in launch.probes if probe.load == load and not probe.overloaded]


def throughput(launch: Trial, probes: list[Probe]) -> float | None:
    """Of all its replicas, averaged as a deployment's is."""
    rates = [max(probe.output_tok_per_s, 1e-9) for probe in probes]
    return launch.replicas * statistics.geometric_mean(rates) if rates else None
