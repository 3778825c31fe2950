"""Makes the requests of one record."""

import re
import statistics
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.spec.client_request import SETTINGS
from autotune.spec.columns import Columns
from autotune.spec.traffic.fields import Cell, Fields, ambiguous
from autotune.spec.traffic.messages import Chat, with_pictures, written
from autotune.spec.traffic.units import Units
from autotune.spec.traffic.values import count, is_ids, nested, number
from autotune.spec.workload import Json, Message, Row

_MAX_NAMES = 200
_QUERIES = ("query", "text1")


@dataclass(frozen=True, slots=True)
class Entry:
    """A row whose times are in the file's unit, and what gets its meaning only from the other rows."""

    row: Row
    cached_tokens: int = 0
    chat: str | None = None
    parent: str | None = None


class Reader:
    """Reads the records of one file, and counts what it does not pass on."""

    def __init__(self, folder: Path, columns: Columns) -> None:
        self.units, self.records = Units(columns), 0
        self.left_out: Counter[str] = Counter()
        self.unread: Counter[str] = Counter()
        # By how a sentence about them goes on.
        self.remarks: Counter[str] = Counter()
        # Columns that were asked for, and have had no value so far.
        self.missing = {field: source for field, source in columns.sources.items() if source}
        # Columns that were taken for text by their names.
        self.text_columns: dict[str, str] = {}
        self._columns = columns
        self._left_out: set[str] = set()
        self._chat = Chat(folder, self._left_out)

    def read(self, record: Any) -> list[Entry]:
        self.records += 1
        if isinstance(record, str):
            return [Entry(Row(record))] if record else []
        if not isinstance(record, dict):
            record = {"messages" if isinstance(record, list) else "prompt": record}
        fields = self._fields(record)
        if why := _no_request(fields):
            self.remarks[why] += 1
            return []
        self.units.look_at(record)
        entry, cap = self._entry(fields), count(_unless_unlimited(fields.take("cap")))
        rows = self._with_text(entry.row, fields)
        if not rows:
            found = ", ".join(list(record)[:8])
            raise InputError(
                f"no prompt, messages or input_tokens has a value (found: {found:.200}). "
                "Add one of them, or name its column, as in --columns prompt=NAME."
            )
        if entry.row.input_tokens == 0 or entry.row.output_tokens == 0 or cap == 0:
            self.remarks["have no tokens, as a failed request has, and were left out"] += 1
            return []
        self._account(fields)
        return [replace(entry, row=self._capped(row, cap)) for row in rows]

    def _fields(self, record: Json) -> Fields:
        fields = Fields(record, self._columns)
        if self.missing:
            self.missing = {field: source for field, source in self.missing.items() if field not in fields}
        return fields

    def _account(self, fields: Fields) -> None:
        for tally, names in (self.left_out, {*self._left_out, *fields.left_out()}), (self.unread, fields.unread()):
            for name in names:
                if name[:60] in tally or len(tally) < _MAX_NAMES:
                    tally[name[:60]] += 1
        self._left_out.clear()

    def _entry(self, fields: Fields) -> Entry:
        """All but the text."""
        input_tokens, read = count(fields.take("input_tokens")), count(fields.take("cache_read")) or 0
        cached, written_now = count(fields.take("cached_tokens")), count(fields.take("cache_written")) or 0
        if input_tokens is not None and cached is None:
            input_tokens += read + written_now
        blocks = nested(fields.take("hash_ids") or [])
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
        settings = {}
        for name in SETTINGS:
            if name not in fields:
                continue
            given = nested(fields.take(name))
            value = given if isinstance(given, dict) else number(given)
            if value is None or isinstance(value, dict) != (name in ("logit_bias", "response_format")):
                self._left_out.add(f"a {name} that is not valid")
            elif name in ("top_k", "seed") and isinstance(value, float):
                settings[name] = given if type(given) is int else round(value)
            elif value != {"type": "text"}:
                settings[name] = value
        return settings

    def _with_text(self, row: Row, fields: Fields) -> list[Row]:
        """Several, if its prompt is a list of them. None, if it has neither text nor a length."""
        asked = self._asked(fields, has_other=row.input_tokens is not None or "messages" in fields or "turns" in fields)
        row = replace(row, reply=self._reply(fields))
        value = asked.value if asked else None
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            is_parts = not any("role" in item or "call_id" in item or "from" in item for item in value)
            given = [{"role": "user", "content": value}] if is_parts else value
            return [self._chatting(row, self._chat.messages(given), fields)]
        if asked and isinstance(value, list):
            return self._batch(row, asked, fields)
        if "turns" in fields:
            return [self._turns(row, fields)]
        if transcript := fields.take_cell("messages"):
            messages = self._chat.messages(transcript.value)
            if asked and (asked.meaning.rank < 0 or not any(value.strip() in each.text for each in messages)):
                if transcript.meaning.rank >= 0 and asked.meaning.rank >= 0:
                    raise InputError(
                        f"both {asked.column} and {transcript.column} could be the request. "
                        "Say which is not, with --columns prompt=none or --columns messages=none."
                    )
                messages.append(Message("user", (value,)))
            is_transcript = transcript.meaning.spelling != "messages" and not asked
            return [self._chatting(row, messages, fields, is_transcript)] if messages else []
        documents = fields.take_cell("documents")
        if documents and (not asked or asked.meaning.spelling in _QUERIES or documents.meaning.rank < 0):
            return [replace(row, prompt=value, documents=_texts(documents))]
        if value is None and "images" not in fields:
            return [row] if row.input_tokens is not None else []
        prompt = _joined(value or "", [*_context(fields), *(_texts(documents) if documents else ())])
        if not any(name in fields for name in ("system", "tools", "images", "history")):
            return [replace(row, prompt=prompt)]
        history = self._chat.messages(fields.take("history") or [])
        return [self._chatting(row, [*history, Message("user", (prompt,) if prompt else ())], fields)]

    def _asked(self, fields: Fields, has_other: bool) -> Cell | None:
        """The column of the prompt. Alpaca's is its instruction and its input together."""
        instruction = fields.take_cell("instruction")
        for cell in list(fields.cells("prompt")):
            is_weak = cell.meaning.rank > 0 and (has_other or instruction)
            if is_weak or isinstance(cell.value, dict):
                fields.ignore(cell)
            elif instruction and cell.meaning.rank == 0:
                if cell.meaning.spelling in ("input", "question"):
                    instruction = instruction._replace(value=_joined(str(instruction.value), [str(cell.value)]))
                elif str(instruction.value).partition("\n")[0].strip() not in str(cell.value):
                    raise ambiguous("prompt", instruction, cell)
                fields.drop(cell)
        asked = fields.take_cell("prompt") or instruction
        if asked and not isinstance(asked.value, str | list):
            raise InputError(
                f"a prompt must be text, and {asked.column} is {asked.value!r:.40}. "
                f"If that is its length, add --columns input_tokens={asked.column}."
            )
        if asked and asked.meaning.rank >= 0:
            self.text_columns["input_tokens"] = asked.column
        return asked

    def _reply(self, fields: Fields) -> str | None:
        if answer := fields.take("answer"):
            return self._chat.answer(answer) or None
        for cell in list(fields.cells("reply")):
            if not isinstance(cell.value, str):
                fields.ignore(cell)
        reply = fields.take_cell("reply")
        if reply and reply.meaning.rank >= 0:
            self.text_columns["output_tokens"] = reply.column
        return reply.value if reply else None

    def _batch(self, row: Row, asked: Cell, fields: Fields) -> list[Row]:
        """Token ids, texts to embed together, or the several prompts of one completion."""
        items = [asked.value] if is_ids(asked.value) else asked.value
        if all(isinstance(item, list) and item and is_ids(item) for item in items):
            self._left_out.add("the token ids, of which only the number is used")
            return [replace(row, input_tokens=len(item)) for item in items]
        if asked.meaning.spelling in ("input", "inputs", "text"):
            return [replace(row, documents=_texts(asked))]
        documents = fields.take_cell("documents")
        return [replace(row, prompt=text, documents=_texts(documents) if documents else ()) for text in _texts(asked)]

    def _turns(self, row: Row, fields: Fields) -> Row:
        """MT-Bench's questions, or AIPerf's, each of which is like a record."""
        turns = nested(fields.take("turns"))
        if not isinstance(turns, list) or not all(isinstance(turn, str | dict) for turn in turns):
            raise InputError("turns must be a list of questions.")
        if any(isinstance(turn, dict) and (turn.get("from") or turn.get("role") == "assistant") for turn in turns):
            return self._chatting(row, self._chat.messages(turns), fields, is_transcript=True)
        messages: list[Message] = []
        lengths, delays = [], []
        for turn in turns:
            own = Fields(turn if isinstance(turn, dict) else {"text": turn}, Columns())
            self.units.look_at(turn if isinstance(turn, dict) else {})
            text = own.take("prompt") or "".join(_texts(texts) if (texts := own.take_cell("documents")) else ())
            parts = (*self._chat.pictures(own.take("images")), *self._chat.parts(text or None))
            if not parts:
                raise InputError("one of its turns has no text. Give each a text, or make each turn a record.")
            role = "system" if own.take("role") == "system" else "user"
            messages += [Message(role, parts), *([Message("assistant", None)] if role == "user" else [])]
            lengths += filter(None, [count(own.take("output_tokens") or own.take("cap"))])
            delays.append(self.units.delay(own.take_cell("delay")))
            row = replace(row, at_s=self.units.time(own.take_cell("timestamp"))) if row.at_s is None else row
            self._account(own)
        pauses = [delay or 0 for delay in delays[1:]]
        if len(set(lengths)) > 1 or len(set(pauses)) > 1:
            self.remarks["give each turn its own length or delay, and each gets its conversation's mean"] += 1
        row = replace(row, output_tokens=round(statistics.fmean(lengths))) if lengths else row
        row = replace(row, think_s=statistics.fmean(pauses)) if any(pauses) else row
        return self._chatting(row, messages, fields, is_transcript=True)

    def _chatting(self, row: Row, messages: list[Message], fields: Fields, is_transcript: bool = False) -> Row:
        system = self._chat.parts(fields.take("system"))
        if system and not (messages and messages[0].parts == system):
            messages = [Message("system", system), *messages]
        if "images" in fields:
            messages = with_pictures(messages, self._chat.pictures(fields.take("images")))
        tools = []
        for cell in list(fields.cells("tools")):
            tools += self._chat.tools(cell.value)
            fields.drop(cell)
        answers = []
        while messages and messages[-1].role == "assistant":
            answers.append(messages.pop())
        roles = [message.role for message in messages if message.role != "system"]
        # A greeting answers nothing.
        has_earlier = any(role != "assistant" and after == "assistant" for role, after in pairwise(roles))
        # A count of the prompt's tokens is that of one request.
        is_conversation = has_earlier and (is_transcript or bool(answers)) and row.input_tokens is None
        reply = written(answers[::-1]) or row.reply
        return replace(row, messages=tuple(messages), reply=reply, tools=tuple(tools), is_conversation=is_conversation)

    def _capped(self, row: Row, cap: int | None) -> Row:
        """What was produced beats the cap. A word is a token at the least."""
        if not cap or row.output_tokens or (row.reply and len(row.reply.split()) <= cap):
            return row
        self.remarks["have only max_tokens for the answer's length, and all of it is generated"] += 1
        return replace(row, output_tokens=cap)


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


def _context(fields: Fields) -> list[str]:
    texts = []
    for cell in list(fields.cells("context")):
        items = cell.value if isinstance(cell.value, list) else [cell.value]
        if all(isinstance(item, str) for item in items):
            texts += items
            fields.drop(cell)
    return texts


def _joined(prompt: str, more: list[str]) -> str:
    return "\n\n".join(filter(None, [prompt, *(text for text in more if text not in prompt)]))


def _texts(cell: Cell) -> tuple[str, ...]:
    value = nested(cell.value)
    items = value if isinstance(value, list) else [cell.value]
    texts = [item.get("text") or item.get("content") if isinstance(item, dict) else item for item in items]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{cell.column} must be text, or a list of texts.")
    return tuple(map(str, texts))


def _name(value: object) -> str | None:
    """An id is the same whether it was saved as 7, 7.0 or "7"."""
    return None if value is None else re.sub(r"^(-?\d+)\.0$", r"\1", str(value).strip())[:200] or None


def _unless_unlimited(cap: object) -> object:
    return None if str(cap).strip() == "-1" else cap
