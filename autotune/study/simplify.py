"""Undoes each of the leader's changes that does not earn its place: backward elimination, by measurement."""

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from autotune.records import Blame, Config, Trial
from autotune.search.domain import Domain
from autotune.search.goal import Goal
from autotune.search.model import priors
from autotune.search.optimizer import Optimizer


class Simplifier:
    """A view of the finished trials as they stand."""

    def __init__(self, optimizer: Optimizer, trials: Sequence[Trial], baseline: Trial | None) -> None:
        self._optimizer, self._domain, self._baseline = optimizer, optimizer.domain, baseline
        self._known = {trial.config.key for trial in trials if trial.blame is not Blame.ENVIRONMENT}
        self._measured = [trial for trial in trials if trial.state != "running" and trial.probes and not trial.failure]

    def simplest(self, leader: Trial) -> Trial:
        """Of the trials that make only some of its changes and lose nothing by that, the one that makes the fewest."""
        mine = self._changes(leader.config)
        simpler = [
            trial
            for trial in self._measured
            if trial.config.engine == leader.config.engine
            and (theirs := self._changes(trial.config)) < mine
            and all(self._agree(trial.config, leader.config, name) for name in theirs)
            and trial.score
            and not self._earns(leader, trial)
        ]
        return min(
            [leader, *simpler], key=lambda each: (each.lossy, len(self._changes(each.config)), -(each.score or 0))
        )

    def owed(self, leader: Trial) -> list[Config]:
        """The launches that would show whether it can be simpler still."""
        config = self.simplest(leader).config
        findings = {name: self._finding(config, name) for name in sorted(self._changes(config))}
        idle = [name for name, earns in findings.items() if earns is False]
        if together := self._untried([self._undone(config, idle)] if idle else []):
            return together
        return self._untried(self._undone(config, [name]) for name, earns in findings.items() if not earns)

    def _finding(self, config: Config, name: str) -> bool | None:
        """Whether the change earns its place, by pairs of trials that differ in it alone. None if there are none."""
        undone = self._undone(config, [name])
        candidate, plain = self._domain.candidate(config), self._domain.candidate(undone)
        costs_bits = candidate.arithmetic != plain.arithmetic
        by_key = {trial.config.key: trial for trial in self._measured}
        # What a loss of precision buys must be seen in the leader itself.
        having = [trial for trial in self._measured if trial.config == config or not costs_bits]
        having = [trial for trial in having if trial.config.engine == config.engine]
        having = [trial for trial in having if self._agree(trial.config, config, name)]
        pairs = [(trial, by_key.get(self._undone(trial.config, [name]).key)) for trial in having]
        if votes := [self._earns(trial, other) for trial, other in pairs if other and other is not trial]:
            return 2 * sum(votes) > len(votes)
        if candidate.gpus != plain.gpus and not plain.ruled_out:
            (expected,), (at_most,) = self._optimizer.predict([candidate]), self._optimizer.predict([plain], sigmas=2)
            return True if at_most < expected else None
        return None

    def _earns(self, trial: Trial, simpler: Trial) -> bool:
        """Two launches cannot tell a small gain from none, so that stays only if the model believes in it too."""
        measured = advantage(self._optimizer.goal, trial, simpler)
        if measured > priors.PLAIN_ADVANTAGE:
            return True
        standings = self._optimizer.standings()
        believed = standings.get(trial.config.key, 0) > priors.BELIEVED_GAIN * standings.get(simpler.config.key, 0)
        least = priors.LEAST_LOSSY_ADVANTAGE if trial.lossy > simpler.lossy else priors.LEAST_ADVANTAGE
        return believed and measured > max(least, _expected_advantage(self._domain, trial, simpler) - priors.SHORTFALL)

    def _home(self, engine: str) -> Config:
        """Where the user has it, as far as that runs."""
        if self._baseline and self._baseline.config.engine == engine:
            return self._baseline.config
        return self._domain.spaces[engine].config({})

    def _agree(self, config: Config, other: Config, name: str) -> bool:
        space = self._domain.spaces[config.engine]
        return space.choice(config.knobs, name) == space.choice(other.knobs, name)

    def _changes(self, config: Config) -> set[str]:
        space = self._domain.spaces[config.engine]
        return space.differences(config, space.choices(self._home(config.engine)))

    def _undone(self, config: Config, names: Iterable[str]) -> Config:
        space = self._domain.spaces[config.engine]
        return space.undone(config, names, space.choices(self._home(config.engine)))

    def _untried(self, configs: Iterable[Config]) -> list[Config]:
        return [each for each in configs if each.key not in self._known and not self._domain.candidate(each).ruled_out]


def advantage(goal: Goal, trial: Trial, other: Trial) -> float:
    """The logarithm of how much better it did. At equal loads if there are any, since a load's steps are coarse."""
    overall = math.log(trial.score / other.score) if trial.score and other.score else math.inf if trial.score else 0
    ratios = []
    for ours in trial.probes if trial.best and trial.replicas == other.replicas else []:
        for theirs in other.probes:
            scores = goal.score(ours, 1), goal.score(theirs, 1)
            is_near = trial.best and abs(math.log(ours.load / trial.best.load)) < math.log(priors.NEAR_LOAD)
            if is_near and ours.load == theirs.load and scores[0] and scores[1] and goal.meets(ours):
                slower = max(goal.excess(theirs) / goal.excess(ours), 1e-9) if goal.excess(theirs) > 1 else 1e-9
                ratios.append(math.log(max(scores[0] / scores[1], slower)))
    return min(overall, statistics.fmean(ratios)) if ratios else overall


def _expected_advantage(domain: Domain, trial: Trial, other: Trial) -> float:
    """By the roofline alone, with the same users on the whole deployment."""
    users = trial.replicas * (trial.best.load if trial.best else 1)
    rates = [
        each.replicas * domain.candidate(each.config).roofline(np.array([users / each.replicas])).output_tok_per_s[0]
        for each in (trial, other)
    ]
    return math.log(rates[0] / rates[1])
