"""`autotune export`: which of a study's deployments is meant."""

from autotune.errors import NONE_FEASIBLE, AutotuneError, InputError
from autotune.export.overload import shedding
from autotune.export.recipe import Recipe
from autotune.report.front import load_curve
from autotune.store.result import Deployment, Result


class NothingToExport(AutotuneError):
    exit_code = NONE_FEASIBLE


def chosen(result: Result, number: int | None, load: float | None, shed_load: bool = False) -> Deployment:
    deployment = _measured(result, number, load)
    return shedding(Recipe(result, deployment)) if shed_load else deployment


def _measured(result: Result, number: int | None, load: float | None) -> Deployment:
    """The winner, or any trial at its best load or at one that was probed."""
    if number is None:
        if result.winner is None:
            raise NothingToExport("No trial of this study has met the limits. Choose one all the same with --trial N.")
        number = result.winner.trial
    trial = result.trial(number)
    if trial.failure:
        raise InputError(f"Trial {number} failed ({trial.failure.cause}), so it cannot be deployed. Choose another.")
    if load is None:
        return result.deployment(trial)
    curve = {f"{probe.load:.12g}": probe for probe in load_curve(trial)}
    if f"{load:.12g}" not in curve:
        raise InputError(f"Trial {number} was not measured at a load of {load:g}. Choose from: {', '.join(curve)}.")
    return result.deployment(trial, curve[f"{load:.12g}"])
