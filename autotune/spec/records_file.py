"""Streams the records of a JSON, JSONL, CSV or plain text file, each with its place for error messages."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import ijson
import msgspec

from autotune.errors import InputError
from autotune.spec.files import open_text

MAX_LINE_CHARACTERS = 2**24
_LINES_BEFORE_HEADER = 30
_WRAPPER = re.compile(r'\{\s*"(data|requests|prompts|rows|items|records)"\s*:\s*\[', re.IGNORECASE)

Records = Iterator[tuple[str, Any]]


def read_records(path: Path, is_column: Callable[[str], bool]) -> Records:
    with open_text(path, "workload file") as file:
        head = file.read(2**16).lstrip()
        file.seek(0)
        first_line = head.partition("\n")[0].rstrip()
        if head.startswith(("PK\x03\x04", "PAR1")) or "\0" in head:
            raise InputError("This is a binary file. Export it as CSV or JSONL.")
        if wrapper := _WRAPPER.match(head):
            yield from _json(file, f"{wrapper[1]}.item")
        elif re.match(r'\[\s*([{"\[\]]|$)', head):
            yield from _json(file, "item")
        elif first_line == "{":
            yield from _json(file, "")
        elif head.startswith("{") or ".jsonl" in [suffix.lower() for suffix in path.suffixes]:
            yield from _json_lines(file)
        elif path.suffix.lower() == ".txt" and not _header(first_line, is_column):
            yield from ((f"line {n}", line.strip()) for n, line in enumerate(_lines(file), 1) if line.strip())
        else:
            yield from _table(file, is_column)


def _lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_LINE_CHARACTERS):
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError("A line is over the limit of 16 MiB. Put one request on each line.")
        yield line


def _json_lines(file: IO[str]) -> Records:
    for number, line in enumerate(_lines(file), 1):
        if text := line.strip().lstrip("\ufeff").removesuffix(","):
            try:
                yield f"line {number}", msgspec.json.decode(text)
            except (msgspec.DecodeError, RecursionError) as error:
                raise InputError(f"line {number}: {error}. Each line must be one whole JSON value.") from None


class _Utf8:
    """ijson reads bytes, whatever the file's own encoding was."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        return self._file.read(size).encode()


def _json(file: IO[str], prefix: str) -> Records:
    number = 0
    try:
        for number, item in enumerate(ijson.items(_Utf8(file), prefix, use_float=True, multiple_values=True), 1):
            yield f"item {number}", item
    except ijson.JSONError as error:
        problem = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"item {number + 1}: {problem}. Mend the JSON there.") from None


def _header(line: str, is_column: Callable[[str], bool]) -> tuple[str, list[str]] | None:
    """The separator and the column names, if this line names a column that we know."""
    splits = [(mark, next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])) for mark in ",;\t|"]
    mark, names = max(splits, key=lambda split: sum(map(is_column, split[1])))
    return (mark, names) if any(map(is_column, names)) else None


def _table(file: IO[str], is_column: Callable[[str], bool]) -> Records:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = _lines(file)
    headers = enumerate((_header(line, is_column) for line in itertools.islice(lines, _LINES_BEFORE_HEADER)), 1)
    skipped, header = next(((number, found) for number, found in headers if found), (0, None))
    if header is None:
        raise InputError(
            "No header names a prompt or a length. Use the columns prompt, or input_tokens and output_tokens."
        )
    mark, names = header
    rows = csv.reader(lines, delimiter=mark, skipinitialspace=True)
    try:
        for cells in rows:
            place = f"line {skipped + rows.line_num}"
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(f"{place} has more cells than the header. Quote values that hold {mark!r}.")
            if any(cell.strip() for cell in cells) and cells != names:
                yield place, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"line {skipped + rows.line_num}: {error}. Check its quotes.") from None
