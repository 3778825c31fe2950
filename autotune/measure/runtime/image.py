"""Makes an image ready on this machine: pulls it, pins it, and asks its engine for the version and the flags."""

import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import structlog

from autotune.engines import ENGINES
from autotune.engines.locate import ASK_TIMEOUT_S, Found, flags_of, settings_of, version_said
from autotune.engines.toolchain import KERNEL_PACKAGES, Toolchain
from autotune.errors import AutotuneError
from autotune.measure.runtime.runtimes import Client, ContainerRuntime, Resources
from autotune.records import Image, Installed
from autotune.secrets import redact
from autotune.sizing.hardware import Gpu
from autotune.spec.deployed.record import Container, Mount

_SCRIPT, _SCRIPT_MOUNT = Path(__file__).with_name("image_script.py"), "/run/autotune-ask/image_script.py"
log = structlog.get_logger()


@dataclass(frozen=True)
class WantedImage:
    engine: str
    name: str
    # docker or podman; None for whichever works.
    runtime: str | None = None
    # The engine's command inside the image, if it is not the usual one.
    executable: str | None = None
    settings: Container = field(default_factory=Container)
    # What the name stood for on the first node, or when the study began.
    pin: Image | None = None
    # Whether to ask the registry what the tag stands for now, though the machine has an image of that name.
    pull: bool = False


@dataclass(frozen=True)
class ReadyImage:
    found: Found
    runtime: ContainerRuntime
    notes: list[str]


class _Facts(msgspec.Struct):
    executable: str | None
    version: str | None
    build: str | None
    cache: str | None
    has_workdir: bool
    missing: frozenset[str]


def make_ready(wanted: WantedImage, environment: Mapping[str, str], gpus: Sequence[Gpu]) -> ReadyImage:
    """A build for GPUs shows its help only if it sees one, so it is lent the first of `gpus`."""
    engine, client = ENGINES[wanted.engine], _client(wanted, environment)
    wanted, stale = _pulled_anew(client, wanted) if wanted.pull and not wanted.pin else (wanted, [])
    described = _fetched(client, wanted)
    image, config = wanted.pin or _pinned(wanted.name, described), described["Config"]
    variables = dict(each.partition("=")[::2] for each in config.get("Env") or [])
    mounts, notes = _mounts_here(client, wanted.settings.mounts)
    runtime = ContainerRuntime(
        client, described["Id"], variables, wanted.settings.model_copy(update={"mounts": mounts, "workdir": None})
    )
    settings, command = settings_of(engine, environment), wanted.executable or engine.name

    def ask(*argv: str, gpus: Sequence[Gpu] = ()) -> subprocess.CompletedProcess[str]:
        script = Mount(source=str(_SCRIPT), target=_SCRIPT_MOUNT, read_only=True)
        given = runtime.inherited(environment) | settings | {"HF_HUB_OFFLINE": "1"}
        return _run(runtime, argv, given, Resources(gpus, mounts=[script]))

    workdir = wanted.settings.workdir
    facts = _facts(
        ask("python3", _SCRIPT_MOUNT, engine.name, command, workdir or "/", *KERNEL_PACKAGES), wanted.name, client
    )
    if facts.executable is None:
        raise AutotuneError(
            f"The image {wanted.name} has no command {command}. "
            "Say which engine it holds, as in --image ENGINE=IMAGE, or give the command's place with --engine-path."
        )
    if not facts.has_workdir:
        notes.append(f"The working folder {workdir} is left out: neither {wanted.name} nor a mount has it.")
    with_workdir = runtime.settings.model_copy(update={"workdir": workdir if facts.has_workdir else None})
    runtime = replace(runtime, cache=facts.cache, settings=with_workdir)
    # This also fills the new volume with what the image has in that folder, before launches could race to do so.
    if (trial := ask("python3", "-c", "", gpus=gpus[:1])).returncode:
        remedy = "Check the NVIDIA Container Toolkit" if gpus else f"Check `{client.name} volume ls`"
        raise AutotuneError(f"{client.name} cannot start {wanted.name}: {_last_words(trial.stderr)}. {remedy}.")
    version = facts.version or version_said(lambda word: ask(command, word, gpus=gpus[:1]).stdout)
    where = f"{command} in {wanted.name}"
    flags = flags_of(
        engine, where, [described["Id"], command], lambda *words: ask(command, *words, gpus=gpus[:1]), environment
    )
    if not facts.cache:
        notes.append(f"The user of {wanted.name} has no home folder, so each launch compiles anew.")
    if (entrypoint := " ".join(config.get("Entrypoint") or [])) and engine.name not in entrypoint:
        notes.append(f"The entrypoint of {wanted.name} is left out, in trials and exports: {redact(entrypoint):.100}")
    installed = Installed(command, version, command == engine.name, settings, image)
    return ReadyImage(Found(installed, flags, facts.build, Toolchain(facts.missing)), runtime, stale + notes)


def _client(wanted: WantedImage, environment: Mapping[str, str]) -> Client:
    """The first that has the image, or else the first that works. Docker's command is often there without a daemon."""
    name = wanted.runtime
    names, working, problems = [name] if name else ["docker", "podman"], [], []
    for executable in filter(None, (shutil.which(each, path=environment.get("PATH")) for each in names)):
        client = Client(executable, False, dict(environment))
        if (answer := client.call("version")).returncode:
            problems.append(f"{executable} does not work: {_last_words(answer.stderr)}.")
        else:  # Some hosts have Podman under Docker's name, and that ignores --gpus without a word.
            working.append(replace(client, is_podman="podman" in client.call("--version").stdout.lower()))
    if working:
        return next((client for client in working if _described(client, wanted.name)), working[0])
    if problems:
        raise AutotuneError(f"{' '.join(problems)} Mend that for this user, or change --runtime.")
    raise AutotuneError(
        f"An image needs {' or '.join(names)}, which is not on PATH. "
        "Install it, or use --runtime host if you are already inside the image."
    )


def _pulled_anew(client: Client, wanted: WantedImage) -> tuple[WantedImage, list[str]]:
    """Pinned to what its tag stands for now; or as it was, with a note. One that was built here has no registry."""
    name, held = wanted.name, _described(client, wanted.name)
    # Docker has no digest for such an image, and Podman files it under localhost.
    if not held or "@" in name or _pinned(name, held).pinned.startswith(("sha256:", "localhost/")):
        return wanted, []
    log.info(f"Pulling the image {name} anew.")
    try:
        pulled = client.call("pull", "--quiet", name, timeout_s=None)
        if pulled.returncode == 0 and (described := _described(client, name)):
            return replace(wanted, pin=_pinned(name, described)), []
    finally:  # Production may start from this machine's tag, and must not be upgraded by a measurement.
        client.call("tag", held["Id"], name)
    why = _last_words(pulled.stderr)
    return wanted, [f"{name} could not be pulled anew, so this machine's copy was measured: {why}."]


def _fetched(client: Client, wanted: WantedImage) -> dict[str, Any]:
    """What the runtime knows of the image. One that is here already is not pulled, as with `docker run`."""
    pin = wanted.pin
    for reference in [pin.pinned, pin.id] if pin else [wanted.name]:
        if described := _described(client, reference):
            return described
    reference = pin.pinned if pin else wanted.name
    log.info(f"Pulling the image {reference}.")
    pulled = client.call("pull", "--quiet", reference, timeout_s=None)
    if pulled.returncode == 0 and (described := _described(client, reference)):
        return described
    raise AutotuneError(
        f"{client.name} cannot get the image {reference}: {_last_words(pulled.stderr)}. "
        f"Check that `{client.name} pull` works for it as this user, or load the image on each machine."
    )


def _described(client: Client, reference: str) -> dict[str, Any] | None:
    answer = client.call("image", "inspect", reference)
    return dict(msgspec.json.decode(answer.stdout)[0]) if answer.returncode == 0 else None


def _pinned(name: str, described: dict[str, Any]) -> Image:
    """Docker has no digest for an image that was built here and never pushed. Its id then stands in."""
    its_id = f"sha256:{described['Id'].removeprefix('sha256:')}"
    repository = re.sub(r":[^/]*$", "", name.partition("@")[0])
    digests = [each.partition("@") for each in described.get("RepoDigests") or []]
    # Podman spells a short name out, and Docker leaves its own registry off.
    ours = [
        f"{known}{name.removeprefix(repository)}@{digest}"
        for known, _, digest in digests
        if f"/{known}".endswith(f"/{repository}") or repository.endswith(f"/{known}")
    ]
    return Image(name, name if "@" in name else min(ours, default=its_id), its_id)


def _mounts_here(client: Client, mounts: Sequence[Mount]) -> tuple[list[Mount], list[str]]:
    """The user's mounts that this machine can give, and a note on each of the others."""
    kept, notes = [], []
    for mount in mounts:
        path = Path(mount.source)
        if path.is_absolute() and not (path.is_dir() or path.is_file()):
            notes.append(f"The mount at {mount.target} is left out: {path} is no file or folder here.")
        elif not path.is_absolute() and client.call("volume", "inspect", mount.source).returncode:
            notes.append(f"The mount at {mount.target} is left out: {client.name} has no volume {mount.source} here.")
        else:
            kept.append(mount)
    return kept, notes


def _facts(answer: subprocess.CompletedProcess[str], name: str, client: Client) -> _Facts:
    for line in answer.stdout.splitlines():
        if line.startswith('{"executable"'):
            return msgspec.json.decode(line, type=_Facts)
    raise AutotuneError(
        f"{client.name} cannot run Python in {name}: {_last_words(answer.stderr)}. "
        f"Check that `{client.name} run --rm --entrypoint python3 {name} -V` works."
    )


def _run(
    runtime: ContainerRuntime, argv: Sequence[str], environment: Mapping[str, str], resources: Resources
) -> subprocess.CompletedProcess[str]:
    """Under a guard like any launch, so that no way of ending us leaves the container. Both outputs come as one."""
    with tempfile.TemporaryFile() as output:
        process, until = runtime.start(argv, environment, output, resources), time.monotonic() + ASK_TIMEOUT_S
        try:
            while process.alive and time.monotonic() < until:
                time.sleep(0.05)
        finally:
            process.stop()
        output.seek(0)
        text = redact(output.read().decode(errors="replace"), environment)
    return subprocess.CompletedProcess(argv, 1 if process.exit_status is None else process.exit_status, text, text)


def _last_words(text: str) -> str:
    lines = [line for line in text.splitlines() if line.strip()] or ["it says nothing"]
    said = next((line for line in reversed(lines) if "error" in line.lower()), lines[-1])
    return redact(said).strip().rstrip(".")[:500]
