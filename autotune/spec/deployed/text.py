"""Text that remembers where the file has each character, through quotes, YAML and variables. `apply` edits by it."""

import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from autotune.errors import InputError
from autotune.spec.files import MAX_SETTINGS_BYTES

Escape = Callable[[str], str]


class Mark(NamedTuple):
    start: int
    end: int
    # How other text must be written in that place.
    escape: Escape


class Edit(NamedTuple):
    start: int
    end: int
    new: str


def edited(source: str, *edits: Edit) -> str:
    for start, end, new in sorted(set(edits), reverse=True):
        source = source[:start] + new + source[end:]
    return source


@dataclass(frozen=True)
class Text:
    value: str
    # None for a character that is not from the file.
    marks: tuple[Mark | None, ...]
    # Why a part of it cannot be known. `value` then holds that part as it is written.
    unknown: str | None = None

    @classmethod
    def plain(cls, value: str, unknown: str | None = None) -> "Text":
        return cls(value, (None,) * len(value), unknown)

    @classmethod
    def at(cls, value: str, start: int = 0, escape: Escape = str) -> "Text":
        return cls(value, tuple(Mark(n, n + 1, escape) for n in range(start, start + len(value))))

    @classmethod
    def join(cls, parts: Iterable["Text"]) -> "Text":
        values, marks, unknown = [], list[Mark | None](), None
        for part in parts:
            values.append(part.value)
            marks += part.marks
            unknown = unknown or part.unknown
            if len(marks) > MAX_SETTINGS_BYTES:
                raise InputError("A value expands to over 1 MiB. Check the variables that make it.")
        return cls("".join(values), tuple(marks), unknown)

    def __getitem__(self, part: slice) -> "Text":
        return Text(self.value[part], self.marks[part], self.unknown)

    @property
    def span(self) -> Mark | None:
        """Where it stands, if its ends come from the file and in order."""
        first, last = (self.marks[0], self.marks[-1]) if self.marks else (None, None)
        return Mark(first.start, last.end, first.escape) if first and last and first.start <= last.start else None

    def standing_for(self, value: str) -> "Text":
        """What this escape sequence means."""
        return Text(value, (self.span,) * len(value), self.unknown)

    def sub(self, pattern: str, replacement: Callable[["Text"], "Text"]) -> "Text":
        parts, done = [], 0
        for match in re.finditer(pattern, self.value):
            parts += [self[done : match.start()], replacement(self[match.start() : match.end()])]
            done = match.end()
        return Text.join([*parts, self[done:]]) if parts else self

    def without(self, pattern: str) -> "Text":
        return self.sub(pattern, lambda found: found[:0])

    def within(self, escape: Escape) -> "Text":
        """One level of quoting deeper."""

        def deeper(outer: Escape) -> Escape:
            return lambda text: outer(escape(text))

        escapes = {outer: deeper(outer) for outer in {mark.escape for mark in self.marks if mark}}
        return replace(self, marks=tuple(mark and mark._replace(escape=escapes[mark.escape]) for mark in self.marks))


@dataclass(frozen=True)
class Word:
    """An argument or a value, and the place where the file spells it: `$TP`, or `"2"` with its quotes."""

    text: Text
    # Its `escape` spells a whole other word for this place.
    place: Mark | None = None
    # Among words with spaces between them, or in one of the two kinds of YAML list.
    layout: Literal["words", "block", "flow"] = "words"

    @classmethod
    def plain(cls, value: str, unknown: str | None = None) -> "Word":
        return cls(Text.plain(value, unknown))

    @classmethod
    def spelled(cls, text: Text, spelling: Text, quote: Escape = shlex.quote) -> "Word":
        span = spelling.span
        return cls(text, span and span._replace(escape=lambda value: span.escape(quote(value))))

    @property
    def value(self) -> str:
        return self.text.value

    @property
    def unknown(self) -> str | None:
        return self.text.unknown

    def after(self, count: int) -> "Word":
        """The value in `NAME=value` or `--flag=value`."""
        place, head = self.place, self.value[:count]
        return Word(self.text[count:], place and place._replace(escape=lambda v: place.escape(head + v)), self.layout)

    def assignment(self) -> "tuple[str, Word] | None":
        match = re.match(r"([A-Za-z_]\w*)=", self.value, re.ASCII)
        return (match[1], self.after(match.end())) if match else None

    def rewritten(self, value: str) -> list[Edit]:
        """The edit that gives it this value; no edit if the file does not spell the word."""
        return [Edit(self.place.start, self.place.end, self.place.escape(value))] if self.place else []

    def known(self, what: str) -> str:
        if self.unknown:
            raise InputError(f"{what} cannot be known: {self.unknown}. Set it, or write the value in its place.")
        return self.value


def in_single_quotes(text: str) -> str:
    return text.replace("'", "'\\''")


def in_double_quotes(text: str) -> str:
    return re.sub(r'[\\"$`]', r"\\\g<0>", text)


def backslashed(text: str) -> str:
    return re.sub(r"[^\w./:=,@%+-]", r"\\\g<0>", text)


_PIECE = r"""'[^']*'|"(?:\\[\s\S]|[^"\\])*"|\\[\s\S]"""


def split(line: Text, piece: Callable[[Text], Text], quote: Escape, pattern: str = _PIECE) -> list[Word]:
    """Words with quotes but no shell, as Compose and systemd have them. `piece` reads a quote or an escape."""
    word = rf"""(?:{pattern}|[^\s'"\\])+"""
    if re.sub(word, "", line.value).strip():
        raise InputError("A quote in the command is not closed. Check its quotes.")
    spellings = (line[match.start() : match.end()] for match in re.finditer(word, line.value))
    return [Word.spelled(spelling.sub(pattern, piece), spelling, quote) for spelling in spellings]
