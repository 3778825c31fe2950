"""Configurations and trials in Optuna's terms."""

from collections.abc import Mapping

import msgspec
from optuna.distributions import BaseDistribution, CategoricalChoiceType, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from autotune.records import Blame, Config, Trial, Value
from autotune.search.domain import Domain
from autotune.spec.space import bundle_choice, members

# Each knob's values, as `engine/knob`.
Axes = dict[str, list[Value]]
Params = dict[str, CategoricalChoiceType]
# The user attribute that holds all that is known of a trial.
RECORD = "record"


def axes_of(domain: Domain) -> Axes:
    return {f"{each.engine}/{each.knob}".lstrip("/"): each.values for each in domain.dimensions}


def choice(value: Value) -> CategoricalChoiceType:
    return " ".join(value) if isinstance(value, list) else value


def distributions(axes: Axes) -> dict[str, BaseDistribution]:
    return {name: CategoricalDistribution(list(map(choice, values))) for name, values in axes.items()}


def params(axes: Axes, config: Config) -> Params:
    """The user's own command may hold values that are not in the space, and those are left out."""
    values = {f"{config.engine}/{name}": value for name, value in config.knobs.items()} | {"engine": config.engine}
    for name, offered in axes.items():  # A bundle is not among a configuration's knobs, and its values are mappings.
        if name.startswith(f"{config.engine}/") and name not in values and all(map(_is_mapping, offered)):
            values[name] = bundle_choice({value: members(value) for value in offered}, config.knobs)
    return {name: choice(value) for name, value in values.items() if value in axes.get(name, [])}


def _is_mapping(value: Value) -> bool:
    return value is None or str(value).startswith('{"')


def config_of(domain: Domain, chosen: Mapping[str, CategoricalChoiceType]) -> Config:
    """A knob that has no parameter stays where the user has it."""
    space = domain.spaces[str(chosen["engine"])]
    knobs = {}
    for name, knob in space.knobs.items():
        if (param := f"{space.engine.name}/{name}") in chosen:
            knobs[name] = knob.values[list(map(choice, knob.values)).index(chosen[param])]
    return space.config(knobs)


def record_of(frozen: FrozenTrial) -> Trial | None:
    return msgspec.convert(frozen.user_attrs[RECORD], Trial) if RECORD in frozen.user_attrs else None


def state_of(trial: Trial, winner: int | None) -> TrialState:
    """Losers are pruned: those that the search dropped, and once there is a verdict all but its winner.

    TPE ignores FAIL, so a fault of the configuration is COMPLETE, with a broken constraint.
    """
    if trial.state == "running":
        return TrialState.RUNNING
    if trial.blame is Blame.ENVIRONMENT:
        return TrialState.FAIL
    lost = trial.state == "dropped" if winner is None else trial.number != winner
    return TrialState.PRUNED if lost and trial.score else TrialState.COMPLETE
