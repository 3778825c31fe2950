"""Where an engine runs: as a process of the host, or in a container."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import CompletedProcess
from typing import IO, Protocol

from autotune.engines import ENGINES
from autotune.engines.locate import ASK_TIMEOUT_S, answer_of
from autotune.measure.runtime.process import ContainerProcess, HostProcess, Process
from autotune.sizing.hardware import Gpu
from autotune.spec.deployed.record import SHARED_MEMORY_GIB, Container, Mount

_INIT, _INIT_MOUNT = Path(__file__).with_name("container_init.py"), "/run/autotune-init.py"
# What a container takes from the host's environment: the way to the hub, and an engine's own key.
_PASSED = re.compile(r"HF_(TOKEN|ENDPOINT|HUB_\w+_TIMEOUT|HUB_DISABLE_\w+|HUB_OFFLINE)|(?i:(https?|all|no)_proxy)")
_API_KEYS = {engine.api_key for engine in ENGINES.values()}
# These would steer Docker or Podman itself, so they cannot go through its environment. They name places, not secrets.
_CLIENTS_OWN = re.compile(r"HOME|PATH|TMPDIR|LD_\w+|XDG_\w+|(DOCKER|CONTAINERS?)_(HOST|CONTEXT|CONFIG|CONF|\w+_CONF)")
# Compilers that would otherwise keep their caches outside ~/.cache.
_CACHES = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "torchinductor", "CUDA_CACHE_PATH": "cuda"}


@dataclass(frozen=True)
class Resources:
    gpus: Sequence[Gpu] = ()
    cores: Sequence[int] = ()
    # The files and folders that the engine needs. A process of the host has them all anyway.
    mounts: Sequence[Mount] = ()
    # The files and folders that the engine's flags name.
    named: Sequence[Mount] = ()
    shm_gib: int = 0


class Runtime(Protocol):
    def inherited(self, host: Mapping[str, str]) -> dict[str, str]:
        """The variables that an engine starts from, on a host that has these."""

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], log: IO[bytes], resources: Resources
    ) -> Process: ...


@dataclass(frozen=True)
class HostRuntime:
    def inherited(self, host: Mapping[str, str]) -> dict[str, str]:
        return dict(host)

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], log: IO[bytes], resources: Resources
    ) -> Process:
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.cuda_name for gpu in resources.gpus)} if resources.gpus else {}
        return HostProcess(command, {**environment, **visible}, log, resources.cores)


@dataclass(frozen=True)
class Client:
    """The command of Docker or Podman on one machine."""

    executable: str
    is_podman: bool
    environment: dict[str, str] = field(repr=False)

    @property
    def name(self) -> str:
        return "podman" if self.is_podman else "docker"

    def call(self, *words: str, timeout_s: float | None = ASK_TIMEOUT_S) -> CompletedProcess[str]:
        return answer_of([self.executable, *words], self.environment, timeout_s)


@dataclass(frozen=True)
class ContainerRuntime:
    """One image on one machine."""

    client: Client
    image_id: str
    # The image's own variables.
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    # The settings of the user's own container.
    settings: Container = field(default_factory=Container)
    # The folder in the image that lasts from one launch to the next.
    cache: str | None = None

    def inherited(self, host: Mapping[str, str]) -> dict[str, str]:
        caches = {name: f"{self.cache}/{folder}" for name, folder in _CACHES.items() if self.cache}
        passed = {name: value for name, value in host.items() if _PASSED.fullmatch(name) or name in _API_KEYS}
        return caches | self.variables | passed

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], log: IO[bytes], resources: Resources
    ) -> Process:
        options, by_reference = self.options(command, environment, resources)
        return ContainerProcess(self.client.executable, options, self.client.environment | by_reference, log)

    def options(
        self, command: Sequence[str], environment: Mapping[str, str], resources: Resources
    ) -> tuple[list[str], dict[str, str]]:
        """For `docker create`, with the variables that it must find in its own environment."""
        settings = self.settings
        shm_bytes = max(settings.shm_bytes or SHARED_MEMORY_GIB << 30, resources.shm_gib << 30)
        # The container has only its own GPUs, and counts them from 0.
        given = {name: value for name, value in environment.items() if not name.endswith("_VISIBLE_DEVICES")}
        # Without this, a host whose default runtime is NVIDIA's would add every GPU that the image asks for.
        given |= {"NVIDIA_VISIBLE_DEVICES": "void"} if self.client.is_podman or not resources.gpus else {}
        given = {name: value for name, value in given.items() if self.variables.get(name) != value}
        by_reference = {name: value for name, value in given.items() if not _CLIENTS_OWN.fullmatch(name)}
        options = [
            *("--rm", "--interactive", "--pull=never", "--stop-timeout=0", f"--label=autotune.owner={os.getpid()}"),
            # On the host's network, the engine's own loopback port needs no publishing and passes no proxy.
            *("--network=host", "--pids-limit=-1", "--log-driver=none", "--no-healthcheck"),
            # Under SELinux the mounts would be refused, and relabelling them would change the user's files.
            "--security-opt=label=disable",
            "--ipc=host" if settings.ipc_host else f"--shm-size={shm_bytes}",
            *(f"--ulimit={limit}" for limit in settings.ulimits),
            *([f"--workdir={settings.workdir}"] if settings.workdir else []),
            *self._gpu_options([gpu.uuid for gpu in resources.gpus]),
            *(_mount_option(mount) for mount in self._mounts(resources)),
            *(f"--env={name}" if name in by_reference else f"--env={name}={value}" for name, value in given.items()),
            *("--entrypoint=python3", self.image_id, "-I", "-S", _INIT_MOUNT, ",".join(map(str, resources.cores))),
        ]
        unset = [word for name in sorted(self.variables.keys() - environment.keys()) for word in ("-u", name)]
        return [*options, *(["env", *unset] if unset else []), *command], by_reference

    def _gpu_options(self, names: list[str]) -> list[str]:
        """By UUID: under Slurm, a job counts its GPUs from 0, and the runtime counts all the machine's."""
        if self.client.is_podman:
            return [f"--device=nvidia.com/gpu={name}" for name in names]
        return [f'--gpus="device={",".join(names)}"'] if names else []  # Docker reads this value as CSV.

    def _mounts(self, resources: Resources) -> list[Mount]:
        """A path under one of the user's mounts means what that holds, whatever the host has by the same name."""
        theirs = [Path(mount.target) for mount in self.settings.mounts]
        named = [each for each in resources.named if not any(map(Path(each.target).is_relative_to, theirs))]
        volume = f"autotune-cache-{self.image_id.removeprefix('sha256:')[:12]}"
        lasting = [Mount(source=volume, target=self.cache)] if self.cache else []
        init = Mount(source=str(_INIT), target=_INIT_MOUNT, read_only=True)
        every = [init, *lasting, *named, *self.settings.mounts, *resources.mounts]  # For each target, the last counts.
        return list({os.path.normpath(mount.target): mount for mount in every}.values())


def _mount_option(mount: Mount) -> str:
    """Both runtimes read this as CSV, so a path may hold commas and colons."""
    kind = "bind" if mount.source.startswith("/") else "volume"
    fields = [f"type={kind}", f"source={mount.source}", f"target={mount.target}", *["readonly"] * mount.read_only]
    quoted = (each.replace('"', '""').join('""') if re.search('[,"\n]', each) else each for each in fields)
    return f"--mount={','.join(quoted)}"
