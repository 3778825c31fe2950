"""Tells a slow start from one that hangs."""

import re
from collections.abc import Iterable
from contextlib import suppress

import psutil

from autotune.measure.runtime.process import Process

_BUSY_CORES = 0.2
_GROWTH_BYTES = 2**26
_SILENT_STALLS = 4  # A deadlocked collective spins on the CPU, so busy silence has a limit too.
_CUDA_COMPILERS = {"nvcc", "cicc", "ptxas", "cudafe++", "nvlink", "fatbinary"}
_COMPILERS = {*_CUDA_COMPILERS, "cc1", "cc1plus", "clang", "clang++"}
# What differs between two lines that say the same: dates, times, durations, rates, and the ports of our own polls.
_PASSING = re.compile(
    r"\b(\d{4}[-/])?\d\d-\d\d(?=[ T]\d)|\b[IWE]\d{4}\b|\d*(:\d+)+([.,]\d+)?"
    r"|\b\d+(\.\d+)? ?(m?s|secs?|seconds?|mins?|minutes?|\w*/s)\b"
)


class Progress:
    """A start makes progress while it logs something new or a compiler runs, and for a while if it only works."""

    def __init__(self, process: Process, stall_s: float, now: float) -> None:
        self._process, self._stall_s = process, stall_s
        self._heard: set[int] = set()
        self._work = (0.0, 0)
        self.advanced = self._worked = self._looked = now

    def hear(self, log: str, now: float) -> None:
        """An engine that waits may say so for ever. A progress bar ends its lines with a carriage return."""
        lines = {hash(_PASSING.sub("", line).strip()) for line in log.splitlines()}
        if lines - self._heard:
            self._heard |= lines
            self.advanced = now

    def has_stalled(self, now: float) -> bool:
        if now - self._looked > min(self._stall_s / 4, 2):
            before, self._work = self._work, self._process.work_done()
            is_busy = self._work[0] - before[0] > _BUSY_CORES * (now - self._looked)
            if is_busy or self._work[1] - before[1] > _GROWTH_BYTES:
                self._worked = now
            # FlashInfer builds under one lock, so a start may wait idle while another launch compiles for both.
            is_waiting = now - self.advanced > self._stall_s / 2 and _any_named(psutil.process_iter(), _CUDA_COMPILERS)
            if is_waiting or (is_busy and _any_named(self._process.members(), _COMPILERS)):
                self.advanced = now
            self._looked = now
        idle_s = now - max(self.advanced, self._worked)
        return idle_s > self._stall_s or now - self.advanced > _SILENT_STALLS * self._stall_s


def _any_named(processes: Iterable[psutil.Process], names: set[str]) -> bool:
    for process in processes:
        with suppress(psutil.Error):
            if process.name() in names:
                return True
    return False
