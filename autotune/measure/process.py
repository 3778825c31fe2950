"""An engine's processes, which cannot outlive their owner."""

import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

_GUARD = Path(__file__).with_name("guard.py")
_STOP_S = 60


class Process:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], log: IO[bytes], cores: Sequence[int] = ()
    ) -> None:
        arguments = [sys.executable, "-I", "-S", str(_GUARD), ",".join(map(str, cores)), *command]
        leash, self._leash = os.pipe()
        news, tell = os.pipe()
        try:
            subprocess.run(arguments, env=environment, stdin=leash, stdout=tell, stderr=log, start_new_session=True)
        finally:
            os.close(leash)
            os.close(tell)
        self._news = os.fdopen(news, "rb", buffering=0)
        self._guard, self._group = map(int, self._news.readline().split() or (0, 0))
        self._lock = threading.Lock()
        self._known: set[psutil.Process] = set()
        self._ended = not self._guard
        self.exit_status: int | None = None

    @property
    def alive(self) -> bool:
        with self._lock:
            if not self._ended and select.select([self._news], [], [], 0)[0]:
                self._ended = True
                with suppress(ValueError):
                    self.exit_status = int(self._news.readline())
            return not self._ended

    def members(self) -> list[psutil.Process]:
        try:
            found = psutil.Process(self._guard).children(recursive=True) if self.alive else []
        except psutil.Error:
            return []
        self._known.update(found)
        return found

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
            # The guard leaves nothing, unless it was itself killed.
            for member in self._known:
                with suppress(psutil.Error):
                    if member.is_running() and os.getpgid(member.pid) == self._group:
                        os.killpg(self._group, signal.SIGKILL)
                    member.kill()
