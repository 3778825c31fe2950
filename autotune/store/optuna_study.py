"""A study's trials as Optuna shows them, to a sampler or in its dashboard. They are made from the records."""

import optuna
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from autotune.records import Trial
from autotune.search.frozen import RECORD, distributions, state_of
from autotune.search.params import Axes, params
from autotune.store.manifest import plain

optuna.logging.set_verbosity(optuna.logging.ERROR)


class OptunaStudy:
    """Optuna's trial of a number mirrors the record of that number."""

    def __init__(self, storage: BaseStorage, name: str, space: Axes) -> None:
        self.study = optuna.create_study(storage=storage, study_name=name, direction="maximize", load_if_exists=True)
        self._storage, self._id = storage, storage.get_study_id_from_name(name)
        self._space, self.distributions = space, distributions(space)

    def put(self, trial: Trial, winner: int | None = None) -> None:
        """Safe to repeat. Optuna cannot correct a trial that has finished, so that stays as it is."""
        self._set(trial.number, self._frozen(trial, winner))

    def fill(self, trials: list[Trial], count: int, winner: int | None = None) -> None:
        """Of `count` numbers, those whose record is lost become failed trials."""
        for number, frozen in enumerate(self._all(trials, count, winner)):
            self._set(number, frozen)

    def contradicts(self, trials: list[Trial], count: int, winner: int | None) -> bool:
        """Whether it holds something that `fill` cannot put right."""
        held, wanted = self.study.get_trials(deepcopy=False), self._all(trials, count, winner)
        return len(held) > count or any(map(_contradicts, held, wanted))

    def _all(self, trials: list[Trial], count: int, winner: int | None) -> list[FrozenTrial]:
        known = {trial.number: self._frozen(trial, winner) for trial in trials}
        return [known.get(number) or create_trial(state=TrialState.FAIL) for number in range(count)]

    def _frozen(self, trial: Trial, winner: int | None) -> FrozenTrial:
        state, chosen = state_of(trial, winner), params(self._space, trial.config)
        is_judged = state in (TrialState.COMPLETE, TrialState.PRUNED)
        return create_trial(
            state=state,
            value=(trial.score or 0.0) if is_judged else None,
            params=chosen,
            distributions={name: self.distributions[name] for name in chosen},
            user_attrs={RECORD: plain(trial)},
            constraints={"works_within_limits": 0 if trial.score else 1} if is_judged else None,
        )

    def _set(self, number: int, wanted: FrozenTrial) -> None:
        storage, trial_id = self._storage, self._trial_id(number)
        if (held := storage.get_trial(trial_id)).state.is_finished():
            return
        for name in wanted.params.keys() - held.params.keys():
            distribution = wanted.distributions[name]
            storage.set_trial_param(trial_id, name, distribution.to_internal_repr(wanted.params[name]), distribution)
        for name, value in wanted.user_attrs.items():
            storage.set_trial_user_attr(trial_id, name, value)
        for name, value in wanted.system_attrs.items():
            storage.set_trial_system_attr(trial_id, name, value)
        if wanted.state.is_finished():
            storage.set_trial_state_values(trial_id, wanted.state, wanted.values)

    def _trial_id(self, number: int) -> int:
        """The trial is made if it was never asked for, as the baseline is not."""
        while True:
            try:
                return self._storage.get_trial_id_from_study_id_trial_number(self._id, number)
            except KeyError:
                self._storage.create_new_trial(self._id)


def _contradicts(held: FrozenTrial, wanted: FrozenTrial) -> bool:
    if not held.state.is_finished():
        return not (held.params.items() <= wanted.params.items() and _shares_distributions(held, wanted))
    is_same = (held.state, held.params, held.user_attrs) == (wanted.state, wanted.params, wanted.user_attrs)
    return not (is_same and _shares_distributions(held, wanted))


def _shares_distributions(held: FrozenTrial, wanted: FrozenTrial) -> bool:
    return all(wanted.distributions[name] == each for name, each in held.distributions.items())
