"""Streams a JSON, JSONL, CSV, Parquet or plain text file in batches, whose records are parsed only when needed."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import ijson
import msgspec

from autotune.errors import InputError
from autotune.spec.traffic.fields import meaning_of
from autotune.spec.traffic.values import AmbiguousError

MAX_LINE_CHARACTERS = 2**24
MAX_DEPTH = 100
TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} levels deep. Flatten it."
_LINES_BEFORE_HEADER = 30
_BATCH_CHARACTERS = 2**17
_STEPS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_LISTS = ("data", "requests", "prompts", "rows", "items", "records")
_EVENTS_BEFORE_LIST = 1000

IsColumn = Callable[[str], bool]


@dataclass
class Batch:
    """Neighbouring records. `kind` and `numbers` name their places, as in line 7."""

    kind: str
    numbers: Sequence[int]
    items: Any

    def record(self, index: int) -> dict[str, Any]:
        return _named(self.items[index])

    def column(self, name: str) -> Sequence[Any]:
        return list(map(dict.get, self._records, itertools.repeat(name)))

    @cached_property
    def _records(self) -> list[dict[str, Any]]:
        return list(map(_named, self.items))


class _JsonLines(Batch):
    def record(self, index: int) -> dict[str, Any]:
        try:  # Python writes NaN, which only its own parser reads.
            return _named(json.loads(self.items[index].strip().lstrip("\ufeff").removesuffix(",")))
        except ValueError as error:
            raise InputError(f"{getattr(error, 'msg', error)}. Each line must be one whole JSON value.") from None

    @cached_property
    def _records(self) -> list[dict[str, Any]]:
        with suppress(msgspec.DecodeError, RecursionError):
            return list(map(msgspec.json.Decoder(dict[str, Any]).decode, self.items))
        records: list[dict[str, Any]] = [{} for _ in self.items]
        for index in range(len(records)):
            with suppress(InputError, RecursionError):
                records[index] = self.record(index)
        return records


@dataclass
class _Table(Batch):
    separator: str
    names: list[str]

    def record(self, index: int) -> dict[str, Any]:
        cells = next(_cells([line := self.items[index]], self.separator))
        if any(cell.strip() for cell in cells[len(self.names) :]):
            # The commas of 1,200 would cost the sample just its long requests.
            kind = AmbiguousError if re.search(r"\d,\d{3}\b", line) else InputError
            raise kind(f"it has more cells than the header. Quote values that hold {self.separator!r}.")
        if len(cells) > 1 and cells[0].strip(" :").lower() in ("total", "totals", "grand total", "sum"):
            raise InputError("it holds a spreadsheet's totals.")
        return {} if cells == self.names else dict(zip(self.names, cells, strict=False))

    def column(self, name: str) -> Sequence[Any]:
        return self._columns.get(name) or [None] * len(self.items)

    @cached_property
    def _columns(self) -> dict[str, Sequence[Any]]:
        text, width = self.separator.join(self.items), len(self.names)
        if '"' not in text and len(cells := text.split(self.separator)) == width * len(self.items):  # Much quicker.
            return {name: cells[place::width] for place, name in enumerate(self.names)}
        return dict(zip(self.names, itertools.zip_longest(*_cells(self.items, self.separator)), strict=False))


class _Arrow(Batch):
    def record(self, index: int) -> dict[str, Any]:
        return _named(self.items.slice(index, 1).to_pylist()[0])

    def column(self, name: str) -> Sequence[Any]:
        return list(self.items[name].to_pylist()) if name in self.items.schema.names else [None] * len(self.numbers)


def _named(record: Any) -> dict[str, Any]:
    return record if isinstance(record, dict) else {"messages" if isinstance(record, list) else "prompt": record}


def is_parquet(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"PAR1"
    return False


def parquet_batches(path: Path) -> Iterator[Batch]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            # Python's own times have no nanoseconds.
            is_time, micros = pyarrow.types.is_timestamp, pyarrow.timestamp("us")
            schema = pyarrow.schema(
                each.with_type(micros) if is_time(each.type) else each for each in file.schema_arrow
            )
            rows, number = max(_BATCH_CHARACTERS * file.metadata.num_rows // path.stat().st_size // 16, 32), 1
            for batch in file.iter_batches(min(rows, 2048), use_threads=False):
                yield _Arrow("row", range(number, number := number + len(batch)), batch.cast(schema, safe=False))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        problem = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"It cannot be read as Parquet: {problem}. Fetch or export it again.") from None


def text_batches(file: IO[str], path: Path, is_column: IsColumn) -> Iterator[Batch]:
    file.seek(0)
    head = file.read(2**16).lstrip()
    file.seek(0)
    first_line = head.partition("\n")[0].rstrip()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if head.startswith(("PK\x03\x04", "PAR1")) or "\0" in head:
        raise InputError("This is a binary file. Export it as CSV, JSONL or Parquet.")
    is_chat = suffix == ".jsonl" and re.match(r'\[\s*\{\s*"(role|from|content)".*\]$', first_line)
    if wrapper := _wrapper(head, is_column):
        return _json(file, f"{wrapper}.item")
    if first_line == "{" or (re.match(r'\[\s*([{"\[\]]|$)', head) and not is_chat):
        return _json(file, "" if first_line == "{" else "item")
    if head.startswith("{") or suffix == ".jsonl":
        return (_JsonLines("line", *lines) for lines in _chunks(file))
    if suffix == ".txt" and not _is_plain_header(first_line, is_column):
        return (Batch("line", numbers, list(map(str.strip, lines))) for numbers, lines in _chunks(file))
    return _table(file, is_column)


def _wrapper(head: str, is_column: IsColumn) -> str | None:
    """The key of the list of records, if one object holds them all and is no request itself."""
    found, key, depth = None, "", 0
    with suppress(ijson.JSONError):
        for event, value in itertools.islice(ijson.basic_parse(head.encode()), _EVENTS_BEFORE_LIST):
            depth += _STEPS.get(event, 0)
            if event == "map_key" and (is_column(key := value) if depth == 1 else value == "embedding"):
                return None
            found = found or (key if (event, depth) == ("start_array", 2) and key.lower() in _LISTS else None)
    return found


def _line(file: IO[str]) -> str:
    if len(line := file.readline(MAX_LINE_CHARACTERS)) == MAX_LINE_CHARACTERS:
        raise InputError("A line is over the limit of 16 MiB. Put one request on each line.")
    return line


def _chunks(file: IO[str], number: int = 1, separator: str = "") -> Iterator[tuple[Sequence[int], list[str]]]:
    """Lines that are not blank, with their numbers. In a table, a row of several lines counts as one."""
    while text := file.read(_BATCH_CHARACTERS) + _line(file):
        lines = text.removesuffix("\n").split("\n")
        numbers: Sequence[int] = range(number, number + len(lines) + 1)
        if separator and '"' in text:
            lines = list(_whole_rows(lines, file, separator, number))
            numbers = list(itertools.accumulate((row.count("\n") + 1 for row in lines), initial=number))
        number, filled = numbers[-1], list(map(str.strip, lines, itertools.repeat(f'{separator}" \t\xa0')))
        if not all(filled):
            numbers, lines = list(itertools.compress(numbers, filled)), list(itertools.compress(lines, filled))
        if lines:
            yield numbers[: len(lines)], lines


class _Feed:
    """ijson reads bytes, whatever the file's own encoding was. It has no limits of its own."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self.since_batch = 0

    def read(self, size: int) -> bytes:
        self.since_batch += size
        if self.since_batch > MAX_LINE_CHARACTERS + _BATCH_CHARACTERS:
            raise InputError("it is over the limit of 16 MiB. Make the file a list of requests, or JSONL.")
        return self._file.read(size).encode()

    def events(self) -> Iterator[tuple[str, Any]]:
        depth = 0
        for event in ijson.basic_parse(self, use_float=True, multiple_values=True):
            depth += _STEPS.get(event[0], 0)
            if depth > MAX_DEPTH:
                raise InputError(TOO_DEEP)
            yield event


def _json(file: IO[str], prefix: str) -> Iterator[Batch]:
    number, feed, items = 1, _Feed(file), []
    try:
        for item in ijson.items(ijson.parse(feed.events()), prefix):
            items.append(item)
            if feed.since_batch > _BATCH_CHARACTERS:
                yield Batch("item", range(number, number := number + len(items)), items)
                feed.since_batch, items = 0, []
    except InputError as error:
        raise InputError(f"item {number + len(items)}: {error}") from None
    except ijson.JSONError as error:
        problem = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"item {number + len(items)}: {problem}. Mend the JSON there.") from None
    if items:
        yield Batch("item", range(number, number + len(items)), items)


def _cells(lines: Any, separator: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _header(line: str, is_column: IsColumn) -> tuple[str, list[str]] | None:
    """The separator and the column names, if this line names a column that we know."""
    splits = [(separator, next(_cells([line], separator), [])) for separator in ",;\t|"]
    separator, names = max(splits, key=lambda split: sum(map(is_column, split[1])))
    return (separator, names) if any(map(is_column, names)) else None


def _is_plain_header(line: str, is_column: IsColumn) -> bool:
    """Where it could as well be a prompt, such as "Text, audio or video?"."""
    if (header := _header(line, is_column)) is None or re.search(r"[.?!]\s*$", line):
        return False
    known = [name for name in header[1] if is_column(name) or meaning_of(name).field]
    return len(known) >= min(2, len(header[1])) or " " not in line


def _table(file: IO[str], is_column: IsColumn) -> Iterator[Batch]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    headers = ((number, _header(_line(file), is_column)) for number in range(1, _LINES_BEFORE_HEADER + 1))
    number, header = next(((number, found) for number, found in headers if found), (0, None))
    if header is None:
        raise InputError(
            "No header names a prompt or a length. Use the columns prompt, or input_tokens and output_tokens; "
            "or name yours, as in --columns prompt=NAME."
        )
    separator, names = header
    if twice := next((name for name in names if meaning_of(name).field and names.count(name) > 1), None):
        raise InputError(f"line {number}: two columns are named {twice}. Rename the one that is not meant.")
    return (_Table("line", *rows, separator, names) for rows in _chunks(file, number + 1, separator))


def _whole_rows(lines: list[str], file: IO[str], separator: str, number: int) -> Iterator[str]:
    """The last may go on in the file. A stray quote is let pass, unless it swallows a line's end."""
    held: list[str] = []
    end = number + len(lines)

    def holding() -> Iterator[str]:
        # The last is empty, so that a quote that is open at the end of the file takes in a further line too.
        for line in itertools.chain(lines, iter(lambda: _line(file), ""), [""]):
            held.append(line.removesuffix("\n"))
            yield line

    rows = _cells(holding(), separator)
    try:
        while number < end:
            next(rows)
            if len(held) > 1:
                next(_cells(map(str.rstrip, held), separator, strict=True))
            yield "\n".join(held)
            number += len(held)
            held.clear()
    except csv.Error:
        raise InputError(
            f'line {number}: a quote is opened and not closed. Close it, and write a quote inside a value as "".'
        ) from None
