"""The doctor's answer, and how it reads in a terminal."""

import textwrap
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from autotune.doctor.case import Case
from autotune.doctor.speed import observed_findings
from autotune.engines.base import Engine, Setting
from autotune.records import Finding, Knobs, Memory
from autotune.secrets import redact

_WIDTH = 100
_SEVERITIES = ("error", "warning", "note")


class Diagnosis(Struct, frozen=True):
    findings: list[Finding]
    # The engine, the model and the device that the findings assume.
    subject: str = ""
    # These four are for one stream.
    observed_tok_per_s: float | None = None
    expected_tok_per_s: float | None = None
    ceiling_tok_per_s: float | None = None
    share_of_ceiling: float | None = None
    # Estimates for one GPU, the launch as given first.
    memory: dict[str, Memory] = {}
    # The `autotune run` command that would settle what is only suspected.
    study: str | None = None
    # What the doctor had no evidence of, and how to give it some. Empty once it has found an error's cause.
    unchecked: list[str] = []


def speed_findings(engine: Engine, knobs: Knobs, setting: Setting, observed_tok_per_s: float) -> list[Finding]:
    """How far one stream's speed is from the roofline. Empty if the card or the model is not known."""
    return list(observed_findings(Case(engine, knobs, setting), observed_tok_per_s))


def worst_first(*sources: Iterable[Finding]) -> list[Finding]:
    """An earlier source has the last word on a cause, and leads among equals."""
    findings: list[Finding] = []
    for source in sources:
        known = {finding.cause for finding in findings}
        findings += [finding for finding in source if finding.cause not in known]
    findings.sort(key=lambda finding: (_SEVERITIES.index(finding.severity), finding.basis != "seen"))
    return [replace(finding, evidence=redact(finding.evidence), remedy=redact(finding.remedy)) for finding in findings]


def describe(diagnosis: Diagnosis) -> str:
    head = [diagnosis.subject] if diagnosis.subject else []
    speeds = [f"{diagnosis.observed_tok_per_s:,.4g} observed"] if diagnosis.observed_tok_per_s else []
    if diagnosis.ceiling_tok_per_s and diagnosis.expected_tok_per_s:
        speeds.append(f"about {diagnosis.expected_tok_per_s:,.0f} expected")
        speeds.append(f"a ceiling of {diagnosis.ceiling_tok_per_s:,.0f} from memory bandwidth")
    head += [f"Tokens/s for one request: {', '.join(speeds)}."] if speeds else []
    if all(finding.severity == "note" for finding in diagnosis.findings):
        head.append("No fault was found in what could be checked.")
    sections = [head]
    for basis in ("seen", "suspected"):
        if findings := [finding for finding in diagnosis.findings if finding.basis == basis]:
            sections.append([f"{basis.capitalize()}:", *(line for finding in findings for line in _lines(finding))])
    if diagnosis.unchecked:
        sections.append(["Not checked:", *(f"  {each}" for each in diagnosis.unchecked)])
    if diagnosis.memory:
        sections.append(_memory_lines(diagnosis.memory))
    if diagnosis.study:
        sections.append(["To measure it and search for better flags:", f"  {diagnosis.study}"])
    lines = "\n\n".join("\n".join(section) for section in sections if section).split("\n")
    return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


def _lines(finding: Finding) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, "    ", "    ", break_long_words=False, break_on_hyphens=False)
    title = f"  {finding.severity}: {finding.cause}"
    label = "Advice" if finding.severity == "note" else "Remedy"
    return [title, *wrapper.wrap(finding.evidence), *wrapper.wrap(f"{label}: {finding.remedy}")]


def _memory_lines(table: dict[str, Memory]) -> list[str]:
    titles = ("weights", "activations", "graphs", "runtime", "KV cache", "unused")
    lines = [f"{'GiB on each GPU (estimate):':<28}" + "".join(f"{title:>12}" for title in titles)]
    for label, memory in table.items():
        parts = (memory.weights_gib, memory.activations_gib, memory.graphs_gib, memory.runtime_gib)
        parts_and_rest = (*parts, max(memory.kv_cache_gib, 0), memory.unused_gib)
        lines.append(f"  {label:<26}" + "".join(f"{gib:>12.1f}" for gib in parts_and_rest))
    return lines
