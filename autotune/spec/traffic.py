"""Reads the user's own traffic into rows, in bounded memory."""

import heapq
import itertools
import math
import random
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from autotune.errors import InputError, suggest
from autotune.spec.presets import PRESETS
from autotune.spec.records_file import read_records
from autotune.spec.workload import Message, Row, Traffic

MAX_ROWS = 20_000
MAX_CHARACTERS = 16_000_000
MAX_TOKENS = 10_000_000
_RUN = 16  # Neighbouring requests are sampled together, since they are the ones that share a prefix.

_SPELLINGS = {
    "prompt": "prompt text input question instruction",
    "messages": "messages conversations conversation",
    "reply": "completion response answer output",
    "input_tokens": "inputtokens prompttokens contexttokens requesttokens inputlength inputlen promptlen",
    "output_tokens": "outputtokens completiontokens generatedtokens responsetokens outputlength outputlen "
    "maxtokens maxcompletiontokens maxoutputtokens",
    "at": "timestamp time arrivaltime",
    "blocks": "hashids",
    "body": "body",
    "role": "role from",
    "content": "content value",
}
_FIELDS = {spelling: field for field, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}


def read_traffic(path: Path, seed: int = 0) -> Traffic:
    """A trace's first rows in order of time, or a sample of a file of prompts in the file's order."""
    if not path.expanduser().exists():
        remedy = suggest(str(path), PRESETS, f"Give a file or one of: {', '.join(PRESETS)}.")
        raise InputError(f"The workload {path} is neither a preset nor a file. {remedy}")
    try:
        rows = _rows(path)
        first = next(rows, None)
        if first is None:
            raise InputError("It holds no requests. Add at least one.")
        rows = itertools.chain([first], rows)
        return Traffic(_sample(rows, seed) if first.at_s is None and first.characters else _beginning(rows))
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _beginning(rows: Iterator[Row]) -> list[Row]:
    kept, characters = [], 0
    for row in itertools.islice(rows, MAX_ROWS):
        kept.append(row)
        if (characters := characters + row.characters) > MAX_CHARACTERS:
            break
    if any(row.at_s is None for row in kept):
        return [replace(row, at_s=None) for row in kept]
    kept.sort(key=lambda row: row.at_s or 0)
    return [replace(row, at_s=round((row.at_s or 0) - (kept[0].at_s or 0), 6)) for row in kept]


def _sample(rows: Iterator[Row], seed: int) -> list[Row]:
    """Gives each run of rows a random key and keeps the highest keys that fit, and the longest row."""
    rng = random.Random(seed)
    kept: list[tuple[float, int, Row]] = []
    key, characters, longest = 0.0, 0, (0, 0, Row())
    for index, row in enumerate(rows):
        key = key if index % _RUN else rng.random()
        heapq.heappush(kept, (key, index, row))
        characters += row.characters
        longest = max(longest, (row.characters, index, row))
        while len(kept) > MAX_ROWS or (characters > MAX_CHARACTERS and len(kept) > 1):
            characters -= heapq.heappop(kept)[2].characters
    by_index = {index: row for _, index, row in [*kept, longest]}
    return [by_index[index] for index in sorted(by_index)]


@lru_cache(maxsize=1024)
def _spelling(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    named = ((_FIELDS.get(_spelling(name)), value) for name, value in record.items())
    return {field: value for field, value in named if field and value is not None and value != ""}


def _rows(path: Path) -> Iterator[Row]:
    for place, record in read_records(path, lambda name: _FIELDS.get(_spelling(name)) in ("prompt", "input_tokens")):
        try:
            row = _row(record)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        # Traces record a failed request with no tokens.
        if row.input_tokens != 0 and row.output_tokens != 0 and (row.prompt or row.messages or row.input_tokens):
            yield row


def _row(record: Any) -> Row:
    if not isinstance(record, dict):
        record = {"messages" if isinstance(record, list) else "prompt": record}
    fields = _fields(record)
    if isinstance(fields.get("body"), dict):
        fields |= _fields(fields["body"])
    if not fields.keys() & {"prompt", "messages", "input_tokens"}:
        found = ", ".join(list(record)[:6])
        raise InputError(f"no prompt, messages or input_tokens has a value (found: {found:.200}). Add one of them.")
    prompt, messages, reply = fields.get("prompt"), fields.get("messages", []), fields.get("reply")
    if isinstance(prompt, list):
        prompt, messages = None, prompt
    if not isinstance(prompt, str | None) or not isinstance(messages, list):
        raise InputError("a prompt must be text, and messages a list.")
    turns = [_turn(message) for message in messages]
    while turns and turns[-1].role == "assistant":
        reply = turns.pop().text
    blocks = fields.get("blocks", [])
    if not isinstance(blocks, list) or not all(isinstance(block, int) and block >= 0 for block in blocks):
        raise InputError("hash_ids must be a list of whole numbers.")
    columns = set(map(_spelling, record)) if "at" in fields else set()
    in_ms = "inputlength" in columns  # Mooncake's columns.
    if "contexttokens" in columns and re.fullmatch(r"[3-6]\d{4}[.,]\d{4,}", str(fields["at"]).strip()):
        raise InputError(f"{fields['at']} looks like a spreadsheet's count of days. Export the times as dates.")
    return Row(
        prompt=prompt,
        messages=tuple(turns),
        reply=reply if isinstance(reply, str) else None,
        input_tokens=_count(fields.get("input_tokens")),
        output_tokens=_count(fields.get("output_tokens")),
        at_s=_seconds(fields["at"], 0.001 if in_ms else 1) if "at" in fields else None,
        blocks=tuple(blocks),
    )


def _turn(message: Any) -> Message:
    fields = _fields(message) if isinstance(message, dict) else {}
    if "role" not in fields:
        raise InputError('a message needs a role, as in {"role": "user", "content": "..."}.')
    content = fields.get("content", fields.get("prompt", ""))
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    role = str(fields["role"]).strip().lower()
    return Message(_ROLES.get(role, role), (str(content),))


def _count(value: object) -> int | None:
    if value is None:
        return None
    text = str(value).strip()
    if re.fullmatch(r"\d{1,3}([,'\s\u2019]\d{3})+(\.0+)?", text):
        text = re.sub(r"[,'\s\u2019]", "", text)
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", text):
        text = f"{float(text):.2f}"
    match = re.fullmatch(r"\+?(\d{1,9})([.,]00?)?", text)
    if not match or int(match[1]) > MAX_TOKENS:
        raise InputError(f"{text[:40]!r} is not a count of tokens. Write a whole number up to {MAX_TOKENS}, in digits.")
    return int(match[1])


def _seconds(value: object, unit_s: float) -> float:
    text = str(value).strip()
    try:
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise ValueError("a thousands separator or a decimal comma")
        digits = re.sub(r"\s|,(?=.*\.)", "", text).replace(",", ".")
        if math.isfinite(number := float(digits)):
            return number * unit_s
    except ValueError:
        pass
    try:
        moment = datetime.fromisoformat(re.sub(r"^(\d\d)\.(\d\d)\.(\d{4})", r"\3-\2-\1", text).replace("/", "-"))
    except ValueError:
        raise InputError(f"{text[:40]!r} is not a clear time. Write seconds (12.5) or 2024-05-31 13:45:00.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
