"""What every format has to say, worked out once."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from autotune.engines import ENGINES
from autotune.engines.base import LOOPBACK, Engine
from autotune.errors import InputError
from autotune.export.balancer import SESSION_HEADER
from autotune.export.fleet import demand_notes
from autotune.export.promise import promise_words
from autotune.export.protections import Protections
from autotune.records import Config, Installed, Knobs
from autotune.search.goal import Goal
from autotune.spec.deployed.record import SHARED_MEMORY_GIB, Deployed, Mount
from autotune.spec.limits import parse_limits
from autotune.store.manifest import CHAMPION
from autotune.store.result import Deployment, Result

MODEL_MOUNT, CACHE_MOUNT = "/model", "/root/.cache"
_UNMEASURED_START_S = 300
_DOWNLOAD_S_PER_GIB = 20
_COLD_COMPILE_S = 1200
_RELEASE = re.compile(r"(\d+(?:\.\d+)+(?:\.post\d+)?)(?:\+(cu\d+))?")


@dataclass(frozen=True)
class Instance:
    gpus: list[str]
    port: int


@dataclass(frozen=True)
class Recipe:
    result: Result
    deployment: Deployment
    host: str = LOOPBACK
    asked_port: int | None = None
    asked_image: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w:][\w.:-]*", self.host, re.ASCII):
            raise InputError(f"host: {self.host!r} is not an address. Write 127.0.0.1, 0.0.0.0 or a host's own.")
        if self.port < 1 or self.replicas[-1].port > 65535:
            raise InputError(f"port: {self.port} is out of range, or leaves no ports for the replicas. Try 8000.")
        if self.asked_image is not None and not re.fullmatch(r"\w[\w./:@-]*", self.asked_image, re.ASCII):
            raise InputError(f"image: {self.asked_image!r} is not an image's name. Write NAME:TAG.")

    @property
    def engine(self) -> Engine:
        return ENGINES[self.deployment.engine]

    @property
    def deployed(self) -> Deployed | None:
        return self.result.manifest.spec.deployed

    @cached_property
    def protections(self) -> Protections:
        return Protections.of(self.deployed, self.engine.name)

    @property
    def was_inside(self) -> bool:
        """Whether the study ran in the baseline's own container."""
        return self.result.manifest.spec.runtime == "host"

    @property
    def shared_memory_gib(self) -> int:
        """The size of /dev/shm that the trial had."""
        container = self.deployed and self.deployed.container
        own_gib = math.ceil(container.shm_bytes / 2**30) if container and container.shm_bytes else SHARED_MEMORY_GIB
        return max(own_gib, self.engine.shm_gib(self.flags))

    @property
    def installed(self) -> Installed:
        return self.result.manifest.installed(Config(self.engine.name, self.deployment.knobs))

    @property
    def ready_path(self) -> str:
        return self.engine.ready_path_at(self.installed.version)

    @property
    def port(self) -> int:
        return self.engine.default_port if self.asked_port is None else self.asked_port

    @property
    def reachable_host(self) -> str:
        """Where a process on the same machine finds a server that listens on `host`."""
        return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.host, self.host)

    @property
    def is_local(self) -> bool:
        return self.deployment.checkpoint.startswith("/")

    @property
    def is_sticky(self) -> bool:
        """Whether a conversation gains by staying on its replica, which has its history in the prefix cache."""
        return self.result.manifest.has_conversations

    @property
    def model_name(self) -> str:
        return _short(self.result.model)

    @property
    def name(self) -> str:
        """Fit to name a container, a unit or a Kubernetes Service, and the same whichever engine wins."""
        slug = re.sub(r"[^a-z0-9]+", "-", PurePosixPath(self.result.model).name.lower()).strip("-")
        return f"serve-{slug[:40]}".rstrip("-")

    @cached_property
    def machines(self) -> list[int]:
        """The number of replicas on each machine."""
        return self.result.replicas_by_node(self.deployment)

    @property
    def port_step(self) -> int:
        """From one replica's port to the next, so that the further ports that each takes do not overlap."""
        return max(len(self.engine.side_ports(self.flags)), 1)

    @cached_property
    def replicas(self) -> list[Instance]:
        """The replicas of the largest machine. If there are several, their balancer takes `port`."""
        count, size = self.machines[0], self.deployment.gpus_per_replica
        first = self.port + (count > 1)
        measured = max(self.result.manifest.gpu_names, key=len, default=[])
        names = measured if len(measured) >= count * size else list(map(str, range(count * size)))
        return [Instance(names[n * size :][:size], first + n * self.port_step) for n in range(count)]

    @property
    def environment(self) -> dict[str, str]:
        return self.deployment.environment | self.protections.environment

    @property
    def host_environment(self) -> dict[str, str]:
        """The variables of an engine outside a container. A single replica is told its GPUs, unless they come first."""
        only, *others = self.replicas
        are_first = only.gpus == list(map(str, range(len(only.gpus))))
        visible = {} if others or are_first else {"CUDA_VISIBLE_DEVICES": ",".join(only.gpus)}
        return self.installed.host_paths | self.environment | visible

    @property
    def measured_flags(self) -> Knobs:
        address = (self.engine.host_flag, self.engine.port_flag)
        return {name: value for name, value in self.deployment.flags.items() if name not in address}

    @property
    def flags(self) -> Knobs:
        return self.measured_flags | self.protections.flags

    @property
    def mounts(self) -> list[Mount]:
        """What a container needs for the files that its flags name."""
        named = {name: value for name, value in self.flags.items() if name != self.engine.served_name_flag}
        paths = {str(value): name for name, value in named.items() if re.fullmatch(r"/[^:,]+", str(value))}
        paths |= dict.fromkeys(self.protections.tls, "")
        if not (self.deployed and self.deployed.container):
            return [Mount(source=path, target=path, read_only="dir" not in name) for path, name in paths.items()]
        mounts = self.deployed.container.mounts
        return [each for each in mounts if any(PurePosixPath(path).is_relative_to(each.target) for path in paths)]

    def argv(self, port: int) -> list[str]:
        """The command of one replica. Its last word is the port."""
        return self.engine.argv(self.deployment.command[0], self.deployment.checkpoint, self.flags, self.host, port)

    @property
    def container_argv(self) -> list[str]:
        engine, model, flags = self.engine, MODEL_MOUNT if self.is_local else self.deployment.checkpoint, self.flags
        if model != self.result.model and flags.get(engine.served_name_flag) in (None, self.result.model):
            flags[engine.served_name_flag] = self.model_name
        executable = self.installed.executable if self.installed.image and not self.asked_image else engine.name
        return engine.argv(executable, model, flags, "0.0.0.0", engine.default_port)

    def readiness_argv(self, host: str, port: int) -> list[str]:
        """Every engine brings a Python, and unlike curl and urllib this asks no proxy."""
        kind, trust = ("HTTPS", ", context=ssl._create_unverified_context()") if self.protections.tls else ("HTTP", "")
        code = (
            f'import ssl, sys, http.client as h; c = h.{kind}Connection("{host}", int(sys.argv[1]), timeout=5{trust}); '
            f'c.request("GET", "{self.ready_path}"); sys.exit(c.getresponse().status != 200)'
        )
        return ["python3", "-c", code, str(port)]

    @property
    def start_limit_s(self) -> int:
        """The measured start may have had warm caches, and had no download to wait for."""
        memory = self.result.trial(self.deployment.trial).memory
        weights_gib = memory.weights_gib * max(self.deployment.gpus_per_replica, 1) if memory else 0
        download_s = 0 if self.is_local else _DOWNLOAD_S_PER_GIB * weights_gib
        return (
            10 * math.ceil((60 + 3 * (self.deployment.startup_s or _UNMEASURED_START_S) + download_s) / 10)
            + _COLD_COMPILE_S
        )

    @property
    def _release(self) -> re.Match[str] | None:
        """The engines' own images are releases, built for GPUs."""
        return _RELEASE.fullmatch(self.installed.version) if self.deployment.gpus_per_replica else None

    @property
    def image(self) -> str:
        if self.asked_image:
            return self.asked_image
        if self.installed.image:
            return self.installed.image.pinned
        if self.was_inside and self.deployed and self.deployed.image and self.deployed.engine == self.engine.name:
            return self.deployed.image
        if self._release:
            return f"{self.engine.image}:{self.engine.image_tag(self._release[1])}"
        return f"localhost/{self.engine.name}:{re.sub(r'[^A-Za-z0-9.]', '-', self.installed.version)}"

    def notes(self, one_machine: bool = True) -> list[str]:
        """The comments at the head of an exported file."""
        return self.result_notes(one_machine) + self.secret_notes()

    def result_notes(self, one_machine: bool = False) -> list[str]:
        result, deployment, manifest = self.result, self.deployment, self.result.manifest
        size = deployment.gpus_per_replica
        notes = [
            f"{self.model_name} on {self.engine.name} {self.installed.version}: "
            f"trial {deployment.trial} of the autotune study {result.study.name}.",
            f"{deployment.replicas} replica{'s' * (deployment.replicas > 1)} "
            + (f"with {size} x {manifest.device} per replica." if size else "on the CPU."),
            self._capacity(),
            *self._standing(),
            *(note.text for note in manifest.notes if note.key == CHAMPION),
            *demand_notes(deployment, self.machines if one_machine else []),
        ]
        if image := self.installed.image:
            notes.append(f"It was measured in the image {image.name}.")
        if deployment.checkpoint != result.model:
            notes.append(f"It loads the checkpoint {_short(deployment.checkpoint)}, under the name of the model.")
        if result.verdict == "unfinished":
            notes.append("The study is unfinished, so a better configuration may yet be found.")
        if deployment.probe and not deployment.confirmations:
            notes.append("These figures are unconfirmed: they come from one launch in the search, and may be too high.")
        if deployment.lossy:
            notes.append("This configuration is lossy: it lowers precision, so its answers can differ.")
        notes += [f"Warning: {warning}" for warning in result.warnings]
        if one_machine and self.is_sticky and len(self.replicas) > 1:
            notes.append(f"nginx keeps a conversation on one replica if its client sends the header {SESSION_HEADER}.")
        if side := self.engine.side_ports(self.flags):
            notes.append(f"A replica also takes the loopback ports {side[0]} to {side[-1]} above its own.")
        if one_machine and len(machines := self.machines) > 1 and not deployment.fleet:
            notes.append(f"The study used {len(machines)} machines. Run this on each, and spread requests over them.")
            if machines[-1] < machines[0]:
                notes.append(f"They hold {', '.join(map(str, machines))} replicas, so start fewer on the smaller ones.")
        if one_machine and len(set(map(tuple, manifest.gpu_names))) > 1:
            notes.append("The GPUs named here are those of the largest machine. The others gave the study other ones.")
        return notes

    def secret_notes(self) -> list[str]:
        notes, required, tls = [], self.protections.required, self.protections.tls
        if required:
            notes.append(f"It does not start without these variables, which are not stored: {', '.join(required)}.")
        if tls:
            notes.append(f"It speaks TLS as the baseline did, with the certificate {tls[0]} and the key {tls[1]}.")
        return notes

    def container_notes(self) -> list[str]:
        notes, build = [], f"{self.engine.name} {self.installed.version}"
        if self.is_local and self.deployment.checkpoint != self.result.model:
            notes.append(f"The files to mount are those of {_short(self.deployment.checkpoint)}.")
        if image := self.installed.image:
            if image.pinned == image.id and not self.asked_image:
                notes.append("The image has no digest, so its id stands in. To use it elsewhere, push it.")
        elif not self.asked_image and not self._release:
            notes.append(f"No image is known to match this build of {build}. Build {self.image}, or use --image.")
        elif not self.asked_image and self._release and self._release[2]:
            notes.append(f"The image is the same release as {build}, but may be built for another CUDA.")
        if paths := [name for name, value in self.flags.items() if re.search(r"""["'=]/\w""", str(value))]:
            notes.append(f"These flags hold paths of the measured machine. Mount them: {', '.join(paths)}.")
        if paths := [name for name, value in self.deployment.environment.items() if value.startswith("/")]:
            notes.append(f"These variables name paths. Check that the container has them: {', '.join(paths)}.")
        if left_out := [name for name in self.installed.host_paths if name not in self.deployment.environment]:
            notes.append(f"These variables of the measured machine are left out of a container: {', '.join(left_out)}.")
        return notes

    def _standing(self) -> list[str]:
        """What the verdict says of it."""
        result, gain = self.result, self.result.gain
        if self.deployment.trial == result.manifest.baseline:
            kept = ": no candidate was clearly better" if result.verdict == "no_clear_gain" else ""
            return [f"This is the baseline{kept}."]
        if self.deployment.trial != result.outcome.winner:
            return [f"This is not the winner, which is trial {result.outcome.winner}."] * (result.verdict == "better")
        if gain and result.verdict == "better" and self.deployment.confirmations:
            return [f"Gain over the baseline: {gain.ratio:.2f}x, 95% interval {gain.low:.2f}x to {gain.high:.2f}x."]
        return []

    def _capacity(self) -> str:
        deployment, limits = self.deployment, self.result.manifest.limits
        if deployment.probe is None:
            return "This trial failed, or broke the limits at every load."
        if deployment.promise:
            promised = promise_words(deployment.promise, self.result.manifest.spec.pattern, bool(limits))
            if (measured_on := self.result.trial(deployment.trial).replicas) > 1:
                promised += f" One replica serves {deployment.promise.requests_per_s / measured_on:.3g} requests/s."
            if deployment.fleet:
                promised = f"The study measured {measured_on} of them. {promised}"
            return f"{promised} The limits: {limits}." if limits else promised
        items = "output tokens" if self.result.manifest.task == "generate" else "inputs"
        measured = (
            f"Measured: {deployment.output_tok_per_s or 0:,.5g} {items}/s in all, "
            f"at a load of {deployment.probe.load:g} ({self.result.load_unit}) per replica"
        )
        if not limits:
            return f"{measured}."
        held = Goal(limits=tuple(parse_limits(limits))).meets(deployment.probe)
        return f"{measured}, {'within' if held else 'OUTSIDE'} the limits {limits}."


def _short(checkpoint: str) -> str:
    """A folder's path means nothing on another machine."""
    return PurePosixPath(checkpoint).name if checkpoint.startswith("/") else checkpoint
