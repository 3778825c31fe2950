"""What speculation gains depends on the text, and a preset's is not the user's."""

from autotune.measure.client.prober import LaunchError
from autotune.records import Cause, Config, Finding, Probe, Trial
from autotune.spec.presets import PRESETS
from autotune.store.journal import Journal
from autotune.study.setup import Setup

# With this share of its tokens foreseeable, an answer alone would let a step give half as many tokens again.
_MOST_REPEATED = 1 / 3
_REAL_TEST = "Your own traffic is the real test: give --workload a file of real prompts."


def refuse_if_flattered(setup: Setup, trial: Trial, probe: Probe) -> None:
    """Speculation that the user runs today, or pinned, is not on trial."""
    space = setup.domain.spaces[trial.config.engine]
    is_added = _speculates(setup, trial.config) and not _speculates(setup, next(space.first_configs()))
    if is_added and setup.spec.workload in PRESETS and _loops(probe):
        evidence = f"{probe.repeated:.0%} of its answers' text repeats itself, which makes speculation look too good."
        raise LaunchError(Finding(Cause.REPETITION, evidence, _REAL_TEST))


def flag_speculation(setup: Setup, journal: Journal, winner: Trial | None) -> None:
    if any(trial.failure and trial.failure.cause == Cause.REPETITION for trial in journal.trials):
        journal.remark(
            "The model's answers to the built-in prompts repeat themselves, "
            f"so speculative decoding could not be judged. {_REAL_TEST}"
        )
    if winner is None or not _speculates(setup, winner.config):
        return
    if setup.spec.workload in PRESETS:
        journal.note(
            "The winner uses speculative decoding, whose gain depends on the text, "
            f"and was measured on built-in prompts. {_REAL_TEST}"
        )
    elif winner.best and _loops(winner.best):
        journal.note(
            f"The winner uses speculative decoding, and {winner.best.repeated:.0%} of its output repeats itself. "
            "If your real answers do not, its gain is too high: give each request its real output_tokens."
        )


def _speculates(setup: Setup, config: Config) -> bool:
    return setup.domain.candidate(config).fit.shape.speculative


def _loops(probe: Probe) -> bool:
    return (probe.repeated or 0) > _MOST_REPEATED
