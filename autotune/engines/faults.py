"""Finds what went wrong in an engine's log."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import PurePosixPath

from autotune.engines.base import Engine
from autotune.engines.fault_kinds import KINDS, UNKNOWN, Kind, Rank
from autotune.engines.log_lines import Line, Log, digest, evidence
from autotune.engines.remedies import flags_of, remedy
from autotune.records import Finding

_SAMPLE = 200_000  # An engine names itself as it starts and in its last traceback.
_EXCERPT = 3

_WRAPPER = re.compile(
    r"initialization failed|failed to start|See (stack trace|root cause)|EngineDead|died|sigquit|BrokenPipe|EOFError"
    r"|Connection (reset|closed)|ChildFailed|Traceback|hit an exception|RayTaskError|validation errors? for \w+$"
    r"|see the error messages above|Rank \d+ scheduler is dead"
)
_LEAVING = re.compile(r"CancelledError|KeyboardInterrupt|SystemExit|ClientDisconnect")
_READY = re.compile(r"Application startup complete|Uvicorn running on|server is fired up")
_STOPPING = re.compile(r"Shutting down|KeyboardInterrupt|SIGTERM received|\[shutdown\]")


def read_faults(log: str | Log, engines: Iterable[Engine]) -> list[Finding]:
    """The faults that a log shows, the root cause first."""
    engines, log = list(engines), digest(log) if isinstance(log, str) else log
    ready = max((line.number for line in log.lines if _READY.search(line.text)), default=-1)
    matched = _match(log.lines, engines, ready)
    ranked = [
        (kind.rank if _may_be_fatal(line, ready) else max(kind.rank, Rank.WARNED), line, kind)
        for line, kind in matched.items()
        # A server that came up has got over what it warned of.
        if kind.rank is Rank.NOTICE or line.level != "WARNING" or line.number > ready
    ]
    best = min((rank for rank, *_ in ranked), default=Rank.NOTICE)
    rest = [line for line in log.lines if line.number > ready and line not in matched]
    if best is not Rank.ROOT and (error := _unknown_error(rest, only_exceptions=best < Rank.WARNED)):
        ranked.append((Rank.SYMPTOM, error, UNKNOWN))

    engine = guess_engine(log, engines)
    findings: dict[str, Finding] = {}
    for rank, line, kind in sorted(ranked, key=lambda entry: (entry[0], entry[1].number)):
        if kind.cause not in findings:
            seen, advice = _shown(line, kind), remedy(kind, line.text, engine)
            findings[kind.cause] = Finding(kind.cause, seen, advice, "error" if rank < Rank.WARNED else "warning")
    return list(findings.values())


def guess_engine(log: Log, engines: Iterable[Engine]) -> Engine | None:
    """The engine whose name, flags and own faults the log mentions most. If only one is given, that one."""
    sample = (log.ends if len(log.ends) < 2 * _SAMPLE else log.ends[:_SAMPLE] + log.ends[-_SAMPLE:]).lower()
    dashed, engines = sample.replace("_", "-"), list(engines)

    def score(engine: Engine) -> int:
        others = {name for other in engines if other is not engine for name in (*flags_of(other), *other.aliases)}
        own = [flag for flag in flags_of(engine) - others if "-" in flag]
        wordings = sum(len(re.findall(pattern, sample, re.IGNORECASE)) for pattern in engine.faults.values())
        return sum(map(dashed.count, (engine.name, *own))) + wordings

    if len(engines) == 1:
        return engines[0]
    best = max(engines, key=score, default=None)
    return best if best and score(best) else None


def _match(lines: list[Line], engines: list[Engine], ready: int) -> dict[Line, Kind]:
    """Each line's kind. What it says counts for more than where it was raised."""
    loud = [line for line in lines if line.level not in ("DEBUG", "INFO")]
    errors = [line for line in loud if line.number > ready and _is_error(line, in_excerpt=len(lines) <= _EXCERPT)]
    read = {Rank.ROOT: loud, Rank.BROAD: errors, Rank.SYMPTOM: loud, Rank.STALL: lines[-1:], Rank.NOTICE: lines}
    texts = {rank: "\n".join(["", *(line.text.lower() for line in part), ""]) for rank, part in read.items()}
    kinds = [kind for kind in KINDS if ready < 0 or not kind.only_at_start]
    kinds.sort(key=lambda kind: kind.rank is Rank.BROAD)
    first = {kind.cause: kind for kind in reversed(KINDS)}
    patterns = [(first[cause], f"(?i){own}") for engine in engines for cause, own in engine.faults.items()]
    patterns += [(kind, wording) for kind in kinds for wording in kind.wordings]
    matched: dict[Line, Kind] = {}
    for kind, pattern in patterns:
        for line in _lines_with(pattern, texts[kind.rank], read[kind.rank]):
            matched.setdefault(line, kind)
    for line in errors:
        placed = [kind for kind in kinds if kind.places and re.search(kind.places, line.place)]
        if placed and not _WRAPPER.search(line.text) and not _LEAVING.search(line.text):
            matched.setdefault(line, placed[0])
    return matched


def _may_be_fatal(line: Line, ready: int) -> bool:
    """An exception from before the server came up may have ended an earlier start."""
    return line.level != "WARNING" and (line.is_exception or line.number > ready)


def _is_error(line: Line, in_excerpt: bool) -> bool:
    """A line with no level counts only in a few lines that someone picked. A traceback's source lines never do."""
    if line.level == "WARNING":
        return False
    is_code = re.search(r"^(assert|return|if|self\.\w+)\b|^[\w., ]+ = |^[\w.]+\(", line.text)
    return line.is_exception or bool((line.level or in_excerpt) and not is_code and not _WRAPPER.search(line.text))


def _lines_with(pattern: str, text: str, lines: Sequence[Line]) -> Iterator[Line]:
    index, position = -1, 0
    for match in _compiled(pattern).finditer(text):
        index += text.count("\n", position, match.start() + 1)
        position = match.start() + 1
        yield lines[index]


@cache  # There are more patterns than re itself remembers.
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


def _unknown_error(lines: list[Line], only_exceptions: bool) -> Line | None:
    """The first exception that is not merely passing on another; failing that, any sign of an error."""
    errors: list[tuple[bool, bool, int, Line]] = []
    for line in lines:
        if _STOPPING.search(line.text) and not errors:
            return None  # Processes that are told to stop complain of each other's absence.
        if line.level not in ("DEBUG", "INFO", "WARNING") and not _LEAVING.search(line.text):
            wrapper = bool(_WRAPPER.search(line.text))
            if line.is_exception and not wrapper:
                return line
            if line.is_exception or line.level or line.text.startswith(("Traceback", "Received sigquit", "Aborted")):
                errors.append((not line.is_exception, wrapper, line.number, line))
    return min(errors, key=lambda error: error[:3])[-1] if errors and not only_exceptions else None


def _shown(line: Line, kind: Kind) -> str:
    """Where the words alone do not settle it, with the place that raised them."""
    if line.place and (kind is UNKNOWN or kind.rank is Rank.BROAD):
        path, _, function = line.place.rpartition(" in ")
        return f"{evidence(line.text)} ({evidence(f'raised in {PurePosixPath(path).name}, {function}')})"
    return evidence(line.text)
