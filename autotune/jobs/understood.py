"""What was read from the user's deployment, as each command shows it before anything is launched."""

import structlog
from msgspec import Struct

from autotune.engines import ENGINES
from autotune.records import Knobs
from autotune.secrets import shell_line
from autotune.spec.command import knobs_to_argv
from autotune.spec.deployed.record import Container, Deployed

log = structlog.get_logger()


class Understood(Struct):
    engine: str
    model: str | None
    revision: str | None
    image: str | None
    flags: Knobs
    # Its variables, with *** for each value that is not stored.
    environment: dict[str, str]
    kind: str
    file: str | None
    # The GPUs of one replica.
    gpus: int | None
    replicas: int | None
    container: Container | None
    notes: list[str]

    @classmethod
    def of(cls, deployed: Deployed) -> "Understood":
        command = deployed.parsed
        own = ENGINES[deployed.engine].understand(command)
        masked = {name: "***" for name in command.withheld if not name.startswith("-")}
        return cls(
            engine=deployed.engine,
            model=own.model,
            revision=own.revision,
            image=deployed.image,
            flags=own.knobs,
            environment=command.environment | masked,
            kind=deployed.kind,
            file=deployed.given,
            gpus=deployed.gpus,
            replicas=deployed.replicas,
            container=deployed.container,
            notes=deployed.notes,
        )

    def facts(self) -> dict[str, object]:
        """What to show the user: the facts that the deployment states, by name."""
        facts = {
            "file": self.file,
            "engine": self.engine,
            "model": self.model,
            "revision": self.revision,
            "image": self.image,
            "flags": shell_line(knobs_to_argv(self.flags)),
            "environment": " ".join(f"{name}={value}" for name, value in self.environment.items()),
            "mounts": self.container and " ".join(f"{each.source}:{each.target}" for each in self.container.mounts),
            "gpus": self.gpus,
            "replicas": self.replicas,
        }
        return {name: value for name, value in facts.items() if value}


def announce(deployed: Deployed, with_notes: bool = True) -> None:
    log.info("Your command, as understood", **Understood.of(deployed).facts())
    for note in deployed.notes if with_notes else ():
        log.warning(note)
