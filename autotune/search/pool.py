"""Picks, from a space of any size, the few configurations worth weighing."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from autotune.records import Config, Value
from autotune.search.terrain import Candidate, Terrain

_SMALL_SPACE = 256
_CLIMBERS = 3
_CLIMBS = 3
_AT_RANDOM = 16

Hope = Callable[[Sequence[Candidate]], list[float]]


def pool(terrain: Terrain, hope: Hope, leaders: list[Config], rng: np.random.Generator) -> list[Candidate]:
    """All of a small space. In a large one, all that a climb from the leaders and the best layouts passes."""
    found: dict[str, tuple[float, Candidate]] = {}

    def weigh(configs: Iterable[Config]) -> list[float]:
        candidates = list(map(terrain.candidate, configs))
        new = list({each.key: each for each in candidates if each.key not in found and not each.ruled_out}.values())
        found.update({each.key: (value, each) for each, value in zip(new, hope(new) if new else [], strict=True)})
        return [found.get(each.key, (-np.inf,))[0] for each in candidates]

    def ranked() -> list[Candidate]:
        return [candidate for _, candidate in sorted(found.values(), key=lambda entry: -entry[0])]

    if terrain.size <= _SMALL_SPACE:
        weigh(terrain.everything())
        return ranked()
    weigh([*leaders, *terrain.layouts(), *(terrain.at_random(rng) for _ in range(_AT_RANDOM))])
    # A layout that does not fit as it is may fit with smaller weights or a smaller cache.
    climbers, climbed = [*leaders[:1], *terrain.layouts()], set()
    for _ in range(_CLIMBS):
        for config in climbers:
            climbed.add(config.key)
            knobs = terrain.spaces[config.engine].knobs
            moves = [(name, value) for name, knob in knobs.items() for value in knob.values]
            here, *there = weigh([config, *(terrain.changed(config, {name: value}) for name, value in moves)])
            better: dict[str, Value] = {}
            for gain, (name, value) in sorted(zip(there, moves, strict=True), key=lambda move: move[0]):
                better |= {name: value} if gain > here else {}
            weigh([terrain.changed(config, better)])
        climbers = [each.config for each in ranked()[:_CLIMBERS] if each.key not in climbed]
    return ranked()
