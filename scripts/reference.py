"""Writes docs/reference.md from the code: flags, settings, JSON keys, exit codes, causes and cards.

Usage: make reference. A key's meaning is the comment above its field, or the docstring of its property.
"""

import ast
import dataclasses
import inspect
import itertools
import re
import sys
import tempfile
import types
import typing
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # So that it runs from a bare checkout.

from msgspec import Struct
from pydantic import BaseModel
from typer.main import get_command

from autotune import errors
from autotune.cli.help import CliCommand
from autotune.cli.main import app
from autotune.doctor.diagnosis import Diagnosis
from autotune.doctor.log import SIGNS
from autotune.doctor.slow_paths import PATHS
from autotune.engines.fault_kinds import KINDS, UNKNOWN
from autotune.engines.remedies import in_flags
from autotune.jobs.bench import Gauged
from autotune.jobs.compare import Comparison
from autotune.jobs.dry_run import DryRun
from autotune.jobs.planned import Advice
from autotune.records import Blame, Cause, Probe, Stop, Trial
from autotune.report.simulated import WhatIf
from autotune.sizing.cards import CARDS
from autotune.spec.study import StudySpec
from autotune.store.history import Night
from autotune.store.result import Deployment, Result

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/reference.md"
_ANSWERS = {
    "`plan`": Advice,
    "`run --dry-run`, and each of the `jobs` of `nightly --dry-run`": DryRun,
    "`bench` (with `requests_per_s` and `meets_limits`)": Probe,
    "`bench --capacity`": Gauged,
    "`show --slo` and `show --arrivals`, for each of the `estimates` that they add to the study": WhatIf,
    "`doctor`": Diagnosis,
    "`compare`": Comparison,
    "each of the `jobs` of `nightly`": Night,
}
# Of the keys of a study that no one field or property explains.
_STUDY_KEYS = {
    "study": "The study's folder.",
    "verdict": "`better`, `no_clear_gain`, `none_feasible` or `unfinished`.",
    "reason": "Why, in words.",
    "stopped": "Why the search ended: " + ", ".join(f"`{each}`" for each in typing.get_args(Stop)) + ".",
    "needed_budget_s": "The budget that would finish an unfinished study, or null.",
    "gain": "The winner over the baseline: `ratio`, with `low` and `high` as its 95% interval. Or null.",
    "winner": "The [Deployment](#deployment) to run. In an unfinished study it is not confirmed.",
    "baseline": "The [Deployment](#deployment) that you run today, or the engine's defaults.",
    "best_by_engine": "Each engine's best [Deployment](#deployment).",
    "dropped_engines": "The engines that could not take part, and why.",
    "images": "Each image, pinned to its digest.",
    "arrivals": "`poisson`, `bursty`, `trace` or `closed`. A probe's `load` is users if `closed`, else requests/s.",
    "seconds": "How long the study took.",
    "trials": "Each [Trial](#trial), with `engine` and `knobs` in place of `config`.",
    "confirmations": "The same for each relaunch.",
}
_EXIT_CODES = {
    "FAILED": "The command could not do its work, a study is `unfinished`, or studies are `not_comparable`",
    "BAD_INPUT": "A flag or a file is wrong",
    "NONE_FEASIBLE": "Nothing met the limits",
    "REGRESSION": "`nightly` or `compare` found a `regression`, or `compare` found the later study `dearer`",
    "INTERRUPTED": "Ctrl-C, SIGTERM or a closed terminal. The same command resumes a study",
}
_CONSEQUENCES = {
    Blame.CONFIGURATION: "That trial fails",
    Blame.ENVIRONMENT: "The launch is tried again",
    Blame.MODEL: "On the baseline, the study stops",
}


def page() -> str:
    head = ["# Reference", "`make reference` writes this page from the code."]
    return "\n\n".join([*head, *_flags(), *_settings(), *_json(), *_exit_codes(), *_causes(), *_cards()]) + "\n"


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in [header, *rows]]
    return "\n".join([f"| {lines[0]} |", "|---" * len(header) + "|", *(f"| {line} |" for line in lines[1:])])


def _commands(group: Any, words: str) -> Iterator[tuple[str, CliCommand]]:
    for name, each in group.commands.items():
        yield from [(f"{words} {name}", each)] if isinstance(each, CliCommand) else _commands(each, f"{words} {name}")


def _flags() -> Iterator[str]:
    yield "## Commands"
    for words, command in _commands(get_command(app), "autotune"):
        summary, _, examples = command.description.partition("\n\n")
        rows = ((f"`{typed}`", meaning) for section in command.sections().values() for typed, meaning in section)
        yield from (f"### {words}", summary, re.sub(r"(?m)^(?=.)", "    ", examples), _table(["Flag", "Meaning"], rows))


def _settings() -> Iterator[str]:
    run = dict(_commands(get_command(app), "autotune"))["autotune run"]
    flags = {each.name: each.opts[0] for each in run.params}
    rows = []
    for name, field in StudySpec.model_fields.items():
        if name in flags:
            default = "" if field.is_required() or field.default in (None, [], {}) else f"`{field.default}`"
            rows.append((f"`{name}`", f"`{flags[name]}`", default.lower()))
    yield "## Settings"
    yield "A study file, a nightly job and `autotune.StudySpec` take these. Each means what its flag of `run` does."
    yield _table(["Setting", "Flag", "Default"], rows)


def _json() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        result = import_module("tests.samples").study(Path(folder, "study"))
        keys = list(result.to_dict())
    meanings = {**_meanings(type(result.manifest)), **_meanings(type(result.outcome)), **_meanings(Result)}
    meanings |= _STUDY_KEYS
    yield "## JSON keys"
    yield "With `--json`, stdout holds one object. A key ends in its unit: `_s`, `_ms`, `_gib`, `_per_s`."
    yield from ("### Study", "The answer of `run` and `show`.")
    yield _table(["Key", "Meaning"], ((f"`{key}`", meanings.get(key, "")) for key in keys))
    records: list[type] = [Deployment, Trial, *_ANSWERS.values()]
    for record in records:  # The list grows by the records that these hold.
        hints = _fields(record)
        records += [each for each in dict.fromkeys(_held(list(hints.values()))) if each not in records]
        meanings = _meanings(record)
        rows = [(f"`{name}`", _kind(hint), meanings.get(name, "")) for name, hint in hints.items()]
        yield f"### {record.__name__}"
        yield from (f"The answer of {words}." for words, answer in _ANSWERS.items() if answer is record)
        yield _table(["Key", "Holds", "Meaning"], rows)


def _fields(record: type) -> dict[str, Any]:
    if issubclass(record, BaseModel):
        return {name: field.annotation for name, field in record.model_fields.items() if not field.exclude}
    return typing.get_type_hints(record)


def _held(hints: Iterable[Any]) -> Iterator[type]:
    for hint in hints:
        if isinstance(hint, type) and (issubclass(hint, Struct | BaseModel) or dataclasses.is_dataclass(hint)):
            yield hint
        yield from _held(typing.get_args(hint))


def _kind(hint: Any) -> str:
    """A type, in JSON's words."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return ", ".join(f"`{each}`" for each in parts)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(_kind, parts)))
    if origin is typing.Annotated:
        return _kind(parts[0])
    if origin:
        return "object" if origin is dict else f"list of {_kind(parts[0])}"
    if hint in _held([hint]):
        return f"[{hint.__name__}](#{hint.__name__.lower()})"
    return {bool: "boolean", int: "number", float: "number", type(None): "null"}.get(hint, "text")


def _meanings(record: type) -> dict[str, str]:
    source = inspect.getsource(record)
    found = {}
    for node in typing.cast(ast.ClassDef, ast.parse(source).body[0]).body:
        if isinstance(node, ast.AnnAssign):
            above = (line.strip() for line in reversed(source.splitlines()[: node.lineno - 1]))
            comments = list(itertools.takewhile(lambda line: line.startswith("#"), above))
            found[ast.unparse(node.target)] = " ".join(line.lstrip("# ") for line in reversed(comments))
        elif isinstance(node, ast.FunctionDef):
            found[node.name] = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
    return {name: text for name, text in found.items() if text}


def _exit_codes() -> Iterator[str]:
    codes = {name: code for name, code in vars(errors).items() if name.isupper() and isinstance(code, int)}
    yield "## Exit codes"
    yield _table(
        ["Code", "Meaning"], [("0", "Done"), *((str(code), _EXIT_CODES[name]) for name, code in codes.items())]
    )


def _causes() -> Iterator[str]:
    remedies = {kind.cause: in_flags(kind.remedy, None) for kind in (UNKNOWN, *reversed(KINDS))}
    blames = {cause.value: cause.blame for cause in Cause}
    rows = [
        (f"`{cause}`", _CONSEQUENCES[blames.get(cause, Blame.CONFIGURATION)], remedies.get(cause, ""))
        for cause in sorted({*remedies, *blames})
    ]
    yield from ("## Causes", "Of a failure, in the doctor's `findings` and in a trial's `failure`:")
    yield _table(["Cause", "In a study", "The usual remedy"], rows)
    yield "Of everything else. Each finding brings its own evidence and remedy:"
    yield ", ".join(f"`{cause}`" for cause in sorted(set(_named_causes()) - {*remedies, *blames})) + "."


def _named_causes() -> Iterator[str]:
    yield from (each.cause for table in (PATHS, SIGNS) for each in table)
    for file in (ROOT / "autotune").rglob("*.py"):
        yield from re.findall(r'\b(?:Finding|Sign)\(\s*"(\w+)"', file.read_text())


def _cards() -> Iterator[str]:
    yield from ("## Cards", f"`--gpu-type` knows {', '.join(card.name for _, card in CARDS)}.")


if __name__ == "__main__":
    PAGE.write_text(page())
