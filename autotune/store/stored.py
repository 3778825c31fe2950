"""The journal that lasts. Each record goes to the study's folder first, and then to Optuna's database."""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import optuna
import structlog
from optuna.trial import FrozenTrial, TrialState

from autotune.errors import AutotuneError, InputError
from autotune.records import Manifest, Outcome, Trial
from autotune.search.params import params, record_of
from autotune.store.changes import differences
from autotune.store.database import UNAVAILABLE, Database
from autotune.store.folder import Folder, write_atomically
from autotune.store.journal import Answer, Journal

_BALLAST_BYTES = 2**21
_RECONNECT_S, _LAST_RECONNECT_S = 15, 60
log = structlog.get_logger()


def stored_manifest(path: Path, storage: str | None, name: str) -> Manifest | None:
    """Of the study that a journal would resume. Faults of the database are left for the journal to report."""
    if (folder := Folder(path)).exists:
        return folder.manifest()
    if storage or (path / "optuna.db").is_file():
        with closing(Database(storage or path / "optuna.db", name)) as database, suppress(*UNAVAILABLE):
            return stored[0] if (stored := database.stored()) else None
    return None


class StoredJournal(Journal):
    """Hold the folder's lock while it is open. While the database is down, the Optuna study goes on in memory."""

    def __init__(self, fresh: Manifest, path: Path, storage: str | None, name: str) -> None:
        """Resumes the stored study if it is the same as `fresh`, or starts `fresh`."""
        self.folder, self._ballast, self._shared = Folder(path), path / ".ballast", storage is not None
        self._database = Database(storage or path / "optuna.db", name)
        self._down_since: float | None = None
        try:
            with self._writing():
                # Room that is given up when the disk fills, so that the results in hand can still be written.
                write_atomically(self._ballast, bytes(_BALLAST_BYTES))
                self._restore(fresh)
            super().__init__(self.folder.manifest(), path)
            self.trials, self.confirmations = self.folder.trials(), self.folder.confirmations()
            self.next_trial, self.next_confirmation = self.folder.next_numbers()
        except BaseException:
            self.close(patient=False)
            raise
        manifest = self.manifest
        # The settings as the last run had them.
        self.earlier_spec = manifest.spec
        manifest.spec, manifest.engines, manifest.nodes = fresh.spec, fresh.engines, fresh.nodes
        manifest.gpu_names = fresh.gpu_names
        if manifest.outcome and manifest.outcome.winner is not None and not self.numbered(manifest.outcome.winner):
            manifest.outcome = None
        self.align()
        self.save(manifest)

    def consult(self, question: Callable[[optuna.Study], Answer]) -> Answer:
        if self._down_since is not None and time.monotonic() - self._down_since > _RECONNECT_S:
            self.align()
        try:
            if self._down_since is None:
                self._database.hold_lock()
            return question(self.study)
        except UNAVAILABLE as error:
            self._go_offline(error)
            return question(self.study)

    def save(self, record: Manifest | Trial) -> None:
        try:
            with self._writing():
                self.folder.save(record)
        except AutotuneError:
            with suppress(OSError):
                self.folder.save(record)
            raise
        super().save(record)

    def conclude(self, outcome: Outcome | None) -> None:
        super().conclude(outcome)
        self.align()

    def append_log(self, trial: Trial, text: str) -> None:
        path = self.folder.log_path(trial)
        with suppress(OSError):  # A full disk is reported when the trial itself is saved.
            path.parent.mkdir(exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(text)

    def align(self) -> None:
        """Brings the database in line with the records: after a crash, an outage or a verdict."""
        try:
            records = {trial.number: trial for trial in self.trials}
            frozen = self._database.open().get_trials(deepcopy=False)
            stale = [each for each in frozen if not self._agrees(each, records.get(each.number))]
            self._database.reopen([each._trial_id for each in stale])
            self._fill(self._database.open(), agreeing={each.number for each in frozen} - {e.number for e in stale})
            self._down_since = None
        except UNAVAILABLE as error:
            self._go_offline(error)

    def close(self, patient: bool) -> None:
        until = time.monotonic() + (_LAST_RECONNECT_S if patient and self._shared else 0)
        try:
            while self._down_since is not None and time.monotonic() < until:
                time.sleep(1)
                self.align()
        finally:
            self._database.close()
            self._ballast.unlink(missing_ok=True)

    def _restore(self, fresh: Manifest) -> None:
        """Whatever the folder lacks is taken from the database."""
        manifest, launches = self._read_database() or (None, [])
        in_folder = self.folder.manifest() if self.folder.exists else None
        if changed := differences(in_folder or manifest or fresh, fresh):
            raise InputError(
                f"The study in {self.folder.path} was run with other settings or hardware ({'; '.join(changed)}). "
                "Put them back to resume it, or give this one another --name."
            )
        is_ahead = self._shared and in_folder and manifest and manifest.spent_s > in_folder.spent_s
        if is_ahead or (in_folder and manifest and manifest.created != in_folder.created):
            raise InputError(
                f"The database holds another study of this name, or more of it than {self.folder.path} does. "
                "Give another --name, or move the folder away to resume from the database."
            )
        for launch in launches:
            if not self.folder.holds(launch):
                self.folder.save(launch)
        if not in_folder:
            self.folder.save(manifest or fresh)

    def _read_database(self) -> tuple[Manifest, list[Trial]] | None:
        try:
            return self._database.stored()
        except UNAVAILABLE as error:
            file, reason = self.folder.path / "optuna.db", self._database.explain(error)
            if self._shared or not file.is_file():
                raise AutotuneError(f"Cannot open the study's database: {reason}. Check it and its disk.") from None
        self._database.close()
        file.replace(file.with_suffix(".db.damaged"))
        log.warning(f"{file} cannot be read ({reason}). It is set aside, and rebuilt from the study's records.")
        return self._read_database()

    def _agrees(self, frozen: FrozenTrial, record: Trial | None) -> bool:
        if record is None:
            return frozen.state == TrialState.FAIL and frozen.number < self.next_trial
        same_params = frozen.params == params(self.manifest.space, record.config)
        return same_params and frozen.state == self._state(record) and record_of(frozen) == record

    def _fill(self, study: optuna.Study, agreeing: set[int]) -> None:
        study.get_trials(deepcopy=False)  # Optuna's cache must have seen a trial before it can be written to.
        self._put(study, self.manifest)
        for record in [*self.confirmations, *(trial for trial in self.trials if trial.number not in agreeing)]:
            self._put(study, record)
        if self.next_trial:
            self._trial_id(study, self.next_trial - 1)
        # A trial without a record was lost, or else a crash came just after it was asked for, and it is next.
        for frozen in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if not self.numbered(frozen.number):
                state = TrialState.FAIL if frozen.number < self.next_trial else TrialState.WAITING
                study._storage.set_trial_state_values(frozen._trial_id, state)
        self.study = study

    def _go_offline(self, error: Exception) -> None:
        if self._down_since is None:
            log.warning(f"database unavailable ({self._database.explain(error)}). Results are safe in the folder.")
            self._fill(optuna.create_study(direction="maximize"), agreeing=set())
        self._down_since = time.monotonic()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._ballast.unlink(missing_ok=True)
            raise AutotuneError(
                f"Cannot write to {self.folder.path}: {error.strerror}. Finished trials are kept. "
                "Mend that, then run the same command to resume."
            ) from None
