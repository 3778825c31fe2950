"""A copy of a study's records in Optuna's storage: SQLite in its folder, or the user's PostgreSQL.

Optuna's dashboard shows it, and a folder that has lost records gets them back from it.
"""

import re
from contextlib import suppress
from pathlib import Path

import msgspec
import optuna
import sqlalchemy
from optuna.exceptions import StorageInternalError
from sqlalchemy.exc import SQLAlchemyError

from autotune.errors import AutotuneError, InputError
from autotune.records import Trial
from autotune.search.frozen import record_of
from autotune.secrets import redact
from autotune.store.manifest import Manifest, Records, plain, read_manifest, refuse_later_format
from autotune.store.optuna_study import OptunaStudy

UNAVAILABLE = (SQLAlchemyError, StorageInternalError)
_MANIFEST, _CONFIRMATION = "manifest", "confirmation/"


class Database:
    """Raises one of UNAVAILABLE when the database is down or damaged."""

    def __init__(self, url: str | Path, name: str) -> None:
        """A path is a SQLite file."""
        self._name, self._spare_name, self._is_shared = name, f"{name} (spare copy)", isinstance(url, str)
        self._copy: OptunaStudy | None = None
        self._lock: sqlalchemy.Connection | None = None
        self._storage: optuna.storages.RDBStorage | None = None
        try:
            if isinstance(url, Path):
                self._url = sqlalchemy.URL.create("sqlite", database=str(url.absolute()))
            else:
                self._url = sqlalchemy.make_url(re.sub(r"^postgres(ql)?:", "postgresql+psycopg:", url))
        except (SQLAlchemyError, ValueError):
            raise InputError(
                "storage: cannot read the URL. Write postgresql://user:password@host:port/database."
            ) from None
        self._is_postgres = self._url.get_backend_name() == "postgresql"

    def read(self) -> Records | None:
        storage, manifest, launches = self._open(), None, dict[tuple[bool, int], Trial]()
        names = optuna.get_all_study_names(storage)
        for name in (name for name in (self._spare_name, self._name) if name in names):
            study = optuna.load_study(study_name=name, storage=storage)
            manifest = study.user_attrs.get(_MANIFEST, manifest)
            refuse_later_format(manifest or {}, name)
            confirmations = [record for key, record in study.user_attrs.items() if key.startswith(_CONFIRMATION)]
            found = [*filter(None, map(record_of, study.trials)), *msgspec.convert(confirmations, list[Trial])]
            launches |= {(launch.role == "confirmation", launch.number): launch for launch in found}
        kept = list(launches.values())
        return Records(read_manifest(manifest, kept, self._name), kept) if manifest else None

    def write(self, record: Manifest | Trial) -> None:
        assert self._copy, "align comes first"
        self._hold_lock()
        _put(self._copy, record)

    def align(self, records: Records, trial_count: int) -> None:
        """Brings the copy in line with the records: after a crash, an outage or a verdict.

        Optuna cannot correct a finished trial, so a copy that is wrong is made again. Meanwhile a shared database
        keeps a spare one, since the folder may be on a machine that does not outlive a crash.
        """
        storage, outcome = self._open(), records.manifest.outcome
        winner = outcome.winner if outcome and outcome.verdict != "unfinished" else None

        def filled(name: str) -> OptunaStudy:
            copy = OptunaStudy(storage, name, records.manifest.space)
            _put(copy, records.manifest)
            for launch in records.confirmations:
                _put(copy, launch)
            copy.fill(records.trials, trial_count, winner)
            return copy

        if OptunaStudy(storage, self._name, records.manifest.space).contradicts(records.trials, trial_count, winner):
            if self._is_shared:
                filled(self._spare_name)
            optuna.delete_study(study_name=self._name, storage=storage)
        self._copy = filled(self._name)
        with suppress(KeyError):
            optuna.delete_study(study_name=self._spare_name, storage=storage)

    def _open(self) -> optuna.storages.RDBStorage:
        options = {"pool_pre_ping": True, "connect_args": {"connect_timeout": 5}} if self._is_postgres else {}
        url = self._url.render_as_string(hide_password=False)
        try:
            self._storage = self._storage or optuna.storages.RDBStorage(url, options)
        except ImportError:
            raise AutotuneError("PostgreSQL needs its driver. Install autotune with the extra [postgres].") from None
        except RuntimeError:
            raise StorageInternalError(
                "its tables are those of another version of Optuna; `optuna storage upgrade --storage URL` "
                "brings older ones up to date"
            ) from None
        self._hold_lock()
        return self._storage

    def _hold_lock(self) -> None:
        """Keeps out a run on another machine. A restart of the database drops the lock, so it is taken again."""
        if not self._is_postgres or not self._storage:
            return
        try:
            self._lock = self._lock or self._storage.engine.connect().execution_options(isolation_level="AUTOCOMMIT")
            held = self._lock.scalar(
                sqlalchemy.text("SELECT pg_try_advisory_lock(hashtext(:name))"), {"name": self._name}
            )
        except SQLAlchemyError:
            self._lock = None
            raise
        if not held:
            raise AutotuneError(f"The study {self._name} is already running against this database. Wait, or stop it.")

    def explain(self, error: Exception) -> str:
        text = str(error.__cause__ or error).strip().partition("\n")[0]
        return redact(text.replace(self._url.password, "***") if self._url.password else text)

    def close(self) -> None:
        storage, self._storage = self._storage, None
        with suppress(*UNAVAILABLE):
            if self._lock:
                self._lock.invalidate()
            if storage:
                storage.remove_session()
                storage.engine.dispose()


def _put(copy: OptunaStudy, record: Manifest | Trial) -> None:
    if isinstance(record, Manifest):
        copy.study.set_user_attr(_MANIFEST, plain(record))
    elif record.role == "confirmation":
        copy.study.set_user_attr(f"{_CONFIRMATION}{record.number}", plain(record))
    else:
        copy.put(record)
