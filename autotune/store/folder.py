"""The files of a study. Each is replaced whole or not at all, so a study opens after any crash."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from autotune.errors import AutotuneError, InputError
from autotune.records import Manifest, Trial

FORMAT = 1
Record = TypeVar("Record")


class _Versioned(msgspec.Struct):
    format: int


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

    def manifest(self) -> Manifest:
        return decode_manifest((self.path / "study.json").read_bytes(), self.path / "study.json")

    def trials(self) -> list[Trial]:
        return self._launches("trials")

    def confirmations(self) -> list[Trial]:
        return self._launches("confirmations")

    def save(self, record: Manifest | Trial) -> None:
        file = self.path / "study.json" if isinstance(record, Manifest) else self._stem(record).with_suffix(".json")
        write_atomically(file, msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n")

    def holds(self, trial: Trial) -> bool:
        return self._stem(trial).with_suffix(".json").exists()

    def next_numbers(self) -> tuple[int, int]:
        """For a trial and a confirmation: past every one that has left a trace, even if its record is gone."""

        def past(kind: str) -> int:
            stems = (file.stem for file in self.path.glob(f"{kind}/*"))
            return max((int(stem) + 1 for stem in stems if stem.isdecimal()), default=0)

        return max([past("trials"), *(each.after_trials or 0 for each in self.confirmations())]), past("confirmations")

    def log_path(self, trial: Trial) -> Path:
        return self._stem(trial).with_suffix(".log")

    def _stem(self, trial: Trial) -> Path:
        return self.path / ("confirmations" if trial.role == "confirmation" else "trials") / f"{trial.number:04d}"

    def _launches(self, kind: str) -> list[Trial]:
        launches = (_decode(file.read_bytes(), Trial, file) for file in self.path.glob(f"{kind}/[0-9]*.json"))
        return sorted(launches, key=lambda launch: launch.number)


def decode_manifest(data: bytes, source: object) -> Manifest:
    if (stored := _decode(data, _Versioned, source).format) > FORMAT:
        raise InputError(f"{source} has format {stored}, and this release reads up to {FORMAT}. Upgrade autotune.")
    manifest = _decode(data, Manifest, source)
    if not isinstance(manifest.spec.get("model"), str):
        raise _unreadable(source, "its spec names no model")
    return manifest


def _decode(data: bytes, kind: type[Record], source: object) -> Record:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise _unreadable(source, error) from None


def _unreadable(source: object, why: object) -> InputError:
    return InputError(
        f"{source} cannot be read: {why}. Restore it from a copy; or delete it and run the study again, which takes "
        "it from the study's database."
    )
