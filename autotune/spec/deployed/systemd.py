"""systemd's service units, by the rules of systemd.syntax(7) and systemd.service(5)."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from autotune.spec.deployed.commands import start
from autotune.spec.deployed.site import FileReading, Site
from autotune.spec.deployed.text import Edit, Text, Word, split

_ESCAPE = r"\\(?:x[0-9A-Fa-f]{2}|[\s\S])"
_PIECE = rf"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|{_ESCAPE}"""
_MEANINGS = {"n": "\n", "t": "\t", "r": "\r", "s": " "}


def read_unit(reading: FileReading, folder: Path) -> None:
    environment: dict[str, Word] = {}
    from_files: dict[str, Word] = {}
    commands: list[tuple[int, Text]] = []
    for key, line_start, value in _settings(reading.source):
        if key == "environment":
            words = [_specified(word) for word in split(value, _unquoted, _quoted, _PIECE)]
            environment = environment | dict(filter(None, (word.assignment() for word in words))) if words else {}
        elif key == "environmentfile" and value.value:
            path = folder / value.value.removeprefix("-")
            from_files |= reading.env_file(path) if os.path.lexists(path) or value.value[0] != "-" else {}
        elif key == "workingdirectory":
            folder = folder / value.value.removeprefix("-")
        elif key == "execstart":
            commands = [*commands, (line_start, value)] if value.value else []
    environment |= from_files
    for line_start, value in commands:
        prefix = re.findall(r"[-@:+!|]*", value.value)[0]
        quote = _quoted if ":" in prefix else lambda text: _quoted(text.replace("$", "$$"))
        words = [_specified(word) for word in split(value[len(prefix) :], _unquoted, quote, _PIECE)]
        words = words[:1] + words[2:] if "@" in prefix else words
        words = words if ":" in prefix else [each for word in words for each in _filled(word, environment)]
        add = partial(_add_variable, line_start)
        if words:
            start(reading, Site(folder, words=tuple(words), environment=environment, add_variable=add))


def _settings(source: str) -> Iterator[tuple[str, int, Text]]:
    """Those of [Service], with their continued lines joined and the comments among them gone."""
    text = Text.at(source).without(r"(?m)^[ \t]*(?:[#;].*)?\n")
    text = text.sub(r"(?<!\\)\\[ \t]*\n", lambda found: found.standing_for(" "))
    section = ""
    for match in re.finditer(r"(?m)^[ \t]*(?:\[(\w+)\]|(\w+)[ \t]*=[ \t]*((?:.*\S)?))[ \t]*+$", text.value):
        section = (match[1] or section).lower()
        if match[2] and section == "service" and (span := text[match.start() : match.end()].span):
            yield match[2].lower(), span.start, text[match.start(3) : match.end(3)]


def _unquoted(piece: Text) -> Text:
    def meaning(escape: Text) -> Text:
        code = escape.value[1:]
        return escape.standing_for(chr(int(code[1:], 16)) if len(code) > 1 else _MEANINGS.get(code, code))

    if (quote := piece.value[0]) == "\\":
        return meaning(piece)
    return piece[1:-1].sub(_ESCAPE, meaning).within(partial(_escaped, quote=quote))


def _escaped(text: str, quote: str) -> str:
    return text.replace("\\", "\\\\").replace(quote, f"\\{quote}").replace("\n", "\\n").replace("%", "%%")


def _quoted(text: str) -> str:
    quote = "" if re.fullmatch(r"[\w./:=,+@-]+", text, re.ASCII) else "'" if '"' in text else '"'
    return f"{quote}{_escaped(text, quote)}{quote}" if quote else text


def _specified(word: Word) -> Word:
    def meaning(found: Text) -> Text:
        if found.value == "%%":
            return found.standing_for("%")
        return replace(found, unknown=f"systemd fills in {found.value}")

    return replace(word, text=word.text.sub(r"%[%A-Za-z]", meaning))


def _filled(word: Word, environment: Mapping[str, Word]) -> list[Word]:
    """$NAME alone gives several words, and ${NAME} one or a part of one."""

    def value(found: Text) -> Text:
        if found.value == "$$":
            return found.standing_for("$")
        name = found.value.strip("${}")
        return environment[name].text if name in environment else replace(found, unknown=f"${name} is not set")

    if re.fullmatch(r"\$\w+", word.value):
        words = split(value(word.text), _unquoted, lambda text: f"'{text}'" if re.search(r'[\s"]', text) else text)
        is_one_value = len(words) == 1 and not words[0].value.startswith("-")
        return [replace(word, text=words[0].text)] if is_one_value else words
    text = word.text.within(lambda new: new.replace("$", "$$"))
    return [replace(word, text=text.sub(r"\$\$|\$\{\w+\}", value))]


def _add_variable(line_start: int, name: str, value: str) -> list[Edit]:
    return [Edit(line_start, line_start, f"Environment={_quoted(f'{name}={value}')}\n")]
