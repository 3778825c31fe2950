"""Runs an engine, and ends every process of it once our stdin closes, however the other end died.

This is a script with no imports beyond the standard library: `guard.py CORES COMMAND...`. It prints the guard's
id and the engine's, and later the engine's exit status. The engine's output goes to our stderr.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

_GRACE_S = 5.0
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = int((stat / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.name))
    found = list(children.get(os.getpid(), []))
    for pid in found:
        found += children.get(pid, [])
    return found


def _send(number: int, group: int) -> None:
    for pid in (-group, *_descendants()):
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _reap() -> bool:
    """Collect the children that have ended, and say whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode())


def main(cores: str, *command: str) -> None:
    # Ray kills a dead worker's own children outright, so the guard must not be one of them.
    if os.fork():
        return
    os.setsid()
    # Processes that leave the engine's group, or outlive their parent, stay our descendants.
    _prctl(_SET_CHILD_SUBREAPER, 1)
    signals: list[int] = []
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, lambda received, _: signals.append(received))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray blocks SIGINT, and the engine would inherit that.
    if cores:
        os.sched_setaffinity(0, map(int, cores.split(",")))
    try:
        engine = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
            preexec_fn=lambda: _prctl(_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        sys.exit(f"OSError: {error}")
    _say(f"{os.getpid()} {engine.pid}")
    while engine.poll() is None and not signals and not select.select([0], [], [], 0.1)[0]:
        pass
    _say(str(engine.returncode))
    _send(signal.SIGTERM, engine.pid)
    deadline = time.monotonic() + _GRACE_S
    while _reap():
        if time.monotonic() > deadline:
            _send(signal.SIGKILL, engine.pid)
        time.sleep(0.05)


if __name__ == "__main__":
    main(*sys.argv[1:])
