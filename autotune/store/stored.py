"""The journal that lasts. Each record goes to the study's folder first, and then to Optuna's database."""

import errno
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import structlog
from msgspec.structs import replace

from autotune.errors import AutotuneError, InputError
from autotune.records import Outcome, Trial
from autotune.store.changes import differences
from autotune.store.database import UNAVAILABLE, Database
from autotune.store.folder import Folder, write_atomically
from autotune.store.journal import Journal
from autotune.store.manifest import Manifest, Records

_BALLAST_BYTES = 2**21
_RECONNECT_S, _LAST_RECONNECT_S = 15, 60
log = structlog.get_logger()


def stored_manifest(path: Path, storage: str | None, name: str) -> Manifest | None:
    """The manifest of the study that a journal would resume. The journal reports any fault of the database."""
    if (folder := Folder(path)).exists:
        return folder.read().manifest
    if storage or (path / "optuna.db").is_file():
        with closing(Database(storage or path / "optuna.db", name)) as database, suppress(*UNAVAILABLE):
            return stored.manifest if (stored := database.read()) else None
    return None


class StoredJournal(Journal):
    """Hold the folder's lock while it is open. While the database is down, the study goes on without it."""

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
            stored = self.folder.read()
        except BaseException:
            self.close(patient=False)
            raise
        now = {name: getattr(fresh, name) for name in ("spec", "engines", "nodes", "gpu_names", "space")}
        super().__init__(replace(stored.manifest, **now), path)
        self.trials, self.confirmations = stored.trials, stored.confirmations
        self.next_trial, self.next_confirmation = self.folder.next_numbers()
        self._sampled.fill(self.trials, self.next_trial)
        self._align()
        outcome = self.manifest.outcome
        has_lost_its_winner = outcome and outcome.winner is not None and not self.numbered(outcome.winner)
        self._change(outcome=None if has_lost_its_winner else outcome)

    def conclude(self, outcome: Outcome | None) -> None:
        super().conclude(outcome)
        self._align()

    def append_log(self, trial: Trial, text: str) -> None:
        path = self.folder.log_path(trial)
        with suppress(OSError):  # A full disk is reported when the trial itself is saved.
            path.parent.mkdir(exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(text)

    def close(self, patient: bool) -> None:
        until = time.monotonic() + (_LAST_RECONNECT_S if patient and self._shared else 0)
        try:
            while self._down_since is not None and time.monotonic() < until:
                time.sleep(1)
                self._align()
        finally:
            self._database.close()
            self._ballast.unlink(missing_ok=True)

    def _write(self, record: Manifest | Trial) -> None:
        try:
            with self._writing():
                self.folder.save(record)
        except AutotuneError:
            with suppress(OSError):  # The reserve may have made room.
                self.folder.save(record)
            raise
        if self._down_since is None:
            with self._copying():
                self._database.write(record)
        elif time.monotonic() - self._down_since > _RECONNECT_S:
            self._align()

    def _align(self) -> None:
        with self._copying():
            self._database.align(Records(self.manifest, self.trials + self.confirmations), self.next_trial)
            self._down_since = None

    def _restore(self, fresh: Manifest) -> None:
        """Whatever the folder lacks is taken from the database."""
        manifest, launches = self._read_database() or (None, [])
        in_folder = self.folder.read().manifest if self.folder.exists else None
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

    def _read_database(self) -> Records | None:
        try:
            return self._database.read()
        except UNAVAILABLE as error:
            file, reason = self.folder.path / "optuna.db", self._database.explain(error)
            if self._shared or not file.is_file():
                raise AutotuneError(f"Cannot open the study's database: {reason}. Check it and its disk.") from None
        self._database.close()
        file.replace(file.with_suffix(".db.damaged"))
        log.warning(f"{file} cannot be read ({reason}). It is set aside, and rebuilt from the study's records.")
        return self._read_database()

    @contextmanager
    def _copying(self) -> Iterator[None]:
        try:
            yield
        except UNAVAILABLE as error:
            if self._down_since is None:
                log.warning(f"database unavailable ({self._database.explain(error)}). Results are safe in the folder.")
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
