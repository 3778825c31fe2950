"""Makes the requests of one record."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.spec.client_request import SETTINGS
from autotune.spec.columns import Columns
from autotune.spec.traffic.content import Content
from autotune.spec.traffic.fields import COUNTS, Fields, names_a_request
from autotune.spec.traffic.tally import Tally
from autotune.spec.traffic.units import Units
from autotune.spec.traffic.values import count, is_ids, nested, number
from autotune.spec.workload import Json, Row


@dataclass(frozen=True, slots=True)
class Entry:
    """A row whose times are in the file's unit, and what gets its meaning only from the other rows."""

    row: Row
    cached_tokens: int = 0
    chat: str | None = None
    parent: str | None = None


# Most records of a large file have nothing but their text.
_BARE = Entry(Row())
_BESIDE_THE_TEXT = frozenset(
    (*COUNTS, *SETTINGS, "hash_ids", "block_tokens", "model", "session", "chat", "parent", "timestamp", "delay")
)
_SIGNS_OF_NO_REQUEST = frozenset(("error", "status", "object", "role"))


class Reader:
    """Reads the records of one file."""

    def __init__(self, folder: Path, columns: Columns) -> None:
        self.units, self.tally, self._columns = Units(columns), Tally(), columns
        self.content = Content(folder, self.units, self.tally)
        # Columns that were asked for, and have had no value so far.
        self.missing = {field: source for field, source in columns.sources.items() if source}

    def read(self, record: Any) -> list[Entry]:
        entries = [Entry(Row(record))] if isinstance(record, str) and record else self._entries(record)
        self.tally.end_record()
        return entries

    def _entries(self, record: Any) -> list[Entry]:
        if record == "":
            return []
        if not isinstance(record, dict):
            record = {"messages" if isinstance(record, list) else "prompt": record}
        fields = Fields(record, self._columns)
        self.missing = {field: source for field, source in self.missing.items() if field not in fields}
        if any(cell.value == "list" for cell in fields.cells("object")):
            fields.take("output_tokens")  # Embeddings, whose 0 is no failure.
        if fields.has_any(_SIGNS_OF_NO_REQUEST) and (why := _no_request(fields)):
            self.tally.remarks.add(why)
            return []
        self.units.look_at(record)
        entry, cap = self._entry(fields), count(_unless_unlimited(fields.take("cap")))
        rows = self.content.rows(entry.row, fields)
        if not rows and not any(names_a_request(name, self._columns) for name in record if record[name] == []):
            found = ", ".join(list(record)[:8])
            raise InputError(
                f"no prompt, messages or input_tokens has a value (found: {found:.200}). "
                "Add one of them, or name its column, as in --columns prompt=NAME."
            )
        if entry.row.input_tokens == 0 or entry.row.output_tokens == 0 or cap == 0:
            self.tally.remarks.add("have no tokens, as a failed request has, and were left out")
            return []
        if not (rows := [row for row in rows if has_text(row) or row.input_tokens]):
            self.tally.remarks.add("ask nothing, and were left out")
        self.tally.rest_of(fields)
        return [Entry(self._capped(row, cap), entry.cached_tokens, entry.chat, entry.parent) for row in rows]

    def _entry(self, fields: Fields) -> Entry:
        """All but the text."""
        if not fields.has_any(_BESIDE_THE_TEXT):
            return _BARE
        input_tokens, read = count(fields.take("input_tokens")), count(fields.take("cache_read")) or 0
        cached, written_now = count(fields.take("cached_tokens")), count(fields.take("cache_written")) or 0
        if input_tokens is not None and cached is None:
            input_tokens += read + written_now
        blocks = nested(fields.take("hash_ids") or [])
        if isinstance(blocks, list) and not is_ids(blocks):
            blocks = [int(name) if re.fullmatch(r"[0-9]{1,40}", name := _name(each) or "") else None for each in blocks]
        if not isinstance(blocks, list) or not is_ids(blocks):
            raise InputError("hash_ids must be a list of whole numbers.")
        self.units.block_tokens = self.units.block_tokens or count(fields.take("block_tokens"))
        model, session, chat, parent = (_name(fields.take(name)) for name in ("model", "session", "chat", "parent"))
        row = Row(
            input_tokens=input_tokens,
            output_tokens=count(fields.take("output_tokens")),
            at_s=self.units.time(fields.take_cell("timestamp")),
            think_s=self.units.delay(fields.take_cell("delay")),
            blocks=tuple(blocks),
            session=session,
            model=model,
            settings=self._settings(fields),
        )
        return Entry(row, cached or read, chat, parent)

    def _settings(self, fields: Fields) -> Json:
        settings: Json = {}
        for name in SETTINGS:
            if name not in fields:
                continue
            given = nested(fields.take(name))
            value = given if isinstance(given, dict) else number(given)
            if value is None or isinstance(value, dict) != (name in ("logit_bias", "response_format")):
                self.tally.left_out.add(f"a {name} that is not valid")
            elif name in ("top_k", "seed") and isinstance(value, float):
                settings[name] = given if type(given) is int else round(value)
            elif value != {"type": "text"}:
                settings[name] = value
        return settings

    def _capped(self, row: Row, cap: int | None) -> Row:
        """What was produced beats the cap. A word is a token at the least."""
        if not cap or row.output_tokens or (row.reply and len(row.reply.split()) <= cap):
            return row
        self.tally.remarks.add("have only max_tokens for the answer's length, and all of it is generated")
        return replace(row, output_tokens=cap)


def has_text(row: Row) -> bool:
    return bool(row.prompt or row.messages or row.documents)


def _no_request(fields: Fields) -> str | None:
    error, status = fields.take("error"), number(fields.take("status") or 0) or 0
    has_failed = isinstance(error, dict) or (error and "input_tokens" not in fields and "prompt" not in fields)
    if has_failed or status >= 400:
        return "are of requests that failed, and were left out"
    if str(fields.take("object")).endswith(".chunk") and "input_tokens" not in fields:
        return "are pieces of a stream without its usage, and were left out"
    if "input_tokens" not in fields and "prompt" in fields and fields.take("role") in ("assistant", "system", "tool"):
        return "are single messages that ask nothing, and were left out. Put a conversation's messages in one record"
    return None


def _name(value: object) -> str | None:
    """An id is the same whether it was saved as 7, 7.0 or "7"."""
    return None if value is None else re.sub(r"^(-?\d+)\.0$", r"\1", str(value).strip())[:200] or None


def _unless_unlimited(cap: object) -> object:
    return None if str(cap).strip() == "-1" else cap
