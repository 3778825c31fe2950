"""Runs an engine, and ends every process of it once our stdin closes, however the other end died.

This is a script with no imports beyond the standard library: `guard.py process CORES COMMAND...`, or
`guard.py container DOCKER OPTION...` with the options of `docker create`. It prints the guard's id and that of the
engine or its container, and later the engine's exit status. The engine's output goes to our stderr.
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
_signals: list[int] = []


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


def _watch(child: "subprocess.Popen[bytes]", its_id: object) -> None:
    """Until the child ends, or we are to end it."""
    _say(f"{os.getpid()} {its_id}")
    while child.poll() is None and not _signals and not select.select([0], [], [], 0.1)[0]:
        pass
    _say(str(child.returncode))


def _die_with_us() -> None:
    _prctl(_SET_PDEATHSIG, signal.SIGKILL)


def process(cores: str, *command: str) -> None:
    # Processes that leave the engine's group, or outlive their parent, stay our descendants.
    _prctl(_SET_CHILD_SUBREAPER, 1)
    if cores:
        os.sched_setaffinity(0, map(int, cores.split(",")))
    engine = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True, preexec_fn=_die_with_us
    )
    _watch(engine, engine.pid)
    _send(signal.SIGTERM, engine.pid)
    deadline = time.monotonic() + _GRACE_S
    while _reap():
        if time.monotonic() > deadline:
            _send(signal.SIGKILL, engine.pid)
        time.sleep(0.05)


def container(docker: str, *options: str) -> None:
    """Unlike `docker run`, two steps leave no moment at which a container exists and its id is not known."""
    created = subprocess.run([docker, "create", *options], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if created.returncode:
        return
    its_id = created.stdout.split()[-1]
    try:
        start = [docker, "start", "--attach", "--interactive", its_id]
        client = subprocess.Popen(start, stdin=subprocess.PIPE, stdout=sys.stderr, preexec_fn=_die_with_us)
        _watch(client, its_id)
        with contextlib.suppress(subprocess.TimeoutExpired):
            client.communicate(timeout=_GRACE_S)  # This closes the container's stdin, which ends it.
    finally:
        subprocess.run([docker, "rm", "--force", "--volumes", its_id], capture_output=True)


def main(kind: str, *arguments: str) -> None:
    # Ray kills a dead worker's own children outright, so the guard must not be one of them.
    if os.fork():
        return
    os.setsid()
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, lambda received, _: _signals.append(received))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray blocks SIGINT, and the engine would inherit that.
    try:
        (container if kind == "container" else process)(*arguments)
    except OSError as error:
        sys.exit(f"OSError: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
