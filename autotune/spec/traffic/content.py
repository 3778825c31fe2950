"""The words of a record: a prompt, a chat, a conversation, or texts to embed or rank."""

import statistics
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from autotune.errors import InputError
from autotune.spec.columns import Columns
from autotune.spec.traffic.fields import Cell, Fields, ambiguous
from autotune.spec.traffic.messages import ChatReader, with_pictures, written
from autotune.spec.traffic.tally import Tally
from autotune.spec.traffic.values import NOTHING, AmbiguousError, count, is_ids, nested, number
from autotune.spec.workload import Message, Row

_QUERIES = ("query", "text1")


class Content:
    def __init__(self, folder: Path, tally: Tally) -> None:
        self._chat, self._tally = ChatReader(folder, tally.left_out), tally
        # Columns that were taken for text by their names, under the length that they might hold instead.
        self.text_columns: dict[str, str] = {}
        self.delay_column: Cell | None = None

    def delay(self, fields: Fields) -> float | None:
        """The pause before a record's request, in the file's own unit."""
        if (cell := fields.take_cell("delay")) is None or str(cell.value).strip().lower() in NOTHING:
            return None
        if (found := number(cell.value)) is None or found < 0:
            self._tally.left_out.add("a delay that is no number from 0 up")
            return None
        self.delay_column = cell
        return found

    def rows(self, row: Row, fields: Fields) -> list[Row]:
        """Several, if its prompt is a list of them. None, if it has neither text nor a length."""
        for cell in *fields.cells("turns"), *fields.cells("history"):
            if not isinstance(nested(cell.value), list):
                fields.ignore(cell)
        has_length = row.input_tokens is not None and "documents" not in fields
        asked = self._asked(fields, has_other=has_length or "messages" in fields or "turns" in fields)
        if reply := self._reply(fields):
            row = replace(row, reply=reply)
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
            if asked and (asked.meaning.rank < 0 or not any(asked.value.strip() in each.text for each in messages)):
                if transcript.meaning.rank >= 0 and asked.meaning.rank >= 0:
                    raise AmbiguousError(
                        f"both {asked.name} and {transcript.name} could be the request. "
                        "Say which is not, with --columns prompt=none or --columns messages=none."
                    )
                messages.append(Message("user", (asked.value,)))
            is_transcript = transcript.meaning.spelling != "messages" and not asked
            return [self._chatting(row, messages, fields, is_transcript)] if messages else []
        documents = fields.take_cell("documents")
        if documents and (not asked or asked.meaning.spelling in _QUERIES or documents.meaning.rank < 0):
            return [replace(row, prompt=value, documents=_texts(documents))]
        if value is None and "images" not in fields:
            return [row] if row.input_tokens is not None else []
        prompt, context = value or "", "\n\n".join([*_context(fields), *(_texts(documents) if documents else ())])
        prompt = prompt if context in prompt else f"{prompt}\n\n{context}"
        if not any(name in fields for name in ("system", "tools", "images", "history")):
            return [replace(row, prompt=prompt)]
        history = self._chat.messages(fields.take("history") or [])
        return [self._chatting(row, [*history, Message("user", (prompt,) if prompt else ())], fields)]

    def _asked(self, fields: Fields, has_other: bool) -> Cell | None:
        """The column of the prompt. Alpaca's is its instruction and its input together."""
        cells = list(fields.cells("prompt"))
        instruction = None if any(isinstance(cell.value, list) for cell in cells) else fields.take_cell("instruction")
        for cell in cells:
            if instruction and cell.meaning.spelling in ("input", "question", "query"):
                instruction = cell._replace(value=f"{instruction.value}\n\n{cell.value}")
                fields.drop(cell)
            elif isinstance(cell.value, dict) or (cell.meaning.rank > 0 and (has_other or instruction)):
                fields.ignore(cell)
            elif instruction and cell.meaning.rank == 0:
                # Beside its parts, a data set may have the whole.
                if str(instruction.value).partition("\n")[0].strip() not in str(cell.value):
                    raise ambiguous("prompt", instruction, cell)
                fields.drop(cell)
        asked = fields.take_cell("prompt") or instruction
        if asked and not isinstance(asked.value, str | list):
            raise InputError(
                f"a prompt must be text, and {asked.name} is {asked.value!r:.40}. "
                f"If that is its length, add --columns input_tokens={asked.name}."
            )
        if asked and asked.meaning.rank >= 0:
            self.text_columns["input_tokens"] = asked.name
        return asked

    def _reply(self, fields: Fields) -> str | None:
        if answer := fields.take("answer"):
            return self._chat.answer(answer) or None
        for cell in list(fields.cells("reply")):
            if not isinstance(cell.value, str):
                fields.ignore(cell)
        reply = fields.take_cell("reply")
        if reply and reply.meaning.rank >= 0:
            self.text_columns["output_tokens"] = reply.name
        return reply.value if reply else None

    def _batch(self, row: Row, asked: Cell, fields: Fields) -> list[Row]:
        """Token ids, texts to embed together, or the several prompts of one completion."""
        items = [asked.value] if is_ids(asked.value) else asked.value
        if all(isinstance(item, list) and item and is_ids(item) for item in items):
            self._tally.left_out.add("the token ids, of which only the number is used")
            return [replace(row, input_tokens=len(item)) for item in items]
        if asked.meaning.spelling in ("input", "inputs", "text"):
            return [replace(row, documents=_texts(asked))]
        documents = fields.take_cell("documents")
        return [replace(row, prompt=text, documents=_texts(documents) if documents else ()) for text in _texts(asked)]

    def _turns(self, row: Row, fields: Fields) -> Row:
        """MT-Bench's questions, or AIPerf's, each of which is like a record."""
        turns = nested(fields.take("turns"))
        if not all(isinstance(turn, str | dict) for turn in turns):
            raise InputError("turns must be a list of questions.")
        if any(isinstance(turn, dict) and (turn.get("from") or turn.get("role") == "assistant") for turn in turns):
            return self._chatting(row, self._chat.messages(turns), fields, is_transcript=True)
        messages: list[Message] = []
        lengths: list[int] = []
        delays = []
        for turn in turns:
            own = Fields(turn if isinstance(turn, dict) else {"text": turn}, Columns())
            text = own.take("prompt") or "".join(_texts(texts) if (texts := own.take_cell("documents")) else ())
            parts = (*self._chat.pictures(own.take("images")), *self._chat.parts(text or None))
            if not parts:
                raise InputError("one of its turns has no text. Give each a text, or make each turn a record.")
            role = "system" if own.take("role") == "system" else "user"
            messages += [Message(role, parts), *([Message("assistant", None)] if role == "user" else [])]
            lengths += filter(None, [count(own.take("output_tokens") or own.take("cap"))])
            delays.append(self.delay(own))
            own.take("timestamp")
            self._tally.rest_of(own)
        pauses = [delay or 0 for delay in delays[1:]]
        if len(set(lengths)) > 1 or len(set(pauses)) > 1:
            self._tally.remarks.add("give each turn its own length or delay, and each gets its conversation's mean")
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


def _context(fields: Fields) -> list[str]:
    texts = []
    for cell in list(fields.cells("context")):
        items = cell.value if isinstance(cell.value, list) else [cell.value]
        if all(isinstance(item, str) for item in items):
            texts += items
            fields.drop(cell)
    return texts


def _texts(cell: Cell) -> tuple[str, ...]:
    value = nested(cell.value)
    items = value if isinstance(value, list) else [cell.value]
    texts = [item.get("text") or item.get("content") if isinstance(item, dict) else item for item in items]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{cell.name} must be text, or a list of texts.")
    return tuple(map(str, texts))
