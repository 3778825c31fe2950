"""A study that is open for writing: new, or resumed."""

import copy
import errno
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import structlog

from autotune.errors import AutotuneError, InputError
from autotune.records import Manifest, Trial
from autotune.spec.study import identity
from autotune.store.folder import Folder, write_atomically
from autotune.store.mirror import UNAVAILABLE, Mirror
from autotune.store.result import Result

_BALLAST_BYTES = 2**21
_LAST_SEND_S = 60
log = structlog.get_logger()


def differences(old: Manifest, new: Manifest) -> list[str]:
    """What makes two studies' trials incomparable, each as `what: before -> now`."""
    specs = identity(old.spec), identity(new.spec)
    pairs = {name: tuple(spec.get(name, "the default") for spec in specs) for name in sorted(specs[0] | specs[1])}
    if old.workload_digest != new.workload_digest and len(set(map(str, pairs.get("workload", ())))) == 1:
        pairs["the workload's requests"] = old.workload_digest, new.workload_digest
    return [f"{name}: {before} -> {now}" for name, (before, now) in pairs.items() if before != now] + upgrades(old, new)


def upgrades(old: Manifest, new: Manifest) -> list[str]:
    """What changed underneath a study: engine, driver, model revision or GPU."""
    pairs: dict[str, tuple[object, object]] = {
        "GPU": (old.device, new.device),
        "GPU count": (old.gpus, new.gpus),
        "driver": (old.driver, new.driver),
        "model revision": (old.model_revision, new.model_revision),
    }
    for name in sorted(old.engines | new.engines):
        before, now = old.engines.get(name), new.engines.get(name)
        pairs[name] = before.version if before else "absent", now.version if now else "absent"
        if before and now:
            for variable in sorted(before.environment | now.environment):
                pairs[variable] = before.environment.get(variable, "unset"), now.environment.get(variable, "unset")
    return [f"{name}: {before} -> {now}" for name, (before, now) in pairs.items() if before != now]


class Journal:
    """Threads may share it. Hold the folder's lock while it is open."""

    def __init__(self, path: Path, storage: str | None, name: str) -> None:
        self.folder = Folder(path)
        self._lock = threading.RLock()
        self._unsent: dict[tuple[str, int], Manifest | Trial] = {}
        self._ballast = path / ".ballast"
        self._shared = storage is not None
        with self._writing():
            # Room that is given up when the disk fills, so that the results in hand can still be written.
            write_atomically(self._ballast, bytes(_BALLAST_BYTES))
            self._mirror = Mirror(self.folder, storage, name)
            self._in_database = self._mirror.stored() if self._shared else None
            if self._in_database and not self.folder.exists:
                for trial in self._in_database[1]:
                    self.folder.save(trial)
                self.folder.save(self._in_database[0])
        self.trials, self.confirmations = self.folder.trials(), self.folder.confirmations()

    def begin(self, fresh: Manifest) -> None:
        """Resume the stored study if it is the same as `fresh`, or start `fresh`."""
        self.manifest = self.folder.manifest() if self.folder.exists else fresh
        if changed := differences(self.manifest, fresh):
            raise InputError(
                f"The study in {self.folder.path} was run with other settings or hardware ({'; '.join(changed)}). "
                "Put them back to resume it, or give this one another --name."
            )
        if self._in_database and (
            self._in_database[0].created != self.manifest.created
            or len(self._in_database[1]) > len(self.trials) + len(self.confirmations)
        ):
            raise InputError(
                f"The database holds another study of this name, or more of it than {self.folder.path} does. "
                "Give another --name, or move the folder away to resume from the database."
            )
        self.manifest.spec, self.manifest.engines = fresh.spec, fresh.engines
        self._unsent = {_slot(record): record for record in (*self.trials, *self.confirmations)}
        self.save(self.manifest)

    def save(self, record: Manifest | Trial, send: bool = True) -> None:
        with self._lock:
            try:
                with self._writing():
                    self.folder.save(record)
            except AutotuneError:
                with suppress(OSError):
                    self.folder.save(record)
                raise
            if send:
                self._unsent[_slot(record)] = copy.copy(record)
                self._send()

    def append_log(self, trial: Trial, text: str, fresh: bool = False) -> None:
        path = self.folder.log_path(trial)
        with suppress(OSError):  # A full disk is reported when the trial itself is saved.
            path.parent.mkdir(exist_ok=True)
            with path.open("w" if fresh else "a", encoding="utf-8") as file:
                file.write(text)

    def result(self) -> Result:
        return Result(self.folder.path.absolute(), self.manifest, list(self.trials), list(self.confirmations))

    def close(self, patient: bool) -> None:
        until = time.monotonic() + (_LAST_SEND_S if patient and self._shared else 0)
        try:
            while not self._send() and time.monotonic() < until:
                time.sleep(1)
        finally:
            self._mirror.close()
            self._ballast.unlink(missing_ok=True)

    def _send(self) -> bool:
        try:
            for slot, record in list(self._unsent.items()):
                self._mirror.send(record, self.manifest)
                del self._unsent[slot]
        except UNAVAILABLE as error:
            log.warning("database unavailable; results are safe in the folder", reason=self._mirror.explain(error))
        return not self._unsent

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


def _slot(record: Manifest | Trial) -> tuple[str, int]:
    return ("manifest", 0) if isinstance(record, Manifest) else (record.role, record.number)
