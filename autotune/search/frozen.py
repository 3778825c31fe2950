"""Our records as Optuna's own objects."""

import msgspec
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from autotune.records import Blame, Trial
from autotune.search.params import Axes, choice

# The user attribute that holds all that is known of a trial.
RECORD = "record"


def distributions(axes: Axes) -> dict[str, BaseDistribution]:
    return {name: CategoricalDistribution(list(map(choice, values))) for name, values in axes.items()}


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
