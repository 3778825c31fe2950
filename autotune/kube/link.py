# mypy: allow-untyped-calls
"""The client's end of the connection to a head. `pod/relay.py` is the other."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

import structlog

from autotune.kube import parcel
from autotune.kube.api import Api
from autotune.kube.pod.places import PROGRAM, STUDIES

_TICK_S, _SILENCE_S, _COMMAND_S = 0.5, 20, 120
log = structlog.get_logger()


@dataclass(frozen=True)
class Ending:
    """Of the command in the pod."""

    code: int
    error: str | None


@dataclass
class Link:
    api: Api
    container: str
    # The user's files that the study reads, by their place in the head's state.
    inputs: dict[str, Path]
    # Kept equal to the folder of this name in the pod.
    folder: Path
    # By pod, how many bytes of its progress have been shown.
    _heard: dict[str, int] = field(default_factory=dict)

    @property
    def has_begun(self) -> bool:
        return any(self._heard.values())

    def follow(self, pod: str) -> Iterator[Ending | None]:
        """Mirrors the folder and prints the progress, with a step twice a second, while one connection lasts."""
        has_sent = False
        for message in self._messages(pod):
            if "file" in message:
                parcel.mirror(self.folder, message)
                continue
            self._heard[pod] = message["heard"]
            for line in self._in_local_terms(message["said"]).splitlines():
                _repeat(line)
            if message["wants"] and not has_sent:
                place = f"{STUDIES.name}/{self.folder.name}"
                study = {f"{place}/{name}": file for name, file in parcel.records(self.folder).items()}
                data = parcel.zipped(self.inputs | study)
                has_sent = self._tell(pod, "receive", str(len(data)), stdin=data)
            ending = message["ending"]
            yield ending and Ending(ending["code"], ending["error"] and self._in_local_terms(ending["error"]))

    def interrupt(self, pod: str) -> None:
        self._tell(pod, "interrupt")

    def _messages(self, pod: str) -> Iterator[dict[str, Any]]:
        command = (*PROGRAM, "follow", self.folder.name, str(self._heard.get(pod, 0)))
        with self.api.execute(pod, self.container, command) as stream:
            unfinished, last = b"", monotonic()
            while monotonic() < last + _SILENCE_S:
                if data := stream.read_stdout(_TICK_S):
                    *lines, unfinished = (unfinished + data).split(b"\n")
                    yield from map(json.loads, lines)
                    last = monotonic()
                elif not stream.is_open():
                    return

    def _tell(self, pod: str, *words: str, stdin: bytes = b"") -> bool:
        """Whether the command said that it was done."""
        with self.api.execute(pod, self.container, (*PROGRAM, *words), stdin) as stream:
            return bool(stream.readline_stdout(_COMMAND_S))

    def _in_local_terms(self, text: str) -> str:
        return text.replace(str(STUDIES / self.folder.name), str(self.folder))


def _repeat(line: str) -> None:
    """A line of the pod's log in ours, unless it is one that the command here says for itself."""
    text = re.sub(r"^[-\d]+T[:\d]+Z ", "", line)
    if text.startswith("warning: "):
        log.warning(text.removeprefix("warning: "))
    elif text and not text.startswith(("error: ", "Interrupted. ", "Still working, ")):
        log.info(text)
