"""An engine's processes, which cannot outlive their owner."""

import os
import select
import signal
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from autotune.engines.locate import answer_of

_GUARD = Path(__file__).with_name("guard.py")
_STOP_S = 60


class Process(ABC):
    """What a guard runs for us. See guard.py for `arguments`."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], log: IO[bytes]) -> None:
        command = [sys.executable, "-I", "-S", str(_GUARD), *arguments]
        leash, self._leash = os.pipe()
        news, tell = os.pipe()
        try:
            subprocess.run(command, env=environment, stdin=leash, stdout=tell, stderr=log, start_new_session=True)
        finally:
            os.close(leash)
            os.close(tell)
        self._news = os.fdopen(news, "rb", buffering=0)
        self._guard, self._id = self._news.readline().decode().split() or ("", "")
        self._lock = threading.Lock()
        self._ended = not self._guard
        self.exit_status: int | None = None

    @property
    def alive(self) -> bool:
        with self._lock:
            if not self._ended and select.select([self._news], [], [], 0)[0]:
                self._ended = True
                with suppress(ValueError):
                    self.exit_status = self._status(int(self._news.readline()))
            return not self._ended

    def work_done(self) -> tuple[float, int]:
        """CPU seconds and resident bytes, which move while an engine compiles or loads in silence."""
        cpu_s, resident = 0.0, 0
        for member in self.members():
            with suppress(psutil.Error):
                cpu_s += sum(member.cpu_times()[:4])
                resident += member.memory_info().rss
        return cpu_s, resident

    def stop(self) -> None:
        """Returns once all its processes are gone."""
        with self._lock:
            if self._news.closed:
                return
            self._ended = True
            os.close(self._leash)
            while select.select([self._news], [], [], _STOP_S)[0] and self._news.read(64):
                pass
            self._news.close()
            if self._id:
                self._sweep()

    @abstractmethod
    def members(self) -> list[psutil.Process]: ...

    @abstractmethod
    def _sweep(self) -> None:
        """The guard leaves nothing, unless it was itself killed."""

    def _status(self, reported: int) -> int:
        return reported


class HostProcess(Process):
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], log: IO[bytes], cores: Sequence[int] = ()
    ) -> None:
        super().__init__(["process", ",".join(map(str, cores)), *command], environment, log)
        self._known: set[psutil.Process] = set()

    def members(self) -> list[psutil.Process]:
        found = descendants(int(self._guard)) if self.alive else []
        self._known.update(found)
        return found

    def _sweep(self) -> None:
        for member in self._known:
            with suppress(psutil.Error):
                if member.is_running() and os.getpgid(member.pid) == int(self._id):
                    os.killpg(int(self._id), signal.SIGKILL)
                member.kill()


class ContainerProcess(Process):
    def __init__(self, docker: str, options: Sequence[str], environment: Mapping[str, str], log: IO[bytes]) -> None:
        """`docker` is that command or Podman's, and `options` are those of its `create`."""
        super().__init__(["container", docker, *options], environment, log)
        self._docker, self._environment, self._first_pid = docker, environment, 0

    def members(self) -> list[psutil.Process]:
        if self.alive and not self._first_pid:
            with suppress(ValueError):
                self._first_pid = int(self._ask("container", "inspect", "--format", "{{.State.Pid}}"))
        return descendants(self._first_pid) if self.alive and self._first_pid else []

    def _sweep(self) -> None:
        self._ask("rm", "--force", "--volumes")

    def _status(self, reported: int) -> int:
        """A container reports a signal as a shell does."""
        return 128 - reported if reported - 128 in list(signal.Signals) else reported

    def _ask(self, *words: str) -> str:
        return answer_of([self._docker, *words, self._id], self._environment, _STOP_S).stdout


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []
