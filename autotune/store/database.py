"""Optuna's storage for one study: SQLite in its folder, or the user's PostgreSQL."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import optuna
import sqlalchemy
from optuna.exceptions import StorageInternalError
from sqlalchemy.exc import SQLAlchemyError

from autotune.errors import AutotuneError, InputError
from autotune.records import Manifest, Trial
from autotune.search.params import record_of
from autotune.secrets import redact
from autotune.store.folder import decode_manifest

UNAVAILABLE = (SQLAlchemyError, StorageInternalError)
MANIFEST, CONFIRMATION = "manifest", "confirmation/"


class Database:
    """Raises one of UNAVAILABLE when the database is down or damaged."""

    def __init__(self, url: str | Path, name: str) -> None:
        """A path is a SQLite file."""
        self._name = name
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

    def open(self) -> optuna.Study:
        options = {"pool_pre_ping": True, "connect_args": {"connect_timeout": 5}} if self._is_postgres else {}
        url = self._url.render_as_string(hide_password=False)
        try:
            self._storage = self._storage or optuna.storages.RDBStorage(url, options)
        except ImportError:
            raise AutotuneError("PostgreSQL needs its driver. Install autotune with the extra [postgres].") from None
        self.hold_lock()
        return optuna.create_study(
            storage=self._storage, study_name=self._name, direction="maximize", load_if_exists=True
        )

    def stored(self) -> tuple[Manifest, list[Trial]] | None:
        study = self.open()
        attributes = study.user_attrs
        if MANIFEST not in attributes:
            return None
        trials = filter(None, map(record_of, study.get_trials(deepcopy=False)))
        confirmations = [record for name, record in attributes.items() if name.startswith(CONFIRMATION)]
        manifest = decode_manifest(msgspec.json.encode(attributes[MANIFEST]), self._name)
        return manifest, [*trials, *msgspec.convert(confirmations, list[Trial])]

    def reopen(self, trial_ids: Sequence[int]) -> None:
        """Sets trials running again, without their parameters, since Optuna has no way to correct a finished one."""
        assert self._storage, "open comes first"
        with self._storage.engine.begin() as connection:
            for trial_id in trial_ids:
                for change in "UPDATE trials SET state = 'RUNNING'", "DELETE FROM trial_params":
                    connection.execute(sqlalchemy.text(f"{change} WHERE trial_id = :id"), {"id": trial_id})

    def hold_lock(self) -> None:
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
