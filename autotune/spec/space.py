"""Knobs and their values, from a space file or from --set."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from autotune.errors import InputError
from autotune.records import Knobs, Value
from autotune.secrets import is_secret, is_secret_flag, redact
from autotune.spec.files import MAX_DEPTH, Spelled, field_names, read_settings, validate

MAX_VALUES = 256
ENV = "env:"
_FLAG = re.compile(r"([a-z]+:)?[a-z0-9][a-z0-9-]*(\.[\w+-]+)*", re.ASCII)
_VARIABLE = re.compile(r"((?:[a-z]+:)?env:)(.*)", re.IGNORECASE | re.DOTALL)
_WORDS: dict[str, Value] = {"true": True, "false": False, "null": None}
_ANSWERS: dict[str, Value] = {"yes": True, "on": True, "no": False, "off": False}
_SWITCH = re.compile(
    r"(no|enable|disable|enforce|trust|skip|use|allow)-(?!.*-for-).*|.*-only|async-scheduling|eager-mode|headless|ep"
)
# Their values are names, even those that look like numbers.
_NAMING = re.compile(r"(.*[-_.])?(revision|name|model|tokenizer)")


class Knob(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    values: list[Value]
    # Facts that must hold for the knob to be searched at all; see engines/space/build.py.
    needs: list[str] = []
    # Values that other knobs must have for this one to take effect.
    only_with: Knobs = {}
    # Whether its name is only a label, and each value sets several knobs at once. `members` reads such a value.
    bundle: bool = False
    # Patterns for the other flags that set the same thing.
    overlaps: list[str] = []

    def sets(self, name: str, value: Value) -> Knobs:
        """The ordinary knobs that one of its values amounts to."""
        return members(value) if self.bundle else {name: value}

    def settings(self, name: str) -> dict[str, list[Value]]:
        """Each ordinary knob that it sets, with the values that it gives it."""
        found: dict[str, list[Value]] = {}
        for value in self.values:
            for member, given in self.sets(name, value).items():
                found.setdefault(member, []).append(given)
        return found


def members(value: Value) -> Knobs:
    """The knobs that a bundle's value sets."""
    return {} if value is None else dict(json.loads(str(value)))


def bundle_choice(bundle: Mapping[Value, Knobs], knobs: Knobs) -> Value:
    """Of a bundle's values and what they set, the largest that these knobs hold."""
    held = [value for value, set_by_it in bundle.items() if set_by_it.items() <= knobs.items()]
    return max(held, key=lambda value: len(bundle[value]), default=None)


def split_engine(name: str) -> tuple[str, str]:
    """The engine that a knob is kept to, if any, and the knob."""
    engine, colon, knob = name.partition(":")
    return (engine, knob) if colon and not name.startswith(ENV) else ("", name)


def knob_name(text: object) -> str:
    """`--Max_Num_Seqs` is `max-num-seqs`. A prefix such as `vllm:` keeps a knob to one engine.

    A variable, as in `env:NAME`, and the fields of a JSON flag, after the dot, keep their spelling.
    """
    if variable := _VARIABLE.fullmatch(str(text).strip()):
        if not re.fullmatch(r"[A-Za-z_]\w*", variable[2], re.ASCII):
            raise InputError(f"{str(text)[:60]!r} names no environment variable. Write it as env:NAME.")
        return variable[1].lower() + variable[2]
    flag, dot, fields = str(text).strip().lstrip("-").partition(".")
    name = "-".join(flag.lower().replace("_", " ").split()) + dot + fields
    if not _FLAG.fullmatch(name) or name.count(".") > MAX_DEPTH:
        raise InputError(f"{str(text)[:60]!r} is not a knob. Use the engine's long flag, as in max-num-seqs.")
    return name


def knob_value(raw: object) -> Value:
    """Numbers and switches get their type, a mapping becomes JSON, and any other text stays as it is."""
    if isinstance(raw, dict):
        return json.dumps(raw, separators=(",", ":"), default=str)
    if isinstance(raw, list):
        return [str(item) for item in raw]
    if isinstance(raw, float) and math.isfinite(raw):
        return float(raw)
    if raw is None or isinstance(raw, int):
        return raw
    text = str(raw)
    if "\0" in text:
        raise InputError(f"The value {text!r} holds a NUL character, which no command can carry. Remove it.")
    if text.lstrip().startswith(("[", "{")) and _depth(text) > MAX_DEPTH:
        raise InputError(f"The JSON {text[:30]}... is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})", text):
        return int(text)
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})?\.\d+", text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def _depth(json_text: str) -> int:
    steps = {"[": 1, "{": 1, "]": -1, "}": -1}
    return max(accumulate(steps.get(token, 0) for token in re.findall(r'"(?:\\.|[^"\\])*+"?|[][{}]', json_text)))


def looks_like_switch(name: str) -> bool:
    """Guesses from its name whether a flag takes no value, for where the engine cannot be asked."""
    return _SWITCH.fullmatch(split_engine(name)[1]) is not None


def flag_value(name: str, raw: object) -> Value:
    """As `knob_value`, with what the flag's name tells: a revision 1.10 is not 1.1, and only a switch can be on."""
    value = knob_value(raw)
    if isinstance(value, float) and _NAMING.fullmatch(split_engine(name)[1]):
        return str(raw)
    return _ANSWERS.get(value.lower(), value) if isinstance(value, str) and looks_like_switch(name) else value


def _public_name(text: object) -> str:
    name = knob_name(text)
    flag, *fields = split_engine(name)[1].split(".")
    if any(map(is_secret, [flag.removeprefix(ENV)] if flag.startswith(ENV) else fields)) or is_secret_flag(flag):
        raise InputError(f"{name} is a secret, and knobs are stored with the study. Put it in the environment instead.")
    return name


def _value_of(name: str, raw: object) -> Value:
    """A variable's value is text, as it was typed. A field's list keeps its items' types, as JSON."""
    if isinstance(raw, list) and "." in name:
        return json.dumps(raw, separators=(",", ":"), default=str)
    value = flag_value(name, raw)
    if isinstance(value, str) and redact(value) != value:
        raise InputError(f"{name} holds a secret, and knobs are stored with the study. Put it in the environment.")
    if value is None or not _VARIABLE.match(name):
        return value
    if isinstance(value, list):
        raise InputError(f"{name} takes one text, not a list. Put the value in quotes.")
    return str(raw) if isinstance(raw, str | Spelled) else value if isinstance(value, str) else json.dumps(value)


def parse_pins(raw: object) -> Knobs:
    """From a mapping, or from a list of KNOB=VALUE, where a bare KNOB turns a switch on."""
    if isinstance(raw, dict):
        return {(name := _public_name(key)): _value_of(name, value) for key, value in raw.items()}
    pins: Knobs = {}
    for item in raw if isinstance(raw, list | tuple) else [raw]:
        typed, equals, value = str(item).partition("=")
        name = _public_name(typed)
        if (not value and (equals or _VARIABLE.match(name))) or " " in typed.strip():
            raise InputError(f"set: {name} has no value. Write KNOB=VALUE, as in max-num-seqs=256.")
        pins[name] = _value_of(name, value) if equals else True
    return pins


def parse_space(raw: object) -> dict[str, Knob]:
    """From a file's path, or from the mapping that such a file holds."""
    if isinstance(raw, str | Path):
        settings = read_settings(Path(raw), "space file")
        try:
            return parse_space(settings)
        except InputError as error:
            raise InputError(f"{raw}: {error}") from None
    if not isinstance(raw, dict):
        raise InputError("A space maps knobs to their values, as in `max-num-seqs: [64, 256]`.")
    if len(raw) == 1 and list(field_names(raw)) == ["knobs"]:
        return parse_space(*raw.values())
    knobs = {(name := _public_name(key)): _knob(name, entry) for key, entry in raw.items()}
    if len(knobs) < len(raw):
        raise InputError(f"One of these knobs is given twice, in two spellings: {', '.join(map(str, raw))}.")
    return knobs


def _knob(name: str, entry: object) -> Knob:
    if isinstance(entry, Knob):
        return entry
    fields = field_names(entry) if isinstance(entry, dict) else {"values": entry}
    if "low" in fields or "high" in fields:
        fields["values"] = _steps(name, fields.pop("low", None), fields.pop("high", None), fields.pop("step", None))
    listed = fields.get("values")
    if isinstance(listed, str) and re.search(r"[,;]", listed) and not listed.startswith("{"):
        raise InputError(f"{name}: {listed!r} is one text, not a list. Put the values in brackets, as in [64, 256].")
    read = _bundle_value if knob_value(fields.get("bundle")) is True else _value_of
    values = [read(name, value) for value in (listed if isinstance(listed, list) else [listed])]
    if listed is None or not 0 < len(values) <= MAX_VALUES:
        raise InputError(f"{name} needs 1 to {MAX_VALUES} values: a list, or low, high and step.")
    fields["values"] = list({json.dumps(value): value for value in values}.values())
    fields["only_with"] = parse_pins(fields.get("only_with", {}))
    return validate(Knob, fields, name)


def _bundle_value(name: str, raw: object) -> Value:
    if isinstance(raw, str):  # As a study stores it.
        with suppress(ValueError):
            raw = json.loads(raw)
    if raw is None or raw == {}:
        return None
    if not isinstance(raw, dict):
        raise InputError(f"{name} is a bundle, so each value maps knobs to values, as in {{tp-size: 8, ep-size: 8}}.")
    return knob_value(parse_pins(raw))


def _steps(name: str, *bounds: Any) -> list[float]:
    low, high, step = bounds = tuple(map(knob_value, bounds))
    if not all(isinstance(bound, int | float) for bound in bounds) or step <= 0 or high < low:
        raise InputError(f"{name}: a range needs the numbers low, high and step, with low <= high and step > 0.")
    count = min(math.floor((high - low) / step + 1e-9), MAX_VALUES) + 1
    return [round(low + index * step, 10) for index in range(count)]
