"""Undoes each of the leader's changes that does not earn its place: backward elimination, by measurement."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from functools import cached_property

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
        # First without all that seems idle at once. Where GPUs are few, that saves a launch for each if it is so.
        idle = [
            name
            for name, earns in findings.items()
            if earns is False or (earns is None and self._seems_idle(config, name))
        ]
        singles = sorted(([name] for name, earns in findings.items() if not earns), key=lambda each: each[0] in idle)
        return self._untried(self._undone(config, names) for names in [idle, *singles] if names)

    def _finding(self, config: Config, name: str) -> bool | None:
        """Whether the change earns its place, by pairs of trials that differ in it alone. None if there are none."""
        candidate, plain = self._domain.candidate(config), self._domain.candidate(self._undone(config, [name]))
        costs_bits = candidate.arithmetic != plain.arithmetic
        best = {self._family(trial.config, name): trial for trial in sorted(self._measured, key=lambda t: t.score or 0)}
        having = [
            each
            for each in best.values()
            if each.config.engine == config.engine and self._agree(each.config, config, name)
        ]
        if costs_bits:  # What a loss of precision buys must be seen in the leader itself.
            having = [each for each in having if self._family(each.config, name) == self._family(config, name)]
        pairs = [(trial, best.get(self._family(self._undone(trial.config, [name]), name))) for trial in having]
        if votes := [self._earns(trial, other) for trial, other in pairs if other and other is not trial]:
            return 2 * sum(votes) > len(votes)
        if candidate.gpus != plain.gpus and not plain.ruled_out:
            (expected,), (at_most,) = self._optimizer.predict([candidate]), self._optimizer.predict([plain], sigmas=2)
            return True if at_most < expected else None
        return None

    def _family(self, config: Config, name: str) -> str:
        """The same for configurations that differ only in small ways, other than in the knob in question."""
        small = self._domain.minor_knobs(config.engine) | {
            self._domain.spaces[config.engine].engine.roles["token_budget"]
        }
        knobs = {knob: value for knob, value in config.knobs.items() if knob not in small or name in small}
        return Config(config.engine, knobs).key

    def _seems_idle(self, config: Config, name: str) -> bool:
        candidate, plain = self._domain.candidate(config), self._domain.candidate(self._undone(config, [name]))
        if plain.ruled_out:
            return False
        expected, without = self._optimizer.predict([candidate, plain])
        return expected < priors.SEEMS_IDLE * without

    def _earns(self, trial: Trial, simpler: Trial) -> bool:
        """Two launches cannot tell a small gain from none, so that stays only if the model believes in it too."""
        measured = advantage(self._optimizer.goal, trial, simpler)
        on_cpu = self._domain.spaces[trial.config.engine].setting.card.is_cpu
        if measured > (priors.CPU_PLAIN_ADVANTAGE if on_cpu else priors.PLAIN_ADVANTAGE):
            return True
        standings = self._optimizer.standings()
        believed = standings.get(trial.config.key, 0) / max(standings.get(simpler.config.key, 0), 1e-9)
        expected = _expected_advantage(self._domain, trial, simpler)
        needed = priors.BELIEVED_WITH_PHYSICS if expected > priors.LEAST_EXPECTED else priors.BELIEVED_ALONE
        least = priors.LEAST_ADVANTAGE - min(priors.NOISES_OF_DOUBT * self._noise, priors.MOST_DOUBT)
        return believed > needed and measured > max(least, expected - priors.SHORTFALL)

    @cached_property
    def _noise(self) -> float:
        """Between repeated probes. It is 0 without any, and then a change gets no benefit of the doubt."""
        goal, squares = self._optimizer.goal, []
        for trial in self._measured:
            for one, other in itertools.combinations(trial.probes, 2):
                if one.load == other.load and (first := goal.score(one, 1)) and (second := goal.score(other, 1)):
                    squares.append(math.log(first / second) ** 2 / 2)
        return math.sqrt(statistics.fmean(squares or [0]))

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
