"""All of a study's arithmetic about time."""

import asyncio
import math
import statistics
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from autotune.records import Trial
from autotune.spec.limits import format_seconds, parse_seconds
from autotune.spec.study import StudySpec

_PROBES_IN_A_BUDGET = 80
_WINDOW_RANGE_S = (1.0, 60.0)
_SHUTDOWN_SHARE, _SHUTDOWN_S = 0.05, 10
_REMEMBERED = 20
_PROBES_IN_A_LAUNCH = 2
# A large gain takes two relaunches, one after the other. A small one takes many more, if this share allows.
_FEWEST_RELAUNCHES, _MOST_RELAUNCHES, _RESERVE_SHARE = 2, 12, 1 / 3
_SLACK = 1.25  # On what the user is told that a study needs.


class OutOfTime(Exception):
    """The budget has no room for the next step."""


class Budget:
    """Learns how long each kind of step takes as the study goes. Until then, it takes them to be quick."""

    def __init__(self, spec: StudySpec, clock: Callable[[], float], spent_s: float, earlier: Iterable[Trial]) -> None:
        self.total_s, self._clock, self._zero = spec.budget_s, clock, clock() - spent_s
        self.end_s = self.total_s - min(_SHUTDOWN_SHARE * self.total_s, _SHUTDOWN_S)
        # The longest window of one probe.
        self.window_s = min(max(self.total_s / _PROBES_IN_A_BUDGET, _WINDOW_RANGE_S[0]), _WINDOW_RANGE_S[1])
        if spec.probe_time:
            self.window_s = parse_seconds(spec.probe_time, "probe_time")
        self._starts: dict[bool, deque[float]] = {warm: deque(maxlen=_REMEMBERED) for warm in (False, True)}
        self._probes: deque[float] = deque(maxlen=_REMEMBERED)
        self._adjustments: deque[float] = deque(maxlen=_REMEMBERED)
        # When each compile key was first started.
        self._compiled: dict[str, float] = {}
        for trial in earlier:
            if trial.startup and trial.startup.seconds:
                self._starts[trial.role == "confirmation"].append(trial.startup.seconds)

    @property
    def now(self) -> float:
        """Seconds spent, those of earlier runs included."""
        return self._clock() - self._zero

    @property
    def left_s(self) -> float:
        return self.end_s - self.now

    def is_warm(self, compile_key: str) -> bool:
        """Whether a start would find its kernels compiled."""
        return compile_key in self._compiled

    def started(self, seconds: float, compile_key: str) -> None:
        self._starts[self._compiled.setdefault(compile_key, self.now) <= self.now - seconds].append(seconds)

    def adjusted(self, seconds: float) -> None:
        self._adjustments.append(seconds)

    def probed(self, seconds: float) -> None:
        self._probes.append(seconds)

    def start_s(self, warm: bool = False) -> float:
        return statistics.median(self._starts[warm] or self._starts[not warm] or [0])

    @property
    def probe_s(self) -> float:
        return statistics.median(self._probes or [self.window_s])

    def launch_s(self, warm: bool = False) -> float:
        """The expected seconds of a launch with its probes."""
        return self.start_s(warm) + _PROBES_IN_A_LAUNCH * self.probe_s

    @property
    def live_change_s(self) -> float:
        """The expected seconds of a change to a running engine, with its probes."""
        return statistics.median(self._adjustments or [0]) + _PROBES_IN_A_LAUNCH * self.probe_s

    def reserve_s(self, has_tried: bool, has_challenger: bool) -> float:
        """What the search must leave for the confirmation. With nothing to confirm, time that is kept is lost."""
        if not has_tried:
            return 0
        least, most = (count * self.launch_s() for count in (_FEWEST_RELAUNCHES, _MOST_RELAUNCHES))
        return min(max(_RESERVE_SHARE * self.end_s, least), most) if has_challenger else least

    def allows(self, seconds: float, reserve_s: float = 0) -> bool:
        return seconds + reserve_s <= self.left_s

    def allows_launch(self, reserve_s: float = 0, warm: bool = False) -> bool:
        """With nothing to keep time for, a start and a single probe are worth having."""
        return self.allows(self.launch_s(warm) if reserve_s else self.start_s(warm) + self.probe_s, reserve_s)

    def allows_probe(self, reserve_s: float = 0) -> bool:
        return self.allows(self.probe_s, reserve_s)

    def needed_s(self, launches: int) -> float:
        """The whole budget with which this many more launches, and then a confirmation, would fit."""
        start_s = self.start_s() or self.now  # The first start was cut off, so it takes that long at least.
        launch_s = start_s + (_PROBES_IN_A_LAUNCH + 1) * self.probe_s
        return self.now + _SLACK * (launches + _FEWEST_RELAUNCHES) * launch_s + _SHUTDOWN_S

    def shortfall(self) -> str | None:
        """After the first start: a warning, if a few candidates and a confirmation will not fit."""
        if self.allows((1 + _FEWEST_RELAUNCHES) * self.launch_s()):
            return None
        return (
            f"The engine took {format_seconds(self.start_s())} to start, so the budget leaves no time to try other "
            "settings and confirm one. Stop with Ctrl-C, and run the same command with "
            f"--budget {rounded_up(self.needed_s(3))}."
        )

    @asynccontextmanager
    async def enforced(self, reserve_s: float = 0) -> AsyncIterator[None]:
        """Cuts its block off with `OutOfTime` when only the reserve is left."""
        try:
            async with asyncio.timeout(self.left_s - reserve_s) as limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            raise OutOfTime from None


def rounded_up(seconds: float) -> str:
    return format_seconds(60 * math.ceil(seconds / 60) if seconds > 60 else math.ceil(seconds))
