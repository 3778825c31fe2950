"""How a report writes numbers, knobs and statistics."""

import math

from autotune.records import Value
from autotune.spec.limits import Statistic

MISSING = "\N{EN DASH}"
SCORE_UNITS = {"goodput": "tokens/s", "throughput": "tokens/s", "energy": "tokens/J", "latency": "ms"}
_METRICS = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "end-to-end latency", "user_tok_per_s": "time per token of a user"}


def figure(value: float | None) -> str:
    """Three significant digits, or more for a large number, and never an exponent."""
    if value is None or not math.isfinite(value):
        return MISSING
    return f"{value:,.{max(2 - math.floor(math.log10(abs(value))), 0)}f}" if value else "0"


def setting(value: Value) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "default" if value is None else " ".join(value) if isinstance(value, list) else str(value)


def statistic_name(statistic: Statistic) -> str:
    return f"p{statistic.percentile:g} {_METRICS[statistic.metric]}"


def in_units(score: float | None, objective: str) -> float | None:
    """A latency's score is its inverse."""
    return 1000 / score if score and objective == "latency" else score
