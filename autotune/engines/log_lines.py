"""Turns a long, coloured log of many processes into its distinct messages."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from autotune.secrets import redact

_LONGEST_LINE = 2000
_LONGEST_EVIDENCE = 400
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PREFIX = re.compile(
    r"""(?:\s*(?:
        \([^()]*\bpid=[^()]*\) | [\w.-]*\ *\|(?=\s)  # Process and container.
        | \[(?!Errno|shutdown)[^\[\]]*\]:?  # Rank and source file.
        | [IWEF]?\d[\d:/,.TZ+-]{4,}(?=\s) | -\ (?:\w+\ -(?=\s)|[\w.]+:\d+\ -)? | \w+\.py:\d+\]  # Time and logger.
        | (?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\b:? | std(?:out|err)\ F\b
    ))*\s*""",
    re.VERBOSE,
)
_LEVEL = re.compile(r"\b(DEBUG|INFO|WARNING|ERROR|CRITICAL|FATAL)\b|\w(Warning): ")
# Settings, users' prompts and a traceback's source lines may hold any words.
_QUOTED = re.compile(
    r"""^(?:File "|raise\ |f?["'])|server_args=|non-default\ args|args:\ Namespace|with\ config:
    |Received\ request|Receive:\ obj|\bprompt(?:=|:\ )['"]|HTTP/1\.[01]"\ \d""",
    re.VERBOSE,
)
EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception)(?::|$)|what\(\):|Fatal Python error|\S+( \S+)?: error: ")
# Only a log full of free text has this many distinct lines. Past them, a line must hold one of these to be read.
_READ_IN_FULL = 20_000
_ALARMING = ("error", "exception", "warn", "fail", "fault", "memory", "timeout", "killed", "shut", "startup complete")
_COUNTERS = str.maketrans("", "", "0123456789abcdef")


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    level: str
    text: str


def evidence(line: str) -> str:
    """A log line fit to show: without colours, prefixes, control characters or secrets, and not too long."""
    text = "".join(filter(str.isprintable, " ".join(redact(_split(line)[1]).split())))
    return text if len(text) <= _LONGEST_EVIDENCE else text[: _LONGEST_EVIDENCE - 3] + "..."


def _split(raw: str) -> tuple[str, str]:
    """A line's level, if it has one, and its message."""
    line = _ESCAPE.sub("", raw[:_LONGEST_LINE]).lstrip("\ufeff")
    start = prefix.end() if (prefix := _PREFIX.match(line)) else 0
    text = line[start:].rstrip()
    level = _LEVEL.search(line, 0, start) or (None if EXCEPTION.match(text) else _LEVEL.search(text, 0, 200))
    return level[level.lastindex or 0].upper() if level else "", text


def distinct_lines(log: str) -> Iterator[Line]:
    """A long log is a few lines over and over, with other times and ids. Only the first of each is read."""
    seen = set()
    for number, raw in enumerate(log.splitlines()):
        if (key := hash(raw[:_LONGEST_EVIDENCE].translate(_COUNTERS))) not in seen:
            seen.add(key)
            if len(seen) > _READ_IN_FULL and not any(map(raw[:_LONGEST_LINE].lower().__contains__, _ALARMING)):
                continue
            level, text = _split(raw)
            if text and (EXCEPTION.match(text) or not _QUOTED.search(text, 0, _LONGEST_EVIDENCE)):
                yield Line(number, level, text)
