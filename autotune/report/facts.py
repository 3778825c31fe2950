"""What a report says, whichever format it is written in."""

import shlex
from dataclasses import dataclass
from functools import cached_property

from autotune.export.recipe import Recipe
from autotune.export.shell import one_replica
from autotune.records import Memory, Startup, Telemetry
from autotune.report.commands import Line, command_diff
from autotune.report.effects import Effects, effects
from autotune.report.front import Point, Tradeoff, latency_ms
from autotune.report.limits import bottleneck_words, breach, limits_words
from autotune.report.measures import Measures, measures_of
from autotune.report.relaunches import challenger, probes_at, throughput
from autotune.report.words import MISSING, capitalised, counted, figure, in_units, load_words, statistic_name
from autotune.spec.limits import Statistic, format_seconds
from autotune.store.result import Deployment, Result

_HEADLINES = {
    "better": "A better configuration was found",
    "no_clear_gain": "No clear gain: keep the baseline",
    "none_feasible": "Nothing met the limits",
    "unfinished": "The study is unfinished",
}
_TIME_PARTS = {"starts": "starting engines", "probes": "measuring", "confirmation": "relaunches"}
_ROUNDING, _SURPRISE, _BURSTY = 0.01, 1.15, 1.1


@dataclass(frozen=True)
class Facts:
    result: Result

    @cached_property
    def tradeoff(self) -> Tradeoff:
        return Tradeoff(self.result)

    @cached_property
    def measures(self) -> Measures:
        return measures_of(self.result)

    @property
    def headline(self) -> str:
        return _HEADLINES[self.result.verdict]

    @property
    def reason(self) -> str:
        outcome = self.result.outcome
        # The first release stored a count of launches here, which the table gives.
        if outcome.verdict == "better" and outcome.gain and outcome.reason.startswith("Its "):
            return f"Trial {outcome.winner} stayed clearly ahead when it and the baseline were relaunched."
        return outcome.reason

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
    def footnotes(self) -> list[str]:
        """Under the table, where its figures are not those that a reader saw elsewhere."""
        notes = [self._surprise(deployment) for deployment in self.contenders.values()]
        notes += ["Of the trials that keep the precision, the baseline is the best."] * self._baseline_is_best_lossless
        return list(filter(None, [*notes, self._other_ratio()]))

    def _surprise(self, deployment: Deployment) -> str | None:
        objective, unit = self.result.objective, self.measures.score_unit(self.result.objective)
        searched, shown = in_units(self.result.trial(deployment.trial).score, objective), self.score(deployment)
        if not (searched and shown) or 1 / _SURPRISE < searched / shown < _SURPRISE:
            return None
        return f"In the search, trial {deployment.trial} gave {figure(searched)} {unit}; only its relaunches count."

    def _other_ratio(self) -> str | None:
        before, after = map(self.score, self.compared) if self.compared else (None, None)
        if not (self.result.gain and before and after):
            return None
        ratio = before / after if self.result.latency else after / before
        if abs(ratio / self.result.gain.ratio - 1) < _ROUNDING:
            return None
        return (
            f"These figures alone give {ratio:.2f}x. The stated gain differs, since it also counts "
            "relaunches at nearby loads, with any doubt in the baseline's favour."
        )

    @property
    def limits(self) -> str:
        is_derived = self.tradeoff.goal.limits and not self.result.manifest.spec.get("slo")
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
    def legend(self) -> str:
        """What the table's terms mean."""
        terms = {"ttft": "TTFT is the time to the first token.", "tpot": "TPOT is the time per token after the first."}
        shown = [terms[each.metric] for each in self.tradeoff.statistics if each.metric in terms]
        several = any(each.replicas > 1 for each in self.contenders.values())
        return " ".join(dict.fromkeys(["Throughput is that of all replicas together."] * several + shown))

    @property
    def remarks(self) -> list[str]:
        return [note for note in self.result.manifest.notes if note not in self.result.warnings]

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
    def diff(self) -> list[Line]:
        return command_diff(self.result)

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
        if self._baseline_is_best_lossless:
            del named["Best lossless"]
        if result.winner and result.winner.trial == result.manifest.baseline:
            del named[title]
            rivals = (trial for trial in result.ranked if trial.number != result.manifest.baseline)
            rival = challenger(result) or next(rivals, None)
            named["Best candidate"] = result.deployment(rival) if rival else None
        return {name: deployment for name, deployment in named.items() if deployment}

    @property
    def _baseline_is_best_lossless(self) -> bool:
        return bool((best := self.result.best_lossless) and best.trial == self.result.manifest.baseline)

    @property
    def has_figures(self) -> bool:
        return any(deployment.probe for deployment in self.contenders.values())

    @property
    def compared(self) -> tuple[Deployment, Deployment] | None:
        """The baseline, and the one whose gain over it is stated."""
        sides = [each for name, each in self.contenders.items() if name != "Best lossless"]
        return (sides[0], sides[1]) if self.result.gain and len(sides) == 2 else None

    def score(self, deployment: Deployment) -> float | None:
        """Its figure for the objective, in that one's unit."""
        if statistic := self.result.latency:
            return latency_ms(deployment.probe, statistic) if deployment.probe else None
        return deployment.tokens_per_joule if self.result.objective == "energy" else deployment.output_tok_per_s

    @cached_property
    def engines(self) -> dict[str, Deployment]:
        return self.result.best_by_engine if len(self.result.manifest.engines) > 1 else {}

    @property
    def absent_engines(self) -> dict[str, str]:
        manifest = self.result.manifest
        absent = [name for name in manifest.engines if name not in self.engines and len(manifest.engines) > 1]
        return dict.fromkeys(absent, "None of its trials met the limits.") | manifest.dropped_engines

    @cached_property
    def featured(self) -> dict[str, Deployment]:
        """Those whose curves and memory are shown, each under one name."""
        named = self.contenders | {f"Best {engine}": best for engine, best in self.engines.items()}
        names: dict[int, str] = {}
        for name, deployment in named.items():
            names.setdefault(deployment.trial, name)
        return {name: named[name] for name in names.values()}

    def side_by_side(self, deployments: dict[str, Deployment]) -> dict[str, list[str]]:
        """A row for each figure that any of them has."""
        columns = [self._column(deployment) for deployment in deployments.values()]
        table = {name: [column[name] for column in columns] for name in (columns[0] if columns else {})}
        return {name: cells for name, cells in table.items() if set(cells) != {MISSING}}

    @property
    def _has_bursts(self) -> bool:
        """Otherwise the gap between chunks only repeats TPOT."""
        probes = (each.probe for each in self.featured.values() if each.probe)
        return any((probe.gap_ms.p95 or 0) > _BURSTY * (probe.tpot_ms.p95 or 0) for probe in probes)

    def latency_title(self, statistic: Statistic) -> str:
        limit_ms = self.tradeoff.limit_ms(statistic)
        return f"{statistic_name(statistic)}, ms" + (f" (limit {round(limit_ms, 3):,.7g})" if limit_ms else "")

    def _column(self, deployment: Deployment) -> dict[str, str]:
        probe, size, launches = deployment.probe, deployment.gpus_per_replica, deployment.confirmations
        result, measures, trial = self.result, self.measures, self.result.trial(deployment.trial)
        latencies = {
            self.latency_title(statistic): figure(latency_ms(probe, statistic) if probe else None)
            for statistic in self.tradeoff.statistics
        }
        seen = probe.telemetry if probe else Telemetry()
        basis = counted(launches, "relaunch", "relaunches") if launches else "one launch, unconfirmed"
        rates = [throughput(each, probes_at(each, deployment.load_per_replica)) for each in result.relaunches(trial)]
        rate, energy = capitalised(measures.full_rate), f"{capitalised(measures.items)} per joule"
        column = {
            rate: figure(deployment.output_tok_per_s),
            f"Load per replica, {result.load_unit}": f"{probe.load:g}" if probe else MISSING,
            **latencies,
            "p95 gap between chunks, ms": figure(probe.gap_ms.p95 if probe and self._has_bursts else None),
            "Draft tokens accepted": MISSING if seen.acceptance is None else f"{seen.acceptance:.0%}",
            "Tokens per step": figure(seen.tokens_per_step),
            energy: figure(deployment.tokens_per_joule),
            f"Cost per million {measures.items}": figure(deployment.cost_per_million_tokens),
            "Replicas": f"{deployment.replicas}",
            "GPUs per replica": f"{size or MISSING}",
            "Bottleneck": bottleneck_words(trial.bottleneck, self.tradeoff.goal, probe) or MISSING,
            "Precision": "lowered (lossy)" if deployment.lossy else "kept" if result.best_lossless else MISSING,
            "Figures from": basis if probe else "failed" if trial.failure else "no load met the limits",
            f"Each relaunch, {measures.rate}": " / ".join(map(figure, filter(None, rates)))
            if launches > 1
            else MISSING,
            "Trial": str(deployment.trial),
        }
        first = self.latency_title(result.latency) if result.latency else {"energy": energy}.get(result.objective, rate)
        return dict(sorted(column.items(), key=lambda row: row[0] != first))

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
