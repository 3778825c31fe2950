"""The model's own tokenizer and chat template."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import cache
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray
from tokenizers import Tokenizer

from autotune.errors import InputError
from autotune.sizing.hub import Source, fetch, read_json
from autotune.spec.workload import Json, Message

Ids = NDArray[np.int32]
CHARACTERS_PER_TOKEN = 4  # Where there is no tokenizer to ask.
_PIECE_CHARACTERS = 100_000
# It ends before a space where it can, so that no word is cut.
_PIECE = re.compile(rf".{{1,{_PIECE_CHARACTERS}}}(?= |\Z)|.{{1,{_PIECE_CHARACTERS}}}", re.DOTALL)


class Tokens:
    def __init__(self, source: Source, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        tokenizer.no_truncation()
        tokenizer.no_padding()
        settings = read_json(path) if (path := fetch(source, "tokenizer_config.json")) else {}
        template = settings.get("chat_template")
        named = {entry.get("name"): entry["template"] for entry in template} if isinstance(template, list) else {}
        template = named.get("default") if named else template
        if not template and (path := fetch(source, "chat_template.jinja")):
            template = path.read_text(encoding="utf-8")
        self._source, self._source_for_tools = template, named.get("tool_use", template)
        marks = {name: settings.get(name) or "" for name in ("bos_token", "eos_token")}
        self._marks = {name: mark["content"] if isinstance(mark, dict) else mark for name, mark in marks.items()}

    @classmethod
    def of(cls, source: Source) -> "Tokens | None":
        if (path := fetch(source, "tokenizer.json")) is None:
            return None
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # noqa: BLE001  The library raises nothing narrower.
            raise InputError(f"{path} is not a tokenizer: {error}. Fetch it again, or give --tokenizer.") from None
        return cls(source, tokenizer)

    def encode(self, text: str, special: bool = True) -> list[int]:
        """A long text goes in pieces, since the tokenizer needs over a hundred bytes for each character."""
        ids: list[int] = []
        for piece in _PIECE.findall(_valid(text)) or [""]:
            ids += self._tokenizer.encode_batch_fast([piece], add_special_tokens=special and not ids)[0].ids
        return ids

    def count(self, text: str, query: str | None = None) -> int:
        """The tokens of a text, or of the pair that a reranker reads."""
        first, rest = _valid(text[:_PIECE_CHARACTERS]), text[_PIECE_CHARACTERS:]
        return len(self._tokenizer.encode(first, query and _valid(query))) + len(rest and self.encode(rest, False))

    def starts(self, text: str) -> list[int]:
        """Where in the text each of its tokens begins."""
        return [start for start, _ in self._tokenizer.encode(text, add_special_tokens=False).offsets]

    def encode_chat(self, messages: Sequence[Message], tools: Sequence[Json] = ()) -> list[int]:
        """A model without a template, or one that refuses these roles, gets the plain transcript."""
        if (rendered := self.render_chat(messages, tools)) is not None:
            return self.encode(rendered, special=False)
        lines = [f"tools: {_to_json(tools)}\n"] if tools else []
        lines += [f"{each.role}: {each.text}{_to_json(each.details) if each.details else ''}\n" for each in messages]
        return self.encode("".join(lines) + "assistant:")

    def render_chat(self, messages: Sequence[Message], tools: Sequence[Json] = ()) -> str | None:
        """The chat template's text for these messages, as vLLM would render it. None if no template takes them."""
        if source := self._source_for_tools if tools else self._source:
            given = {"messages": list(map(_message, messages))} | ({"tools": list(map(_tool, tools))} if tools else {})
            with suppress(jinja2.TemplateError, TypeError):
                return _template(source).render(**given, add_generation_prompt=True, **self._marks)
        return None

    def bos(self) -> list[int]:
        """The tokens that the tokenizer puts before any text."""
        encoding = self._tokenizer.encode("a")
        return list(encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)])

    def ordinary(self) -> Ids:
        """The ids that stand for plain text."""
        added = list(self._tokenizer.get_added_tokens_decoder())
        return np.setdiff1d(np.arange(self._tokenizer.get_vocab_size(with_added_tokens=False)), added).astype(np.int32)


def plain_ids(vocabulary: int) -> Ids:
    """Without a tokenizer: special tokens sit at the two ends of a vocabulary."""
    return np.arange(vocabulary // 10, max(vocabulary * 6 // 10, 2), dtype=np.int32)


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair.


def _message(message: Message) -> Json:
    words = "\n".join(part for part in message.parts or () if isinstance(part, str))
    calls = {"tool_calls": list(map(_call, message.details["tool_calls"]))} if "tool_calls" in message.details else {}
    return {"role": message.role, "content": words} | message.details | calls


def _call(call: Json) -> Json:
    """The API has a call's arguments as text, and templates want them parsed."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"] or "{}")}}
    return call


def _tool(tool: Json) -> Json:
    function = tool.get("function") or {}
    fields = {name: function.get(name) for name in ("name", "description", "parameters")}
    strict = {"strict": function["strict"]} if function.get("strict") is not None else {}
    return {"type": "function", "function": fields | strict}


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@cache
def _template(source: str) -> jinja2.Template:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # A fixed date, so that the workload is the same on every day.
    environment.globals |= {"raise_exception": refuse, "strftime_now": date(2025, 1, 1).strftime}
    environment.filters["tojson"] = _to_json
    # This tag only marks the answers, for training.
    return environment.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", source))
