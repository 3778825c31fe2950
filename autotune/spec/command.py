"""Converts between a launch command as typed and its parts."""

import json
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from autotune.errors import InputError
from autotune.records import Knobs
from autotune.secrets import is_harmless, is_secret, is_secret_flag, reference, shell_line, shell_word, variable_for
from autotune.spec.files import MAX_DEPTH
from autotune.spec.space import flag_value, knob_name, knob_value

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
FLAG = re.compile(r"--?[A-Za-z]")
# Each use of these adds one value. Of any other flag that is given twice, the last counts.
_REPEATED = ("middleware",)


@dataclass(frozen=True)
class Command:
    """`NAME=value ... word word --flag value ...`, less its secrets, whose names are in `withheld`."""

    environment: dict[str, str]
    words: list[str]
    flags: list[tuple[str, list[str]]]
    withheld: list[str]

    def __str__(self) -> str:
        """The command as a study stores it, with the names of its secrets and none of their values."""
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        assignments += [f"{name}=" for name in self.withheld if not name.startswith("-")]
        return " ".join([*assignments, shlex.join([*self.argv, *(name for name in self.withheld if name[0] == "-")])])

    def for_a_shell(self) -> str:
        """The command for a shell. It takes each secret from a variable, and does not start without it."""
        assignments = [f"{name}={shell_word(value)}" for name, value in self.environment.items()]
        assignments += [f'{name}="${{{name}:?}}"' for name in self.withheld if name[0] != "-"]
        keys = [word for name in self.withheld if name[0] == "-" for word in (name, reference(variable_for(name)))]
        return " ".join([*assignments, shell_line([*self.argv, *keys])])

    @property
    def argv(self) -> list[str]:
        flags: list[str] = []
        for flag, values in self.flags:
            flags += [f"{flag}={values[0]}"] if len(values) == 1 and FLAG.match(values[0]) else [flag, *values]
        return [*self.words, *flags]


def parse_command(text: str) -> Command:
    """Splits a command as a study stores it. What a user writes is read by `read_deployed`."""
    try:
        tokens = shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", text))
    except ValueError as error:
        raise InputError(f"Cannot read the command: {str(error).lower()}. Check its quotes.") from None
    environment: dict[str, str] = {}
    while tokens and (match := _ASSIGNMENT.fullmatch(tokens[0])):
        tokens.pop(0)
        environment[match[1]] = match[2]
    words: list[str] = []
    flags: list[tuple[str, list[str]]] = []
    for token in tokens:
        if FLAG.match(token) and not (token == "-m" and len(words) == 1):
            flag, equals, value = token.partition("=")
            flags.append((flag, [value] if equals else []))
        else:
            (flags[-1][1] if flags else words).append(token)
    return public(Command(environment, words, flags, []))


def public(command: Command, may_store: Callable[[str, str], bool] = is_harmless) -> Command:
    """The command without secret flags, and without variables that may not be stored unless it repeats their value."""
    flags = [(flag, values) for flag, values in command.flags if not is_secret_flag(flag.partition(".")[0])]
    spoken = {*command.words, *(value for _, values in flags for value in values)} - {""}
    environment = {
        name: value
        for name, value in command.environment.items()
        if not is_secret(name) and (value in spoken or may_store(name, value))
    }
    withheld = [name for name in command.environment if name not in environment]
    withheld += [flag for flag in dict(command.flags) if flag not in dict(flags)]
    return Command(environment, command.words, flags, withheld)


def config_argv(saved: dict[str, Any]) -> list[str]:
    """An engine's config file as flags. As in the engines, true stands for the bare flag, and false for none."""
    named = {knob_name(key): value for key, value in saved.items() if value is not False}
    return knobs_to_argv({name: flag_value(name, value) for name, value in named.items()})


def flags_to_knobs(flags: list[tuple[str, list[str]]], aliases: dict[str, str]) -> Knobs:
    knobs: Knobs = {}
    for flag, values in flags:
        if level := re.fullmatch(r"-O(\d)", flag):
            flag, values = "-O", [level[1]]
        head, dot, key = flag.partition(".")
        if key.count(".") >= MAX_DEPTH:
            raise InputError(f"{flag[:40]}... is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        name = unaliased(knob_name(head) + dot + key, aliases)
        if name in _REPEATED and (earlier := knobs.get(name)):
            values = [*(earlier if isinstance(earlier, list) else [str(earlier)]), *values]
        if values:
            knobs[name] = flag_value(name, values[0]) if len(values) == 1 else values
        else:
            knobs[name.removeprefix("no-")] = not name.startswith("no-")
    return knobs


def unaliased(name: str, aliases: dict[str, str]) -> str:
    flag, dot, fields = name.partition(".")
    return aliases.get(flag, flag) + dot + fields


def json_flag(knobs: Knobs, flag: str) -> dict[str, Any]:
    """The object that a flag holds, with the fields that dotted knobs such as `flag.a.b` give it."""
    whole = _json_value(knobs.get(flag))
    settings: dict[str, Any] = whole if isinstance(whole, dict) else {}
    for name, value in knobs.items():
        if name.startswith(f"{flag}.") and value is not None:
            *path, last = name.split(".")[1:]
            inner = settings
            for key in path:
                inner[key] = inner[key] if isinstance(inner.get(key), dict) else {}
                inner = inner[key]
            if last.endswith("+"):  # In vLLM's spelling, these are the items of a list.
                inner[last[:-1]] = value if isinstance(value, list) else str(value).split(",")
            else:
                inner[last] = _json_value(value)
    return settings


def _json_value(value: object) -> object:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def fields_merged(knobs: Knobs, only_beside_whole: bool = False) -> Knobs:
    """With dotted knobs folded into their flag's JSON: all, or only those whose flag is also given whole."""
    dotted = dict.fromkeys(name.partition(".")[0] for name in knobs if "." in name)
    merged = [flag for flag in dotted if knobs.get(flag) is not None or not only_beside_whole]
    for flag in merged:
        if knobs.get(flag) is not None and not isinstance(_json_value(knobs[flag]), dict):
            raise InputError(f"{flag} has dotted fields, so it must be a JSON object, not {knobs[flag]!r}.")
    rest = {name: value for name, value in knobs.items() if name.partition(".")[0] not in merged}
    return rest | {flag: knob_value(json_flag(knobs, flag)) for flag in merged}


def knobs_to_argv(knobs: Knobs) -> list[str]:
    argv: list[str] = []
    for name, value in knobs.items():
        if isinstance(value, bool) and "." in name:
            argv += [f"--{name}", json.dumps(value)]
        elif isinstance(value, bool):
            argv.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list) and name in _REPEATED:
            argv += [word for each in value for word in (f"--{name}", each)]
        elif isinstance(value, list):
            argv += [f"--{name}", *value]
        elif isinstance(value, str) and value.startswith("-"):
            argv.append(f"--{name}={value}")
        elif value is not None:
            argv += [f"--{name}", str(value)]
    return argv
