"""How an engine's scheduler limits are lowered while it runs, so that one launch can try many."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, ClassVar

from autotune.records import Knobs

# Sends a body to a path of the running server, and gives its answer.
Send = Callable[[str, dict[str, Any]], str]


class Dials(ABC):
    """Of one launch. `folder` is its own, and lasts as long as it does."""

    knobs: ClassVar[tuple[str, ...]]
    # Of those, the ones that may also rise above the value that the engine started with.
    unbounded: ClassVar[tuple[str, ...]] = ()
    flags: ClassVar[Knobs] = {}
    # The folders of our own code that the engine must be able to read.
    plugins: ClassVar[tuple[Path, ...]] = ()

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    def fit(cls, known_flags: Container[str], knobs: Knobs) -> bool:
        """Whether this install, launched with these knobs, may have them."""
        return all(name in known_flags and not knobs.get(name) for name in cls.flags)

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        return {}

    @abstractmethod
    def turn(self, knobs: Knobs, send: Send) -> None:
        """Asks for these values. None is the engine's default."""

    @abstractmethod
    def hold(self) -> bool:
        """Whether the engine has taken the last values on, and has kept to them. Ask after a request."""
