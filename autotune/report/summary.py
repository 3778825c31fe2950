"""Results for the terminal. Users' text is always wrapped in `Text`, so that Rich reads no markup in it."""

import shlex
from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from autotune.records import Knobs, Probe, Trial
from autotune.report.facts import Facts
from autotune.report.words import MISSING, SCORE_UNITS, figure, in_units, setting
from autotune.spec.limits import format_seconds
from autotune.store.result import Result

_COLOURS = {"better": "green", "no_clear_gain": "yellow", "none_feasible": "red", "unfinished": "yellow"}
_SHOWN_TRIALS = 30


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=None, header_style="bold", pad_edge=False)
    for name in header:
        grid.add_column(Text(name), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    return grid


def pairs(knobs: Knobs) -> str:
    return " ".join(f"{name}={setting(value)}" for name, value in knobs.items())


def trial_table(result: Result, trials: Sequence[Trial]) -> Table:
    first = result.trials[0].config if result.trials else None

    def row(trial: Trial) -> list[object]:
        same_engine = first is not None and first.engine == trial.config.engine
        moved = {name: value for name, value in trial.config.knobs.items() if first and first.knobs.get(name) != value}
        label = pairs(moved) if same_engine else f"{trial.config.engine} {pairs(trial.flags)}"
        running = f"probe {len(trial.probes) + 1}" if trial.startup or trial.live_on is not None else "starting"
        return [
            trial.number,
            trial.state,
            figure(in_units(trial.score, result.objective)),
            f"{trial.best.load:g}" if trial.best else MISSING,
            running if trial.state == "running" else trial.failure.cause if trial.failure else trial.bottleneck or "",
            "(baseline)" if trial.number == result.manifest.baseline and not moved else label,
        ]

    header = ["Trial", "State", SCORE_UNITS[result.objective], "Load", "Held by", "Differs from trial 0 in"]
    return table(header, map(row, trials))


def summarise(result: Result) -> list[RenderableType]:
    facts, gain = Facts(result), result.gain
    many = len(result.trials) > _SHOWN_TRIALS
    parts: list[RenderableType] = [trial_table(result, result.ranked[:_SHOWN_TRIALS] if many else result.trials), ""]
    parts += [Text(f"The best of {len(result.trials)} trials are shown; the report has all.\n")] if many else []
    parts.append(Text.assemble((f"{facts.headline}. ", f"bold {_COLOURS[result.verdict]}"), result.outcome.reason))
    if gain:
        parts.append(Text(f"{gain.ratio:.2f}x {facts.gain_caption} (95% interval {gain.low:.2f}x to {gain.high:.2f}x)"))
    parts += [Text(facts.fleet, "bold")] if facts.fleet else []
    parts.append(Text(f"Limits: {result.manifest.limits or 'none'}"))
    parts.append(Text(f"Time: {format_seconds(round(result.manifest.spent_s))} ({facts.time_spent})"))
    for deployments in filter(None, (facts.contenders, facts.engines)):
        rows = facts.side_by_side(deployments).items()
        parts += ["", table(["", *deployments], ([name, *cells] for name, cells in rows))]
    if result.verdict == "no_clear_gain":
        parts.append(Text("\nThe winner is the baseline."))
    if changes := result.changes:
        moves = (f"{name}: {setting(old)} -> {setting(new)}" for name, (old, new) in changes.items())
        parts.append(Text("\nChanged: " + ", ".join(moves)))
    parts += [Text(f"Note: {note}", "yellow") for note in (*result.manifest.notes, *facts.absent_engines.values())]
    if winner := result.winner:
        parts += [Text("\nOne replica:" if winner.replicas > 1 else "\nCommand:", "bold"), Text(facts.command or "")]
        parts += [Text(f"In the image {winner.image}")] if winner.image else []
    parts.append(
        Text(f"\nReport: {result.study / 'report.html'}\nExport: autotune export {shlex.quote(str(result.study))}")
    )
    return parts


def list_table(results: Sequence[Result]) -> Table:
    def row(result: Result) -> list[object]:
        gain = f"{result.gain.ratio:.2f}x" if result.gain and result.verdict == "better" else MISSING
        when = result.manifest.created[:16].replace("T", " ")
        return [result.study.name, result.verdict, gain, len(result.trials), result.model, when]

    return table(["Study", "Verdict", "Gain", "Trials", "Model", "Started (UTC)"], map(row, results))


def probe_summary(probe: Probe, meets_limits: bool | None) -> RenderableType:
    latencies = {
        "TTFT": probe.ttft_ms,
        "TPOT": probe.tpot_ms,
        "Between chunks": probe.gap_ms,
        "End to end": probe.e2e_ms,
    }
    rows = ([name, *map(figure, (ms.p50, ms.p95, ms.p99, ms.mean))] for name, ms in latencies.items())
    lines = [f"{count} failed: {error}" for error, count in probe.errors.items()] + probe.notes
    lines += [] if meets_limits is None else [f"The limits are {'met' if meets_limits else 'NOT met'}."]
    if (acceptance := probe.telemetry.acceptance) is not None:
        lines.append(f"{acceptance:.0%} of the draft tokens were accepted.")
    counts = f"{probe.requests_ok} requests ok, {probe.requests_failed} failed, in a window of {probe.window_s:.1f} s"
    speed = f"{figure(probe.output_tok_per_s)} output tokens/s, {figure(probe.requests_per_s)} requests/s"
    return Group(
        Text.assemble((speed, "bold"), f" ({counts})"),
        table(["ms", "p50", "p95", "p99", "mean"], rows),
        *map(Text, lines),
    )
