"""How a study's checkpoints are to be fetched."""

from dataclasses import replace

from autotune.sizing.hub import Format, Source
from autotune.study.setup import Setup

_FLAG = "load-format"


def as_loaded(source: Source, setup: Setup) -> Source:
    """The source, in the formats that launches read. Only the model itself is prefetched, since it loads first."""
    formats: set[Format] = {
        "consolidated" if space.engine.loads_consolidated(source.name, {_FLAG: value}) else "model"
        for space in setup.domain.spaces.values()
        for value in [
            next(space.first_configs()).knobs.get(_FLAG),
            *space.searched.get(_FLAG, [space.fixed.get(_FLAG)]),
        ]
    }
    return replace(source, formats=frozenset(formats), prefetch=setup.spec.prefetch and source.name == setup.spec.model)
