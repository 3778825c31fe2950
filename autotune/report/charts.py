"""Plotly figures as plain data. Its Python classes would check every value, which takes seconds in a large study."""

import html
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, cycle
from typing import Any

from autotune.records import Probe, Trial
from autotune.report.facts import Facts
from autotune.report.front import Point, latency_ms, load_curve
from autotune.report.trials import label
from autotune.report.words import SCORE_UNITS, figure, in_units, statistic_name

Json = dict[str, Any]

_BLUE, _GREEN, _AMBER, _RED = "#3b76d9", "#159a62", "#dd8a12", "#d6493f"
_GREY, _VIOLET, _TEAL = "#9aa3b0", "#8b5cd6", "#1aa3b8"
_STATES = {"complete": _BLUE, "dropped": _GREY, "failed": _RED, "running": _AMBER, "relaunch": _GREEN}


def charts(facts: Facts) -> dict[str, list[Json]]:
    """The figures of each section. One with nothing to show is left out."""
    sections = {
        "front": [_front(facts)],
        "curves": _curves(facts),
        "progress": [_progress(facts)],
        "timeline": [_timeline(facts)],
    }
    return {name: [chart for chart in figures if chart["data"]] for name, figures in sections.items()}


def _plain(text: str) -> str:
    """Plotly reads tags and links in its labels."""
    return html.escape(text, quote=False)


def _figure(traces: Iterable[Json], x: Json, y: Json, **layout: Any) -> Json:
    return {"data": [trace for trace in traces if trace["x"]], "layout": {"xaxis": x, "yaxis": y, **layout}}


def _axis(title: str, log: bool = False) -> Json:
    return {"title": {"text": title}} | ({"type": "log"} if log else {"rangemode": "tozero"})


def _rule(axis: str, at: float | None, name: str, colour: str = _RED) -> list[Json]:
    """A dashed line across the chart."""
    across = "y" if axis == "x" else "x"
    ends = {f"{axis}0": at, f"{axis}1": at, f"{across}0": 0, f"{across}1": 1, f"{across}ref": "paper"}
    line = {"color": colour, "dash": "dash", "width": 1.5}
    return [{"type": "line", "line": line, "name": name, "showlegend": True, **ends}] if at else []


def _coloured(facts: Facts) -> list[tuple[str, Trial, str]]:
    usual, others = {"Baseline": _AMBER, "Winner": _GREEN, "Leader so far": _GREEN}, cycle([_VIOLET, _TEAL, _BLUE])
    return [(name, trial, usual.get(name) or next(others)) for name, trial in facts.featured.items()]


def _front(facts: Facts) -> Json:
    tradeoff, unit = facts.tradeoff, facts.result.load_unit
    statistic = tradeoff.statistics[0]

    def trace(name: str, points: list[Point], mode: str = "markers", **marker: Any) -> Json:
        return {
            "name": name,
            "mode": mode,
            "x": [round(point.latency_ms, 3) for point in points],
            "y": [round(point.output_tok_per_s, 3) for point in points],
            "hovertext": [f"{label(point.trial)} at {point.probe.load:g} {unit}" for point in points],
            "hoverinfo": "text+x+y",
            "marker": marker,
            "line": {"color": marker["color"], "width": 2},
        }

    within = [point for point in tradeoff.points if point.within_limits]
    outside = [point for point in tradeoff.points if not point.within_limits]
    traces = [
        trace("Over a limit", outside, color=_GREY, symbol="circle-open"),
        trace("Within limits" if tradeoff.goal.limits else "Measured", within, color=_BLUE, opacity=0.4),
        trace("Pareto front", tradeoff.front, "lines+markers", color=_BLUE, size=7),
    ]
    for name, trial, colour in _coloured(facts):
        best = [point for point in within if point.trial is trial and point.probe == trial.best]
        traces.append(trace(name, best, color=colour, size=15, symbol="diamond", line={"color": "white", "width": 1}))
    x, y = _axis(f"{statistic_name(statistic)}, ms", log=True), _axis("Output tokens/s, all replicas")
    return _figure(traces, x, y, shapes=_rule("x", tradeoff.limit_ms(statistic), "Limit"), height=440)


def _curves(facts: Facts) -> list[Json]:
    def chart(title: str, read: Callable[[Probe], float | None], limit_ms: float | None, per_replica: bool) -> Json:
        traces = []
        for name, trial, colour in _coloured(facts):
            points = [(probe.load, value) for probe in load_curve(trial) if (value := read(probe)) is not None]
            x = [load * trial.replicas for load, _ in points]
            y = [round(value * (trial.replicas if per_replica else 1), 3) for _, value in points]
            traces.append({"name": name, "mode": "lines+markers", "x": x, "y": y, "line": {"color": colour}})
        load = _axis(f"Load on all replicas, {facts.result.load_unit}")
        return _figure(traces, load, _axis(title), shapes=_rule("y", limit_ms, "Limit"), height=320)

    tradeoff = facts.tradeoff
    return [chart("Output tokens/s", lambda probe: probe.output_tok_per_s, None, True)] + [
        chart(f"{statistic_name(each)}, ms", partial(latency_ms, statistic=each), tradeoff.limit_ms(each), False)
        for each in tradeoff.statistics
    ]


def _progress(facts: Facts) -> Json:
    result, objective = facts.result, facts.result.objective
    launches = sorted(result.trials + result.confirmations, key=lambda trial: trial.ended_s)
    spent = accumulate(trial.gpu_minutes for trial in launches)
    scored = [(minutes, trial) for minutes, trial in zip(spent, launches, strict=True) if trial.score]
    searched = [(minutes, trial) for minutes, trial in scored if trial.role != "confirmation"]

    def dots(name: str, chosen: list[tuple[float, Trial]], **marker: Any) -> Json:
        return {
            "name": name,
            "mode": "markers",
            "x": [round(minutes, 3) for minutes, _ in chosen],
            "y": [in_units(trial.score, objective) for _, trial in chosen],
            "hovertext": [label(trial) for _, trial in chosen],
            "hoverinfo": "text+y",
            "marker": marker,
        }

    trials = dots("Trials", searched, color=_BLUE, opacity=0.5)
    record = [in_units(score, objective) for score in accumulate((trial.score or 0 for _, trial in searched), max)]
    best = {"name": "Best so far", "mode": "lines", "x": trials["x"], "y": record, "hoverinfo": "skip"}
    relaunches = dots("Relaunches", [each for each in scored if each[1].role == "confirmation"], color=_GREEN, size=9)
    baseline = in_units(result.trial(result.baseline.trial).score, objective) if result.baseline else None
    return _figure(
        [trials, best | {"line": {"color": _BLUE, "shape": "hv"}}, relaunches],
        _axis(f"{facts.device}-minutes"),
        _axis(f"{objective.capitalize()}, {SCORE_UNITS[objective]}"),
        shapes=_rule("y", baseline, "Baseline", _AMBER),
        height=340,
    )


def _timeline(facts: Facts) -> Json:
    result = facts.result
    launches = result.trials + result.confirmations

    def bars(state: str, colour: str) -> Json:
        spans = [(device, trial) for trial in launches if _state(trial) == state for device in trial.devices]
        ends = [result.manifest.spent_s if state == "running" else trial.ended_s for _, trial in spans]
        minutes = [max(end - trial.started_s, 0) / 60 for end, (_, trial) in zip(ends, spans, strict=True)]
        return {
            "type": "bar",
            "orientation": "h",
            "name": state.capitalize(),
            "y": [_plain(device) for device, _ in spans],
            "base": [round(trial.started_s / 60, 3) for _, trial in spans],
            "x": [round(each, 3) for each in minutes],
            "hovertext": [_plain(_summary(trial)) for _, trial in spans],
            "hoverinfo": "text",
            # An outline would hide the narrow bars of a long study.
            "marker": {"color": colour, "line": {"color": "white", "width": 0.5 * (len(launches) < 200)}},
        }

    devices = sorted({device for trial in launches for device in trial.devices}, key=_device_order)
    lanes = {"type": "category", "categoryarray": list(map(_plain, devices)), "autorange": "reversed"}
    traces = [bars(state, colour) for state, colour in _STATES.items()]
    return _figure(traces, _axis("Minutes"), lanes, barmode="overlay", height=130 + 26 * len(devices))


def _state(trial: Trial) -> str:
    return "relaunch" if trial.role == "confirmation" and trial.state == "complete" else trial.state


def _summary(trial: Trial) -> str:
    start = f", started in {figure(trial.startup.seconds)} s" if trial.startup else ""
    return f"{label(trial)}: {trial.failure.cause if trial.failure else trial.state}{start}"


def _device_order(device: str) -> tuple[str, int, str]:
    host, _, index = device.rpartition(":")
    return host, len(index), index
