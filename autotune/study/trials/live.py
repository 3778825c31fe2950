"""One launch, many configurations: which of them a running engine can take on by lowering its limits."""

import itertools
import math
from collections.abc import Callable

from autotune.bench.base import Bench
from autotune.engines import ENGINES
from autotune.records import Config, Knobs, Value
from autotune.search.domain import Domain


class LiveLimits:
    def __init__(self, bench: Bench, domain: Domain, note: Callable[[str], None]) -> None:
        self._bench, self._domain, self._note = bench, domain, note
        self._given_up: set[str] = set()

    def of(self, config: Config) -> Knobs:
        """Its values of the searched knobs that can change live."""
        offered = () if config.engine in self._given_up else self._bench.live_knobs(config)
        return {name: config.knobs.get(name) for name in self._domain.spaces[config.engine].knobs if name in offered}

    def ceiling(self, config: Config) -> Config:
        """What to launch for it: limits as high as the engine's defaults, which keeps the compile hash still too."""
        space, raised = self._domain.spaces[config.engine], {}
        for name, value in self.of(config).items():
            if name not in _unbounded(config):
                usual = max(_height(space.start[name]), _height(space.defaults.get(name)))
                under = [each for each in space.knobs[name].values if _height(each) <= usual]
                raised[name] = max([value, *under], key=_height)
        ceiling = self._domain.candidate(self._domain.changed(config, raised))
        return ceiling.config if raised and not ceiling.ruled_out and ceiling.fit.spare_gib >= 0 else config

    def reaches(self, ceiling: Config, config: Config) -> bool:
        if ceiling.engine != config.engine or not (limits := self.of(ceiling)):
            return False
        unbounded = _unbounded(config)
        is_under = all(
            name in unbounded or _height(config.knobs.get(name)) <= _height(top) for name, top in limits.items()
        )
        return is_under and config.knobs | limits == ceiling.knobs | limits

    def variants(self, ceiling: Config) -> list[Config]:
        """All that a launch of this configuration can take on."""
        knobs = self._domain.spaces[ceiling.engine].knobs
        values = {name: knobs[name].values for name in self.of(ceiling)}
        every = (dict(zip(values, each, strict=True)) for each in itertools.product(*values.values()))
        return [config for changes in every if self.reaches(ceiling, config := self._domain.changed(ceiling, changes))]

    def give_up(self, engine: str, why: str) -> None:
        if engine not in self._given_up:
            self._given_up.add(engine)
            self._note(
                f"{engine}'s batch settings could not be changed while it ran, so each trial had to restart it, "
                f"which takes longer. {why}"
            )


def _unbounded(config: Config) -> tuple[str, ...]:
    return dials.unbounded if (dials := ENGINES[config.engine].dials) else ()


def _height(value: Value) -> float:
    """With no number given, an engine allows as much as it can."""
    return value if isinstance(value, int | float) else math.inf
