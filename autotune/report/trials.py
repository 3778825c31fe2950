"""The table of launches: for a page, with log excerpts, and as CSV."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict

from autotune.records import Cause, Knobs, Probe, Trial
from autotune.report.limits import bottleneck_words, breach, first_miss, goal_of
from autotune.report.relaunches import repeated_name
from autotune.report.words import cause_words, in_units, setting
from autotune.search.goal import Goal
from autotune.secrets import redact
from autotune.store.result import Result

_LOG_BYTES = 2**20
_LINES_BEFORE, _LINES_AFTER, _LINE_CHARS = 8, 3, 300
_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_COLUMNS = (
    *("number", "role", "engine", "state", "score", "output_tok_per_s", "load_per_replica"),
    *("ttft_p50_ms", "ttft_p95_ms", "tpot_p50_ms", "tpot_p95_ms", "e2e_p50_ms", "e2e_p95_ms"),
    *("replicas", "gpus_per_replica", "lossy", "power_w", "kv_cache_tokens", "startup_s", "gpu_minutes"),
    *("bottleneck", "cause", "evidence"),
)


@dataclass(frozen=True)
class TrialRow:
    trial: Trial
    label: str
    state: str
    # The one that is nearest to its capacity.
    probe: Probe | None
    score: float | None
    output_tok_per_s: float | None
    # Its failure, the limit that it broke, or its bottleneck.
    remark: str
    # What differs from the baseline.
    knobs: list[str]
    excerpt: str | None


def label(trial: Trial) -> str:
    return f"{'relaunch' if trial.role == 'confirmation' else 'trial'} {trial.number}"


def state_words(trial: Trial) -> str:
    if trial.failure:
        return "stopped" if trial.failure.cause == Cause.OUT_OF_TIME else "failed"
    if trial.role == "confirmation" and trial.state == "dropped":
        return "not counted"
    return "running" if trial.state == "running" else "measured" if trial.best else "broke a limit"


def remark(trial: Trial, goal: Goal, probe: Probe | None) -> str:
    if trial.failure:
        return cause_words(trial.failure)
    missed = None if probe else first_miss(goal, trial.probes)
    return (missed and breach(goal, missed)) or bottleneck_words(trial.bottleneck, goal, probe or missed) or ""


def changes(result: Result, trial: Trial) -> Knobs:
    """The knobs in which a trial differs from the baseline; or, on another engine, from that engine's defaults."""
    baseline = result.baseline_trial.config if result.baseline_trial else None
    if baseline is None or baseline.engine != trial.config.engine:
        return trial.flags
    return {name: value for name, value in trial.config.knobs.items() if baseline.knobs.get(name) != value}


def trial_rows(result: Result) -> list[TrialRow]:
    return [_row(result, trial, label(trial)) for trial in result.trials]


def relaunch_rows(result: Result) -> list[TrialRow]:
    return [_row(result, each, f"{label(each)}, of {repeated_name(result, each)}") for each in result.confirmations]


def _row(result: Result, trial: Trial, name: str) -> TrialRow:
    goal, probe = goal_of(result), trial.best
    is_throughput = result.objective in ("goodput", "throughput")
    return TrialRow(
        trial,
        name,
        state_words(trial),
        probe,
        in_units(trial.score, result.objective),
        trial.score if is_throughput else probe.output_tok_per_s * trial.replicas if probe else None,
        remark(trial, goal, probe),
        [f"{name}={setting(value)}" for name, value in changes(result, trial).items()],
        excerpt(result.log(trial), trial.failure.evidence) if trial.failure else None,
    )


def excerpt(log: Path, evidence: str) -> str | None:
    """The lines around the evidence, else the last ones. None if the log is gone."""
    try:
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - _LOG_BYTES, 0))
            text = file.read().decode(errors="replace")
    except OSError:
        return None
    lines = _COLOUR.sub("", text).splitlines()
    clue = evidence.strip().partition("\n")[0][:60]
    at = next((number for number, line in enumerate(lines) if clue and clue in line), len(lines))
    shown = redact("\n".join(lines[max(at - _LINES_BEFORE, 0) : at + _LINES_AFTER + 1]))
    return "\n".join(line[:_LINE_CHARS] for line in shown.splitlines()) or None


def trials_csv(result: Result) -> str:
    launches = result.trials + result.confirmations
    knobs = dict.fromkeys(name for trial in launches for name in trial.config.knobs)
    table: list[list[object]] = [[*_COLUMNS, *(f"knob.{name}" for name in knobs)]]
    for trial in launches:
        fields = _fields(trial)
        table.append([*map(fields.get, _COLUMNS), *map(trial.config.knobs.get, knobs)])
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in table)
    return text.getvalue()


def _fields(trial: Trial) -> dict[str, object]:
    fields = asdict(trial) | {"engine": trial.config.engine, "gpu_minutes": trial.gpu_minutes}
    if best := trial.best:
        fields |= {"load_per_replica": best.load, "output_tok_per_s": best.output_tok_per_s * trial.replicas}
        fields |= {"power_w": best.telemetry.power_w}
        for metric, spread in {"ttft": best.ttft_ms, "tpot": best.tpot_ms, "e2e": best.e2e_ms}.items():
            fields |= {f"{metric}_p50_ms": spread.p50, f"{metric}_p95_ms": spread.p95}
    if trial.startup:
        fields |= {"startup_s": trial.startup.seconds, "kv_cache_tokens": trial.startup.kv_cache_tokens}
    return fields | (asdict(trial.failure) if trial.failure else {})


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe leads it."""
    value = " ".join(value) if isinstance(value, list) else value
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[-=+@]|[\t\r]", value) else value
