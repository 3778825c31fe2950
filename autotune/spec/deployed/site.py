"""What the readers find: one start of an engine, with the places in the file that a patch may change."""

import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Self

from dotenv import dotenv_values

from autotune.errors import InputError
from autotune.spec.deployed.launchers import mentions_engine
from autotune.spec.deployed.record import Container
from autotune.spec.deployed.text import Edit, Text, Word
from autotune.spec.files import read_text

MAX_STEPS = 20_000


@dataclass(frozen=True)
class Gpus:
    """One place where the file gives an engine its GPUs."""

    count: int
    # The edits that give it another number of them, the last in the file first.
    resize: Callable[[int], list[Edit]]

    @classmethod
    def counted(cls, word: Word, prefix: str = "") -> tuple[Self, ...]:
        """`word` ends in a number, after what `prefix` matches."""
        match = re.fullmatch(rf"({prefix})([0-9]{{1,4}})", word.value)
        return (cls(int(match[2]), lambda count: _rewritten(word, f"{match[1]}{count}")),) if match else ()

    @classmethod
    def listed(cls, word: Word, prefix: str = "") -> tuple[Self, ...]:
        """`word` lists devices, with commas."""
        match = re.fullmatch(rf'("?)({prefix})((?:[0-9]+|GPU-[\w-]+)(?:,[\w-]+)*)"?', word.value)
        if not match:
            return ()

        def resize(count: int) -> list[Edit]:
            quote = match[1] or '"' * (count > 1 and match[2] == "device=")  # Docker reads that value as CSV.
            return _rewritten(word, f"{quote}{match[2]}{','.join(resized(match[3].split(','), count))}{quote}")

        return (cls(match[3].count(",") + 1, resize),)


def resized(devices: list[str], count: int) -> list[str]:
    """The first of these devices, or all of them and their neighbours."""
    if count > len(devices) and not all(map(str.isdecimal, devices)):
        raise InputError(f"The file names its GPUs by UUID, and the winner needs {count}. Name that many first.")
    if count <= len(devices):
        return devices[:count]
    first = int(devices[0]) // count * count
    others = [name for name in map(str, range(first, first + count)) if name not in devices]
    return sorted([*devices, *others][:count], key=int)


def _rewritten(word: Word, value: str) -> list[Edit]:
    place = word.place
    return [Edit(place.start, place.end, place.escape(value))] if place else []


class Ambient(Mapping[str, Text]):
    """The environment in which the file is read. It remembers what the file took from it."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment, self.taken = environment, dict[str, str]()

    def __getitem__(self, name: str) -> Text:
        self.taken[name] = self.environment[name]
        return Text.plain(self.taken[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.environment)

    def __len__(self) -> int:
        return len(self.environment)


@dataclass
class Reading:
    """One pass over one file."""

    source: str
    ambient: Ambient
    is_pasted: bool = False
    sites: list["Site"] = field(default_factory=list)
    # The commands and images that start no engine.
    others: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    steps: int = 0

    def step(self) -> None:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise InputError(f"It takes over {MAX_STEPS:,} steps to follow. Give the engine's command alone.")

    @contextmanager
    def forgiving(self, name: str, text: str) -> Iterator[None]:
        """A part that has nothing to do with an engine, such as a sidecar, need not be readable."""
        try:
            yield
        except InputError as error:
            if mentions_engine(text) or self.steps > MAX_STEPS:
                raise
            self.others.append(f"{name} ({error})")

    def env_file(self, path: Path, interpolates: bool = False) -> dict[str, Word]:
        """NAME=value lines. A file that is not here, or not ours to read, gets a note."""
        if not (os.access(path, os.R_OK) and path.is_file()):
            self.notes.append(f"The variables in {path} are left out, since it cannot be read here.")
            return {}
        found = dotenv_values(stream=io.StringIO(read_text(path, "file of variables")), interpolate=interpolates)
        return {name: Word.plain(value) for name, value in found.items() if value is not None}


@dataclass(frozen=True)
class Site:
    """Filled in from the outside inward: a manifest, its container, a script, a wrapper, and at last the engine."""

    folder: Path
    name: str = ""
    words: tuple[Word, ...] = ()
    environment: Mapping[str, Word] = field(default_factory=dict)
    # Adds a variable that the file does not set yet.
    add_variable: Callable[[str, str], Edit | None] | None = None
    image: Word | None = None
    container: Container | None = None
    # Files in the container that the manifest itself holds.
    files: Mapping[str, Text] = field(default_factory=dict)
    gpus: tuple[Gpus, ...] = ()
    replicas: int | None = None
    set_replicas: Callable[[int], Edit | None] | None = None
    wrappers: tuple[str, ...] = ()
    # The condition under which it starts, if that cannot be decided.
    doubt: str | None = None
    # Whether the image's entrypoint was inferred from its name and arguments.
    is_guessed: bool = False
    is_likely: bool = True
    notes: tuple[str, ...] = ()

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def on_host(self, path: str) -> Path | None:
        """Where this machine would have what the engine knows by that path."""
        if self.container is None:
            return Path(os.path.normpath(self.folder / path))
        inside = PurePosixPath(self.container.workdir or "/", path)
        mounts = [each for each in self.container.mounts if inside.is_relative_to(each.target)]
        mount = max(mounts, key=lambda each: len(each.target), default=None)
        return Path(mount.source, inside.relative_to(mount.target)) if mount and mount.source[0] == "/" else None
