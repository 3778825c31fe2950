"""A study that is open for writing: its records, and the Optuna study that hands out its trials."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
import optuna
import structlog
from optuna.distributions import CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.trial import TrialState, create_trial

from autotune.records import Manifest, Outcome, Trial
from autotune.search.params import RECORD, Params, distributions, params, state_of, tell
from autotune.store.database import CONFIRMATION, MANIFEST
from autotune.store.listener import Listener
from autotune.store.result import Result

Answer = TypeVar("Answer")
log = structlog.get_logger()
optuna.logging.set_verbosity(optuna.logging.ERROR)


class Journal:
    """This one lives in memory, which serves a simulation. `StoredJournal` is the one that lasts."""

    def __init__(self, manifest: Manifest, path: Path = Path()) -> None:
        self.manifest, self.path = manifest, path
        self.listener = Listener()
        self.trials: list[Trial] = []
        self.confirmations: list[Trial] = []
        # The numbers of the next trial and the next confirmation. None is ever used twice.
        self.next_trial = self.next_confirmation = 0
        self.study = optuna.create_study(direction="maximize")
        self._distributions = distributions(manifest.space)

    @property
    def baseline(self) -> Trial | None:
        return self.numbered(self.manifest.baseline)

    def numbered(self, number: int | None) -> Trial | None:
        return next((trial for trial in self.trials if trial.number == number), None)

    def consult(self, question: Callable[[optuna.Study], Answer]) -> Answer:
        """Every use of the Optuna study goes through here."""
        return question(self.study)

    def ask(self, sampler: BaseSampler) -> Params:
        """The parameters of the next trial. Its record must follow, with `add`."""

        def ask(study: optuna.Study) -> Params:
            study.sampler = sampler
            asked = study.ask()
            for name in asked.relative_params:
                distribution = self._distributions[name]
                assert isinstance(distribution, CategoricalDistribution)
                asked.suggest_categorical(name, distribution.choices)
            return asked.params

        return self.consult(ask)

    def add(self, trial: Trial) -> None:
        if trial.role == "confirmation":
            self.confirmations.append(trial)
            self.next_confirmation = trial.number + 1
        else:
            self.trials.append(trial)
            self.next_trial = trial.number + 1

    def save(self, record: Manifest | Trial) -> None:
        """A trial that has ended is told to Optuna."""
        self.consult(lambda study: self._put(study, record))

    def conclude(self, outcome: Outcome | None) -> None:
        """None takes a verdict back, for a study that goes on."""
        self.manifest.outcome = outcome
        self.save(self.manifest)

    def note(self, text: str) -> None:
        """A warning. It goes with the result, and into the head of every export."""
        if text not in self.manifest.notes:
            self.manifest.notes = [*self.manifest.notes, text]
            log.warning(text)

    def remark(self, text: str) -> None:
        """A note that casts no doubt on the result."""
        if text not in self.manifest.notes:
            self.manifest.notes, self.manifest.remarks = [*self.manifest.notes, text], [*self.manifest.remarks, text]
            log.info(text)

    def append_log(self, trial: Trial, text: str) -> None:
        """There is nowhere to keep it."""

    def result(self) -> Result:
        return Result(self.path.absolute(), self.manifest, list(self.trials), list(self.confirmations))

    def _put(self, study: optuna.Study, record: Manifest | Trial) -> None:
        """Safe to repeat."""
        plain = msgspec.to_builtins(record)
        if isinstance(record, Manifest):
            study.set_user_attr(MANIFEST, plain)
            return
        if record.role == "confirmation":
            study.set_user_attr(f"{CONFIRMATION}{record.number}", plain)
            return
        storage, trial_id = study._storage, self._trial_id(study, record.number)
        if (frozen := storage.get_trial(trial_id)).state.is_finished():
            return
        if frozen.state == TrialState.WAITING:
            storage.set_trial_state_values(trial_id, TrialState.RUNNING)
        for name, value in ({} if frozen.params else params(self.manifest.space, record.config)).items():
            distribution = self._distributions[name]
            storage.set_trial_param(trial_id, name, distribution.to_internal_repr(value), distribution)
        asked = optuna.Trial(study, trial_id)
        asked.set_user_attr(RECORD, plain)
        if (state := self._state(record)).is_finished():
            tell(asked, record.score, state)

    def _state(self, trial: Trial) -> TrialState:
        outcome = self.manifest.outcome
        return state_of(trial, outcome.winner if outcome and outcome.verdict != "unfinished" else None)

    def _trial_id(self, study: optuna.Study, number: int) -> int:
        """Of the Optuna trial with this number, which is made if it was never asked for, as the baseline is not."""
        while True:
            try:
                return study._storage.get_trial_id_from_study_id_trial_number(study._study_id, number)
            except KeyError:
                study.add_trial(create_trial(state=TrialState.RUNNING))
