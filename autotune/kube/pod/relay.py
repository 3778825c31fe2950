"""The head's end of the client's connection. The client runs these commands with `exec`."""

import base64
import io
import json
import os
import sys
import time
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.kube.pod.places import ENDING, INTERRUPT, PROGRESS, RECEIVED, STATE, STUDIES

_TICK_S = 0.5


def main(command: str, *arguments: str) -> None:
    while not STATE.exists():
        time.sleep(_TICK_S)
    if command == "receive":
        _receive(sys.stdin.buffer.read(int(arguments[0])))
    elif command == "interrupt":
        INTERRUPT.touch()
    else:
        for message in _follow(STUDIES / arguments[0], int(arguments[1])):
            print(json.dumps(message), flush=True)
        return
    print("done")


def _receive(data: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            os.utime(archive.extract(member, STATE), (0, 0))  # The client has these, so they are not sent back.
    RECEIVED.touch()


def _follow(folder: Path, heard_bytes: int) -> Iterator[dict[str, Any]]:
    """The folder's files as they change, and the study's progress. The last message says how it ended."""
    sent: dict[Path, os.stat_result] = {}
    while True:
        has_ended = ENDING.exists()
        # The deepest first, so that no record arrives before those that it refers to.
        for file in sorted(_files(folder), key=lambda file: -len(file.parts)):
            with suppress(FileNotFoundError):
                if (has_ended or ".db" not in file.name) and (change := _change(file, sent)):
                    yield {"file": str(file.relative_to(folder)), **change}
        said = PROGRESS.read_bytes()[heard_bytes:] if PROGRESS.exists() else b""
        said = said[: said.rfind(b"\n") + 1]
        heard_bytes += len(said)
        ending = json.loads(ENDING.read_text()) if has_ended else None
        yield {
            "said": said.decode(errors="replace"),
            "heard": heard_bytes,
            "wants": not RECEIVED.exists(),
            "ending": ending,
        }
        if has_ended:
            return
        time.sleep(_TICK_S)


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name) for name in files + links if not name.startswith("."))


def _change(file: Path, sent: dict[Path, os.stat_result]) -> dict[str, Any] | None:
    before, now = sent.get(file), file.lstat()
    if not now.st_mtime or (before and (before.st_mtime_ns, before.st_size) == (now.st_mtime_ns, now.st_size)):
        return None
    sent[file] = now
    if file.is_symlink():
        return {"link": str(file.readlink())}
    start = before.st_size if before and file.suffix == ".log" else 0
    with file.open("rb") as content:
        content.seek(start)
        data = content.read(now.st_size - start if file.suffix == ".log" else -1)
    return {"start": start, "data": base64.b64encode(data).decode(), "executable": bool(now.st_mode & 0o100)}
