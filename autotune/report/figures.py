"""The table of the verdict: who is in it, and their figures. The charts draw the same ones."""

from dataclasses import dataclass
from functools import cached_property

from autotune.records import Telemetry
from autotune.report.fleet import fleet_rows
from autotune.report.front import Tradeoff, latency_ms
from autotune.report.limits import bottleneck_words
from autotune.report.measures import Measures, measures_of
from autotune.report.relaunches import challenger
from autotune.report.words import MISSING, by_field, capitalised, counted, figure, in_units, statistic_name
from autotune.spec.limits import Statistic
from autotune.store.result import Deployment, Result

_ALIKE = 0.02  # Of the gain, and the ratio of two figures in the table.
_SURPRISE = 1.15  # Between a trial's figure in the search and in its relaunches.
_BURSTY = 1.1  # The gap between chunks, over TPOT.


@dataclass(frozen=True)
class ReportFigures:
    result: Result

    @cached_property
    def tradeoff(self) -> Tradeoff:
        return Tradeoff(self.result)

    @cached_property
    def measures(self) -> Measures:
        return measures_of(self.result)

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
        """The figure that the objective judges: tokens/s, tokens per joule, or a latency in ms."""
        if statistic := self.result.latency:
            return self.latency(deployment, statistic)
        return deployment.tokens_per_joule if self.result.objective == "energy" else deployment.output_tok_per_s

    def latency(self, deployment: Deployment, statistic: Statistic) -> float | None:
        """The latency at the promised load, where that is known; else as the nearest probe measured it."""
        promised = deployment.promise.latencies_ms.get(statistic.name) if deployment.promise else None
        return promised or (latency_ms(deployment.probe, statistic) if deployment.probe else None)

    @cached_property
    def engines(self) -> dict[str, Deployment]:
        return self.result.best_by_engine if len(self.result.manifest.engines) > 1 else {}

    @cached_property
    def featured(self) -> dict[str, Deployment]:
        """The deployments whose curves and memory are shown, each under one name."""
        named = self.contenders | {f"Best {engine}": best for engine, best in self.engines.items()}
        names: dict[int, str] = {}
        for name, deployment in named.items():
            names.setdefault(deployment.trial, name)
        return {name: named[name] for name in names.values()}

    def side_by_side(self, deployments: dict[str, Deployment]) -> dict[str, list[str]]:
        """A row for each figure that any of them has."""
        return by_field(map(self._column, deployments.values()))

    def latency_title(self, statistic: Statistic) -> str:
        limit_ms = self.tradeoff.limit_ms(statistic)
        return f"{statistic_name(statistic)}, ms" + (f" (limit {round(limit_ms, 3):,.7g})" if limit_ms else "")

    def _column(self, deployment: Deployment) -> dict[str, str]:
        probe, size, launches = deployment.probe, deployment.gpus_per_replica, deployment.confirmations
        result, measures, trial = self.result, self.measures, self.result.trial(deployment.trial)
        latencies = {
            self.latency_title(statistic): figure(self.latency(deployment, statistic))
            for statistic in self.tradeoff.statistics
        }
        seen = probe.telemetry if probe else Telemetry()
        basis = counted(launches, "relaunch", "relaunches") if launches else "one launch, unconfirmed"
        scores = [figure(in_units(each.score, result.objective)) for each in result.relaunches(trial)]
        promise, unit = deployment.promise, "requests in flight" if result.manifest.load_as_users else result.load_unit
        interval = promise and promise.latencies_ms and f"{figure(promise.low)} to {figure(promise.high)}"
        rate, energy = capitalised(measures.full_rate), f"{capitalised(measures.items)} per joule"
        column = {
            rate: figure(deployment.output_tok_per_s),
            "Requests/s": figure(deployment.requests_per_s),
            "Capacity, 90% interval": interval or MISSING,
            f"Load per replica, {unit}": f"{load:.3g}" if (load := deployment.load_per_replica) else MISSING,
            **latencies,
            "p95 gap between chunks, ms": figure(probe.gap_ms.p95 if probe and self._has_bursts else None),
            "Draft tokens accepted": MISSING if seen.acceptance is None else f"{seen.acceptance:.0%}",
            "Tokens per step": figure(seen.tokens_per_step),
            energy: figure(deployment.tokens_per_joule),
            f"Cost per million {measures.items}": figure(deployment.cost_per_million_tokens),
            "Replicas": f"{deployment.replicas}",
            "GPUs per replica": f"{size or MISSING}",
            **fleet_rows(deployment),
            "Bottleneck": bottleneck_words(trial.bottleneck, self.tradeoff.goal, probe) or MISSING,
            "Precision": "lowered (lossy)" if deployment.lossy else "unchanged" if result.best_lossless else MISSING,
            "Figures from": basis if probe else "failed" if trial.failure else "no load met the limits",
            "Real requests": f"{promise.requests:,}" if promise else MISSING,
            f"Each relaunch, {measures.score_unit(result.objective)}": " / ".join(scores) if launches > 1 else MISSING,
            "Trial": str(deployment.trial),
        }
        first = self.latency_title(result.latency) if result.latency else {"energy": energy}.get(result.objective, rate)
        return dict(sorted(column.items(), key=lambda row: row[0] != first))

    @property
    def _has_bursts(self) -> bool:
        """Whether tokens came in bursts. If not, the gap between chunks only repeats TPOT."""
        probes = (each.probe for each in self.featured.values() if each.probe)
        return any((probe.gap_ms.p95 or 0) > _BURSTY * (probe.tpot_ms.p95 or 0) for probe in probes)

    @property
    def legend(self) -> str:
        """What the table's terms mean."""
        terms = {"ttft": "TTFT is the time to the first token.", "tpot": "TPOT is the time per token after the first."}
        shown = [terms[each.metric] for each in self.tradeoff.statistics if each.metric in terms]
        several = any(each.replicas > 1 for each in self.contenders.values())
        return " ".join(dict.fromkeys(["Throughput is that of all replicas together."] * several + shown))

    @property
    def footnotes(self) -> list[str]:
        """Notes under the table, where its figures differ from those that the reader saw elsewhere."""
        notes = [self._surprise(deployment) for deployment in self.contenders.values()]
        return list(filter(None, [*notes, self._without_loss(), self._other_ratio()]))

    def _without_loss(self) -> str | None:
        if not self._baseline_is_best_lossless:
            return None
        if sum(not trial.lossy for trial in self.result.trials) > 1:
            return "Of the trials that keep the precision, the baseline is the best."
        return "Every candidate that was tried lowers precision. Use --lossless to find the gain without that."

    def _surprise(self, deployment: Deployment) -> str | None:
        objective, unit = self.result.objective, self.measures.score_unit(self.result.objective)
        searched = in_units(self.result.trial(deployment.trial).score, objective)
        shown = in_units(deployment.promise.score.value, objective) if deployment.promise else None
        if not (searched and shown) or 1 / _SURPRISE < searched / shown < _SURPRISE:
            return None
        return f"In the search, trial {deployment.trial} gave {figure(searched)} {unit}; only its relaunches count."

    def _other_ratio(self) -> str | None:
        before, after = map(self.score, self.compared) if self.compared else (None, None)
        if not (self.result.gain and before and after):
            return None
        ratio = before / after if self.result.latency else after / before
        if abs(ratio / self.result.gain.ratio - 1) < _ALIKE:
            return None
        return f"The table shows cautious figures, whose ratio is {ratio:.2f}x. The gain compares the best estimates."
