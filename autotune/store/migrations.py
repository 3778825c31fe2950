"""Brings a study of an earlier format up to today's. No other module knows what earlier releases stored.

Releases 4962e7b and 99ae378 both wrote format 1. The first stored fewer fields, which are made up for here.
"""

import math
import statistics
from typing import Any

import msgspec

from autotune.engines import engine_of
from autotune.estimates import PROMISE_Z, Estimate, Promise
from autotune.records import Probe, Trial
from autotune.spec.command import parse_command

FORMAT = 2
_MOST_UTILIZATION, _LAUNCH_NOISE = 0.9, 0.03
# Format 1 left out the settings that had these values. Every other one that it left out was unset or empty.
_DEFAULTS_OF_FORMAT_1 = {
    "workload": "chat",
    "seed": 0,
    "stall_timeout": "5m",
    "budget": "1h",
    "objective": "goodput",
    "latency": "e2e_p50",
    "sampler": "guided",
    "lossless": False,
    "quality_tolerance": 0.05,
    "prefetch": False,
}


def migrated(manifest: dict[str, Any], launches: list[Trial]) -> dict[str, Any]:
    """The manifest in format 2. The launches are completed in place, and stay valid in format 1."""
    spec = _with_defaults(manifest["spec"])
    is_open = spec["arrivals"] != "closed"
    for launch in launches:
        if launch.role != "confirmation" and launch.best:
            launch.promise = _promise([launch], [launch.best], is_open)
        if launch.role != "confirmation" and not launch.starting_s + launch.probing_s:
            span_s = max(launch.ended_s - launch.started_s, 0)
            launch.starting_s = min(launch.startup.seconds, span_s) if launch.startup else span_s
            launch.probing_s = span_s - launch.starting_s
    remarks = manifest.pop("remarks", [])
    return manifest | {
        "format": FORMAT,
        "spec": spec,
        "nodes": manifest.get("nodes") or _nodes(manifest["gpus"], launches),
        "notes": [{"text": text, "is_warning": text not in remarks} for text in manifest.get("notes", [])],
        "outcome": _with_promises(_reworded(manifest.get("outcome")), launches, is_open),
        "sealed": "An earlier release of autotune began it, and measured by other rules",
    }


def _with_defaults(spec: dict[str, Any]) -> dict[str, Any]:
    arrivals = {"arrivals": "poisson" if spec.get("rate") else "closed"}
    if spec.get("baseline") and "deployed" not in spec:  # The first release took a baseline only as a command.
        command = parse_command(spec["baseline"])
        deployed = {"engine": engine_of(command).name, "model": spec["model"], "command": str(command)}
        spec = spec | {"baseline": str(command), "deployed": deployed}
    return _DEFAULTS_OF_FORMAT_1 | arrivals | spec


def _with_promises(outcome: dict[str, Any] | None, launches: list[Trial], is_open: bool) -> dict[str, Any] | None:
    """Format 1 named a load for each relaunched trial, and the figures were the means of the probes at that load."""
    if outcome is None:
        return None
    trials, promises = [each for each in launches if each.role != "confirmation"], {}
    searched = max(
        (each.after_trials or each.number + 1 for each in launches if each.after_trials or each in trials), default=0
    )
    for trial in trials:
        key = trial.config, searched, "complete"
        fresh = [each for each in launches if (each.config, each.after_trials, each.state) == key and each.probes]
        lowest = min((each.best.load for each in fresh if each.best), default=None)
        load = outcome.get("loads", {}).get(str(trial.number), lowest)
        there = [
            (each, probe) for each in fresh for probe in each.probes if probe.load == load and not probe.overloaded
        ]
        if fresh:
            served = list({each.number: each for each, _ in there}.values())
            promises[str(trial.number)] = _promise(served, [probe for _, probe in there], is_open)
    return {name: value for name, value in outcome.items() if name != "loads"} | {
        "promises": msgspec.to_builtins(promises)
    }


def _promise(launches: list[Trial], probes: list[Probe], is_open: bool) -> Promise | None:
    """What was measured, unchanged. Its `low`, by which a fleet is sized, has the reserve that those releases kept."""
    if not (probes and (rate := launches[0].replicas * statistics.fmean(probe.requests_per_s for probe in probes))):
        return None
    speed = launches[0].replicas * statistics.geometric_mean(max(probe.output_tok_per_s, 1e-9) for probe in probes)
    load, requests = probes[0].load, sum(probe.requests_ok for probe in probes)
    safe_share = min(1 / (1 + PROMISE_Z / math.sqrt(max(requests if is_open else load, 1))), _MOST_UTILIZATION)
    scores = [each.score for each in launches if each.score] or [speed]
    return Promise(
        requests_per_s=rate,
        estimate=rate,
        low=safe_share * (min(rate, load * launches[0].replicas) if is_open else rate),
        high=rate / safe_share,
        score=Estimate.mean([Estimate(score, _LAUNCH_NOISE * score) for score in scores]),
        load=load,
        in_flight=probes[0].requests_per_s * (probes[0].e2e_ms.mean or 0) / 1000,
        output_tokens=speed / rate,
        requests=requests,
        launches=sum(each.role == "confirmation" for each in launches),
    )


def _nodes(gpus: int, launches: list[Trial]) -> list[int]:
    """The GPUs, shared evenly among the machines that the launches name."""
    machines = len({device.rpartition(":")[0] for launch in launches for device in launch.devices}) or 1
    return [len(range(first, gpus, machines)) for first in range(machines)]


def _reworded(outcome: dict[str, Any] | None) -> dict[str, Any] | None:
    """The first release gave a count of launches as its reason, which the report's table now shows."""
    if outcome and outcome["verdict"] == "better" and outcome.get("gain") and outcome["reason"].startswith("Its "):
        reason = f"Trial {outcome['winner']} stayed clearly ahead when it and the baseline were relaunched."
        return outcome | {"reason": reason}
    return outcome
