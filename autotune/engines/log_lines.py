"""Turns a long, coloured log of many processes into its distinct messages, in bounded memory."""

import io
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import IO

from autotune.secrets import redact

_LONGEST_RAW_LINE = 50_000  # A dump of settings comes near this.
_LONGEST_LINE = 2000
_LONGEST_EVIDENCE = 400
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PREFIX = re.compile(
    r"""(?:\s*(?:
        \([^()]*\bpid=[^()]*\) | [\w.-]*\ *\|(?=\s)  # Process and container.
        | [A-Z][a-z]{2}\ +\d+\ [\d:]{8}\ \S+\ [\w.-]+\[\d+\]: | \{"log":"  # The journal, and Docker's own file.
        | \[(?!Errno|shutdown)[^\[\]]*\]:?  # Rank and source file.
        | [IWEF]?\d[\d:/,.TZ+-]{3,}(?=\s) | -\ (?:\w+\ -(?=\s)|[\w.]+:\d+\ -)? | [\w/]+\.py:\d+\]  # Time and logger.
        | (?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\b:? | std(?:out|err)\ F\b
    ))*\s*""",
    re.VERBOSE,
)
_LEVEL = re.compile(r"\b(DEBUG|INFO|WARNING|ERROR|CRITICAL|FATAL)\b|\w(Warning): |\[?\b(W)\d{3,4} \d\d:")
# Engines log these as errors, or with no level, and carry on.
_SURVIVED = re.compile(
    r"[Ii]gnor(e|ed|ing)\b|[Ff]all(ing|s)? ?back|[Rr]etrying|[Dd]isabling|is disabled|Failed to import (from|Triton)"
    r"|Cannot use FA version|Error retrieving safetensors|Unable to register \w+ factory"
    r"|[,;] (reducing|aligning|skipping)"
)
# Settings, users' prompts and a traceback's source lines may hold any words.
_QUOTED = re.compile(
    r"""^(?:File "|raise\ |f?["'])|server_args=|non-default\ args|args:\ Namespace|with\ config:
    |Received\ request|Receive:\ obj|\bprompt(?:=|:\ )['"]|HTTP/1\.[01]"\ \d""",
    re.VERBOSE,
)
_EXCEPTION = re.compile(
    r"[\w.]*(?:Error|Exception)(?::|$)|(?:\w+\.)+[A-Z]\w+: |what\(\):|Fatal Python error|\S+( \S+)?: error: "
    r"|Value error, |Assertion failed, "
)
_PYDANTIC_INPUT = re.compile(r" \[type=\w+, input_value=.*")
_FRAME = re.compile(r'File \\?"([^"\\]+)\\?", line \d+, in ([\w<>]+)')
_FRAME_REACH = 4  # A frame's source line and its carets come between it and the exception.
_COUNTERS = b"0123456789abcdef"

_END_CHARACTERS = 2_000_000
# Only a log full of free text has this much in distinct lines. Past it, a line must hold an alarming word to be read.
_READ_IN_FULL = 2_000_000
_ALARMING = ("error", "exception", "warn", "fail", "fault", "fatal", "memory", "time", "kill", "shut", "startup")
_KEPT_AT_EACH_END = 1000
# A flood of errors that quote their requests begins alike, and must not crowd out the one that matters.
_OPENING, _MOST_ALIKE = 20, 10
_MOST_REMEMBERED = 300_000


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    level: str
    text: str
    is_exception: bool = False
    # Of an exception: the file and the function that raised it, as "path in function".
    place: str = ""


@dataclass(frozen=True)
class Log:
    lines: list[Line]
    # Its start and its end as they were written: the one tells the launch, and the other the present load.
    ends: str


def digest(source: str | IO[str]) -> Log:
    """A long log is a few lines over and over, with other times and ids. Only the first of each is read."""
    ends, messages = _Ends(), _Messages()
    frame, frame_number = "", 0
    for number, raw in enumerate(_raw_lines(io.StringIO(source, None) if isinstance(source, str) else source)):
        ends.add(raw)
        if '", line ' in raw:
            frame, frame_number = raw, number
        if messages.wants(raw):
            messages.add(_line(number, raw, frame if number - frame_number <= _FRAME_REACH else ""))
    return Log(messages.lines(), ends.text())


def evidence(line: str) -> str:
    """A log line fit to show: without colours, prefixes, control characters or secrets, and not too long."""
    text = "".join(filter(str.isprintable, " ".join(redact(_split(line)[1]).split())))
    return text if len(text) <= _LONGEST_EVIDENCE else text[: _LONGEST_EVIDENCE - 3] + "..."


def last_number(pattern: str, log: str) -> float | None:
    found = re.findall(pattern, log)
    return float(found[-1].replace(",", "")) if found else None


def last_count(pattern: str, log: str) -> int | None:
    value = last_number(pattern, log)
    return None if value is None else int(value)


def _raw_lines(file: IO[str]) -> Iterator[str]:
    """An endless line comes in pieces."""
    return iter(partial(file.readline, _LONGEST_RAW_LINE), "")


def _split(raw: str) -> tuple[str, str]:
    """A line's level, if it has one, and its message."""
    line = _ESCAPE.sub("", raw[:_LONGEST_LINE].replace("\\u001b", "\x1b")).lstrip("\ufeff")
    start = prefix.end() if (prefix := _PREFIX.match(line)) else 0
    text = _PYDANTIC_INPUT.sub("", line[start:].partition('\\n","stream":')[0]).rstrip()
    found = _LEVEL.search(line, 0, start) or (None if _EXCEPTION.match(text) else _LEVEL.search(text, 0, 200))
    level = found[found.lastindex or 0].upper() if found else ""
    return "WARNING" if level == "W" else level, text


def _line(number: int, raw: str, frame: str) -> Line | None:
    level, text = _split(raw)
    line = Line(number, level, text)
    if _EXCEPTION.match(text):
        found = _FRAME.search(frame[:_LONGEST_LINE])
        return replace(line, is_exception=True, place=f"{found[1]} in {found[2]}" if found else "")
    if not text or _QUOTED.search(text, 0, _LONGEST_EVIDENCE):
        return None
    return replace(line, level="WARNING") if level not in ("DEBUG", "INFO") and _SURVIVED.search(text) else line


class _Ends:
    def __init__(self) -> None:
        self._head: list[str] = []
        self._tail: deque[str] = deque()
        self._head_size = self._tail_size = 0

    def add(self, raw: str) -> None:
        if self._head_size < _END_CHARACTERS:
            self._head.append(raw)
            self._head_size += len(raw) + 1
            return
        self._tail.append(raw)
        self._tail_size += len(raw) + 1
        while self._tail_size > _END_CHARACTERS:
            self._tail_size -= len(self._tail.popleft()) + 1

    def text(self) -> str:
        return _ESCAPE.sub("", "\n".join(raw.rstrip("\n") for raw in (*self._head, *self._tail)))


class _Messages:
    """Once it is full, it keeps the first and the last of the exceptions, and of the other alarming lines."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._size = 0
        self._early: list[Line] = []
        self._openings: Counter[str] = Counter()
        self._first: dict[bool, list[Line]] = {True: [], False: []}
        self._last = {kind: deque[Line](maxlen=_KEPT_AT_EACH_END) for kind in self._first}

    def wants(self, raw: str) -> bool:
        key = hash(raw[:_LONGEST_EVIDENCE].encode(errors="replace").translate(None, _COUNTERS))
        if key in self._seen:
            return False
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.clear()
        self._seen.add(key)
        self._size += len(raw)
        return self._size < _READ_IN_FULL or any(map(raw[:_LONGEST_LINE].lower().__contains__, _ALARMING))

    def add(self, line: Line | None) -> None:
        if line and self._size < _READ_IN_FULL:
            self._early.append(line)
        elif line:
            first, opening = self._first[line.is_exception], line.text[:_OPENING]
            if len(first) < _KEPT_AT_EACH_END and self._openings[opening] < _MOST_ALIKE:
                self._openings[opening] += 1
                first.append(line)
            else:
                self._last[line.is_exception].append(line)

    def lines(self) -> list[Line]:
        parts = (self._early, *self._first.values(), *self._last.values())
        return sorted((line for part in parts for line in part), key=lambda line: line.number)
