"""A configuration, rendered into what starts it. Trials, `bench`, results and exports all start from here."""

from collections.abc import Container
from dataclasses import dataclass, replace

from autotune.engines import ENGINES
from autotune.engines.base import LOOPBACK
from autotune.records import Installed, Knobs
from autotune.spec.command import fields_merged
from autotune.spec.space import ENV


@dataclass(frozen=True)
class Launch:
    """All that starts one replica, except its machine and its address."""

    engine: str
    model: str
    flags: Knobs
    # The variables that it sets, without secrets.
    environment: dict[str, str]
    # Whether its scheduler limits are to be changed while it runs.
    live: bool = False
    # The name of the image that it runs from.
    image: str | None = None

    @property
    def shm_gib(self) -> int:
        """The /dev/shm that it needs; 0 if the usual size will do."""
        return ENGINES[self.engine].shm_gib(self.flags)

    def argv(self, executable: str, host: str = LOOPBACK, port: int | None = None) -> list[str]:
        engine = ENGINES[self.engine]
        return engine.argv(executable, self.model, self.flags, host, port or engine.default_port)

    def instrumented(self, known_flags: Container[str]) -> "Launch":
        """With the metrics and log lines that the search reads. A confirmation does without them."""
        added = {name: value for name, value in ENGINES[self.engine].tuning_flags.items() if name in known_flags}
        return replace(self, flags=self.flags | added)


def render(engine: str, flags: Knobs, model: str, revision: str | None, installed: Installed) -> Launch:
    """`flags` are the knobs that the launch must name. Those that are variables go into its environment."""
    named = {name: value for name, value in flags.items() if not name.startswith(ENV)}
    variables = {
        name.removeprefix(ENV): str(value) for name, value in flags.items() if name not in named and value is not None
    }
    adapter = ENGINES[engine]
    named = adapter.pinned(named, revision) if revision else named
    # An engine that reads dotted flags lets them replace the whole flag, so beside that they are merged too.
    named = fields_merged(named, only_beside_whole=adapter.reads_dotted_flags)
    image = installed.image.name if installed.image else None
    environment = adapter.start_environment(named) | installed.environment | variables
    return Launch(engine, model, named, environment, image=image)
