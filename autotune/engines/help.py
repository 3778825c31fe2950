"""The flags that an installed engine has, read from its own --help."""

import re

from msgspec import Struct

from autotune.errors import InputError, suggest
from autotune.records import Value
from autotune.spec.space import ENV

_OPTION_LINE = re.compile(r"^ {0,6}(--?[A-Za-z].*?)(?: {2,}.*)?$", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Flag(Struct, frozen=True):
    # None if the help does not show which flags take a value.
    switch: bool | None
    choices: list[str] | None = None


Flags = dict[str, Flag]


def read_help(text: str) -> Flags:
    flags: Flags = {}
    for line in _OPTION_LINE.findall(_COLOUR.sub("", text)):
        choices = re.search(r" \{([^{} ]+)\}", line)
        # A switch's description may follow it after one space; a value's name is in capitals or brackets.
        takes_value = re.search(r"(?:^|, )--?[\w.-]+[ =]([A-Z][A-Z0-9_:.-]*(?=,| \[|$)|[\[{<])", line)
        for name in re.findall(r"(?:^|, )--([\w.-]+)", line):
            flags.setdefault(name.replace("_", "-"), Flag(not takes_value, choices[1].split(",") if choices else None))
    return flags if not all(flag.switch for flag in flags.values()) else dict.fromkeys(flags, Flag(None))


def complaint(flags: Flags, name: str, value: Value) -> str | None:
    """Why the engine would not take this knob. Names must match exactly, since a parser also accepts prefixes."""
    if name.startswith(ENV):
        return None
    name, _, fields = name.partition(".")
    flag = flags.get(name)
    if flag is None:
        return f"has no flag --{name}. {suggest(name, flags, 'Check its --help.')}"
    if fields:
        return f"takes no JSON for --{name}, so it has no field {fields}." if flag.switch or flag.choices else None
    if flag.switch and not isinstance(value, bool | None):
        return f"has --{name} as a switch. Give true or false, not {value!r}."
    if flag.switch is False and value is True:
        return f"needs a value for --{name}. Write {name}=VALUE."
    if (
        flag.choices
        and isinstance(value, str | int | float)
        and not isinstance(value, bool)
        and str(value) not in flag.choices
    ):
        return f"does not take {value!r} for --{name}. {suggest(str(value), flag.choices)}"
    return None


def check(flags: Flags, engine: str, name: str, value: Value) -> None:
    if problem := complaint(flags, name, value):
        raise InputError(f"{engine} {problem}")
