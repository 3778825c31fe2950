"""Every point of the search in throughput against latency, and those that no other point beats on both."""

from dataclasses import dataclass
from functools import cached_property

from autotune.records import Probe, Trial
from autotune.report.limits import goal_of
from autotune.report.measures import measures_of
from autotune.search.goal import Goal
from autotune.spec.limits import Statistic
from autotune.store.result import Result


@dataclass(frozen=True)
class FrontPoint:
    trial: Trial
    probe: Probe
    latency_ms: float
    within_limits: bool

    @property
    def output_tok_per_s(self) -> float:
        return self.probe.output_tok_per_s * self.trial.replicas


def latency_ms(probe: Probe, statistic: Statistic) -> float | None:
    if statistic.name in probe.judged_ms:
        return probe.judged_ms[statistic.name]
    return getattr(getattr(probe, f"{statistic.metric}_ms", None), f"p{statistic.percentile:g}", None)


def load_curve(trial: Trial) -> list[Probe]:
    """One probe for each load: the one that the trial was scored on, else the last."""
    by_load = {probe.load: probe for probe in [*trial.probes, *([trial.best] if trial.best else [])]}
    return [by_load[load] for load in sorted(by_load)]


@dataclass(frozen=True)
class Tradeoff:
    result: Result

    @cached_property
    def goal(self) -> Goal:
        return goal_of(self.result)

    def limit_ms(self, statistic: Statistic) -> float | None:
        return next((limit.max_ms for limit in self.goal.limits or () if limit.statistic == statistic), None)

    @cached_property
    def statistics(self) -> list[Statistic]:
        """The latencies that the study judged. The first is the one that the front trades against throughput."""
        usual = measures_of(self.result).latencies
        judged = sorted(self.goal.statistics or usual, key=lambda statistic: statistic.metric != "tpot")
        if self.result.latency:
            judged.insert(0, self.result.latency)
        probes = [probe for trial in self.result.trials for probe in trial.probes]
        measured = [each for each in dict.fromkeys(judged) if any(latency_ms(probe, each) for probe in probes)]
        return measured or [usual[-1]]

    @cached_property
    def points(self) -> list[FrontPoint]:
        """Every probe of the search, but for failed trials, whose answers may be wrong, and overloaded probes."""
        return [
            FrontPoint(trial, probe, ms, self.goal.meets(probe))
            for trial in self.result.trials
            if trial.state != "failed" and (trial.quality is None or trial.quality.passed)
            for probe in load_curve(trial)
            if Goal().meets(probe) and (ms := latency_ms(probe, self.statistics[0]))
        ]

    @cached_property
    def front(self) -> list[FrontPoint]:
        """The points that no other beats, from the lowest latency to the highest throughput."""
        front: list[FrontPoint] = []
        for point in sorted(self.points, key=lambda point: (point.latency_ms, -point.output_tok_per_s)):
            if not front or point.output_tok_per_s > front[-1].output_tok_per_s:
                front.append(point)
        return front
