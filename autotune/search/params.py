"""A configuration as Optuna's parameters, and back."""

from collections.abc import Mapping

from autotune.records import Config, Value
from autotune.search.domain import Domain
from autotune.spec.space import bundle_choice, members

# Each knob's values, as `engine/knob`.
Axes = dict[str, list[Value]]
Choice = bool | int | float | str | None
Params = dict[str, Choice]


def axes_of(domain: Domain) -> Axes:
    return {f"{each.engine}/{each.knob}".lstrip("/"): each.values for each in domain.dimensions}


def choice(value: Value) -> Choice:
    return " ".join(value) if isinstance(value, list) else value


def params(axes: Axes, config: Config) -> Params:
    """The user's own command may hold values that are not in the space, and those are left out."""
    values = {f"{config.engine}/{name}": value for name, value in config.knobs.items()} | {"engine": config.engine}
    for name, offered in axes.items():  # A bundle is not among a configuration's knobs, and its values are mappings.
        if name.startswith(f"{config.engine}/") and name not in values and all(map(_is_mapping, offered)):
            values[name] = bundle_choice({value: members(value) for value in offered}, config.knobs)
    return {name: choice(value) for name, value in values.items() if value in axes.get(name, [])}


def _is_mapping(value: Value) -> bool:
    return value is None or str(value).startswith('{"')


def config_of(domain: Domain, chosen: Mapping[str, Choice]) -> Config:
    """A knob that has no parameter stays where the user has it."""
    space = domain.spaces[str(chosen["engine"])]
    knobs = {}
    for name, knob in space.knobs.items():
        if (param := f"{space.engine.name}/{name}") in chosen:
            knobs[name] = knob.values[list(map(choice, knob.values)).index(chosen[param])]
    return space.config(knobs)
