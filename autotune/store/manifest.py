"""What `study.json` holds. A new field needs a default, so that stored studies still open."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from autotune.engines import ENGINES
from autotune.engines.launch import Launch, render
from autotune.errors import InputError
from autotune.records import (
    CHECKPOINT,
    IMAGE,
    Config,
    Image,
    Installed,
    Outcome,
    Reference,
    Served,
    Stop,
    Task,
    Trial,
    Value,
)
from autotune.spec.study import StudySpec
from autotune.spec.workload import Rates
from autotune.store.migrations import FORMAT, migrated

# The key of the note in a night whose baseline is the job's champion.
CHAMPION = "champion"


class Note(Struct, frozen=True, omit_defaults=True):
    text: str
    # A warning casts doubt on the result, and goes into the head of every export.
    is_warning: bool = True
    # What it is about. A later note with the same key takes its place.
    key: str | None = None


class Manifest(Struct, frozen=True, kw_only=True):
    """Everything about a study but its trials. A running study changes it through its `Journal`."""

    format: int = FORMAT
    autotune_version: str
    created: str
    spec: StudySpec
    model_revision: str | None
    workload: str
    workload_digest: str
    device: str
    gpus: int
    driver: str | None
    engines: dict[str, Installed]
    context: int | None
    # Each knob's values in the search, as `engine/knob`.
    space: dict[str, list[Value]]
    limits: str | None = None
    reference: Reference | None = None
    baseline: int | None = None
    dropped_engines: dict[str, str] = {}
    notes: list[Note] = []
    spent_s: float = 0.0
    outcome: Outcome | None = None
    # The study's GPUs on each machine.
    nodes: list[int] = []
    # What CUDA_VISIBLE_DEVICES calls them, in an order in which neighbours are well connected.
    gpu_names: list[list[str]] = []
    # The trial that fixed the limits and the quality reference.
    standard: int | None = None
    # Set once the search has ended, so that a resumed study goes on with its confirmation.
    searched: Stop | None = None
    # The model's other checkpoints in the search, each with its commit if it is on the hub.
    checkpoints: dict[str, str | None] = {}
    # By name, the images that compete with an engine's first.
    images: dict[str, Installed] = {}
    task: Task = "generate"
    has_conversations: bool = False
    # Unless the user named a rate or open arrivals, `load_per_replica` is the number of requests in flight.
    load_as_users: bool = False
    # The request rates of the whole log that the workload was read from.
    rates: Rates | None = None
    # The metrics that the workload was made from, so that a resumed study needs no server.
    served: Served | None = None
    # Stands for the values of the baseline's variables, which are not stored.
    baseline_digest: str | None = None
    # Why it takes no more trials, as a sentence without its full stop.
    sealed: str | None = None

    @property
    def pins(self) -> dict[str, Image]:
        """Every image of the study, by its name."""
        return {each.image.name: each.image for each in (self.engines | self.images).values() if each.image}

    def served_at(self, workload: str) -> Served | None:
        return self.served if self.spec.workload == workload else None

    def installed(self, config: Config) -> Installed:
        return self.images[config.image] if config.image else self.engines[config.engine]

    def can_launch(self, config: Config) -> bool:
        """Whether this study has the engine, checkpoint and image of a configuration from an earlier one."""
        has_image = config.image in (None, *self.images)
        return config.engine in self.engines and config.checkpoint in (None, *self.checkpoints) and has_image

    def launch(self, trial: Trial) -> Launch:
        """Another checkpoint is served under the model's name, so that no client has to change."""
        engine, model, revision = trial.config.engine, self.spec.model, self.model_revision
        flags = {name: value for name, value in trial.flags.items() if name not in (CHECKPOINT, IMAGE)}
        if checkpoint := trial.config.checkpoint:
            flags = {ENGINES[engine].served_name_flag: model} | flags
            model, revision = checkpoint, self.checkpoints[checkpoint]
        return render(engine, flags, model, revision, self.installed(trial.config))


class Records(NamedTuple):
    """All that is stored of a study."""

    manifest: Manifest
    launches: list[Trial]

    @property
    def trials(self) -> list[Trial]:
        return [each for each in self.launches if each.role != "confirmation"]

    @property
    def confirmations(self) -> list[Trial]:
        return [each for each in self.launches if each.role == "confirmation"]


def plain(record: Manifest | Trial) -> Any:
    """A record as JSON's types."""
    return msgspec.to_builtins(record, enc_hook=StudySpec.stored)


def read_manifest(stored: dict[str, Any], launches: list[Trial], source: object) -> Manifest:
    """Reads a manifest of any format up to today's. A migration completes `launches` too."""
    try:
        current = migrated(dict(stored), launches) if stored["format"] < FORMAT else stored
        return msgspec.convert(current, Manifest, dec_hook=lambda _, spec: StudySpec.of_stored(spec), str_keys=True)
    except (LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise unreadable(source, f"it lacks {error}" if isinstance(error, KeyError) else error) from None


def refuse_later_format(stored: dict[str, Any], source: object) -> None:
    if isinstance(found := stored.get("format"), int) and found > FORMAT:
        raise InputError(f"{source} has format {found}, and this release reads up to {FORMAT}. Upgrade autotune.")


def unreadable(source: object, why: object) -> InputError:
    return InputError(
        f"{source} cannot be read: {why}. Restore it from a copy; or delete it and run the study again, which takes "
        "it from the study's database."
    )
