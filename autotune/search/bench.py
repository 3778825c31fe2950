"""The search sees only a bench. Real engines on Ray are one, and the replay of a table is another."""

from collections.abc import Callable
from typing import Protocol

from autotune.records import Config, Probe
from autotune.search.optimizer import Optimizer


class Launch(Protocol):
    """A configuration that is up and running."""

    def probe(self, load: float) -> Probe: ...


def search_load(
    optimizer: Optimizer,
    config: Config,
    launch: Launch,
    thorough: bool = False,
    has_time: Callable[[], bool] = lambda: True,
) -> None:
    """Probe one launch until the optimizer has no more use for it."""
    while has_time() and (load := optimizer.next_load(config, thorough)) is not None:
        optimizer.observe(config, launch.probe(load))
