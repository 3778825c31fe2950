"""Plotly figures as plain data. Its Python classes would check every value, which takes seconds in a large study."""

import html
from collections.abc import Callable, Iterable
from itertools import accumulate, cycle
from typing import Any

from msgspec.structs import replace

from autotune.records import Probe, Trial
from autotune.report.facts import Facts
from autotune.report.front import FrontPoint, latency_ms, load_curve
from autotune.report.simulated import latency_curve
from autotune.report.trials import label, state_words
from autotune.report.words import capitalised, cause_words, figure, in_units, load_words, statistic_name
from autotune.search.goal import Goal
from autotune.spec.limits import Statistic
from autotune.store.result import Deployment, Result

Json = dict[str, Any]
# A mark's place, and what it is of. One that lacks a figure is not drawn.
Spot = tuple[float | None, float | None, str]
Reading = Callable[[Trial, Probe], float | None]

_BLUE, _GREEN, _AMBER, _RED = "#3b76d9", "#159a62", "#dd8a12", "#d6493f"
_GREY, _VIOLET, _TEAL, _SLATE = "#9aa3b0", "#8b5cd6", "#1aa3b8", "#6b7686"
_PALE = "#d5dae1"
_UNLISTED = {"showlegend": False}
_STATES = {"measured": _BLUE, "relaunch": _GREEN, "failed": _RED, "running": _AMBER, "no result": _GREY}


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


def _coloured(facts: Facts) -> list[tuple[str, Deployment, str]]:
    usual, others = {"Baseline": _AMBER, "Winner": _GREEN, "Leader so far": _GREEN}, cycle([_VIOLET, _TEAL, _BLUE])
    return [(name, each, usual.get(name) or next(others)) for name, each in facts.featured.items()]


def _marks(name: str, spots: Iterable[Spot], mode: str = "markers", **marker: Any) -> Json:
    shown = [(x, y, text) for x, y, text in spots if x is not None and y is not None]
    return {
        "name": name,
        "mode": mode,
        "x": [round(x, 3) for x, _, _ in shown],
        "y": [round(y, 3) for _, y, _ in shown],
        "hovertext": [text for _, _, text in shown],
        "hoverinfo": "text+x+y",
        "marker": marker,
        "line": {"color": marker["color"], "width": 1.5},
    }


def _results(facts: Facts, x: Reading, y: Reading) -> list[Json]:
    """Every measurement of a relaunch as a square, and the figures of the verdict's table as diamonds."""
    result, goal = facts.result, facts.tradeoff.goal
    squares, diamonds = [], []
    for name, deployment, colour in _coloured(facts):
        launches = result.relaunches(result.trial(deployment.trial))
        probes = [(each, probe) for each in launches for probe in each.probes if Goal().meets(probe)]
        probes = [(each, probe) for each, probe in probes if None not in (x(each, probe), y(each, probe))]
        spots = [(x(each, probe), y(each, probe), _at(result, each, probe)) for each, probe in probes]
        symbols = ["square" if goal.meets(probe) else "square-open" for _, probe in probes]
        marks = _marks(f"{name}, relaunched", spots, color=colour, size=7, symbol=symbols)
        squares.append(marks | _UNLISTED)
        if deployment.probe and deployment.output_tok_per_s:
            trial = result.trial(deployment.trial)
            mean = replace(deployment.probe, output_tok_per_s=deployment.output_tok_per_s / deployment.replicas)
            if promise := deployment.promise:
                mean = replace(mean, load=promise.load, judged_ms=mean.judged_ms | promise.latencies_ms)
            spot = x(trial, mean), y(trial, mean), f"{name}, as in the table"
            outline = {"color": colour, "width": 2}
            diamonds.append(_marks(name, [spot], color=f"{colour}44", size=17, symbol="diamond", line=outline))
    return [*diamonds, *squares]


def _at(result: Result, launch: Trial, probe: Probe) -> str:
    return f"{label(launch)} at {load_words(probe.load, result.load_unit)}"


def _throughput(launch: Trial, probe: Probe) -> float:
    return probe.output_tok_per_s * launch.replicas


def _latency(statistic: Statistic) -> Reading:
    return lambda _, probe: latency_ms(probe, statistic)


def _front(facts: Facts) -> Json:
    tradeoff, statistic = facts.tradeoff, facts.tradeoff.statistics[0]

    def spots(points: Iterable[FrontPoint]) -> list[Spot]:
        return [(p.latency_ms, p.output_tok_per_s, _at(facts.result, p.trial, p.probe)) for p in points]

    within = spots(point for point in tradeoff.points if point.within_limits)
    outside = spots(point for point in tradeoff.points if not point.within_limits)
    results = _results(facts, _latency(statistic), _throughput)
    diamonds = sorted((each for each in results if each["name"] in facts.featured), key=lambda each: each["y"])
    # Each label has a side of its own, since two diamonds may lie on one spot.
    for diamond, side in zip(reversed(diamonds), cycle(["top left", "bottom right", "bottom left"])):
        speed = figure(facts.featured[diamond["name"]].output_tok_per_s)
        diamond |= {"mode": "markers+text", "text": [f"<b> {speed} </b>"], "textposition": side}
        diamond |= {"textfont": {"color": diamond["marker"]["line"]["color"], "size": 14}, "cliponaxis": False}
    traces = [
        _marks("Search, over a limit", outside, color=_GREY, symbol="circle-open") | _UNLISTED,
        _marks("Search", within, color=_BLUE, opacity=0.4),
        _marks("Its best trade-offs", spots(tradeoff.front), "lines", color=_BLUE),
        _interval(facts, statistic),
        *results,
    ]
    x = _axis(f"{statistic_name(statistic)}, ms", log=True)
    y = _axis(f"{capitalised(facts.measures.full_rate)}, all replicas")
    return _figure(traces, x, y, shapes=_rule("x", tradeoff.limit_ms(statistic), "Limit"), height=460)


def _interval(facts: Facts, statistic: Statistic) -> Json:
    """The gain's 95% interval, drawn around the rival's figure. Energy has no axis here."""
    gain, spots = facts.result.gain, list[Spot]()
    if gain and facts.compared and facts.result.objective != "energy":
        rival = facts.compared[1]
        if (own := facts.score(rival)) and rival.probe:
            promised = rival.promise.latencies_ms.get(statistic.name) if rival.promise else None
            for end in gain.low, gain.high:
                ms = own * gain.ratio / end if facts.result.latency else promised or latency_ms(rival.probe, statistic)
                speed = rival.output_tok_per_s if facts.result.latency else own * end / gain.ratio
                spots.append((ms, speed, f"{end:.2f}x the baseline"))
    cap = "line-ns-open" if facts.result.latency else "line-ew-open"
    return _marks("95% interval", spots, "lines+markers", color=_SLATE, symbol=cap, size=12)


def _curves(facts: Facts) -> list[Json]:
    result, tradeoff = facts.result, facts.tradeoff

    def load(launch: Trial, probe: Probe) -> float:
        return probe.load * launch.replicas

    coloured = [(name, each, colour) for name, each, colour in _coloured(facts) if each.promise]
    curves = {name: latency_curve(result, result.trial(each.trial), tradeoff.statistics) for name, each, _ in coloured}

    def chart(statistic: Statistic) -> Json:
        read, limit_ms = _latency(statistic), tradeoff.limit_ms(statistic)
        searched = [
            each
            for name, deployment, colour in coloured
            for each in _band(name, deployment, colour, [(at, ms[statistic]) for at, ms in curves[name]])
        ]
        for name, deployment, colour in _coloured(facts):
            trial = result.trial(deployment.trial)
            spots = [(load(trial, probe), read(trial, probe), _at(result, trial, probe)) for probe in load_curve(trial)]
            line = _marks(
                f"{name}, in the search",
                spots,
                "markers" if curves.get(name) else "lines+markers",
                color=colour,
                size=5,
            )
            searched.append(line | {"opacity": 0.6, "showlegend": deployment.probe is None})
        traces = searched + _results(facts, load, read)
        x = _axis(f"Load on all replicas, {result.load_unit}")
        y = _axis(f"{statistic_name(statistic)}, ms") | ({"range": [0, 2 * limit_ms]} if limit_ms else {})
        return _figure(traces, x, y, shapes=_rule("y", limit_ms, "Limit"), height=320)

    return list(map(chart, tradeoff.statistics))


def _band(name: str, deployment: Deployment, colour: str, curve: list[tuple[float, float]]) -> list[Json]:
    """The simulated curve, and around it the same curve at each end of the capacity's interval."""
    promise = deployment.promise
    assert promise

    def spots(rate: float) -> list[Spot]:
        return [(load * deployment.replicas * rate / promise.estimate, ms, f"{name}, simulated") for load, ms in curve]

    band = _marks(f"{name}, 90% interval", spots(promise.low) + spots(promise.high)[::-1], "none", color=colour)
    line = _marks(f"{name}, simulated", spots(promise.estimate), "lines", color=colour)
    return [band | {"fill": "toself", "fillcolor": f"{colour}33", "hoverinfo": "skip"} | _UNLISTED, line | _UNLISTED]


def _progress(facts: Facts) -> Json:
    result, objective = facts.result, facts.result.objective
    launches = sorted(result.trials + result.confirmations, key=lambda trial: trial.ended_s)
    spent = accumulate(trial.gpu_minutes for trial in launches)
    scored = [(minutes, trial) for minutes, trial in zip(spent, launches, strict=True) if trial.score]
    searched = [(minutes, trial) for minutes, trial in scored if trial.role != "confirmation"]

    def spots(chosen: Iterable[tuple[float, Trial]]) -> list[Spot]:
        return [(minutes, in_units(trial.score, objective), label(trial)) for minutes, trial in chosen]

    trials = _marks("Trials", spots(searched), color=_BLUE, opacity=0.5)
    record = [in_units(score, objective) for score in accumulate((trial.score or 0 for _, trial in searched), max)]
    best = {"name": "Best so far", "mode": "lines", "x": trials["x"], "y": record, "hoverinfo": "skip"}
    traces, rules = [trials, best | {"line": {"color": _BLUE, "shape": "hv"}}], []
    for name, deployment, colour in _coloured(facts):
        own = {launch.number for launch in result.relaunches(result.trial(deployment.trial))}
        relaunched = (each for each in scored if each[1].role == "confirmation" and each[1].number in own)
        traces.append(_marks(f"{name}, relaunched", spots(relaunched), color=colour, size=8, symbol="square"))
        rules += _rule("y", facts.score(deployment), name, colour) if own or name == "Baseline" else []
    what = statistic_name(result.latency) if result.latency else "Energy" if objective == "energy" else "Throughput"
    y = _axis(f"{what}, {facts.measures.score_unit(objective)}")
    return _figure(traces, _axis(f"{facts.device}-minutes"), y, shapes=rules, height=340)


def _timeline(facts: Facts) -> Json:
    result = facts.result
    launches = result.trials + result.confirmations

    def bars(state: str, colour: str) -> Json:
        is_start = state == "starting"
        shown = (trial for trial in launches if (trial.startup if is_start else _state(trial) == state))
        spans = [(device, trial) for trial in shown for device in trial.devices]
        ends = [result.manifest.spent_s if state == "running" else trial.ended_s for _, trial in spans]
        ends = [trial.started_s + trial.startup.seconds for _, trial in spans if trial.startup] if is_start else ends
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
    traces = [bars(state, colour) for state, colour in [*_STATES.items(), ("starting", _PALE)]]
    return _figure(traces, _axis("Minutes"), lanes, barmode="overlay", height=130 + 26 * len(devices))


def _state(trial: Trial) -> str:
    if (state := state_words(trial)) == "measured" and trial.role == "confirmation":
        return "relaunch"
    return state if state in _STATES else "no result"


def _summary(trial: Trial) -> str:
    start = f", started in {figure(trial.startup.seconds)} s" if trial.startup else ""
    return f"{label(trial)}: {cause_words(trial.failure) if trial.failure else state_words(trial)}{start}"


def _device_order(device: str) -> tuple[str, int, str]:
    host, _, index = device.rpartition(":")
    return host, len(index), index
