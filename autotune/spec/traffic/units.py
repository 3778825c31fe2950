"""The units that a file does not state: of its times, its delays and its blocks."""

import math
from collections.abc import Iterable

from autotune.errors import InputError
from autotune.spec.columns import UNITS_S, Columns
from autotune.spec.traffic.fields import Cell, meaning_of
from autotune.spec.traffic.values import date_s, number
from autotune.spec.workload import TRACE_BLOCK_TOKENS, Row

# From 2001 to 2100. A time since 1970 falls into this range in one unit at the most.
_EPOCH_S = (1e9, 4.1e9)
# A spreadsheet counts days from 1900.
_SHEET_DAYS = (30_000, 70_000)
_BAILIAN_BLOCK_TOKENS = 16
_BLOCK_SIZES = [1 << power for power in range(10)]
_MAX_SPELLINGS = 1000


class Units:
    """Watches the records go by, and then tells the units by their columns and values."""

    def __init__(self, columns: Columns) -> None:
        self.block_tokens = columns.block_tokens
        self.notes: list[str] = []
        self._stated = dict(columns.units)
        self._columns: dict[str, str] = {}
        self._spellings: set[str] = set()
        self._has_dates = False

    def look_at(self, names: Iterable[str]) -> None:
        if len(self._spellings) < _MAX_SPELLINGS:
            self._spellings.update(meaning_of(name).spelling for name in names)

    def time(self, cell: Cell | None) -> float | None:
        if cell is None or (found := self._number("timestamp", cell)) is not None:
            return found if cell else None
        self._has_dates = True
        return date_s(cell.value)

    def delay(self, cell: Cell | None) -> float | None:
        found = self._number("delay", cell) if cell else None
        if cell and (found is None or found < 0):
            raise InputError(f"{cell.column} is {cell.value!r:.40}, which is no delay. Write a number from 0 up.")
        return found

    def of_times(self, times: list[float]) -> float:
        """In seconds."""
        low, high = min(times), max(times)
        if self._has_dates or low == high:
            return 1
        if unit := self._stated.get("timestamp"):
            return UNITS_S[unit]
        for unit_s in UNITS_S["s"], UNITS_S["ms"], UNITS_S["us"], UNITS_S["ns"]:
            if _EPOCH_S[0] <= low * unit_s and high * unit_s < _EPOCH_S[1]:
                return unit_s
        if "contexttokens" in self._spellings and _SHEET_DAYS[0] < low < _SHEET_DAYS[1] and low % 1:
            raise InputError(f"{low} looks like a spreadsheet's count of days. Export the times as dates.")
        if (unit := self._usual_unit(times)) is None:
            raise self._unclear("timestamp", f"goes from {low:g} to {high:g}")
        self.notes.append(
            f"{self._columns['timestamp']} was read in {unit}, so the requests span "
            f"{(high - low) * UNITS_S[unit]:,.6g} s. --columns timestamp=UNIT gives another unit."
        )
        return UNITS_S[unit]

    def of_delays(self, delays: list[float]) -> float:
        if (unit := self._stated.get("delay")) or not any(delays):
            return UNITS_S[unit or "s"]
        is_aiperfs = self._spellings & {"sessionid", "turns", "textinput", "inputlength", "outputlength"}
        if not is_aiperfs or meaning_of(self._columns["delay"]).spelling != "delay":
            raise self._unclear("delay", f"goes up to {max(delays):g}")
        self.notes.append("delay was read in ms, as AIPerf writes it. --columns delay=UNIT gives another unit.")
        return UNITS_S["ms"]

    def of_blocks(self, rows: list[Row]) -> int:
        """The tokens that one of the hash ids stands for. They may name only the beginning of a prompt."""
        sized = [(row.input_tokens, len(row.blocks)) for row in rows if row.blocks and row.input_tokens]
        if self.block_tokens or not sized:
            return self.block_tokens or TRACE_BLOCK_TOKENS
        is_bailians = "parentchatid" in self._spellings
        if not is_bailians and all((ids - 1) * TRACE_BLOCK_TOKENS <= tokens for tokens, ids in sized):
            return TRACE_BLOCK_TOKENS
        for rounded in math.ceil, math.floor:
            fitting = [size for size in _BLOCK_SIZES if all(rounded(tokens / size) == ids for tokens, ids in sized)]
            if len(fitting) == 1:
                return fitting[0]
        if is_bailians:
            return _BAILIAN_BLOCK_TOKENS
        raise InputError(
            "The lengths do not show how many tokens one of its hash_ids stands for. "
            "Say it, as in --columns block_tokens=16."
        )

    def _usual_unit(self, times: list[float]) -> str | None:
        """Seconds, but for Mooncake's and AIPerf's columns. Other tools write those in seconds, with fractions."""
        if max(times) >= _EPOCH_S[0]:
            return None
        if "parentchatid" in self._spellings:
            return "s"
        if self._spellings & {"textinput", "texts", "payload", "turns"}:
            return "ms"
        if "inputlength" in self._spellings:
            is_mooncakes = self.block_tokens in (None, TRACE_BLOCK_TOKENS) and all(time % 1 == 0 for time in times)
            return "ms" if is_mooncakes else None
        return None if "outputlength" in self._spellings and "text" in self._spellings else "s"

    def _number(self, field: str, cell: Cell) -> float | None:
        self._columns[field] = cell.column[:60]
        if cell.meaning.unit:
            self._stated.setdefault(field, cell.meaning.unit)
        return number(cell.value)

    def _unclear(self, field: str, evidence: str) -> InputError:
        return InputError(
            f"{self._columns[field]} {evidence}, which could be seconds or a smaller unit. "
            f"Say which with --columns {field}=UNIT: {', '.join(UNITS_S)}."
        )
