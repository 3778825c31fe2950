"""How a study's checkpoints are to be fetched."""

from dataclasses import replace

from autotune.sizing.hub import Source
from autotune.study.setup import Setup


def as_loaded(source: Source, setup: Setup) -> Source:
    """Only the model itself is prefetched, since the first launch loads it."""
    return replace(source, prefetch=setup.spec.prefetch and source.name == setup.spec.model)
