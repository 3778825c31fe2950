"""A deployment as it was understood. A study stores it as its setting `deployed`, less what is private."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from autotune.spec.command import Command, parse_command

Kind = Literal["shell", "compose", "kubernetes", "systemd", "kustomize", "helm", "kserve"]
SHARED_MEMORY_GIB = 16  # A ceiling, not a reservation. A container's default of 64 MiB is too little for an engine.


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class Mount(_Record):
    # An absolute path, which this machine may lack, or the name of a volume of Docker or Podman.
    source: str
    target: str
    read_only: bool = False


class Container(_Record):
    """Those of the user's container settings that an engine needs. Never privileges, and never a port."""

    shm_bytes: int | None = None
    ipc_host: bool = False
    mounts: list[Mount] = []
    # As `--ulimit` takes them, such as memlock=-1.
    ulimits: list[str] = []
    workdir: str | None = None
    # The Kubernetes Secrets from which it takes all their variables.
    secrets: list[str] = []
    # The other settings, by name. `Deployed.notes` already tells of them.
    left_out: list[str] = []


class Deployed(_Record):
    kind: Kind = "shell"
    # Absolute; None for pasted text.
    file: str | None = None
    # The name after the file's #, which picks one of its engines.
    part: str = ""
    # The Helm chart that the file has values for, if one was named.
    chart: str | None = None
    engine: str
    # A folder that is mounted into a container is named as the host has it.
    model: str | None = None
    # The engine's own command with its harmless variables, as `parse_command` reads it. With an image, its first
    # word is a command inside that image, and so are the paths in its flags and variables.
    command: str
    # Both are None unless the engine runs in a container.
    image: str | None = None
    container: Container | None = None
    # Of one replica. None where the file does not say, or takes all.
    gpus: int | None = None
    replicas: int | None = None
    # The apiVersion, kind and name of the Kubernetes object that has those replicas, if the file decides its name.
    workload: dict[str, str] | None = None
    notes: list[str] = []
    # The harmless variables that the file took from the environment in which it was read.
    inherited: dict[str, str] = {}
    # Variables that the engine must get and nothing may store or show. `parsed.withheld` names them.
    private: Annotated[dict[str, str], Field(exclude=True, repr=False)] = {}
    # `command` with the values of unknown variables too. Only its digest is used, to name a study's folder.
    typed: Annotated[str, Field(exclude=True, repr=False)] = ""
    # The text that it was read from. Of Kubernetes, that is plain objects, however they were rendered.
    source: Annotated[str, Field(exclude=True, repr=False)] = ""

    @property
    def given(self) -> str | None:
        """What names it again on a command line."""
        return f"{self.file}#{self.part}" if self.part else self.file

    @property
    def parsed(self) -> Command:
        """The engine's command, split into its variables, words and flags."""
        return parse_command(self.command)
