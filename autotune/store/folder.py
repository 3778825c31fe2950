"""The files of a study. Each is replaced whole or not at all, so a study opens after any crash."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from autotune.errors import AutotuneError
from autotune.records import Trial
from autotune.store.manifest import Manifest, Records, plain, read_manifest, refuse_later_format, unreadable
from autotune.store.migrations import FORMAT

Record = TypeVar("Record")


def write_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, what: str) -> Iterator[None]:
    """Keeps a second run out. The kernel frees the lock however its holder ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a")
    except OSError as error:
        raise AutotuneError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AutotuneError(f"{what} in {folder} is already running. Wait for it, or stop it first.") from None
        yield


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / "study.json").is_file()

    def read(self) -> Records:
        """A study of an earlier format is migrated. Where it is read-only or running, that happens in memory alone."""
        records, is_current = self._read()
        if not is_current:
            with suppress(AutotuneError, OSError), locked(self.path, "The study"):
                records, is_current = self._read()  # Its run may have ended meanwhile.
                # The manifest comes last, and until it is replaced the study is whole in its earlier format.
                if not is_current:
                    for launch in records.launches:
                        self.save(launch)
                    self.save(records.manifest)
        return records

    def save(self, record: Manifest | Trial) -> None:
        file = self.path / "study.json" if isinstance(record, Manifest) else self._stem(record).with_suffix(".json")
        write_atomically(file, msgspec.json.format(msgspec.json.encode(plain(record)), indent=1) + b"\n")

    def holds(self, trial: Trial) -> bool:
        return self._stem(trial).with_suffix(".json").exists()

    def next_numbers(self) -> tuple[int, int]:
        """For a trial and a confirmation: past every one that has left a trace, even if its record is gone."""

        def past(kind: str) -> int:
            stems = (file.stem for file in self.path.glob(f"{kind}/*"))
            return max((int(stem) + 1 for stem in stems if stem.isdecimal()), default=0)

        searched = (each.after_trials or 0 for each in self._launches("confirmations"))
        return max([past("trials"), *searched]), past("confirmations")

    def log_path(self, trial: Trial) -> Path:
        return self._stem(trial).with_suffix(".log")

    def _stem(self, trial: Trial) -> Path:
        return self.path / ("confirmations" if trial.role == "confirmation" else "trials") / f"{trial.number:04d}"

    def _read(self) -> tuple[Records, bool]:
        stored = _decode(file := self.path / "study.json", dict[str, Any])
        refuse_later_format(stored, file)
        launches = [*self._launches("trials"), *self._launches("confirmations")]
        return Records(read_manifest(stored, launches, file), launches), stored["format"] == FORMAT

    def _launches(self, kind: str) -> list[Trial]:
        launches = (_decode(file, Trial) for file in self.path.glob(f"{kind}/[0-9]*.json"))
        return sorted(launches, key=lambda launch: launch.number)


def _decode(file: Path, kind: type[Record]) -> Record:
    try:
        return msgspec.json.decode(file.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise unreadable(file, error) from None
