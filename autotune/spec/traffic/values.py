"""Counts, names and nested values, as logs and spreadsheets write them."""

import math
import re
from contextlib import suppress
from typing import Any

import msgspec

from autotune.errors import InputError

MAX_TOKENS = 10_000_000
# How pandas, databases and spreadsheets write that there is no value.
_BLANKS = frozenset(("", "NaN", "nan", "null", "NULL", "\\N", "#N/A", "<NA>"))
# These mean the same, but only where no text belongs.
NOTHING = frozenset(("none", "n/a", "na", "-", "false"))


class AmbiguousError(InputError):
    """A record can be read in two ways. Others will be like it, so it is never just left out."""


def count(value: object) -> int | None:
    if value is None or (type(value) is int and 0 <= value <= MAX_TOKENS):
        return value
    if isinstance(value, list) and is_ids(value):
        return len(value)
    text = str(value).strip()
    if text.isdecimal() and len(text) < 8:
        return int(text)
    if text.lower() in NOTHING:
        return None
    if re.fullmatch(r"\d{1,3}([,'\s\u2019]\d{3})+(\.0+)?", text):
        text = re.sub(r"[,'\s\u2019]", "", text)
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", text):
        text = f"{float(text):.2f}"
    match = re.fullmatch(r"\+?(\d{1,9})([.,]00?)?", text)
    if not match or int(match[1]) > MAX_TOKENS:
        kind = AmbiguousError if re.fullmatch(r"\d{1,3}(\.\d{3})+", text) else InputError
        raise kind(f"{text[:40]!r} is not a count of tokens. Write a whole number up to {MAX_TOKENS}, in digits.")
    return int(match[1])


def is_ids(values: list[Any]) -> bool:
    return all(isinstance(value, int) and value >= 0 for value in values)


def number(value: object) -> float | None:
    """None for 1,200 too, whose comma may part thousands or decimals."""
    text = str(value).strip()
    if not re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        with suppress(ValueError):
            found = float(re.sub(r"\s|,(?=.*\.)", "", text).replace(",", "."))
            return found if math.isfinite(found) else None
    return None


def name_of(value: object) -> str | None:
    """An id is the same whether it was saved as 7, 7.0 or "7"."""
    text = "" if is_blank(value) else str(value).strip()
    return (text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdecimal() else text[:200]) or None


def nested(value: Any) -> Any:
    """A table holds a list or an object as JSON in a cell."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(value)
    return value


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return value in _BLANKS
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))
