"""Streams the records of a JSON, JSONL, CSV, Parquet or plain text file, each with its place for error messages."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import ijson
import msgspec

from autotune.errors import InputError
from autotune.spec.files import open_text
from autotune.spec.traffic.fields import meaning_of

MAX_LINE_CHARACTERS = 2**24
MAX_DEPTH = 100
TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} levels deep. Flatten it."
_LINES_BEFORE_HEADER = 30
_PARQUET_ROWS, _PARQUET_BUFFER_BYTES = 32, 2**20
_STEPS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_LISTS = "data|requests|prompts|rows|items|records"
_WRAPPER = re.compile(rf'\{{\s*"({_LISTS})"\s*:\s*\[', re.IGNORECASE)
# The list may follow plain values, such as a version.
_LATE_WRAPPER = re.compile(
    rf'\{{(?P<before>(?:\s*"\w+"\s*:\s*(?:"[^"\\]*"|[\w.-]+)\s*,)++)\s*"({_LISTS})"\s*:\s*\[\s*\{{'
)
_EMBEDDINGS = re.compile(r'[^\[]*\[\s*\{[^\[\]]*"embedding"')

Records = Iterator[tuple[str, Any]]
IsColumn = Callable[[str], bool]


def is_parquet(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"PAR1"
    return False


def read_records(path: Path, is_column: IsColumn, lenient: bool = False) -> Records:
    """If `lenient`, whatever may be a table is taken for one, and its faults are let pass."""
    if is_parquet(path):
        yield from _parquet(path)
        return
    with open_text(path, "workload file") as file:
        head = file.read(2**16).lstrip()
        file.seek(0)
        first_line = head.partition("\n")[0].rstrip()
        suffixes = [suffix.lower() for suffix in path.suffixes]
        is_text = [suffix for suffix in suffixes if suffix != ".gz"][-1:] == [".txt"]
        if head.startswith(("PK\x03\x04", "PAR1")) or "\0" in head:
            raise InputError("This is a binary file. Export it as CSV, JSONL or Parquet.")
        if wrapper := _wrapper(head, is_column):
            yield from _json(file, f"{wrapper}.item")
        elif ".jsonl" in suffixes and re.match(r'\[\s*\{\s*"(role|from|content)".*\]$', first_line):
            yield from _json_lines(file)
        elif re.match(r'\[\s*([{"\[\]]|$)', head):
            yield from _json(file, "item")
        elif first_line == "{":
            yield from _json(file, "")
        elif head.startswith("{") or ".jsonl" in suffixes:
            yield from _json_lines(file)
        elif is_text and not (_header if lenient else _is_plain_header)(first_line, is_column):
            yield from ((f"line {n}", line.strip()) for n, line in enumerate(_lines(file), 1) if line.strip())
        else:
            yield from _table(file, is_column, lenient)


def _wrapper(head: str, is_column: IsColumn) -> str | None:
    """The key of the list of records, if one object holds them all."""
    if _EMBEDDINGS.match(head):
        return None
    if found := _WRAPPER.match(head):
        return found[1]
    late = _LATE_WRAPPER.match(head)
    return late[2] if late and not any(map(is_column, re.findall(r'"(\w+)"\s*:', late["before"]))) else None


def _lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_LINE_CHARACTERS):
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError("A line is over the limit of 16 MiB. Put one request on each line.")
        yield line


def _json_lines(file: IO[str]) -> Records:
    for number, line in enumerate(_lines(file), 1):
        if text := line.strip().lstrip("\ufeff").removesuffix(","):
            try:
                record = msgspec.json.decode(text)
            except msgspec.DecodeError as error:
                raise InputError(f"line {number}: {error}. Each line must be one whole JSON value.") from None
            except RecursionError:
                raise InputError(f"line {number}: {TOO_DEEP}") from None
            yield f"line {number}", record


class _Feed:
    """ijson reads bytes, whatever the file's own encoding was. It has no limits of its own."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self.since_item = 0

    def read(self, size: int) -> bytes:
        self.since_item += size
        if self.since_item > MAX_LINE_CHARACTERS:
            raise InputError("it is over the limit of 16 MiB. Make the file a list of requests, or JSONL.")
        return self._file.read(size).encode()

    def events(self) -> Iterator[tuple[str, Any]]:
        depth = 0
        for event in ijson.basic_parse(self, use_float=True, multiple_values=True):
            depth += _STEPS.get(event[0], 0)
            if depth > MAX_DEPTH:
                raise InputError(TOO_DEEP)
            yield event


def _json(file: IO[str], prefix: str) -> Records:
    number, feed = 0, _Feed(file)
    try:
        for number, item in enumerate(ijson.items(ijson.parse(feed.events()), prefix), 1):
            feed.since_item = 0
            yield f"item {number}", item
    except InputError as error:
        raise InputError(f"item {number + 1}: {error}") from None
    except ijson.JSONError as error:
        problem = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"item {number + 1}: {problem}. Mend the JSON there.") from None


def _parquet(path: Path) -> Records:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False) as file:
            # Python's own times have no nanoseconds.
            is_time, micros = pyarrow.types.is_timestamp, pyarrow.timestamp("us")
            schema = pyarrow.schema(
                each.with_type(micros) if is_time(each.type) else each for each in file.schema_arrow
            )
            batches = file.iter_batches(_PARQUET_ROWS, use_threads=False)
            rows = (row for batch in batches for row in batch.cast(schema, safe=False).to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        problem = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"It cannot be read as Parquet: {problem}. Fetch or export it again.") from None


def _header(line: str, is_column: IsColumn) -> tuple[str, list[str]] | None:
    """The separator and the column names, if this line names a column that we know."""
    splits = [(mark, next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])) for mark in ",;\t|"]
    mark, names = max(splits, key=lambda split: sum(map(is_column, split[1])))
    return (mark, names) if any(map(is_column, names)) else None


def _is_plain_header(line: str, is_column: IsColumn) -> bool:
    """Where it could as well be a prompt, such as "Text, audio or video?"."""
    if (header := _header(line, is_column)) is None or re.search(r"[.?!]\s*$", line):
        return False
    known = [name for name in header[1] if is_column(name) or meaning_of(name).field]
    return len(known) >= min(2, len(header[1])) or " " not in line


def _table(file: IO[str], is_column: IsColumn, lenient: bool) -> Records:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = _lines(file)
    headers = enumerate((_header(line, is_column) for line in itertools.islice(lines, _LINES_BEFORE_HEADER)), 1)
    skipped, header = next(((number, found) for number, found in headers if found), (0, None))
    if header is None:
        raise InputError(
            "No header names a prompt or a length. Use the columns prompt, or input_tokens and output_tokens; "
            "or name yours, as in --columns prompt=NAME."
        )
    mark, names = header
    twice = next((name for name in names if meaning_of(name).field and names.count(name) > 1), None)
    if twice and not lenient:
        raise InputError(f"line {skipped}: two columns are named {twice}. Rename the one that is not meant.")
    for number, cells in _rows(lines, mark, skipped, lenient):
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(f"line {number} has more cells than the header. Quote values that hold {mark!r}.")
        if any(cell.strip() for cell in cells) and cells != names:
            yield f"line {number}", dict(zip(names, cells, strict=False))


def _rows(lines: Iterator[str], mark: str, number: int, lenient: bool) -> Iterator[tuple[int, list[str]]]:
    """Each with the number of its first line. A stray quote is let pass, unless it swallows a line's end."""
    held: list[str] = []

    def holding() -> Iterator[str]:
        # The last is empty, so that a quote that is open at the end of the file takes in a further line too.
        for line in itertools.chain(lines, [""]):
            held.append(line)
            yield line

    try:
        for cells in csv.reader(holding(), delimiter=mark, skipinitialspace=True):
            if len(held) > 1 and not lenient:
                next(csv.reader(map(str.rstrip, held), delimiter=mark, skipinitialspace=True, strict=True))
            yield number + 1, cells
            number += len(held)
            held.clear()
    except csv.Error:
        raise InputError(
            f'line {number + 1}: a quote is opened and not closed. Close it, and write a quote inside a value as "".'
        ) from None
