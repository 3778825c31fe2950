"""Picks, from a space of any size, the few configurations worth weighing: multi-start local search."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from autotune.records import Config, Value
from autotune.search.domain import Candidate, Domain
from autotune.search.model import priors
from autotune.search.model.history import History

_SMALL_SPACE = 256
_CLIMBERS = 2
_CLIMBS = 3
_AT_RANDOM = 8
_MOVES = 8  # Of one knob in one climb.
_SHORT_LIST = 20
_TIDYINGS = 3
_OF_EACH_LAYOUT = 3

Ucb = Callable[[Sequence[Candidate]], list[float]]


class Pool:
    """All of a small space. In a large one, all that a climb from the leaders and the best layouts passes."""

    def __init__(self, domain: Domain, ucb: Ucb, leaders: list[Config], rng: np.random.Generator) -> None:
        self._domain, self._ucb, self._rng = domain, ucb, rng
        self._found: dict[str, tuple[float, Candidate]] = {}
        self._modelled = [each for each in domain.dimensions if each.is_modelled]
        if domain.size <= _SMALL_SPACE:
            self._weigh(domain.everything())
            return
        scattered = [domain.at_random(rng) for _ in range(_AT_RANDOM)]
        self._weigh([*leaders, *domain.layouts(), *map(self._at_home, scattered)])
        # A layout that does not fit as it is may fit with smaller weights or a smaller cache.
        climbers, climbed = [*leaders[:1], *domain.layouts()], set()
        for _ in range(_CLIMBS):
            climbed |= {config.key for config in climbers}
            self._weigh([self._climb(config) for config in climbers])
            climbers = [each.config for each in self.ranked()[:_CLIMBERS] if each.key not in climbed]

    def ranked(self) -> list[Candidate]:
        return [candidate for _, candidate in sorted(self._found.values(), key=lambda entry: -entry[0])]

    def short_list(self, wanted: Callable[[Candidate], bool]) -> list[Candidate]:
        """The most promising that carry no idle change, with a few of each engine and size."""
        idle: set[Candidate] = set()
        for _ in range(_TIDYINGS):
            chosen = self._spread(each for each in self.ranked() if each not in idle and wanted(each))
            undone = {each: self._undone(each) for each in chosen}
            self._weigh(config for configs in undone.values() for config in configs)
            # A change is idle if a modelled knob moves for no gain, as a batch cap does that never binds.
            for each, configs in undone.items():
                if max(self._weigh(configs), default=-np.inf) > self._found[each.key][0] - priors.WORTH_A_CHANGE:
                    idle.add(each)
            if idle.isdisjoint(chosen):
                break
        return [each for each in chosen if each not in idle]

    def _spread(self, ranked: Iterable[Candidate]) -> list[Candidate]:
        chosen: list[Candidate] = []
        layouts: Counter[tuple[str, int]] = Counter()
        for candidate in ranked:
            layout = candidate.config.engine, candidate.gpus
            if len(chosen) < _SHORT_LIST or layouts[layout] < _OF_EACH_LAYOUT:
                chosen.append(candidate)
                layouts[layout] += 1
        return chosen

    def _weigh(self, configs: Iterable[Config]) -> list[float]:
        candidates = list(map(self._domain.candidate, configs))
        new = {each.key: each for each in candidates if each.key not in self._found and not each.ruled_out}
        if new:
            ucbs = self._ucb(list(new.values()))
            self._found |= {key: (ucb, each) for (key, each), ucb in zip(new.items(), ucbs, strict=True)}
        return [self._found.get(each.key, (-np.inf,))[0] for each in candidates]

    def _climb(self, config: Config) -> Config:
        """Weighs each change of one knob, and gives the configuration with all those that helped."""
        moves = []
        for name, knob in self._domain.spaces[config.engine].knobs.items():
            moves += [(name, knob.values[place]) for place in self._rng.permutation(len(knob.values))[:_MOVES]]
        here, *there = self._weigh([config, *(self._domain.changed(config, {name: value}) for name, value in moves)])
        ranked = sorted(zip(there, moves, strict=True), key=lambda entry: entry[0])
        return self._domain.changed(config, dict(move for ucb, move in ranked if ucb > here + priors.WORTH_A_CHANGE))

    def _steps_home(self, config: Config) -> Iterator[tuple[str, list[Value]]]:
        """For each modelled knob that has moved, the values on the way back to where the user has it."""
        start = self._domain.spaces[config.engine].start
        for each in self._modelled:
            if each.engine == config.engine and (value := config.knobs.get(each.knob)) in each.values:
                here = each.values.index(value)
                home = each.values.index(start[each.knob]) if start[each.knob] in each.values else len(each.values) - 1
                if here != home:
                    yield each.knob, each.values[here + 1 : home + 1] if here < home else each.values[home:here][::-1]

    def _at_home(self, config: Config) -> Config:
        return self._domain.changed(config, {name: values[-1] for name, values in self._steps_home(config)})

    def _undone(self, candidate: Candidate) -> list[Config]:
        steps = self._steps_home(candidate.config)
        return [self._domain.changed(candidate.config, {name: value}) for name, values in steps for value in values]


def is_slack(candidate: Candidate, history: History) -> bool:
    """Whether it moves the batch cap or the token budget to a value that cannot bind, where a plainer one would do."""
    domain, knobs = history.domain, candidate.config.knobs
    sequences = domain.lengths.output_tokens if domain.is_flat else 1  # Each text is one.
    space, users = domain.spaces[candidate.config.engine], priors.HEADROOM * history.best_users(candidate)
    tokens = min(users, candidate.fit.shape.batch) * priors.HEADROOM * (domain.lengths.input_tokens + 1)
    for role, demand in ("batch", users * sequences), ("token_budget", tokens):
        if (name := space.engine.roles[role]) in space.knobs:
            values = [space.start[name], *space.knobs[name].values]
            ample = [value for value in values if isinstance(value, int) and value >= demand]
            if knobs[name] in ample[1:] and knobs[name] != ample[0]:
                plainer = domain.candidate(domain.changed(candidate.config, {name: ample[0]}))
                if not plainer.ruled_out and plainer.fit.memory.kv_cache_gib >= candidate.fit.memory.kv_cache_gib - 1:
                    return True
    return False
