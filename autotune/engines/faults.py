"""Finds what went wrong in an engine's log."""

import re
from collections.abc import Iterable

from autotune.engines.base import Engine
from autotune.engines.fault_kinds import KINDS, UNKNOWN, Kind
from autotune.engines.log_lines import EXCEPTION, Line, distinct_lines, evidence
from autotune.records import Finding

_SAMPLE = 200_000  # An engine names itself as it starts and in its last traceback.


_PLAIN_NAMES = {
    "memory": "the memory fraction",
    "context": "the context length",
    "tp": "tensor parallel size",
    "batch": "the batch cap",
    "token_budget": "the prefill budget",
    "kv_dtype": "the KV cache's type",
    "eager": "eager mode",
    "port": "its port flag",
}

_WRAPPER = re.compile(
    r"initialization failed|failed to start|See (stack trace|root cause)|EngineDead|died|sigquit|BrokenPipe|EOFError"
    r"|Connection (reset|closed)|ChildFailed|Traceback|hit an exception|RayTaskError"
)
_LEAVING = re.compile(r"CancelledError|KeyboardInterrupt|SystemExit|ClientDisconnect")
_READY = re.compile(r"Application startup complete|Uvicorn running on|server is fired up")
_STOPPING = re.compile(r"Shutting down|KeyboardInterrupt|SIGTERM received|\[shutdown\]")


def read_faults(log: str, engines: Iterable[Engine]) -> list[Finding]:
    """The faults that a log shows, the root cause first."""
    engines = list(engines)
    lines = list(distinct_lines(log))
    ready = max((line.number for line in lines if _READY.search(line.text)), default=-1)
    matched = _match(lines, engines)
    ranked: list[tuple[int, int, Kind, Line]] = []
    for line, kind in matched.items():
        if kind.rank == "notice":
            ranked.append((3, line.number, kind, line))
        elif line.level != "WARNING":
            ranked.append((0 if kind.rank == "root" else 1, line.number, kind, line))
        elif line.number > ready:  # A server that came up has got over what it warned of.
            ranked.append((2, line.number, kind, line))
    if not any(rank == 0 for rank, *_ in ranked):
        rest = [line for line in lines if line.number > ready and line not in matched]
        if error := _unknown_error(rest, only_exceptions=any(rank == 1 for rank, *_ in ranked)):
            ranked.append((1, error.number, UNKNOWN, error))

    names = _flag_names(guess_engine(log, engines))
    findings: dict[str, Finding] = {}
    for rank, _, kind, line in sorted(ranked, key=lambda entry: entry[:2]):
        finding = Finding(
            kind.cause, evidence(line.text), kind.remedy.format(**names), "error" if rank < 2 else "warning"
        )
        findings.setdefault(kind.cause, finding)
    return list(findings.values())


def guess_engine(log: str, engines: Iterable[Engine]) -> Engine | None:
    """The engine whose name, flags and own faults the log mentions most. If only one is given, that one."""
    sample = (log if len(log) < 2 * _SAMPLE else log[:_SAMPLE] + log[-_SAMPLE:]).lower()
    dashed = sample.replace("_", "-")
    scores = {
        engine: sum(map(dashed.count, (engine.name, engine.context_flag, engine.roles["memory"])))
        + sum(len(re.findall(pattern, sample, re.IGNORECASE)) for pattern in engine.faults.values())
        for engine in engines
    }
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and (scores[best] or len(scores) == 1) else None


def _match(lines: list[Line], engines: list[Engine]) -> dict[Line, Kind]:
    first = {kind.cause: kind for kind in reversed(KINDS)}
    patterns = [(first[cause], f"(?i){own}") for engine in engines for cause, own in engine.faults.items()]
    patterns += [(kind, wording) for kind in KINDS for wording in kind.wordings.split(" | ")]
    loud = [line for line in lines if line.level not in ("DEBUG", "INFO")]
    everything, complaints = (
        (part, "\n".join(["", *(line.text.lower() for line in part), ""])) for part in (lines, loud)
    )
    matched: dict[Line, Kind] = {}
    for kind, pattern in patterns:
        part, text = everything if kind.rank == "notice" else complaints
        index, position = -1, 0
        for match in re.finditer(pattern, text):
            index += text.count("\n", position, match.start() + 1)
            position = match.start() + 1
            matched.setdefault(part[index], kind)
    return matched


def _unknown_error(lines: list[Line], only_exceptions: bool) -> Line | None:
    """The first exception that is not merely passing on another; failing that, any sign of an error."""
    errors: list[tuple[bool, bool, int, Line]] = []
    for line in lines:
        if _STOPPING.search(line.text) and not errors:
            return None  # Processes that are told to stop complain of each other's absence.
        if line.level not in ("DEBUG", "INFO", "WARNING") and not _LEAVING.search(line.text):
            thrown, wrapper = bool(EXCEPTION.match(line.text)), bool(_WRAPPER.search(line.text))
            if thrown and not wrapper:
                return line
            if thrown or line.level or line.text.startswith(("Traceback", "Received sigquit")):
                errors.append((not thrown, wrapper, line.number, line))
    return min(errors)[-1] if errors and not only_exceptions else None


def _flag_names(engine: Engine | None) -> dict[str, str]:
    flags = {**engine.roles, "context": engine.context_flag, "port": engine.port_flag} if engine else {}
    return _PLAIN_NAMES | {role: f"--{flag}" for role, flag in flags.items()}
