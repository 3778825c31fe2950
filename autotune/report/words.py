"""How a report writes numbers, settings, statistics and causes."""

import math
from collections.abc import Iterable

from autotune.records import Finding, Knobs, Value
from autotune.spec.limits import Statistic

MISSING = "\N{EN DASH}"
_METRICS = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "end-to-end latency", "user_tok_per_s": "time per token of a user"}
# Those causes whose names do not speak for themselves.
_CAUSES = {
    "bad_environment_variable": "variable refused",
    "bad_checkpoint": "checkpoint does not load",
    "bad_flag": "flag refused",
    "bad_image": "image does not work",
    "backend_fallback": "backend not available",
    "context_truncated": "context too short",
    "cuda_before_fork": "CUDA started before a fork",
    "gpu_busy": "GPU in use",
    "gpu_fault": "GPU fault",
    "hang": "engine hung",
    "host_out_of_memory": "host out of memory",
    "kv_too_small": "KV cache too small",
    "nccl": "NCCL error",
    "no_gpu": "no GPU",
    "not_live": "needs a restart",
    "out_of_time": "budget ran out",
    "quality": "answers differ too much",
    "repetition": "answers repeat themselves",
    "rendezvous": "workers did not connect",
    "setting_changed": "setting ignored",
    "short_output": "answers cut short",
    "unknown": "unknown error",
    "unsupported_gpu": "unsupported GPU",
}


def figure(value: float | None, digits: int = 3) -> str:
    """So many significant digits, or more for a large number, and never an exponent."""
    if value is None or not math.isfinite(value):
        return MISSING
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}" if value else "0"


def by_field(records: Iterable[dict[str, str]]) -> dict[str, list[str]]:
    """Each field with its value in every record, for a table. A field that all of them lack is left out."""
    rows = list(records)
    fields = {name: [row[name] for row in rows] for name in (rows[0] if rows else {})}
    return {name: cells for name, cells in fields.items() if set(cells) != {MISSING}}


def counted(number: float, noun: str, plural: str | None = None) -> str:
    return f"{number:,.10g} {noun if number == 1 else plural or noun + 's'}"


def layout(replicas: int, gpus: int) -> str:
    """As in "2 replicas on 4 GPUs each". `gpus` counts those of all the replicas."""
    each = f"{counted(gpus // replicas, 'GPU')}{' each' * (replicas > 1)}" if gpus else "the CPU"
    return f"{counted(replicas, 'replica')} on {each}"


def load_words(load: float, unit: str) -> str:
    return counted(load, "user") if unit == "users" else f"{load:g} {unit}"


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves GPU and TPOT as they are."""
    return text[:1].upper() + text[1:]


def setting(value: Value) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "default" if value is None else " ".join(value) if isinstance(value, list) else str(value)


def pairs(knobs: Knobs) -> str:
    return " ".join(f"{name}={setting(value)}" for name, value in knobs.items())


def statistic_name(statistic: Statistic) -> str:
    return f"p{statistic.percentile:g} {_METRICS[statistic.metric]}"


def cause_words(failure: Finding) -> str:
    return _CAUSES.get(failure.cause, failure.cause.replace("_", " "))


def in_units(score: float | None, objective: str) -> float | None:
    """A latency's score is its inverse."""
    return 1000 / score if score and objective == "latency" else score
