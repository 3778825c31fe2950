"""A quick pass over a whole file, for each record's time, session and rough lengths."""

import pickle
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from autotune.errors import InputError
from autotune.spec.columns import Columns
from autotune.spec.traffic.fields import Cell, Fields, Way, meaning_of
from autotune.spec.traffic.records import Batch
from autotune.spec.traffic.times import Clock
from autotune.spec.traffic.values import MAX_TOKENS, count, name_of, nested

# Lengths are held in 16 bits, which in this unit reach 16 million tokens.
UNIT_TOKENS = 256
_ASKED = ("prompt", "instruction", "context", "system", "messages", "turns", "history", "tools", "documents")
_FIRST_RECORDS = 100
_CHARACTERS_PER_TOKEN = 4
_IMAGE = 0.25  # What a character of an image costs to hold, beside one of text, which also becomes tokens.


class Survey:
    """A few records of each batch are read in full, to learn where the fields are. Those are then read as columns."""

    def __init__(self, batches: Iterable[Batch], columns: Columns, clock: Clock) -> None:
        self.spellings: set[str] = set()
        self.characters = 0.0
        self._cells: dict[str, dict[Way, Cell]] = defaultdict(dict)
        times, sessions = _Growing(np.float64, np.nan), _Growing(np.uint16)
        inputs, outputs, start = _Growing(np.float16), _Growing(np.float16), 0
        for batch in batches:
            last = len(batch.numbers) - 1
            for index in (0, last) if start else (*range(min(last, _FIRST_RECORDS)), last):
                with suppress(InputError, RecursionError):
                    self._learn(batch.record(index), columns, clock)
            asked, answered = self._sizes(batch, *_ASKED), self._sizes(batch, "reply", "answer")
            pictured = self._sizes(batch, "images") * _IMAGE
            self.characters += asked.sum() + answered.sum() + pictured.sum() + self._sizes(batch, "hash_ids").sum()
            produced = self._counts(batch, "output_tokens")
            produced = np.where(produced, produced, answered / _CHARACTERS_PER_TOKEN)
            counted = self._counts(batch, "input_tokens")
            inputs.put(start, np.where(asked, asked / _CHARACTERS_PER_TOKEN, counted) / UNIT_TOKENS)
            outputs.put(start, (produced if produced.any() else self._counts(batch, "cap")) / UNIT_TOKENS)
            if values := self._best(batch, "timestamp"):
                times.put(start, clock.read(values))
            if values := self._best(batch, "session"):
                sessions.put(start, list(map(_digest, values)))
            start += last + 1
        # The lengths are 0 where they are unknown. The others are empty if no record has them.
        self.inputs, self.outputs, self.times, self.sessions = (
            each.array for each in (inputs, outputs, times, sessions)
        )

    def has(self, *fields: str) -> bool:
        return any(self._cells[field] for field in fields)

    def _learn(self, record: dict[str, Any], columns: Columns, clock: Clock) -> None:
        self.spellings.update(filter(None, (meaning_of(name).field and meaning_of(name).spelling for name in record)))
        fields = Fields(record, columns)
        for cell in fields:
            if cell.meaning.field:
                self._cells[cell.meaning.field].setdefault(cell.path, cell._replace(value=None))
        clock.look_at(fields)

    def _best(self, batch: Batch, field: str) -> Sequence[Any]:
        cell = min(self._cells[field].values(), key=lambda cell: cell.order, default=None)
        return _column(batch, cell.path) if cell else ()

    def _counts(self, batch: Batch, field: str) -> NDArray[np.float64]:
        most = np.zeros(len(batch.numbers))
        for values in (_column(batch, path) for path in self._cells[field]):
            try:
                counts = np.array(msgspec.convert(values, list[float], strict=False))
            except msgspec.ValidationError:
                counts = np.fromiter(map(_rough_count, values), float)
            most = np.maximum(most, np.where(counts <= MAX_TOKENS, counts, 0))
        return most

    def _sizes(self, batch: Batch, *fields: str) -> NDArray[np.float64]:
        """In characters. A column that may hold something else, such as `user`, counts only where no other does."""
        cells = [cell for field in fields for cell in self._cells[field].values()]
        doubtful = [cell for cell in cells if cell.meaning.field == "prompt" and cell.meaning.rank > 0]
        cells = [cell for cell in cells if cell not in doubtful] if self.has("input_tokens") else cells
        sizes = (np.fromiter(map(_size, _column(batch, cell.path)), float) for cell in cells)
        return sum(sizes, np.zeros(len(batch.numbers)))


class _Growing:
    """An array that grows in place, since a list of pieces would need twice the memory to be joined."""

    def __init__(self, kind: type[np.generic], missing: float = 0) -> None:
        self._kind, self._missing, self._data = kind, missing, bytearray()

    def put(self, start: int, values: ArrayLike) -> None:
        self._data += np.full(start - len(self.array), self._missing, self._kind).tobytes()
        self._data += np.asarray(values, self._kind).tobytes()

    @property
    def array(self) -> NDArray[Any]:
        return np.frombuffer(self._data, self._kind)


def _column(batch: Batch, path: Way) -> Sequence[Any]:
    values = batch.column(str(path[0]))
    for step in path[1:]:
        values = [_within(value, step) for value in values]
    return values


def _within(value: Any, step: str | int) -> Any:
    try:
        return (nested(value) if type(value) is str else value)[step]
    except (LookupError, TypeError, RecursionError):
        return None


def _rough_count(value: object) -> int:
    try:
        return count(value) or 0
    except InputError:
        return 0


def _size(value: object) -> float:
    if isinstance(value, str) or not value:
        return len(str(value or ""))
    with suppress(RecursionError):
        packed = pickle.dumps(value)  # The quickest way to the size of anything nested.
        return len(packed) * (_IMAGE if b"base64" in packed else 1)
    return 0


def _digest(session: object) -> int:
    return zlib.crc32((name_of(session) or "").encode(errors="replace")) % 2**16
