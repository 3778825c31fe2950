"""Which trials go into the confirmation: the best, each without the changes that do not help."""

from collections.abc import Iterable

from autotune.estimates import PROMISE_Z
from autotune.records import Blame, Config, Knobs, Trial
from autotune.search.model import priors
from autotune.search.sampler import Sampler
from autotune.store.journal import Journal
from autotune.study.confirm.verdict import LEAST_GAIN, log_ratio


def challengers(journal: Journal, to_beat: float | None = None) -> list[Trial]:
    """The finished trials that beat this score, or else the baseline's."""
    baseline = journal.baseline
    to_beat = (baseline.score or 0 if baseline else 0) if to_beat is None else to_beat
    finished = (trial for trial in journal.trials if trial.state != "running" and trial is not baseline)
    return [trial for trial in finished if (trial.score or 0) > LEAST_GAIN * to_beat]


class Finalists:
    def __init__(self, journal: Journal, sampler: Sampler) -> None:
        self._journal, self._sampler = journal, sampler
        self._optimizer, self._domain = sampler.optimizer, sampler.domain

    def ablations(self) -> list[Config]:
        """The simpler forms of the leader that are yet to be tried. None while a running trial may replace it."""
        leaders = self._leaders(None)
        running = [trial.config for trial in self._journal.trials if trial.state == "running"]
        is_settled = leaders and self._optimizer.ranked([leaders[0].config, *running])[0] == leaders[0].config
        return self._owed(leaders[0]) if is_settled else []

    def above(self, to_beat: float) -> list[Trial]:
        """The leader, the best lossless trial and the runners-up, each in the simplest form that has its gain."""
        leaders = self._leaders(to_beat)
        if leaders and (owed := self._owed(leaders[0])):
            knobs = self._simplest(leaders[0]).config.knobs
            unproven = sorted({name for each in owed for name, value in each.knobs.items() if knobs.get(name) != value})
            self._journal.remark(
                f"These changes may not be needed: {', '.join(unproven)}. The search ended before it could test that.",
                "unproven changes",
            )
        lossless = [trial for trial in leaders if not trial.lossy][:1]
        simplest = map(self._simplest, leaders[:1] + lossless + leaders[1:4])
        # On a resume, the race that was under way goes on.
        begun = [each.config for each in self._journal.confirmations if each.after_trials == self._journal.next_trial]
        under_way = [trial for config in begun for trial in leaders if trial.config == config]
        return list({each.number: each for each in [*under_way, *simplest] if each in leaders}.values())

    def _leaders(self, to_beat: float | None) -> list[Trial]:
        trials = {trial.config.key: trial for trial in challengers(self._journal, to_beat)}
        ranked = self._sampler.read(self._journal.study).ranked([trial.config for trial in trials.values()])
        return [trials[config.key] for config in ranked]

    def _simplest(self, leader: Trial) -> Trial:
        """Of the trials that make only some of its changes and lose nothing by that, the one that makes the fewest."""
        mine = self._changes(leader.config)
        simpler = [
            trial
            for trial in challengers(self._journal, 0)
            if trial.config.engine == leader.config.engine
            and trial.config == self._undone(leader.config, dropped := mine - self._changes(trial.config))
            and dropped
            and not self._is_better(leader, trial)
        ]
        return min(
            [leader, *simpler], key=lambda each: (each.lossy, len(self._changes(each.config)), -(each.score or 0))
        )

    def _is_better(self, trial: Trial, simpler: Trial) -> bool:
        """A small lead counts only if something explains it: the simulation, or what the other trials have shown."""
        assert trial.capacity and simpler.capacity
        ratio = log_ratio(simpler.capacity.score, trial.capacity.score)
        lead = (ratio.value - priors.CHANGE_CHARGE) / max(ratio.error, 1e-9)
        if self._optimizer.differs_idly(trial.config, simpler.config):
            return lead > priors.BEYOND_DOUBT
        if lead > PROMISE_Z:
            return True
        if lead <= priors.LIKELY * (trial.lossy and not simpler.lossy):
            return False
        can_matter = lead > priors.LIKELY and self._optimizer.tells_apart(trial.config, simpler.config)
        return can_matter or self._helps(trial.config, simpler.config, priors.LIKELY)

    def _owed(self, leader: Trial) -> list[Config]:
        """First without all the changes that seem idle, which saves launches if they are. Then without each."""
        config = self._simplest(leader).config
        without = {name: self._undone(config, [name]) for name in sorted(self._changes(config))}
        possible = {name: other for name, other in without.items() if not self._domain.candidate(other).ruled_out}
        doubtful = {
            name: other
            for name, other in possible.items()
            if self._has_lost(config, name) or not self._surely_helps(config, other)
        }
        idle = [name for name, other in doubtful.items() if not self._helps(config, other, priors.LIKELY)]
        known = {trial.config.key for trial in self._journal.trials if trial.blame is not Blame.ENVIRONMENT}
        owed = {each.key: each for each in [self._undone(config, idle), *doubtful.values()]}
        return [each for key, each in owed.items() if key not in known and not self._domain.candidate(each).ruled_out]

    def _has_lost(self, config: Config, name: str) -> bool:
        """Whether this one of its changes made some trial plainly worse than the same without it."""
        scores = {each.config.key: each.capacity.score for each in self._journal.trials if each.capacity}
        alike = (each.config for each in self._journal.trials if each.capacity and each.config.engine == config.engine)
        pairs = (
            (scores[each.key], scores.get(self._undone(each, [name]).key))
            for each in alike
            if name not in self._domain.spaces[each.engine].differences(each, self._choices(config))
        )
        return any(without and changed.high < without.low for changed, without in pairs)

    def _surely_helps(self, config: Config, simpler: Config) -> bool:
        """Beside a change that the simulation does not know, only a launch can show what a loss of precision buys."""
        mine, plain, home = map(self._domain.candidate, (config, simpler, self._home(config.engine)))
        is_confounded = self._domain.opaque_choices(mine) != self._domain.opaque_choices(home) or config.checkpoint
        return not (
            is_confounded and mine.arithmetic != plain.arithmetic and self._domain.is_lossy(mine)
        ) and self._helps(config, simpler, priors.SURE)

    def _helps(self, config: Config, simpler: Config, deviations: float) -> bool:
        advantage = self._optimizer.advantage(config, simpler)
        is_ahead = advantage.value - deviations * advantage.error > priors.CHANGE_CHARGE
        return is_ahead and not self._optimizer.differs_idly(config, simpler)

    def _home(self, engine: str) -> Config:
        """Where the user has it, as far as that runs."""
        baseline = self._journal.baseline
        return (
            baseline.config if baseline and baseline.config.engine == engine else self._domain.spaces[engine].config({})
        )

    def _changes(self, config: Config) -> set[str]:
        return self._domain.spaces[config.engine].differences(config, self._choices(self._home(config.engine)))

    def _undone(self, config: Config, names: Iterable[str]) -> Config:
        return self._domain.spaces[config.engine].undone(config, names, self._choices(self._home(config.engine)))

    def _choices(self, config: Config) -> Knobs:
        return self._domain.spaces[config.engine].choices(config)
