"""When a file's requests came: the unit of its times, its rates, and its busiest stretch."""

import itertools
import math
import operator
import re
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from autotune.errors import InputError
from autotune.spec.columns import UNITS_S, Columns
from autotune.spec.traffic.fields import Fields
from autotune.spec.traffic.values import number
from autotune.spec.workload import Rates

Times = NDArray[np.float64]

_EPOCH = datetime(1970, 1, 1)
# From 2001 to 2100. A time since 1970 falls into this range in one unit at the most.
_EPOCH_S = (1e9, 4.1e9)
# The same years as a spreadsheet counts them, in days from 1900.
_SHEET_DAYS = (36_892, 73_050)
_PEAK_S = 60.0
_DAY_AND_MONTH = re.compile(r"(\d\d?)[/-](\d\d?)[/-]\d{2,4}\b")


class Clock:
    """Reads a column of times, as numbers in the file's own unit. `doubt` says why they cannot be used."""

    def __init__(self, columns: Columns) -> None:
        self.column, self.doubt = "", ""
        self.unit = columns.units.get("timestamp")
        self.has_dates = False
        # The first two numbers of dates such as 1/2/2024.
        self._pairs: set[tuple[int, int]] = set()

    def look_at(self, fields: Fields) -> None:
        try:
            if (cell := fields.take_cell("timestamp")) and not self.column:
                self.column, self.unit = cell.name, self.unit or cell.meaning.unit
        except InputError as error:
            self.doubt = str(error)

    def read(self, values: Sequence[Any]) -> Times:
        """NaN for what is no time. Nearly every file takes one of the two quick ways."""
        with suppress(msgspec.ValidationError):
            return np.array(msgspec.convert(values, list[float], strict=False))
        with suppress(TypeError, ValueError):
            dates = values if isinstance(values[0], datetime) else list(map(datetime.fromisoformat, values))
            since = map(operator.sub, dates, itertools.repeat(_EPOCH.replace(tzinfo=dates[0].tzinfo and UTC)))
            times, self.has_dates = np.fromiter(map(timedelta.total_seconds, since), float), True
            return times
        return np.fromiter(map(self._time, values), float)

    def must_read_again(self) -> bool:
        """Whether a date such as 13/2/2024 has shown, too late, that the day comes first."""
        if self.unit in ("dmy", "mdy") or not self._pairs:
            return False
        days, months = map(max, zip(*self._pairs, strict=True))
        if days > 12:
            self.unit = "dmy"
        elif months <= 12 and len(self._pairs) > 1:
            self.doubt = (
                f"{self.column} has dates such as {'/'.join(map(str, min(self._pairs)))}, whose day could come first "
                "or second. Say which with --columns timestamp=dmy or timestamp=mdy."
            )
        return self.unit == "dmy"

    def _time(self, value: object) -> float:
        if (found := number(value)) is not None:
            return found
        text = str(value).strip()[:60]
        if pair := _DAY_AND_MONTH.match(text):
            self._pairs.add((int(pair[1]), int(pair[2])))
        found = _date_s(text, bool(pair and self.unit == "dmy") or bool(re.match(r"\d\d?\.", text)))
        self.has_dates |= not math.isnan(found)
        return found


@lru_cache(maxsize=4096)
def _date_s(text: str, is_day_first: bool) -> float:
    from dateutil.parser import parse

    # A spreadsheet shows a time as 15:46.7, in minutes, which would be taken for hours.
    if re.search(r"\d{4}|\d[/.-]\d+[/.-]\d|\d:\d\d:\d\d", text):
        with suppress(ValueError, ArithmeticError):
            date = parse(
                text, default=datetime(2001, 1, 1), dayfirst=is_day_first, tzinfos=lambda _, offset: offset or 0
            )
            return float(date.replace(tzinfo=date.tzinfo or UTC).timestamp())
    return math.nan


@dataclass(frozen=True)
class Arrivals:
    """All the usable times of a file, in order and in its own unit."""

    times: Times
    unit_s: float
    notes: list[str]

    @classmethod
    def of(cls, times: Times, clock: Clock, spellings: Set[str], has_small_blocks: bool) -> "Arrivals":
        """Sorts `times` in place."""
        if clock.doubt:
            raise InputError(clock.doubt)
        times.sort()
        known = times[times.searchsorted(-np.inf, "right") : times.searchsorted(np.inf)]
        if 2 * len(known) <= len(times):
            raise InputError(
                f"{clock.column} holds a time in only {len(known):,} of {len(times):,} records. "
                "Write seconds (12.5) or dates (2024-05-31 13:45:00)."
            )
        middle, positive = known[len(known) // 2], known[known.searchsorted(0, "right") :]
        if middle >= _EPOCH_S[0] * (1 if clock.unit in (None, "s") or clock.has_dates else 1e6) or _is_days(positive):
            # A missing date is often written as 0, or as the year 1 or 9999.
            known = known[known.searchsorted(middle / 2) : known.searchsorted(middle * 2)]
        if clock.has_dates or known[0] == known[-1] or clock.unit in UNITS_S:
            return cls(known, 1 if clock.has_dates else UNITS_S.get(clock.unit or "s", 1), [])
        for unit in "s", "ms", "us", "ns":
            if _EPOCH_S[0] <= known[0] * UNITS_S[unit] and known[-1] * UNITS_S[unit] < _EPOCH_S[1]:
                return cls(known, UNITS_S[unit], [])
        if (usual := _usual_unit(known, spellings, has_small_blocks)) is None:
            raise InputError(
                f"{clock.column} goes from {known[0]:.10g} to {known[-1]:.10g}, in a unit that is not clear. "
                f"Say which with --columns timestamp=UNIT: {', '.join(UNITS_S)}."
            )
        note = f"{clock.column} was read in {usual}. --columns timestamp=UNIT gives another unit."
        return cls(known, UNITS_S[usual], [note])

    @property
    def rates(self) -> Rates | None:
        if not (span_s := float(self.times[-1] - self.times[0]) * self.unit_s):
            return None
        _, count, window_s = self._peak()
        mean = (len(self.times) - 1) / span_s
        return Rates(len(self.times), span_s, mean, max(count / window_s, mean) if span_s > window_s else mean)

    def around_peak(self, count: int) -> Times:
        """This many consecutive times, centred on the busiest minute."""
        first, within, _ = self._peak()
        start = min(max(first - (count - within) // 2, 0), len(self.times) - count)
        return self.times[start : start + count]

    def _peak(self) -> tuple[int, int, float]:
        """The place at which the busiest minute starts, its requests, and its seconds: more, if the clock is coarse."""
        stride = len(self.times) // 100_000 + 1
        starts = self.times[::stride]
        gaps = np.diff(starts)
        window = max(_PEAK_S / self.unit_s, gaps[gaps > 0].min(initial=starts[-1] - starts[0]))
        firsts = self.times.searchsorted(starts)
        counts = self.times.searchsorted(starts + window * 0.9999) - firsts
        return int(firsts[counts.argmax()]), int(counts.max()), float(window * self.unit_s)


def _is_days(times: Times) -> bool:
    """Whether they may be a spreadsheet's."""
    is_in_range = len(times) and _SHEET_DAYS[0] < times[0] and times[-1] < min(_SHEET_DAYS[1], times[0] + 366)
    return bool(is_in_range and (times[:1000] % 1).any())


def _usual_unit(times: Times, spellings: Set[str], has_small_blocks: bool) -> str | None:
    """Seconds, but for Mooncake's and AIPerf's columns. Other tools write those in seconds, with fractions."""
    if _is_days(times):  # They may also be the seconds since midnight, but no log lasts less than one.
        return "days" if times[-1] - times[0] < 1 else None
    if times[-1] >= _EPOCH_S[0]:
        return None
    if "parentchatid" in spellings:
        return "s"
    if spellings & {"textinput", "texts", "payload", "turns"}:
        return "ms"
    if "inputlength" in spellings:
        return None if has_small_blocks or (times[:1000] % 1).any() else "ms"
    return None if "outputlength" in spellings and "text" in spellings else "s"
