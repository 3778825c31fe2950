"""How each engine's scheduler limits are lowered while it runs, so that one launch can try many."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, ClassVar

from autotune.records import Knobs

PLUGIN = Path(__file__).with_name("plugin")
# Sends a body to a path of the running server, and gives its answer.
Send = Callable[[str, dict[str, Any]], str]


class Dials(ABC):
    """Of one launch. `folder` is its own, and lasts as long as it does."""

    knobs: ClassVar[tuple[str, ...]]
    # Of those, the ones that may also rise above the value that the engine started with.
    unbounded: ClassVar[tuple[str, ...]] = ()
    flags: ClassVar[Knobs] = {}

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


class VllmDials(Dials):
    knobs = ("max-num-batched-tokens", "max-num-seqs", "long-prefill-token-threshold")
    unbounded = ("long-prefill-token-threshold",)
    flags: ClassVar = {"scheduler-cls": "autotune_scheduler.LiveScheduler"}

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        # A name that begins with VLLM_ would enter the compile hash.
        paths = filter(None, [str(PLUGIN), inherited.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(paths), "AUTOTUNE_LIMITS": str(self._folder / "limits")}

    def turn(self, knobs: Knobs, send: Send) -> None:
        self._limits = {name: value or 0 for name, value in knobs.items() if value or name in self.unbounded}
        (self._folder / "draft").write_text(json.dumps(self._limits))
        (self._folder / "draft").replace(self._folder / "limits")

    def hold(self) -> bool:
        """Each data-parallel rank answers for itself, once a request has reached it."""
        answers = [file.read_text() for file in self._folder.glob("limits.*")]
        return json.dumps(self._limits) in answers and "null" not in answers


class SGLangDials(Dials):
    knobs = ("max-running-requests",)

    @classmethod
    def fit(cls, known_flags: Container[str], knobs: Knobs) -> bool:
        return "max-running-requests-cap" in known_flags and knobs.get("pp-size") in (None, 1)

    def turn(self, knobs: Knobs, send: Send) -> None:
        body = {"server_args": {"max_running_requests_cap": knobs["max-running-requests"]}}
        self._answer = send("/set_internal_state", body)

    def hold(self) -> bool:
        """It answers with a list that says, for each scheduler, whether that took the value."""
        return "true" in self._answer and "false" not in self._answer


DIALS: dict[str, type[Dials]] = {"vllm": VllmDials, "sglang": SGLangDials}
