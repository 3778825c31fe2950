"""autotune's own search, run against a problem's bench."""

from dataclasses import dataclass

from problems import Bench, Figures, Problem

from autotune.records import Finding, Knobs, Percentiles, Probe, Trial
from autotune.search.bench import search_load
from autotune.search.goal import Goal
from autotune.search.optimizer import Optimizer
from autotune.search.strategy import Strategy
from autotune.spec.limits import Limit, Statistic

TPOT = Statistic("tpot", 50)


def probe_of(load: float, figures: Figures) -> Probe:
    if figures is None:
        return Probe(load, overloaded=True)
    rate, tpot_ms, ttft_ms = figures
    return Probe(load, rate, Percentiles(ttft_ms), Percentiles(tpot_ms), judged_ms={TPOT.name: tpot_ms}, requests_ok=1)


@dataclass
class _Launch:
    bench: Bench
    probes: list[Probe]

    def probe(self, load: float) -> Probe:
        self.probes.append(probe_of(load, self.bench.probe(int(load))))
        return self.probes[-1]


def guided(problem: Problem, bench: Bench, seed: int) -> tuple[Knobs, int] | None:
    """Searches until it stops by itself, and gives its pick."""
    goal = Goal(limits=(Limit(TPOT, problem.limit_ms),))
    optimizer = Optimizer(problem.domain(), goal, seed)
    strategy = Strategy(optimizer, "guided", seed)
    while proposals := strategy.proposals(lambda _: True):
        candidate, config = proposals[0], proposals[0].config
        trial = Trial(len(strategy.study.trials), config, "candidate", config.knobs, candidate.gpus, candidate.replicas)
        strategy.begin(config)
        if bench.launch(problem.offer(config.knobs)):
            search_load(optimizer, config, _Launch(bench, trial.probes))
            best = goal.best(trial.probes, candidate.replicas)
            trial.score = goal.score(best, candidate.replicas) if best else None
        else:
            trial.failure = Finding("unknown", "It did not start.", "")
        optimizer.end(config, trial.failure.cause if trial.failure else None)
        strategy.end(trial)
    pick = optimizer.pick()
    return pick and (problem.offer(pick[0].knobs), int(pick[1]))
