"""Which trials go into the confirmation."""

from autotune.records import Config, Trial
from autotune.search.sampler import Sampler
from autotune.store.journal import Journal
from autotune.study.simplify import Simplifier
from autotune.study.verdict import LEAST_GAIN, WELL_AHEAD


def challengers(journal: Journal) -> list[Trial]:
    """The trials that beat the baseline in the search, best first."""
    baseline = journal.baseline
    to_beat = LEAST_GAIN * (baseline.score or 0) if baseline else 0
    ahead = [trial for trial in journal.trials if (trial.score or 0) > to_beat and trial is not baseline]
    return sorted(ahead, key=lambda trial: -(trial.score or 0))


class Finalists:
    def __init__(self, journal: Journal, sampler: Sampler) -> None:
        self._journal, self._sampler = journal, sampler

    def ablations(self) -> list[Config]:
        """The simpler forms of the leader that are yet to be tried. None while a running trial is far ahead."""
        (leaders, simplifier), optimizer = self._leaders(), self._sampler.optimizer
        if not leaders:
            return []
        running = [trial for trial in self._journal.trials if trial.state == "running" and trial.probes]
        leading, *others = optimizer.predict(
            [optimizer.domain.candidate(each.config) for each in leaders[:1] + running]
        )
        return [] if max(others, default=0) > WELL_AHEAD * leading else simplifier.owed(leaders[0])

    def simplest(self) -> list[Trial]:
        """The leader, the best lossless trial and the runner-up, each in the simplest form that has its gain."""
        leaders, simplifier = self._leaders()
        if leaders and (owed := simplifier.owed(leaders[0])):
            knobs = simplifier.simplest(leaders[0]).config.knobs
            unproven = sorted({name for each in owed for name, value in each.knobs.items() if knobs.get(name) != value})
            self._journal.remark(
                f"The search ended before it could try the leader without each of its changes ({', '.join(unproven)}). "
                "It may do as well with fewer."
            )
        lossless = [trial for trial in leaders if not trial.lossy][:1]
        chosen = {each.number: each for each in map(simplifier.simplest, leaders[:1] + lossless + leaders[1:2])}
        finalists = [trial for trial in chosen.values() if trial in leaders]
        # On a resume, the race that was under way goes on.
        begun = [each.config for each in self._journal.confirmations if each.after_trials == self._journal.next_trial]
        under_way = sorted(
            (trial for trial in leaders if trial.config in begun), key=lambda each: begun.index(each.config)
        )
        return under_way + [trial for trial in finalists if trial not in under_way]

    def _leaders(self) -> tuple[list[Trial], Simplifier]:
        """The optimizer's pick comes first, since that allows for noise and the top score may be a lucky one."""
        optimizer, leaders = self._sampler.read(self._journal.study), challengers(self._journal)
        pick = optimizer.pick() if len(leaders) > 1 else None
        leaders.sort(key=lambda trial: pick is None or trial.config != pick[0])
        return leaders, Simplifier(optimizer, self._journal.trials, self._journal.baseline)
