"""`--columns`: how to read a workload file, where its own names do not say."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.errors import InputError, suggest

FIELDS = (
    *("prompt", "messages", "system", "context", "tools", "images", "documents", "reply", "model", "session"),
    *("input_tokens", "output_tokens", "cached_tokens", "timestamp", "delay", "hash_ids", "block_tokens"),
)
UNITS_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "days": 86400.0}
_UNIT_WORDS = {
    **dict.fromkeys(("sec", "secs", "second", "seconds"), "s"),
    **dict.fromkeys(("msec", "millis", "milliseconds"), "ms"),
    **dict.fromkeys(("\u00b5s", "usec", "micros", "microseconds"), "us"),
    **dict.fromkeys(("nanos", "nanoseconds"), "ns"),
    "minutes": "min",
}
_DATE_ORDERS = {("timestamp", order): order for order in ("dmy", "mdy")}
_EXAMPLE = "as in --columns prompt=question,timestamp=ms"


def unit_of(word: str) -> str | None:
    word = word.strip().lower()
    return word if word in UNITS_S else _UNIT_WORDS.get(word)


@dataclass(frozen=True)
class Columns:
    # A field without a column is not read.
    sources: dict[str, str | None] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    block_tokens: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, str]) -> "Columns":
        sources: dict[str, str | None] = {}
        units, block_tokens = {}, None
        for name, text in given.items():
            column, _, last = text.rpartition(":")
            if name == "block_tokens":
                if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
                    raise InputError(f"columns: block_tokens is a whole number of tokens, such as 16, not {text!r}.")
                block_tokens = int(text)
            elif name in ("timestamp", "delay") and (unit := unit_of(last) or _DATE_ORDERS.get((name, last.lower()))):
                units[name] = unit
                sources |= {name: column} if column else {}
            else:
                sources[name] = None if text.lower() == "none" else text
        return cls(sources, units, block_tokens)


def parse_columns(given: object) -> dict[str, str]:
    """From a mapping, or from FIELD=COLUMN with commas or in a list."""
    if isinstance(given, dict):
        pairs = [(str(name), str(column)) for name, column in given.items()]
    else:
        texts = given if isinstance(given, list | tuple) else [given]
        items = [item for text in texts for item in re.split(r"[,;]", str(text)) if item.strip()]
        pairs = [item.partition("=")[::2] for item in items]
    columns: dict[str, str] = {}
    for typed, column in pairs:
        name = "_".join(typed.lower().replace("-", " ").split())
        if name not in FIELDS:
            raise InputError(f"columns: {typed.strip()!r} is no field of a request. {suggest(name, FIELDS)}")
        if not column.strip() or name in columns:
            raise InputError(f"columns: give {name} one column, {_EXAMPLE}.")
        columns[name] = column.strip()
    Columns.of(columns)
    return columns
