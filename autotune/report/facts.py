"""What a report says, whichever format it is written in."""

import shlex
from dataclasses import dataclass
from functools import cached_property

from autotune.export.recipe import Recipe
from autotune.export.shell import one_replica
from autotune.records import Memory, Startup, Telemetry, Trial
from autotune.report.effects import Effects, effects
from autotune.report.fleet import fleet_rows, fleet_sentences
from autotune.report.front import Point, Tradeoff, latency_ms
from autotune.report.words import MISSING, figure, statistic_name
from autotune.spec.limits import format_seconds
from autotune.store.result import Deployment, Result

_HEADLINES = {
    "better": "A better configuration was found",
    "no_clear_gain": "No clear gain: keep the baseline",
    "none_feasible": "Nothing met the limits",
    "unfinished": "The study is unfinished",
}
_GAINS = {"goodput": "goodput", "throughput": "throughput", "energy": "tokens per joule", "latency": "speed"}


@dataclass(frozen=True)
class Facts:
    result: Result

    @cached_property
    def tradeoff(self) -> Tradeoff:
        return Tradeoff(self.result)

    @property
    def headline(self) -> str:
        return _HEADLINES[self.result.verdict]

    @property
    def gain_caption(self) -> str:
        # Without a clear gain the winner is the baseline, and the ratio is that of its closest rival.
        whose = {"better": "", "unfinished": ", unconfirmed"}.get(self.result.verdict, ", for the best challenger")
        return f"the baseline's {_GAINS[self.result.objective]}{whose}"

    @property
    def fleet(self) -> str:
        return " ".join(fleet_sentences(self.result))

    @property
    def device(self) -> str:
        return "GPU" if self.result.manifest.gpus else "CPU"

    @property
    def hardware(self) -> str:
        manifest = self.result.manifest
        return f"{manifest.gpus} \N{MULTIPLICATION SIGN} {manifest.device}" if manifest.gpus else manifest.device

    @property
    def command(self) -> str | None:
        winner = self.result.winner
        return one_replica(Recipe(self.result, winner)).removesuffix("\n") if winner else None

    def export_command(self, point: Point | None = None) -> str:
        """A name finds a study in the usual place, and shows no private path."""
        study = self.result.study
        choice = ["--trial", str(point.trial.number), "--load", f"{point.probe.load:.12g}"] if point else []
        return shlex.join(["autotune", "export", study.name if study.parent.name == "runs" else str(study), *choice])

    @cached_property
    def contenders(self) -> dict[str, Deployment]:
        result = self.result
        title = "Leader so far" if result.verdict == "unfinished" else "Winner"
        named = {"Baseline": result.baseline, title: result.winner, "Best lossless": result.best_lossless}
        if result.winner and result.winner.trial == result.manifest.baseline:
            del named[title]
            rivals = [trial for trial in result.ranked if trial.number != result.winner.trial]
            rivals.sort(key=lambda trial: not result.relaunches(trial))
            named["Best challenger"] = result.deployment(rivals[0]) if rivals else None
        return {name: deployment for name, deployment in named.items() if deployment}

    @cached_property
    def engines(self) -> dict[str, Deployment]:
        return self.result.best_by_engine if len(self.result.manifest.engines) > 1 else {}

    @property
    def absent_engines(self) -> dict[str, str]:
        manifest = self.result.manifest
        absent = [name for name in manifest.engines if name not in self.engines and len(manifest.engines) > 1]
        return dict.fromkeys(absent, "None of its trials met the limits.") | manifest.dropped_engines

    @cached_property
    def featured(self) -> dict[str, Trial]:
        """The trials whose curves and memory are shown, each under one name."""
        named = self.contenders | {f"Best {engine}": best for engine, best in self.engines.items()}
        names: dict[int, str] = {}
        for name, deployment in named.items():
            names.setdefault(deployment.trial, name)
        return {name: self.result.trial(number) for number, name in names.items()}

    def side_by_side(self, deployments: dict[str, Deployment]) -> dict[str, list[str]]:
        """A row for each figure that any of them has."""
        columns = [self._column(deployment) for deployment in deployments.values()]
        table = {name: [column[name] for column in columns] for name in (columns[0] if columns else {})}
        return {name: cells for name, cells in table.items() if set(cells) != {MISSING}}

    def _column(self, deployment: Deployment) -> dict[str, str]:
        probe, size, launches = deployment.probe, deployment.gpus_per_replica, deployment.confirmations
        latencies = {
            f"{statistic_name(statistic)}, ms": figure(latency_ms(probe, statistic) if probe else None)
            for statistic in self.tradeoff.statistics
        }
        seen = probe.telemetry if probe else Telemetry()
        basis = f"{launches} relaunch{'es' * (launches > 1)}" if launches else "unconfirmed"
        return {
            "Output tokens/s": figure(deployment.output_tok_per_s),
            "Requests/s": figure(deployment.requests_per_s),
            f"Load per replica, {self.result.load_unit}": f"{probe.load:g}" if probe else MISSING,
            **latencies,
            "p95 gap between chunks, ms": figure(probe.gap_ms.p95 if probe else None),
            "Draft tokens accepted": MISSING if seen.acceptance is None else f"{seen.acceptance:.0%}",
            "Tokens per step": figure(seen.tokens_per_step),
            "Tokens per joule": figure(deployment.tokens_per_joule),
            "Cost per million tokens": figure(deployment.cost_per_million_tokens),
            "Replicas": f"{deployment.replicas}" + (f" of {size} GPU{'s' * (size > 1)}" if size else ""),
            **fleet_rows(deployment),
            "Bottleneck": self.result.trial(deployment.trial).bottleneck or MISSING,
            "Precision": "lossy" if deployment.lossy else "lossless",
            "Figures": basis if probe else "met the limits at no load",
            "Trial": str(deployment.trial),
        }

    @property
    def effects(self) -> dict[str, Effects]:
        return {
            engine: effects([trial for trial in self.result.ranked if trial.config.engine == engine])
            for engine in self.result.manifest.engines
            if engine not in self.result.manifest.dropped_engines
        }

    @property
    def memory(self) -> dict[str, tuple[dict[str, float], str]]:
        """For each featured trial, the estimated GiB of each part, and the KV cache that its engine logged."""
        return {
            name: (_parts(trial.memory), _logged(trial.startup or Startup()))
            for name, trial in self.featured.items()
            if trial.memory
        }

    @property
    def time_spent(self) -> str:
        names = {"idle": f"idle {self.device}s" if self.result.manifest.gpus else "the rest"}
        parts, total_s = self.result.time_spent_s, max(self.result.manifest.spent_s, 1e-9)
        return ", ".join(f"{names.get(name, name)} {seconds / total_s:.0%}" for name, seconds in parts.items())

    @property
    def conditions(self) -> dict[str, str]:
        result, manifest = self.result, self.result.manifest
        changed = sum(trial.live_on is not None for trial in result.trials)
        live = f" ({changed} on an engine that was already running)" if changed else ""
        conditions = {
            "Model": result.model,
            "Revision": manifest.model_revision,
            "Other checkpoints": ", ".join("@".join(filter(None, each)) for each in manifest.checkpoints.items()),
            "Hardware": self.hardware + (f", driver {manifest.driver}" if manifest.driver else ""),
            "Engines": ", ".join(f"{name} {installed.version}" for name, installed in manifest.engines.items()),
            **({"Images": ", ".join(image.pinned for image in manifest.pins.values())} if manifest.pins else {}),
            "Workload": manifest.workload,
            "Context": manifest.context and f"{manifest.context:,} tokens",
            "Objective": result.objective,
            "Limits": (manifest.limits or "none").replace(",", ", "),
            "Launches": f"{len(result.trials):,} trials{live} and {len(result.confirmations)} relaunches",
            "Time": f"{format_seconds(manifest.spent_s)}, {figure(result.gpu_minutes)} {self.device}-minutes",
            "Spent on": self.time_spent,
            "Started": f"{manifest.created}, with autotune {manifest.autotune_version}",
        }
        return {name: text for name, text in conditions.items() if text}


def _parts(memory: Memory) -> dict[str, float]:
    parts = {"weights": memory.weights_gib, "activations": memory.activations_gib, "graphs": memory.graphs_gib}
    parts |= {"runtime": memory.runtime_gib, "KV cache": memory.kv_cache_gib, "unused": memory.unused_gib}
    return {name: max(round(gib, 1), 0) for name, gib in parts.items()}


def _logged(startup: Startup) -> str:
    sizes = {"GiB": startup.kv_cache_gib, "tokens": startup.kv_cache_tokens}
    return ", ".join(f"{figure(size)} {unit}" for unit, size in sizes.items() if size) or "not stated"
