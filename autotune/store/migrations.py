"""Brings a study of an earlier format up to today's. No other module knows what earlier releases stored.

Releases 4962e7b and 99ae378 both wrote format 1. The first stored fewer fields, which are made up for here.
"""

from typing import Any

from autotune.engines import engine_of
from autotune.records import Trial
from autotune.spec.command import parse_command

FORMAT = 2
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
    for launch in launches:
        if launch.role != "confirmation" and not launch.starting_s + launch.probing_s:
            span_s = max(launch.ended_s - launch.started_s, 0)
            launch.starting_s = min(launch.startup.seconds, span_s) if launch.startup else span_s
            launch.probing_s = span_s - launch.starting_s
    remarks = manifest.pop("remarks", [])
    return manifest | {
        "format": FORMAT,
        "spec": _with_defaults(manifest["spec"]),
        "nodes": manifest.get("nodes") or _nodes(manifest["gpus"], launches),
        "notes": [{"text": text, "is_warning": text not in remarks} for text in manifest.get("notes", [])],
        "outcome": _reworded(manifest.get("outcome")),
        "sealed": "An earlier release of autotune began it, and measured by other rules",
    }


def _with_defaults(spec: dict[str, Any]) -> dict[str, Any]:
    arrivals = {"arrivals": "poisson" if spec.get("rate") else "closed"}
    if spec.get("baseline") and "deployed" not in spec:  # The first release took a baseline only as a command.
        command = parse_command(spec["baseline"])
        deployed = {"engine": engine_of(command).name, "model": spec["model"], "command": str(command)}
        spec = spec | {"baseline": str(command), "deployed": deployed}
    return _DEFAULTS_OF_FORMAT_1 | arrivals | spec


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
