"""A study that is open for writing. Each way in which a study can change is one method here."""

from pathlib import Path
from typing import Any

import optuna
import structlog
from msgspec.structs import replace
from optuna.distributions import CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.storages import InMemoryStorage

from autotune.records import Outcome, Reference, Stop, Trial
from autotune.search.params import Params
from autotune.store.listener import Listener
from autotune.store.manifest import Manifest, Note
from autotune.store.optuna_study import OptunaStudy
from autotune.store.result import Result

log = structlog.get_logger()


class Journal:
    """This one lives in memory, which serves a simulation. `StoredJournal` is the one that lasts."""

    def __init__(self, manifest: Manifest, path: Path = Path()) -> None:
        self._manifest, self.path = manifest, path
        self.listener = Listener()
        self.trials: list[Trial] = []
        self.confirmations: list[Trial] = []
        # The numbers of the next trial and the next confirmation. None is ever used twice.
        self.next_trial = self.next_confirmation = 0
        self._sampled = OptunaStudy(InMemoryStorage(), "study", manifest.space)

    @property
    def manifest(self) -> Manifest:
        return self._manifest

    @property
    def study(self) -> optuna.Study:
        """The trials as a sampler reads them. It is in memory, so no fault of a database reaches the search."""
        return self._sampled.study

    @property
    def baseline(self) -> Trial | None:
        return self.numbered(self.manifest.baseline)

    def numbered(self, number: int | None) -> Trial | None:
        return next((trial for trial in self.trials if trial.number == number), None)

    def result(self) -> Result:
        return Result(self.path.absolute(), self.manifest, list(self.trials), list(self.confirmations))

    def ask(self, sampler: BaseSampler) -> Params:
        """The parameters of the next trial. Its record must follow, with `add`."""
        self.study.sampler = sampler
        asked = self.study.ask()
        for name in asked.relative_params:
            distribution = self._sampled.distributions[name]
            assert isinstance(distribution, CategoricalDistribution)
            asked.suggest_categorical(name, distribution.choices)
        return asked.params

    def add(self, trial: Trial) -> None:
        if trial.role == "confirmation":
            self.confirmations.append(trial)
            self.next_confirmation = trial.number + 1
        else:
            self.trials.append(trial)
            self.next_trial = trial.number + 1

    def save(self, trial: Trial) -> None:
        self._write(trial)
        if trial.role != "confirmation":
            self._sampled.put(trial)

    def append_log(self, trial: Trial, text: str) -> None:
        """There is nowhere to keep it."""

    def spend(self, spent_s: float) -> None:
        """Sets the budget's clock, from which a resumed study goes on."""
        self._change(spent_s=spent_s)

    def choose_baseline(self, trial: Trial) -> None:
        self._change(baseline=trial.number)

    def fix_standard(self, trial: Trial, limits: str | None, reference: Reference | None) -> None:
        """The limits and the answers that every launch is held against, and the trial that gave them."""
        are_derived = limits != self.manifest.limits
        self._change(standard=trial.number, limits=limits, reference=reference)
        if are_derived:
            self.listener.limits_derived()

    def drop_engine(self, engine: str, reason: str) -> None:
        self._change(dropped_engines=self.manifest.dropped_engines | {engine: reason})

    def end_search(self, stop: Stop | None) -> None:
        """None opens the search again."""
        self._change(searched=stop)

    def conclude(self, outcome: Outcome | None) -> None:
        """None takes a verdict back, for a study that goes on."""
        self._change(outcome=outcome)

    def note(self, text: str, key: str | None = None) -> None:
        """A warning. It goes with the result, and into the head of every export."""
        self._add_note(Note(text, is_warning=True, key=key))

    def remark(self, text: str, key: str | None = None) -> None:
        """A note that casts no doubt on the result."""
        self._add_note(Note(text, is_warning=False, key=key))

    def retract(self, key: str) -> None:
        self._change(notes=[note for note in self.manifest.notes if note.key != key])

    def _add_note(self, note: Note) -> None:
        if note not in self.manifest.notes:
            others = [each for each in self.manifest.notes if note.key is None or each.key != note.key]
            self._change(notes=[*others, note])
            (log.warning if note.is_warning else log.info)(note.text)

    def _change(self, **fields: Any) -> None:
        self._manifest = replace(self.manifest, **fields)
        self._write(self.manifest)

    def _write(self, record: Manifest | Trial) -> None:
        """There is nowhere to keep it."""
