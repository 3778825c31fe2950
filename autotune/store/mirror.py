"""The study in Optuna's own storage: SQLite in its folder, or the user's PostgreSQL.

The folder's files are written first. Whatever the database misses while it is down is sent when it is back.
"""

import re
from contextlib import suppress
from typing import Any

import msgspec
import optuna
import sqlalchemy
from optuna.exceptions import StorageInternalError
from optuna.trial import TrialState, create_trial
from sqlalchemy.exc import SQLAlchemyError

from autotune.errors import AutotuneError, InputError
from autotune.records import Manifest, Trial
from autotune.search.params import conclude, distributions, params
from autotune.secrets import redact
from autotune.store.folder import Folder, decode_manifest

UNAVAILABLE = (SQLAlchemyError, StorageInternalError)


class Mirror:
    def __init__(self, folder: Folder, url: str | None, name: str) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._name = name
        self._lock: sqlalchemy.Connection | None = None
        try:
            self._url = sqlalchemy.make_url(re.sub(r"^postgres(ql)?:", "postgresql+psycopg:", url or "sqlite://"))
        except (SQLAlchemyError, ValueError):
            raise InputError(
                "storage: cannot read the URL. Write postgresql://user:password@host:port/database."
            ) from None
        if url is None:
            self._url = self._url.set(database=str(folder.path.absolute() / "optuna.db"))
        self._is_postgres = self._url.get_backend_name() == "postgresql"
        options = {"pool_pre_ping": True, "connect_args": {"connect_timeout": 5}} if self._is_postgres else {}
        try:
            self._storage = optuna.storages.RDBStorage(self._url.render_as_string(hide_password=False), options)
            self._hold_lock()
            self._study = optuna.create_study(
                storage=self._storage, study_name=name, direction="maximize", load_if_exists=True
            )
        except ImportError:
            raise AutotuneError("PostgreSQL needs its driver. Install autotune with the extra [postgres].") from None
        except UNAVAILABLE as error:
            raise AutotuneError(
                f"Cannot open the study's database: {self.explain(error)}. Check it and its disk."
            ) from None

    def explain(self, error: Exception) -> str:
        text = str(error.__cause__ or error).strip().partition("\n")[0]
        return redact(text.replace(self._url.password, "***") if self._url.password else text)

    def stored(self) -> tuple[Manifest, list[Trial]] | None:
        attributes = self._study.user_attrs
        if "manifest" not in attributes:
            return None
        records = [trial.user_attrs["record"] for trial in self._study.get_trials(deepcopy=False)]
        records += [record for name, record in attributes.items() if name.startswith("confirmation/")]
        return decode_manifest(msgspec.json.encode(attributes["manifest"]), self._name), msgspec.convert(
            records, list[Trial]
        )

    def send(self, record: Manifest | Trial, manifest: Manifest) -> None:
        """Safe to repeat. New trials must come in order, so that Optuna numbers them as we do."""
        self._hold_lock()
        plain: Any = msgspec.to_builtins(record)
        if isinstance(record, Manifest):
            self._study.set_user_attr("manifest", plain)
        elif record.role == "confirmation":
            self._study.set_user_attr(f"confirmation/{record.number}", plain)
        else:
            self._send_trial(record, plain, manifest)

    def close(self) -> None:
        with suppress(*UNAVAILABLE):
            if self._lock:
                self._lock.invalidate()
            self._storage.remove_session()
            self._storage.engine.dispose()

    def _send_trial(self, trial: Trial, plain: Any, manifest: Manifest) -> None:
        study_id = self._storage.get_study_id_from_name(self._name)
        try:  # Counting the trials instead would read them all.
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
        except KeyError:
            values, kinds = params(manifest.space, trial.config), distributions(manifest.space, trial.config.engine)
            kinds = {name: kind for name, kind in kinds.items() if name in values}
            running = create_trial(
                state=TrialState.RUNNING, params=values, distributions=kinds, user_attrs={"record": plain}
            )
            trial_id = self._storage.create_new_trial(study_id, running)
        if trial.state != "running" and not self._storage.get_trial(trial_id).state.is_finished():
            asked = optuna.Trial(self._study, trial_id)
            asked.set_user_attr("record", plain)
            conclude(asked, trial)

    def _hold_lock(self) -> None:
        """Keeps out a run on another machine. A restart of the database drops the lock, so it is taken again."""
        if not self._is_postgres:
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
