"""Durations and latency limits, as users write them."""

import math
import re
from dataclasses import dataclass

from autotune.errors import InputError

_STATISTIC = re.compile(r"(ttft|tpot|e2e|user_tok_per_s)_p(\d+(?:\.\d+)?)")
_SPEED = "user_tok_per_s"


def parse_seconds(value: object, what: str) -> float:
    from pytimeparse2 import parse

    seconds = parse(text) if (text := str(value).strip())[-1:].isalpha() else None
    if not seconds or seconds < 0:
        raise InputError(f"{what}: {value!r} is not a positive duration with a unit. Write 500ms, 90s, 20m or 1h30m.")
    return float(seconds)


def format_seconds(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g}s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return (f"{hours}h" if hours else "") + (f"{minutes}m" if minutes else "")


@dataclass(frozen=True)
class Statistic:
    """A percentile of a latency. Tokens/s per user is held as its inverse, so that lower is always better."""

    metric: str
    percentile: float

    @classmethod
    def parse(cls, text: str) -> "Statistic":
        match = _STATISTIC.fullmatch(text.strip().lower().replace("-", "_"))
        if not match or not 0 < float(match[2]) <= 100:
            raise InputError(
                f"{text.strip()!r} is not a latency statistic. Write ttft, tpot, e2e or {_SPEED}, "
                "then a percentile up to 100, as in ttft_p95."
            )
        percentile = float(match[2])
        # For a speed, p5 and p95 are both used to mean the slowest twentieth of the users.
        return cls(match[1], max(percentile, 100 - percentile) if match[1] == _SPEED else percentile)

    @property
    def name(self) -> str:
        return f"{self.metric}_p{self.percentile:g}"

    @property
    def requests_needed(self) -> int:
        """The fewest requests among which one lies beyond this percentile."""
        return math.ceil(round(100 / (100 - self.percentile), 6)) if self.percentile < 100 else 1


@dataclass(frozen=True)
class Limit:
    statistic: Statistic
    max_ms: float

    def __str__(self) -> str:
        bound = 1000 / self.max_ms if self.statistic.metric == _SPEED else self.max_ms
        number = f"{bound:.6f}".rstrip("0").rstrip(".")
        return f"{self.statistic.name}={number}{'' if self.statistic.metric == _SPEED else 'ms'}"


def parse_limits(text: str) -> list[Limit]:
    limits: dict[Statistic, Limit] = {}
    for clause in filter(str.strip, re.split(r"[,;\n]", text)):
        name, *bounds = re.split(r"\s*(?:[<>]=?|[=:])\s*", clause.strip())
        if len(bounds) != 1:
            raise InputError(f"slo: {clause.strip()!r} is not a limit. Write ttft_p95=500ms,tpot_p95=50ms.")
        statistic = Statistic.parse(name)
        if statistic in limits:
            raise InputError(f"slo: {statistic.name} is given twice. Keep one.")
        if statistic.metric != _SPEED:
            max_ms = 1000 * parse_seconds(bounds[0], f"slo {name}")
        elif re.fullmatch(r"\d+\.?\d*", bounds[0]) and float(bounds[0]) > 0:
            max_ms = 1000 / float(bounds[0])
        else:
            raise InputError(f"slo {name}: {bounds[0]!r} is not a speed. Write a plain positive number, as in 20.")
        limits[statistic] = Limit(statistic, max_ms)
    return list(limits.values())


def format_limits(limits: list[Limit]) -> str:
    return ",".join(map(str, limits))
