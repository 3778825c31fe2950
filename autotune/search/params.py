"""Configurations and trials in Optuna's terms."""

from optuna.distributions import BaseDistribution, CategoricalChoiceType, CategoricalDistribution
from optuna.trial import Trial as OptunaTrial
from optuna.trial import TrialState

from autotune.records import ENVIRONMENT_CAUSES, Config, Trial, Value

# Each knob's values, as `engine/knob`.
Axes = dict[str, list[Value]]


def choice(value: Value) -> CategoricalChoiceType:
    return " ".join(value) if isinstance(value, list) else value


def distributions(axes: Axes, engine: str) -> dict[str, BaseDistribution]:
    own = {name: values for name, values in axes.items() if name == "engine" or name.startswith(f"{engine}/")}
    return {name: CategoricalDistribution(list(map(choice, values))) for name, values in own.items()}


def params(axes: Axes, config: Config) -> dict[str, CategoricalChoiceType]:
    """The user's own command may hold values that are not in the space, and those are left out."""
    values = {f"{config.engine}/{name}": value for name, value in config.knobs.items()} | {"engine": config.engine}
    return {name: choice(value) for name, value in values.items() if value in axes.get(name, [])}


def conclude(asked: OptunaTrial, trial: Trial | None) -> None:
    """Tell Optuna how a trial ended; None for one that was ruled out unlaunched.

    TPE ignores FAIL, so a fault of the configuration is told as a broken constraint.
    """
    if trial and trial.failure and trial.failure.cause in ENVIRONMENT_CAUSES:
        asked.study.tell(asked, state=TrialState.FAIL)
        return
    score = trial.score if trial else None
    if not asked.constraints:
        asked.set_constraint("works_within_limits", 0 if score else 1)
    asked.study.tell(asked, score or 0.0)
