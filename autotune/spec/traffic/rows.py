"""Makes the requests of one record."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import InputError
from autotune.spec.client_request import SETTINGS
from autotune.spec.columns import Columns
from autotune.spec.traffic.content import Content
from autotune.spec.traffic.fields import COUNTS, Fields, names_a_request
from autotune.spec.traffic.tally import Tally
from autotune.spec.traffic.values import NOTHING, count, is_ids, name_of, nested, number
from autotune.spec.workload import Json, Row


class Entry(NamedTuple):
    """A row without its time, and what gets its meaning only from the other rows."""

    row: Row
    cached_tokens: int = 0
    chat: str | None = None
    parent: str | None = None
    # Among the file's records.
    place: int = 0


# Most records of a large file have nothing but their text.
_BARE = Entry(Row())
_BESIDE_THE_TEXT = frozenset(
    (*COUNTS, *SETTINGS, "hash_ids", "block_tokens", "model", "session", "chat", "parent", "delay")
)
_SIGNS_OF_NO_REQUEST = frozenset(("error", "status", "object", "role"))
_OF_A_LOG = frozenset(("timestamp", "cap", "model", "input_tokens"))
_OF_AN_ANSWER = frozenset(("output_tokens", "reply", "answer"))
_FAILURE = re.compile(r"(?i)(http\W*)?[45]\d\d\b|error|fail|time[ _d]*out|cancel|abort|reject|expired|false$")


class Reader:
    """Reads the records of one file."""

    def __init__(self, folder: Path, columns: Columns) -> None:
        self.tally, self.columns, self.block_tokens = Tally(), columns, columns.block_tokens
        self.content = Content(folder, self.tally)
        # Columns that were asked for, and have had no value so far.
        self.missing = {field: source for field, source in columns.sources.items() if source}

    def read(self, record: dict[str, Any], place: int) -> list[Entry]:
        entries = self._entries(record, place) if record else []
        self.tally.end_record()
        return entries

    def _entries(self, record: dict[str, Any], place: int) -> list[Entry]:
        fields = Fields(record, self.columns)
        self.missing = {field: source for field, source in self.missing.items() if field not in fields}
        if any(cell.value == "list" for cell in fields.cells("object")):
            fields.take("output_tokens")  # Embeddings, whose 0 is no failure.
        if fields.has_any(_SIGNS_OF_NO_REQUEST) and (why := _no_request(fields)):
            self.tally.remarks.add(why)
            return []
        fields.discard("timestamp")  # The survey has read it.
        entry, cap = self._entry(fields), count(_unless_unlimited(fields.take("cap")))
        rows = self.content.rows(entry.row, fields)
        if not rows and not any(names_a_request(name, self.columns) for name in record):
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
        return [Entry(self._capped(row, cap), entry.cached_tokens, entry.chat, entry.parent, place) for row in rows]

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
            names = (name_of(each) or "" for each in blocks)
            blocks = [int(name) if re.fullmatch(r"[0-9]{1,40}", name) else None for name in names]
        if not isinstance(blocks, list) or not is_ids(blocks):
            raise InputError("hash_ids must be a list of whole numbers.")
        self.block_tokens = self.block_tokens or count(fields.take("block_tokens"))
        model, session, chat, parent = (name_of(fields.take(name)) for name in ("model", "session", "chat", "parent"))
        row = Row(
            input_tokens=input_tokens,
            output_tokens=count(fields.take("output_tokens")),
            think_s=self.content.delay(fields),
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
    if _has_failed(fields):
        return "are of requests that failed, and were left out"
    if str(fields.take("object")).endswith(".chunk") and "input_tokens" not in fields:
        return "are pieces of a stream without its usage, and were left out"
    if "input_tokens" not in fields and "prompt" in fields and fields.take("role") in ("assistant", "system", "tool"):
        return "are single messages that ask nothing, and were left out. Put a conversation's messages in one record"
    return None


def _has_failed(fields: Fields) -> bool:
    errors = [cell.value for cell in fields.discard("error") if str(cell.value).lower() not in (*NOTHING, "0", "0.0")]
    if any(_FAILURE.match(str(cell.value).strip()) for cell in fields.discard("status")):
        return True
    # Beside a bare prompt, as in a data set of bugs, an error is something that the prompt is about.
    is_logged = "prompt" not in fields or fields.has_any(_OF_A_LOG)
    is_unanswered = is_logged and not fields.has_any(_OF_AN_ANSWER)
    return any(isinstance(error, dict) or is_unanswered for error in errors)


def _unless_unlimited(cap: object) -> object:
    return None if str(cap).strip() == "-1" else cap
