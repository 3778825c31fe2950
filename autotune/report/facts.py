"""What a report says, whichever format it is written in."""

import shlex
from dataclasses import dataclass
from functools import cached_property

from autotune.export.promise import promise_words
from autotune.export.recipe import Recipe
from autotune.export.shell import one_replica
from autotune.records import Memory, Startup
from autotune.report.commands import DiffLine, command_diff
from autotune.report.effects import Effects, effects
from autotune.report.figures import ReportFigures
from autotune.report.fleet import fleet_sentences
from autotune.report.front import FrontPoint
from autotune.report.limits import breach, limits_words
from autotune.report.words import counted, figure, load_words, setting, statistic_name
from autotune.search.params import choice, params
from autotune.spec.limits import format_seconds

_HEADLINES = {
    "better": "A better configuration was found",
    "no_clear_gain": "No clear gain: keep the baseline",
    "none_feasible": "Nothing met the limits",
    "unfinished": "The study is unfinished",
}
_TIME_PARTS = {"starts": "starting engines", "probes": "measuring", "confirmation": "relaunches"}


@dataclass(frozen=True)
class Facts(ReportFigures):
    @property
    def headline(self) -> str:
        return _HEADLINES[self.result.verdict]

    @property
    def reason(self) -> str:
        return self.result.outcome.reason

    @property
    def objective_words(self) -> str:
        if statistic := self.result.latency:
            return statistic_name(statistic)
        if self.result.objective == "energy":
            return f"{self.measures.items} per joule"
        return "throughput" + " within the limits" * bool(self.tradeoff.goal.limits)

    @property
    def gain_caption(self) -> str:
        # Without a clear gain the winner is the baseline, and the ratio is that of its closest rival.
        whose = {"better": "", "unfinished": ", unconfirmed"}.get(self.result.verdict, ", for the best candidate")
        what = "as fast as the baseline, by " if self.result.latency else "the baseline's "
        return f"{what}{self.objective_words}{whose}"

    @property
    def limits(self) -> str:
        is_derived = self.tradeoff.goal.limits and not self.result.manifest.spec.slo
        return limits_words(self.tradeoff.goal) + " (derived from the baseline; --slo sets your own)" * bool(is_derived)

    @property
    def nearest_miss(self) -> str | None:
        """If nothing met the limits, the probe that came closest."""
        result, goal = self.result, self.tradeoff.goal
        probes = [(trial, probe) for trial in result.trials if not trial.failure for probe in trial.probes]
        if result.verdict != "none_feasible" or not probes:
            return None
        trial, probe = min(probes, key=lambda pair: goal.excess(pair[1]))
        why = breach(goal, probe)
        return why and f"Trial {trial.number} came closest: at {load_words(probe.load, result.load_unit)}, {why}."

    @property
    def remarks(self) -> list[str]:
        return [note.text for note in self.result.manifest.notes if not note.is_warning]

    @property
    def promise(self) -> str | None:
        winner, manifest = self.result.winner, self.result.manifest
        return (
            promise_words(winner.promise, manifest.spec.pattern, bool(manifest.limits))
            if winner and winner.promise
            else None
        )

    @property
    def untried(self) -> list[str]:
        """Each setting's values that no trial had."""
        found, trials = [], self.result.trials
        for name, values in self.result.manifest.space.items():
            knob = name.partition("/")[2]
            had = [params(self.result.manifest.space, each.config).get(name, ...) for each in trials]
            if knob and (left := [setting(value) for value in values if choice(value) not in had]):
                found.append(f"{name if len(self.result.manifest.engines) > 1 else knob}: {', '.join(left)}")
        return found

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

    @property
    def command_title(self) -> str:
        result = self.result
        if result.winner and result.winner.trial == result.manifest.baseline:
            return "The baseline's command"
        return (
            "The command of the leader so far, unconfirmed"
            if result.verdict == "unfinished"
            else "The winner's command"
        )

    @cached_property
    def diff(self) -> list[DiffLine]:
        return command_diff(self.result)

    def export_command(self, point: FrontPoint | None = None) -> str:
        """A name finds a study in the usual place, and shows no private path."""
        study = self.result.study
        choice = ["--trial", str(point.trial.number), "--load", f"{point.probe.load:.12g}"] if point else []
        return shlex.join(["autotune", "export", study.name if study.parent.name == "runs" else str(study), *choice])

    @property
    def absent_engines(self) -> dict[str, str]:
        manifest = self.result.manifest
        absent = [name for name in manifest.engines if name not in self.engines and len(manifest.engines) > 1]
        return dict.fromkeys(absent, "None of its trials met the limits.") | manifest.dropped_engines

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
            for name, deployment in self.featured.items()
            if (trial := self.result.trial(deployment.trial)).memory
        }

    @property
    def time_spent(self) -> str:
        names = _TIME_PARTS | {"idle": f"idle {self.device}s" if self.result.manifest.gpus else "the rest"}
        parts, total_s = self.result.time_spent_s, max(self.result.manifest.spent_s, 1e-9)
        return ", ".join(f"{names.get(name, name)} {seconds / total_s:.0%}" for name, seconds in parts.items())

    @property
    def conditions(self) -> dict[str, str]:
        result, manifest = self.result, self.result.manifest
        changed = sum(trial.live_on is not None for trial in result.trials)
        live = f" ({changed} on an engine that was already running)" if changed else ""
        relaunches = counted(len(result.confirmations), "relaunch", "relaunches")
        conditions = {
            "Model": result.model,
            "Revision": manifest.model_revision,
            "Other checkpoints": ", ".join("@".join(filter(None, each)) for each in manifest.checkpoints.items()),
            "Hardware": self.hardware + (f", driver {manifest.driver}" if manifest.driver else ""),
            "Engines": ", ".join(f"{name} {installed.version}" for name, installed in manifest.engines.items()),
            **({"Images": ", ".join(image.pinned for image in manifest.pins.values())} if manifest.pins else {}),
            "Workload": manifest.workload,
            "Context": manifest.context and f"{manifest.context:,} tokens",
            "Objective": f"{self.objective_words} ({result.objective})",
            "Limits": self.limits,
            "Launches": f"{counted(len(result.trials), 'trial')}{live} and {relaunches}",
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
