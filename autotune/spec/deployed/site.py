"""What the readers find: one start of an engine, with the places in the file that `apply` may change."""

import io
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Self

from dotenv import dotenv_values

from autotune.errors import InputError
from autotune.spec.deployed.launchers import mentions_engine
from autotune.spec.deployed.nodes import YamlNode
from autotune.spec.deployed.record import Container, Kind
from autotune.spec.deployed.text import Edit, Text, Word
from autotune.spec.files import read_text

MAX_STEPS = 50_000
DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Gpus:
    """One place where the file gives an engine its GPUs."""

    count: int
    # The edits that give it another number of them.
    resize: Callable[[int], list[Edit]]
    # Empty if the file only counts them.
    names: tuple[str, ...] = ()

    @classmethod
    def counted(cls, word: Word, prefix: str = "") -> tuple[Self, ...]:
        """`word` ends in a number, after what `prefix` matches."""
        match = re.fullmatch(rf"({prefix})([0-9]{{1,4}})", word.value)
        return (cls(int(match[2]), lambda count: word.rewritten(f"{match[1]}{count}")),) if match else ()

    @classmethod
    def listed(cls, word: Word, prefix: str = "") -> tuple[Self, ...]:
        """`word` lists devices, with commas."""
        match = re.fullmatch(rf'("?)({prefix})((?:[0-9]+|GPU-[\w-]+)(?:,[\w-]+)*)"?', word.value)
        if not match:
            return ()
        names = tuple(match[3].split(","))

        def resize(count: int) -> list[Edit]:
            quote = match[1] or '"' * (count > 1 and match[2] == "device=")  # Docker reads that value as CSV.
            return word.rewritten(f"{quote}{match[2]}{','.join(resized(names, count))}{quote}")

        return (cls(len(names), resize, names),)


def resized(devices: Sequence[str], count: int) -> Sequence[str]:
    """The first of these devices, or all of them and their neighbours. A UUID has no neighbours."""
    if count <= len(devices) or not all(map(str.isdecimal, devices)):
        return devices[:count]
    first = int(devices[0]) // count * count
    others = [name for name in map(str, range(first, first + count)) if name not in devices]
    return sorted([*devices, *others][:count], key=int)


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
class FileReading:
    """One pass over one file."""

    source: str
    ambient: Ambient
    # The file that the user named. None for pasted text.
    file: Path | None = None
    # The file whose text `source` is, if that is one of the `layers` instead.
    layer: Path | None = None
    # Whether autotune runs in the engine's own container, and so sees the same paths.
    is_inside: bool = False
    chart: str | None = None
    kind: Kind = "shell"
    # What Helm or Kustomize makes of it.
    output: str | None = None
    # Further files of the user's that a change may go into, such as compose.override.yaml.
    layers: list[Path] = field(default_factory=list)
    sites: list["Site"] = field(default_factory=list)
    # The commands and containers that start no engine, and their names for a message.
    neighbours: list["Site"] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    # The services, objects and containers of a YAML file, and whatever else a script spells with its variables.
    nodes: list[YamlNode] = field(default_factory=list)
    rest: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    steps: int = 0

    def again(self, source: str, layer: Path | None) -> "FileReading":
        return FileReading(source, self.ambient, self.file, layer, self.is_inside, self.chart)

    def step(self, count: int = 1) -> None:
        self.steps += count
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
    add_variable: Callable[[str, str], list[Edit]] | None = None
    # What may have set variables that the file does not show.
    unseen: str | None = None
    image: Word | None = None
    container: Container | None = None
    # Files in the container that the manifest itself holds.
    files: Mapping[str, Text] = field(default_factory=dict)
    gpus: tuple[Gpus, ...] = ()
    replicas: int | None = None
    # The edits that set their number, or why the file cannot.
    set_replicas: Callable[[int], list[Edit]] | str = "this file cannot say how many replicas to start"
    # The edits that give /dev/shm this many GiB.
    set_shared_memory: Callable[[int], list[Edit]] | None = None
    # Its service, or its workload and container.
    nodes: tuple[YamlNode, ...] = ()
    wrappers: tuple[str, ...] = ()
    # The condition under which it starts, if that cannot be decided.
    doubt: str | None = None
    # Whether the image's entrypoint was inferred from its name and arguments.
    is_guessed: bool = False
    is_likely: bool = True
    notes: tuple[str, ...] = ()

    @property
    def all_gpus(self) -> list[Gpus]:
        """From the outside inward, so the last is what the engine sees."""
        listed = (self.environment.get(name) for name in reversed(DEVICE_VARIABLES))
        return [*self.gpus, *(gpus for word in listed if word and not word.unknown for gpus in Gpus.listed(word))]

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
