"""Picks, from a space of any size, the configurations worth weighing: a local search in each parallel layout."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from autotune.records import Config
from autotune.search.domain import Candidate, Domain

_SMALL_SPACE = 256
_CLIMBS = 3
_MOVES = 8  # Of one knob in one climb.
_FAR_BEHIND = 0.25  # A layout whose best is this far behind the best of all gets no further climb.

# The logarithm of the score that is expected of each.
Weigh = Callable[[Sequence[Candidate]], Iterable[float]]


class Pool:
    def __init__(self, domain: Domain, weigh: Weigh, rng: np.random.Generator) -> None:
        self._domain, self._weigh, self._rng = domain, weigh, rng
        self._layout_knobs = {name for space in domain.spaces.values() for each in space.layouts() for name in each}
        # Each layout's best so far, from which the next search goes on.
        self._peaks: list[Config] = []
        self._found: dict[str, tuple[float, Candidate]] = {}

    def around(self, leaders: list[Config]) -> list[Candidate]:
        """All of a small space. In a large one, all that climbs from the leaders and the layouts pass."""
        self._found = {}
        if self._domain.size <= _SMALL_SPACE:
            self._weights(self._domain.everything())
        else:
            self._peaks = self._peaks or [self._step(each) for each in self._domain.layouts()]
            top = max(self._weights([*leaders, *self._peaks]))
            self._peaks = [self._climb(each, top - _FAR_BEHIND) for each in self._peaks]
            for leader in leaders:
                self._step(leader)
        return [candidate for _, candidate in self._found.values()]

    def _climb(self, config: Config, least: float) -> Config:
        for _ in range(_CLIMBS):
            if self._weights([config])[0] < least or (higher := self._step(config)) == config:
                break
            config = higher
        return config

    def _step(self, config: Config) -> Config:
        """Weighs each change of one knob. Gives the best of those, or all that helped together if that is better."""
        domain, moves = self._domain, []
        for name, knob in domain.spaces[config.engine].knobs.items():
            moves += [(name, knob.values[place]) for place in self._rng.permutation(len(knob.values))[:_MOVES]]
        here, *there = self._weights([config, *(domain.changed(config, {name: to}) for name, to in moves)])
        ranked = sorted(zip(there, moves, strict=True), key=lambda entry: entry[0])
        helped = [move for weight, move in ranked if weight > here and move[0] not in self._layout_knobs]
        steps = [domain.changed(config, dict(helped[-1:])), domain.changed(config, dict(helped))]
        return steps[int(np.argmax(self._weights(steps)))] if helped else config

    def _weights(self, configs: Iterable[Config]) -> list[float]:
        candidates = list(map(self._domain.candidate, configs))
        if new := {each.key: each for each in candidates if each.key not in self._found and not each.ruled_out}:
            weighed = zip(self._weigh(list(new.values())), new.values(), strict=True)
            self._found.update(zip(new, weighed, strict=True))
        return [self._found.get(each.key, (-math.inf,))[0] for each in candidates]
