"""A file of requests, as traffic."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.spec.columns import Columns
from autotune.spec.traffic.fields import names_a_request
from autotune.spec.traffic.hits import with_hits
from autotune.spec.traffic.records import MAX_DEPTH, TOO_DEEP, read_records
from autotune.spec.traffic.rows import Entry, Reader, has_text
from autotune.spec.traffic.selection import in_order, select
from autotune.spec.workload import Row, Traffic


def read_file(path: Path, seed: int, columns: Columns) -> Traffic:
    reader = Reader(path.absolute().parent, columns)
    entries, about_size = select(_entries(path, reader, columns), seed)
    if not entries:
        raise InputError(" ".join(["It holds no requests.", *reader.tally.notes(), "Add at least one."]))
    _check(reader, [entry.row for entry in entries])
    units, notes = reader.units, [about_size] if about_size else []
    block_tokens = units.block_tokens = units.of_blocks([entry.row for entry in entries])
    times = [entry.row.at_s for entry in entries if entry.row.at_s is not None]
    if 0 < len(times) < len(entries):
        notes.append(f"Only {len(times):,} of {len(entries):,} records have a time, so the times were left out.")
    entries = in_order(entries, units.of_times(times) if len(times) == len(entries) else 1)
    rows = _in_sessions(entries)
    delay_s = units.of_delays([row.think_s or 0 for row in rows])
    rows = [replace(row, think_s=row.think_s * delay_s) if row.think_s else row for row in rows]
    if any(row.blocks for row in rows):
        notes.append(f"Each of its hash_ids stands for {block_tokens} tokens. --columns block_tokens=N says otherwise.")
    elif any(cached := [0 if has_text(entry.row) else entry.cached_tokens for entry in entries]):
        rows, block_tokens = with_hits(rows, cached)
        rows = [replace(row, blocks=()) if has_text(row) else row for row in rows]
    if alone := sum(bool(row.session and row.prompt) for row in rows):
        notes.append(f"{alone:,} turns of sessions are plain prompts. Each is sent as it is, with no history added.")
    notes += [*units.notes, *reader.tally.notes()]
    return Traffic(rows, block_tokens, notes=tuple(f"{path.name}: {note}" for note in notes))


def _entries(path: Path, reader: Reader, columns: Columns) -> Iterator[Entry]:
    for place, record in read_records(path, partial(names_a_request, columns=columns)):
        try:
            entries = reader.read(record)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        except RecursionError:
            raise InputError(f"{place}: {TOO_DEEP}") from None
        yield from entries


def _check(reader: Reader, rows: list[Row]) -> None:
    for field, source in reader.missing.items():
        raise InputError(f"No record has a value in {source}. Give --columns {field}= a column that the file has.")
    # A column named `input` or `output` may hold lengths.
    texts = {
        "input_tokens": [row.prompt for row in rows],
        "output_tokens": [None if has_text(row) or row.output_tokens else row.reply for row in rows],
    }
    for field, column in reader.content.text_columns.items():
        if all(text and text.strip().isdecimal() for text in texts[field]):
            as_text = "prompt" if field == "input_tokens" else "reply"
            raise InputError(
                f"{column} holds only numbers, which could be lengths or text. "
                f"Say which with --columns {field}={column} or --columns {as_text}={column}."
            )
    level: list[Any] = [part for row in rows for part in (*row.tools, row.settings)]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for each in children for child in each if isinstance(child, dict | list)]
    if level:
        raise InputError(f"In a tool or a setting, {TOO_DEEP}")


def _in_sessions(entries: list[Entry]) -> list[Row]:
    """A turn belongs to its parent's session. A session of one request is none."""
    roots: dict[str | None, str | None] = {}
    for entry in entries:
        roots.setdefault(entry.chat, roots.get(entry.parent, entry.chat) if entry.parent else entry.chat)
    sessions = [None if _lacks_answers(entry.row) else entry.row.session or roots[entry.chat] for entry in entries]
    turns = Counter(sessions)
    return [
        replace(entry.row, session=session, is_conversation=False)
        if session and turns[session] > 1
        else replace(entry.row, session=None)
        for entry, session in zip(entries, sessions, strict=True)
    ]


def _lacks_answers(row: Row) -> bool:
    return any(message.parts is None for message in row.messages)
