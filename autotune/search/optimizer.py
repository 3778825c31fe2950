"""Decides what to launch next, by Bayesian optimization.

Launches are ranked by expected improvement for each unit of cost (Snoek, Larochelle and Adams 2012), and the search
stops when none reaches a threshold.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from autotune.records import Blame, Config, Probe, Trial
from autotune.search.domain import Candidate, Domain
from autotune.search.goal import Goal
from autotune.search.loads import LoadSearch
from autotune.search.model import priors
from autotune.search.model.acquisition import Acquisition, BaseSamples, Improvement
from autotune.search.model.failures import Failures
from autotune.search.model.history import Evaluation, History
from autotune.search.model.kernel import Kernel, Points
from autotune.search.pool import Pool, is_slack

_A_LAUNCH = Improvement(*priors.LAUNCH_THRESHOLD)
_A_WAIT, _ANOTHER_NIGHT = Improvement(*priors.WAITING_THRESHOLD), Improvement(*priors.RELAUNCH_THRESHOLD)
_RIVALS = 8
_SCAN = 4096

Allowed = Callable[[Candidate], bool]
Price = Callable[[Candidate], float]


class Optimizer:
    def __init__(self, domain: Domain, goal: Goal, seed: int = 0) -> None:
        self.domain, self.goal = domain, goal
        self._rng = np.random.default_rng(seed)
        self._kernel, self._draws = Kernel(domain.dimensions), BaseSamples(self._rng)
        self._launches: dict[str, Evaluation] = {}
        self._recalled: list[Evaluation] = []
        self._failures = Failures()
        self._view: tuple[Goal, History] | None = None
        self._tried: tuple[History, Acquisition] | None = None
        # The last short list. Between probes the GPUs stand idle, so a launch is held against it, not a new one.
        self._rivals: list[Candidate] = []

    def update(self, trials: Iterable[Trial]) -> None:
        """Take these trials as the whole history. One that the environment broke teaches nothing."""
        launches, failures = {}, Failures()
        for trial in trials:
            if trial.failure and trial.failure.cause == "out_of_time":
                continue
            candidate, running = self.domain.candidate(trial.config), trial.state == "running"
            probes = [] if trial.blame is Blame.ENVIRONMENT else list(trial.probes)
            launches[candidate.key] = Evaluation(trial.config, candidate.replicas, probes, running, bool(trial.failure))
            if self.domain.any_load:
                launches[candidate.key].launch = trial.number if trial.live_on is None else trial.live_on
            if trial.failure and trial.blame is not Blame.ENVIRONMENT:
                failures.failed(candidate, trial.failure.cause)
            elif probes and not running:
                failures.worked(candidate)
        if launches != self._launches:
            self._launches, self._failures, self._view = launches, failures, None
            self.domain.learn_acceptance((each.config, each.probes) for each in launches.values())

    def recall(self, config: Config, probes: list[Probe], staleness: float) -> None:
        """Take an earlier study's probes as a prior. They can suggest a launch, but never be the pick."""
        replicas = self.domain.candidate(config).replicas
        self._recalled.append(Evaluation(config, replicas, probes, running=False, staleness=staleness))
        self._view = None

    def tried(self, config: Config) -> bool:
        return config.key in self._launches

    def proposals(
        self, allowed: Allowed = lambda _: True, insist: bool = False, price: Price = lambda _: 1
    ) -> list[Candidate]:
        """The launches worth making, best first. With `insist`, also those that promise too little."""

        def wanted(candidate: Candidate) -> bool:
            is_new = not candidate.ruled_out and candidate.key not in self._launches
            return is_new and _drafting(candidate) not in awaited and allowed(candidate)

        # All launches of one way to speculate stand or fall with its acceptance, so the others wait for the first.
        ways = [(each, _drafting(self.domain.candidate(each.config))) for each in self._launches.values()]
        awaited = {way for each, way in ways if way and each.running} - {way for each, way in ways if each.probes}

        history = self._history()
        leaders = [launch.config for launch in history.leaders[:3]]

        def ucbs(candidates: Sequence[Candidate]) -> list[float]:
            bounds = zip(candidates, history.ucbs(candidates, sigmas=1), strict=True)
            return [-math.inf if _drafting(each) in awaited else ucb for each, ucb in bounds]

        pool = Pool(self.domain, ucbs, leaders, self._rng)
        self._rivals = pool.short_list(lambda candidate: wanted(candidate) and not is_slack(candidate, history))
        worthwhile, others = self._rank(self._rivals, price)
        self._rivals = [*worthwhile, *others][:_RIVALS]
        in_order = filter(wanted, [*self._unexplored(priors.DECISIVE_SCALE), *worthwhile, *self._unexplored()])
        proposals = list({each.key: each for each in in_order}.values())
        # The roofline alone is no reason to give up.
        if insist or not any(launch.probes or launch.running for launch in self._launches.values()):
            proposals += [each for each in others if each not in proposals]
            return proposals or list(itertools.islice(filter(wanted, itertools.chain(pool.ranked(), self.scan())), 1))
        return proposals

    def next_load(self, config: Config, thorough: bool = False) -> float | None:
        """None once no load of this launch is likely to be the best of all, or if `thorough` the best of its own."""
        rivals = [each for each in self._rivals if each.key not in self._launches]
        search = LoadSearch(self.domain, self.goal, self._history(), rivals, self._acquisition, self._among_tried)
        return search.next_load(self._launches[config.key], thorough)

    def pick(self) -> tuple[Config, float] | None:
        """The configuration and load most likely to be the best, of those seen to meet the limits."""
        acquisition = self._among_tried()
        if acquisition.pick is None:
            return None
        launch = self._launches[acquisition.points.candidates[acquisition.pick].key]
        met = (probe.load for probe in launch.probes if self._history().goal.meets(probe))
        return launch.config, max(load for load in met if load <= acquisition.loads[acquisition.pick])

    def unmeasured_budgets(self) -> list[Config]:
        """The leader at each token budget that has not been held against another. No model foresees their troughs."""
        history = self._history()
        if not history.leaders or self._recalled:
            return []
        leader, space = history.leaders[0].config, self.domain.spaces[history.leaders[0].config.engine]
        name = space.engine.roles["token_budget"]
        families = defaultdict(list)
        for config in (each.config for each in self._launches.values() if not each.failed):
            families[Config(config.engine, config.knobs | {name: None}).key].append(config.knobs.get(name))
        had = [leader.knobs.get(name), *(value for values in families.values() if values[1:] for value in values)]
        values = [value for value in space.knobs[name].values if value not in had] if name in space.knobs else []
        candidates = (self.domain.candidate(self.domain.changed(leader, {name: value})) for value in values)
        return [
            each.config
            for each in candidates
            if not (each.ruled_out or self.tried(each.config) or is_slack(each, history))
        ]

    def standings(self) -> dict[str, float]:
        return self._among_tried().standings()

    def elasticity(self, config: Config, probe: Probe) -> float | None:
        """How the latency that is nearest its limit grows with the users, as an exponent, around this probe's."""
        history, candidate = self._history(), self.domain.candidate(config)
        if not history.loads_are_users or not self.goal.limits:
            return None
        users = probe.load * np.array([1, priors.NEAR_LOAD])
        excesses = history.surrogate.estimate(Points.of([(candidate, users, candidate.roofline(users))])).mean[1:]
        return float(np.diff(excesses.max(axis=0))[0] / math.log(priors.NEAR_LOAD))

    def predict(self, candidates: Sequence[Candidate], sigmas: float = 0) -> list[float]:
        """The score expected of each at its best load, or its upper confidence bound."""
        return [math.exp(ucb) for ucb in self._history().ucbs(candidates, sigmas)] if candidates else []

    def _history(self) -> History:
        if self._view is None or self._view[0] is not self.goal:
            launches = [*self._recalled, *self._launches.values()]
            self._view = self.goal, History(self.domain, self._kernel, self.goal, launches)
        return self._view[1]

    def _acquisition(self, untried: Sequence[Candidate], launches: Sequence[Evaluation] | None = None) -> Acquisition:
        launches = launches or [each for each in self._launches.values() if not each.failed]
        return Acquisition(self._history(), self._draws, launches, untried, self._failures.chance)

    def _among_tried(self) -> Acquisition:
        if self._tried is None or self._tried[0] is not self._history():
            self._tried = self._history(), self._acquisition([])
        return self._tried[1]

    def _rank(self, untried: list[Candidate], price: Price) -> tuple[list[Candidate], list[Candidate]]:
        """By improvement for each GPU-second, over the pick and what is running: those worth it, and the others."""
        if not untried:
            return [], []
        acquisition, domain = self._acquisition(untried), self.domain
        running = [domain.candidate(each.config) for each in self._launches.values() if each.running]
        held = np.max([acquisition.incumbent, *map(acquisition.best, running)], axis=0)
        probed = np.maximum(held, acquisition.probed)
        fresh = {each.config.key for each in self._recalled if each.staleness <= priors.FRESH}
        rates, worthwhile, needed = {}, set(), _A_WAIT if domain.any_load else _A_LAUNCH
        for candidate in untried:
            shares = acquisition.best(candidate)
            if domain.any_load:
                expected = Improvement.through_noise(shares, held, acquisition.noise(candidate))
            else:
                expected = Improvement.of(shares, held, probed)
            rate = expected.value / candidate.gpus**priors.GPU_COST_POWER
            rate *= priors.CHANGE_FACTOR ** domain.changes(candidate.config)
            rates[candidate] = rate / (cost := price(candidate))
            if candidate.key in fresh:  # It had its chance, so only an expected lead counts, not a lucky one.
                loss = Improvement.of(held, shares, shares)
                expected = Improvement(expected.utility - loss.utility, expected.relative - loss.relative)
            if expected.reaches(needed, cost**priors.PRICE_POWER) and (not fresh or expected.reaches(_ANOTHER_NIGHT)):
                worthwhile.add(candidate)
        ranked = sorted(untried, key=lambda each: -rates[each])
        return [each for each in ranked if each in worthwhile], [each for each in ranked if each not in worthwhile]

    def _unexplored(self, least_scale: float = 0) -> Iterator[Candidate]:
        """The best so far with each value that requires a launch and has had none."""
        fair = [*self._launches.values(), *(each for each in self._recalled if each.staleness <= priors.FRESH)]
        fair = [each for each in fair if each.running or any(probe.requests_ok for probe in each.probes)]
        leaders = [each for each in self._history().leaders if each.staleness <= priors.FRESH]
        for dimension in (each for each in self.domain.dimensions[1:] if each.prior_scale >= least_scale):
            mine = [each.config for each in [*leaders, *fair] if each.config.engine == dimension.engine]
            space = self.domain.spaces[dimension.engine]
            had = [space.choice(config.knobs, dimension.knob) for config in mine]
            needs = space.knobs[dimension.knob].only_with
            for value in (each for each in dimension.required if mine and each not in had):
                candidate = self.domain.candidate(self.domain.changed(mine[0], needs | {dimension.knob: value}))
                cannot_bind = self.domain.is_flat and is_slack(candidate, self._history())
                if self._failures.chance(candidate) > priors.LIKELY_TO_START and not cannot_bind:
                    yield candidate

    def scan(self) -> Iterator[Candidate]:
        """Every configuration, or as many at random as a moment allows."""
        scattered = (self.domain.at_random(self._rng) for _ in range(_SCAN))
        return map(self.domain.candidate, self.domain.everything() if self.domain.size <= _SCAN else scattered)


def _drafting(candidate: Candidate) -> str | None:
    speculation = candidate.fit.shape.speculation
    return speculation.method if speculation else None
