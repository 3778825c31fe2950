"""One nightly job's folder: its nights, and its champion's exports."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from autotune.errors import InputError
from autotune.store.folder import write_atomically

Status = Literal["first_champion", "new_champion", "no_change", "regression", "failed", "none_feasible", "skipped"]


class Night(msgspec.Struct):
    job: str
    time: str
    status: Status
    detail: str
    # Folder names under nights/: this night's study, and the one that set the champion's standard.
    study: str | None = None
    champion: str | None = None
    output_tok_per_s: float | None = None
    gpu_minutes: float = 0.0
    what_changed: list[str] = []
    # The unit of `output_tok_per_s`: tokens/s, or inputs/s for a model that embeds or reranks.
    unit: str = "tokens/s"
    # Where the job's baseline is not the champion, each as `knob: deployed -> champion's`.
    not_deployed: list[str] = []
    warnings: list[str] = []
    # Why each notification that failed did so.
    not_notified: list[str] = []

    @property
    def facts(self) -> list[str]:
        """All that a person should know of it."""
        changes = [f"Changed: {change}." for change in self.what_changed]
        stale = [f"What is deployed is not the champion ({'; '.join(self.not_deployed)})."] if self.not_deployed else []
        return [self.detail, *changes, *stale, *(f"Warning: {each}" for each in self.warnings), *self.not_notified]


@dataclass(frozen=True)
class History:
    path: Path

    @property
    def studies(self) -> Path:
        return self.path / "nights"

    def nights(self) -> list[Night]:
        file = self.path / "history.json"
        try:
            return msgspec.json.decode(file.read_bytes(), type=list[Night]) if file.exists() else []
        except msgspec.DecodeError as error:
            raise InputError(f"{file} cannot be read: {error}. Restore it, or delete it to start afresh.") from None

    def add(self, night: Night) -> None:
        """A night that is added again takes its own place."""
        others = [each for each in self.nights() if (each.time, each.study) != (night.time, night.study)]
        write_atomically(self.path / "history.json", msgspec.json.format(msgspec.json.encode([*others, night])))

    def publish(self, name: str, files: dict[str, str]) -> None:
        """`champion` is a link, so that a reader sees all the old files or all the new."""
        for file, text in files.items():
            write_atomically(self.path / "exports" / name / file, text, 0o777 if file.endswith(".sh") else 0o666)
        link, draft = self.path / "champion", self.path / ".champion"
        draft.unlink(missing_ok=True)
        draft.symlink_to(Path("exports", name))
        draft.replace(link)
        for old in sorted((self.path / "exports").iterdir())[:-2]:
            shutil.rmtree(old)


def prune_logs(directory: Path, keep_mb: float) -> None:
    """Delete the oldest engine logs and reports beyond this size. Results stay, and `autotune report` needs no more."""
    patterns = ("*/nights/*/*/*.log", "*/nights/*/report.html")
    files = [(file.stat(), file) for pattern in patterns for file in directory.glob(pattern)]
    kept = 0
    for stat, file in sorted(files, key=lambda entry: -entry[0].st_mtime):
        if (kept := kept + stat.st_size) > keep_mb * 1e6:
            file.unlink()
