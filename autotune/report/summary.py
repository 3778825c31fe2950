"""Results for the terminal. Users' text is always wrapped in `Text`, so that Rich reads no markup in it."""

import shlex
from collections.abc import Iterable, Sequence
from itertools import starmap
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from autotune.records import Probe, Trial
from autotune.report.facts import Facts
from autotune.report.limits import breach, goal_of
from autotune.report.measures import measures_in, measures_of
from autotune.report.trials import changes, remark, state_words
from autotune.report.words import MISSING, capitalised, figure, in_units, pairs
from autotune.search.goal import Goal
from autotune.spec.limits import format_seconds
from autotune.store.result import Result

if TYPE_CHECKING:
    from autotune.report.simulated import WhatIf

_COLOURS = {"better": "green", "no_clear_gain": "yellow", "none_feasible": "red", "unfinished": "yellow"}
_DIFF_COLOURS = {"-": "red", "+": "green", " ": ""}
_SHOWN_TRIALS = 30


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=None, header_style="bold", pad_edge=False)
    for name in header:
        grid.add_column(Text(name), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    return grid


def trial_table(result: Result, trials: Sequence[Trial]) -> Table:
    goal, several = goal_of(result), len(result.manifest.engines) > 1

    def row(trial: Trial) -> list[object]:
        is_up = trial.startup or trial.live_on is not None
        running = f"measurement {len(trial.probes) + 1}" if is_up else "starting"
        moved = "(the baseline)" if trial.number == result.manifest.baseline else pairs(changes(result, trial))
        return [
            trial.number,
            state_words(trial),
            figure(in_units(trial.score, result.objective)),
            f"{load:.3g}" if (load := _scored_load(trial)) else MISSING,
            running if trial.state == "running" else remark(trial, goal, trial.best),
            f"{trial.config.engine} {moved}" if several else moved,
        ]

    unit, load = measures_of(result).score_unit(result.objective), f"{capitalised(result.load_unit)} per replica"
    return table(["Trial", "State", unit, load, "Bottleneck or failure", "Changes from the baseline"], map(row, trials))


def _scored_load(trial: Trial) -> float | None:
    """The load on one replica that goes with the trial's score. Its promise is lower."""
    if trial.best is None:
        return None
    return trial.capacity.nearest_load if trial.capacity else trial.best.load


def summarise(result: Result) -> list[RenderableType]:
    facts = Facts(result)
    return [*_search(result), *_verdict(facts), *_figures(facts), *_commands(facts), *_notes(facts)]


def _search(result: Result) -> list[RenderableType]:
    many = len(result.trials) > _SHOWN_TRIALS
    title = f"The best of the search's {len(result.trials):,} trials" if many else "The search"
    caveat = " (rough figures, from one launch each)" if result.confirmations else ""
    shown = result.ranked[:_SHOWN_TRIALS] if many else result.trials
    return [Text.assemble((title, "bold"), caveat), trial_table(result, shown), ""] if shown else []


def _verdict(facts: Facts) -> list[RenderableType]:
    result, gain = facts.result, facts.result.gain
    lines = [
        f"{gain.ratio:.2f}x {facts.gain_caption} (95% interval {gain.low:.2f}x to {gain.high:.2f}x)." if gain else None,
        facts.promise,
        facts.fleet,
        facts.reason,
        facts.nearest_miss,
        f"Limits: {facts.limits}.",
        f"Time: {format_seconds(round(result.manifest.spent_s))} ({facts.time_spent}).",
    ]
    return [Text(f"{facts.headline}.", f"bold {_COLOURS[result.verdict]}"), *map(Text, filter(None, lines))]


def _figures(facts: Facts) -> list[RenderableType]:
    parts: list[RenderableType] = []
    for deployments in filter(None, (facts.contenders if facts.has_figures else None, facts.engines)):
        rows = facts.side_by_side(deployments).items()
        parts += ["", table(["", *deployments], ([name, *cells] for name, cells in rows))]
        parts += map(Text, facts.footnotes if deployments is facts.contenders else [])
    return parts


def _commands(facts: Facts) -> list[RenderableType]:
    parts: list[RenderableType] = [Text("\nWhat changes from the baseline", "bold")] if facts.diff else []
    parts += [Text(str(line), _DIFF_COLOURS[line.sign]) for line in facts.diff]
    if winner := facts.result.winner:
        replicas = winner.for_the_demand().replicas
        one_of = f", for one of {replicas} replicas" if replicas > 1 else ""
        parts += [Text(f"\n{facts.command_title}{one_of}", "bold"), Text(facts.command or "")]
        parts += [Text(f"Run it in the image {winner.image}")] if winner.image else []
    return parts


def _notes(facts: Facts) -> list[RenderableType]:
    result = facts.result
    notes = [Text(f"Note: {note}") for note in facts.remarks]
    notes += [Text(f"Note on {engine}: {reason}") for engine, reason in facts.absent_engines.items()]
    notes += [Text(f"Warning: {warning}", "yellow") for warning in result.warnings]
    study = shlex.quote(str(result.study))
    steps = [
        f"Report: {result.study / 'report.html'}",
        f"For a pull request: autotune report {study} --format markdown",
    ]
    has_file = (deployed := result.manifest.spec.deployed) and deployed.file
    steps += [f"To deploy: autotune {'apply' if has_file else 'export'} {study}"] if result.winner else []
    return [*([""] if notes else []), *notes, "", *map(Text, steps)]


def what_if_table(result: Result, found: Sequence["WhatIf"]) -> RenderableType:
    names = list(found[0].latencies_ms) if found else []

    def row(each: "WhatIf") -> list[object]:
        figures = map(figure, (each.requests_per_s, each.in_flight_per_replica, *each.latencies_ms.values()))
        moved = pairs(changes(result, result.trial(each.trial)))
        return [each.trial, *figures, "(the baseline)" if each.trial == result.manifest.baseline else moved]

    header = [
        "Trial",
        "Requests/s",
        "In flight per replica",
        *(f"{name}, ms" for name in names),
        "Changes from the baseline",
    ]
    caveat = "Estimates, from a simulation of each trial's engine. No request was sent, so they are no promise."
    return Group(Text(caveat, "bold"), table(header, map(row, found[:_SHOWN_TRIALS])))


def list_table(results: dict[str, Result]) -> Table:
    def row(name: str, result: Result) -> list[object]:
        gain = f"{result.gain.ratio:.2f}x" if result.gain and result.verdict == "better" else MISSING
        when = result.manifest.created[:16].replace("T", " ")
        return [name, result.verdict, gain, len(result.trials), result.model, when]

    return table(["Study", "Verdict", "Gain", "Trials", "Model", "Started (UTC)"], starmap(row, results.items()))


def probe_summary(probe: Probe, goal: Goal) -> RenderableType:
    latencies = {
        "TTFT": probe.ttft_ms,
        "TPOT": probe.tpot_ms,
        "Between chunks": probe.gap_ms,
        "End to end": probe.e2e_ms,
    }
    rows = ([name, *map(figure, (ms.p50, ms.p95, ms.p99, ms.mean))] for name, ms in latencies.items() if ms.p50)
    lines = [f"{count} failed: {error}" for error, count in probe.errors.items()] + probe.notes
    if goal.limits:
        lines.append(f"The limits are NOT met: {why}." if (why := breach(goal, probe)) else "The limits are met.")
    if (acceptance := probe.telemetry.acceptance) is not None:
        lines.append(f"{acceptance:.0%} of the draft tokens were accepted.")
    counts = f"{probe.requests_ok} requests ok, {probe.requests_failed} failed, in a window of {probe.window_s:.1f} s"
    speed = (
        f"{figure(probe.output_tok_per_s)} {measures_in(probe).full_rate}, {figure(probe.requests_per_s)} requests/s"
    )
    return Group(
        Text.assemble((speed, "bold"), f" ({counts})"),
        table(["ms", "p50", "p95", "p99", "mean"], rows),
        *map(Text, lines),
    )
