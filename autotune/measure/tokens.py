"""The model's own tokenizer and chat template."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import cache
from typing import NoReturn

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray
from tokenizers import Tokenizer

from autotune.errors import InputError
from autotune.sizing.hub import Source, fetch, read_json

Ids = NDArray[np.int32]
Messages = Sequence[tuple[str, str]]


class Tokens:
    def __init__(self, source: Source, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        tokenizer.no_truncation()
        tokenizer.no_padding()
        settings = read_json(path) if (path := fetch(source, "tokenizer_config.json")) else {}
        template = settings.get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry.get("name") == "default"), None)
        if not template and (path := fetch(source, "chat_template.jinja")):
            template = path.read_text(encoding="utf-8")
        self._source = template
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
        valid = text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair.
        return list(self._tokenizer.encode(valid, add_special_tokens=special).ids)

    def encode_chat(self, messages: Messages) -> list[int]:
        """A model without a template, or one that refuses these roles, gets the plain transcript."""
        if (rendered := self.render_chat(messages)) is not None:
            return self.encode(rendered, special=False)
        return self.encode("".join(f"{role}: {text}\n" for role, text in messages) + "assistant:")

    def render_chat(self, messages: Messages) -> str | None:
        if self._source:
            turns = [{"role": role, "content": text} for role, text in messages]
            with suppress(jinja2.TemplateError, TypeError):
                return _template(self._source).render(messages=turns, add_generation_prompt=True, **self._marks)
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


@cache
def _template(source: str) -> jinja2.Template:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # A fixed date, so that the workload is the same on every day.
    environment.globals |= {"raise_exception": refuse, "strftime_now": date(2025, 1, 1).strftime}
    environment.filters["tojson"] = lambda value, **_: json.dumps(value, ensure_ascii=False)
    return environment.from_string(source)
