"""Counts, times and nested values, as logs and spreadsheets write them."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from autotune.errors import InputError

MAX_TOKENS = 10_000_000


def count(value: object) -> int | None:
    if value is None or (type(value) is int and 0 <= value <= MAX_TOKENS):
        return value
    if isinstance(value, list) and is_ids(value):
        return len(value)
    text = str(value).strip()
    if re.fullmatch(r"\d{1,3}([,'\s\u2019]\d{3})+(\.0+)?", text):
        text = re.sub(r"[,'\s\u2019]", "", text)
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", text):
        text = f"{float(text):.2f}"
    match = re.fullmatch(r"\+?(\d{1,9})([.,]00?)?", text)
    if not match or int(match[1]) > MAX_TOKENS:
        raise InputError(f"{text[:40]!r} is not a count of tokens. Write a whole number up to {MAX_TOKENS}, in digits.")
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


def date_s(value: object) -> float:
    text = str(value).strip()
    try:
        iso = re.sub(r"^(\d\d)\.(\d\d)\.(\d{4})", r"\3-\2-\1", text).replace("/", "-").removesuffix(" UTC")
        moment = datetime.fromisoformat(iso)
    except ValueError:
        raise InputError(
            f"{text[:40]!r} is not a clear time. Write seconds (12.5) or 2024-05-31 13:45:00, "
            "or leave the times out with --columns timestamp=none."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def nested(value: Any) -> Any:
    """A table holds a list or an object as JSON in a cell."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(value)
    return value


def is_blank(value: object) -> bool:
    """pandas writes a missing number as NaN."""
    return value is None or value in ("", [], {}) or (isinstance(value, float) and math.isnan(value))
