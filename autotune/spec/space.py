"""Knobs and their values, from a space file or from --set."""

import json
import math
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from autotune.errors import InputError
from autotune.records import Knobs, Value
from autotune.secrets import is_secret
from autotune.spec.files import field_names, read_settings, validate

MAX_VALUES = 256
_NAME = re.compile(r"([a-z]+:)?[a-z0-9][a-z0-9.-]*")
_WORDS: dict[str, Value] = {"true": True, "false": False, "null": None}


class Knob(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    values: list[Value]
    # Facts that must hold for the knob to be searched at all; see engines/space.py.
    needs: list[str] = []
    # Values that other knobs must have for this one to take effect.
    only_with: Knobs = {}


def knob_name(text: object) -> str:
    """`--Max_Num_Seqs` is `max-num-seqs`. A prefix such as `vllm:` keeps a knob to one engine."""
    name = "-".join(str(text).strip().lstrip("-").lower().replace("_", " ").split())
    if not _NAME.fullmatch(name):
        raise InputError(f"{str(text)[:60]!r} is not a knob. Use the engine's long flag, as in max-num-seqs.")
    return name


def knob_value(raw: object) -> Value:
    """Numbers and switches get their type, a mapping becomes JSON, and any other text stays as it is."""
    if isinstance(raw, dict):
        return json.dumps(raw, separators=(",", ":"), default=str)
    if isinstance(raw, list):
        return [str(item) for item in raw]
    if raw is None or isinstance(raw, int) or (isinstance(raw, float) and math.isfinite(raw)):
        return raw
    text = str(raw)
    if "\0" in text:
        raise InputError(f"The value {text!r} holds a NUL character, which no command can carry. Remove it.")
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})", text):
        return int(text)
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})?\.\d+", text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def _public_name(text: object) -> str:
    name = knob_name(text)
    if is_secret(name):
        raise InputError(f"{name} is a secret, and knobs are stored with the study. Put it in the environment instead.")
    return name


def parse_pins(raw: object) -> Knobs:
    """From a mapping, or from a list of KNOB=VALUE, where a bare KNOB turns a switch on."""
    if isinstance(raw, dict):
        return {_public_name(name): knob_value(value) for name, value in raw.items()}
    pins: Knobs = {}
    for item in raw if isinstance(raw, list | tuple) else [raw]:
        name, equals, value = str(item).partition("=")
        if (equals and not value) or " " in name.strip():
            raise InputError(f"set: {_public_name(name)} has no value. Write KNOB=VALUE, as in max-num-seqs=256.")
        pins[_public_name(name)] = knob_value(value) if equals else True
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
    if list(field_names(raw)) == ["knobs"]:
        return parse_space(*raw.values())
    return {_public_name(name): _knob(str(name), entry) for name, entry in raw.items()}


def _knob(name: str, entry: object) -> Knob:
    if isinstance(entry, Knob):
        return entry
    fields = field_names(entry) if isinstance(entry, dict) else {"values": entry}
    if "low" in fields or "high" in fields:
        fields["values"] = _steps(name, fields.pop("low", None), fields.pop("high", None), fields.pop("step", None))
    listed = fields.get("values")
    if isinstance(listed, str) and re.search(r"[,;]", listed) and not listed.startswith("{"):
        raise InputError(f"{name}: {listed!r} is one text, not a list. Put the values in brackets, as in [64, 256].")
    values = [knob_value(value) for value in (listed if isinstance(listed, list) else [listed])]
    if listed is None or not 0 < len(values) <= MAX_VALUES:
        raise InputError(f"{name} needs 1 to {MAX_VALUES} values: a list, or low, high and step.")
    fields["values"] = list({json.dumps(value): value for value in values}.values())
    fields["only_with"] = parse_pins(fields.get("only_with", {}))
    return validate(Knob, fields, name)


def _steps(name: str, *bounds: Any) -> list[float]:
    low, high, step = bounds = tuple(map(knob_value, bounds))
    if not all(isinstance(bound, int | float) for bound in bounds) or step <= 0 or high < low:
        raise InputError(f"{name}: a range needs the numbers low, high and step, with low <= high and step > 0.")
    count = min(math.floor((high - low) / step + 1e-9), MAX_VALUES) + 1
    return [round(low + index * step, 10) for index in range(count)]
