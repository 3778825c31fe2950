"""Keeps as much of a file as a study can use, in bounded memory."""

import heapq
import itertools
import random
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from autotune.spec.traffic.rows import Entry
from autotune.spec.workload import Row

MAX_ROWS = 20_000
MAX_CHARACTERS = 16_000_000
_RUN = 16  # Neighbouring requests are sampled together, since they are the ones that share a prefix.
# In characters of text, which also become tokens: a message, a hash id, and a character of an image.
_MESSAGE, _BLOCK, _IMAGE = 20, 4, 0.25

Size = Callable[[Row], int]


def size_of(row: Row) -> int:
    images = sum(len(picture.source) for message in row.messages for picture in message.pictures)
    pieces = _MESSAGE * (len(row.messages) + len(row.documents)) + _BLOCK * len(row.blocks)
    return row.characters + pieces + int(_IMAGE * images) + (len(str(row.settings)) if row.settings else 0)


def select(entries: Iterator[Entry], seed: int, size: Size = size_of) -> tuple[list[Entry], str | None]:
    """A trace's beginning, or a sample of a file of prompts; and a note, if that is not all of it."""
    if (first := next(entries, None)) is None:
        return [], None
    entries, row = itertools.chain([first], entries), first.row
    if row.at_s is None and (row.characters or row.messages):
        kept, total = _sample(entries, seed, size)
        return kept, f"A sample of {len(kept):,} of its {total:,} records is used." if len(kept) < total else None
    kept = _beginning(entries, size)
    return kept, f"Only its first {len(kept):,} records are used." if next(entries, None) else None


def in_order(entries: list[Entry], unit_s: float = 1) -> list[Entry]:
    """By time, and in seconds from the first. Unless all have a time, none has."""
    if any(entry.row.at_s is None for entry in entries):
        return [replace(entry, row=replace(entry.row, at_s=None)) for entry in entries]
    timed = sorted((((entry.row.at_s or 0) * unit_s, entry) for entry in entries), key=lambda pair: pair[0])
    return [replace(entry, row=replace(entry.row, at_s=round(at_s - timed[0][0], 6))) for at_s, entry in timed]


def _beginning(entries: Iterator[Entry], size: Size) -> list[Entry]:
    kept, held = [], 0
    for entry in itertools.islice(entries, MAX_ROWS):
        kept.append(entry)
        if (held := held + size(entry.row)) > MAX_CHARACTERS:
            break
    return kept


def _sample(entries: Iterator[Entry], seed: int, size: Size) -> tuple[list[Entry], int]:
    """Gives each run of rows, or each session, a random key. Keeps the highest keys that fit, and the longest row."""
    rng = random.Random(seed)
    kept: list[tuple[float, int, int, Entry]] = []
    run_key, held, index, longest = 0.0, 0, 0, (0, 0, Entry(Row()))
    for index, entry in enumerate(entries):
        run_key = run_key if index % _RUN else rng.random()
        session, own = entry.row.session, size(entry.row)
        key = zlib.crc32(f"{seed} {session}".encode(errors="replace")) / 2**32 if session else run_key
        heapq.heappush(kept, (key, index, own, entry))
        held += own
        longest = max(longest, (own, index, entry)) if index else (own, index, entry)
        while len(kept) > MAX_ROWS or (held > MAX_CHARACTERS and len(kept) > 1):
            held -= heapq.heappop(kept)[2]
    by_index = {place: entry for _, place, _, entry in kept} | {longest[1]: longest[2]}
    return [by_index[place] for place in sorted(by_index)], index + 1
