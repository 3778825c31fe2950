"""A file as the first release read it: one request for each record, of its plain text. Its studies go on with that."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.spec.traffic.records import read_records
from autotune.spec.traffic.rows import Entry
from autotune.spec.traffic.selection import in_order, select
from autotune.spec.traffic.values import count, date_s, number
from autotune.spec.workload import Message, Row, Traffic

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
_NOTE = (
    "The study began under a release that read only a record's plain text, as one request, and goes on with that. "
    "Another --name starts one with the file's conversations, tools, images and settings."
)


def read_flattened(path: Path, seed: int = 0) -> Traffic | None:
    """None if that release could not read it."""
    try:
        entries, _ = select(_entries(path.expanduser()), seed, lambda row: row.characters)
    except (InputError, RecursionError):
        return None
    is_trace = bool(entries) and (entries[0].row.at_s is not None or not entries[0].row.characters)
    rows = [entry.row for entry in (in_order(entries) if is_trace else entries)]
    return Traffic(rows, notes=(_NOTE,)) if rows else None


def _entries(path: Path) -> Iterator[Entry]:
    def is_column(name: str) -> bool:
        return _FIELDS.get(_spelling(name)) in ("prompt", "input_tokens")

    for _, record in read_records(path, is_column, lenient=True):
        row = _row(record)
        if row.input_tokens != 0 and row.output_tokens != 0 and (row.prompt or row.messages or row.input_tokens):
            yield Entry(row)


def _spelling(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def _fields(record: Any) -> dict[str, Any]:
    named = ((_FIELDS.get(_spelling(name)), value) for name, value in record.items()) if type(record) is dict else ()
    return {field: value for field, value in named if field and value is not None and value != ""}


def _row(record: Any) -> Row:
    if not isinstance(record, dict):
        record = {"messages" if isinstance(record, list) else "prompt": record}
    fields = _fields(record)
    fields |= _fields(fields.get("body"))
    prompt, messages, reply = fields.get("prompt"), fields.get("messages", []), fields.get("reply")
    if isinstance(prompt, list):
        prompt, messages = None, prompt
    blocks = fields.get("blocks", [])
    if not (isinstance(prompt, str | None) and isinstance(messages, list) and isinstance(blocks, list)):
        raise InputError("It is of another form.")
    turns = [_turn(_fields(message)) for message in messages]
    while turns and turns[-1].role == "assistant":
        reply = turns.pop().text
    at_s = None
    if "at" in fields:
        unit_s = 0.001 if "inputlength" in map(_spelling, record) else 1
        at_s = date_s(fields["at"]) if (found := number(fields["at"])) is None else found * unit_s
    return Row(
        prompt=prompt,
        messages=tuple(turns),
        reply=reply if isinstance(reply, str) else None,
        input_tokens=count(fields.get("input_tokens")),
        output_tokens=count(fields.get("output_tokens")),
        at_s=at_s,
        blocks=tuple(blocks),
    )


def _turn(fields: dict[str, Any]) -> Message:
    content = fields.get("content", fields.get("prompt", ""))
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    role = str(fields.get("role")).strip().lower()
    return Message(_ROLES.get(role, role), (str(content),))
