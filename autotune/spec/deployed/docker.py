"""`docker run` and `podman run`."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath

from autotune.errors import InputError
from autotune.spec.deployed.record import Container, Mount
from autotune.spec.deployed.site import FileReading, Gpus, Site, resized
from autotune.spec.deployed.text import Edit, Word

# Every other option takes a value.
_SWITCHES = {
    *("detach", "interactive", "tty", "rm", "init", "privileged", "publish-all", "read-only", "quiet", "replace"),
    *("no-healthcheck", "oom-kill-disable", "sig-proxy", "disable-content-trust", "use-api-socket", "env-host", "rmi"),
    *("http-proxy", "no-hosts", "no-hostname", "read-only-tmpfs", "rootfs", "tls-verify", "unsetenv-all", "passwd"),
}
_SHORT = {
    **{"d": "detach", "i": "interactive", "t": "tty", "P": "publish-all", "q": "quiet"},
    **{"e": "env", "v": "volume", "p": "publish", "w": "workdir", "u": "user", "m": "memory"},
    **{"h": "hostname", "l": "label", "a": "attach", "c": "cpu-shares"},
}
# These say how the container is managed, and change nothing for the engine.
_IDLE = {"detach", "interactive", "tty", "rm", "init", "quiet", "replace", "name", "restart", "label", "pull"}
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
# Through these a container controls its host, as --privileged would let it.
_HOST = re.compile(r"/$|/(dev|proc|sys|run|var/run)(/|$)|.*\.sock$")


@dataclass
class Settings:
    """A container's settings, as they are gathered from a command or a manifest."""

    folder: Path
    shm_bytes: int | None = None
    ipc_host: bool = False
    mounts: list[Mount] = field(default_factory=list)
    ulimits: list[str] = field(default_factory=list)
    workdir: str | None = None
    secrets: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def mount(self, source: str, target: str, read_only: bool, unknown: str | None = None) -> None:
        if source.startswith((".", "~", "/")):
            source = os.path.normpath(self.folder / os.path.expanduser(source))  # noqa: PTH111  It never raises.
        if source == target == "/dev/shm":
            self.ipc_host = True
        elif unknown or not source or not target.startswith("/") or _HOST.match(source):
            self.left_out.append(f"the mount of {target}" + (f" ({unknown})" if unknown else ""))
        else:
            self.mounts.append(Mount(source=source, target=target, read_only=read_only))

    def volume(self, word: Word) -> None:
        """SOURCE:TARGET:OPTIONS."""
        source, target, options = [*word.value.split(":"), "", ""][:3]
        self.mount(source if target else "", target or source, "ro" in options.split(","), word.unknown)

    def shared_memory(self, word: Word) -> None:
        match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmgt]?)i?b?", word.known("The shared memory").lower())
        if not match:
            raise InputError(f"{word.value!r} is not a size of shared memory. Write it as 16g.")
        self.shm_bytes = int(float(match[1]) * 1024 ** _UNITS[match[2]])

    def record(self) -> Container:
        fields = {name: getattr(self, name) for name in Container.model_fields}
        return Container.model_validate(fields | {"left_out": list(dict.fromkeys(self.left_out))})


def is_run(words: Sequence[Word]) -> int:
    """How many words say `docker run`; 0 if these do not."""
    if PurePosixPath(words[0].value).name not in ("docker", "podman", "nerdctl", "nvidia-docker"):
        return 0
    values = [word.value for word in words[:12]]
    found = next((n for n, value in enumerate(values) if value in ("run", "create")), 0)
    others = {"compose", "exec", "network", "volume", "pod", "secret"}
    return found + 1 if found and not others & set(values[:found]) else 0


def passed_on(name: str, reading: FileReading) -> Word:
    """A variable that the container is to get from whoever starts it."""
    return Word(text) if (text := reading.ambient.get(name)) else Word.plain(f"${name}", f"${name} is not set")


def read_run(reading: FileReading, site: Site) -> tuple[Site, bool]:
    """The container, and whether the command names its entrypoint."""
    words = list(site.words[is_run(site.words) :])
    settings, environment, gpus, cdi = Settings(site.folder), dict[str, Word](), list[Gpus](), list[Word]()
    sizes: list[Word] = []
    entrypoint, name, from_files = list[Word](), site.name, dict[str, Word]()
    for option, word in _options(words):
        match option:
            case "env" if assignment := word.assignment():
                environment[assignment[0]] = assignment[1]
            case "env":
                variable = word.known("The name of a variable")
                environment[variable] = site.environment.get(variable) or passed_on(variable, reading)
            case "env-file":
                from_files |= reading.env_file(site.folder / word.value)
            case "volume":
                settings.volume(word)
            case "mount":
                _mount(settings, word)
            case "shm-size":
                settings.shared_memory(word)
                sizes = [word]
            case "ipc" if word.value == "host":
                settings.ipc_host = True
            case "ulimit":
                settings.ulimits.append(word.known("A ulimit"))
            case "workdir":
                settings.workdir = word.known("The working folder")
            case "entrypoint":
                entrypoint = _entrypoint(word)
            case "name":
                name = word.value
            case "gpus":
                gpus += Gpus.counted(word, "(?:count=)?") or Gpus.listed(word, "device=")
            case "device" if word.value.startswith("nvidia.com/gpu="):
                cdi += [word] if word.value != "nvidia.com/gpu=all" else []
            case _ if option not in _IDLE and (option, word.value) != ("runtime", "nvidia"):
                settings.left_out.append(f"--{option}")
    if not words:
        raise InputError("The `docker run` names no image. Add it after the options.")
    image, *arguments = words
    devices = tuple(word.value.partition("=")[2] for word in cdi)
    gpus += [Gpus(len(cdi), partial(_devices, reading.source, cdi, devices), devices)] if cdi else []
    add = partial(_add_option, reading.source, image)
    inner = replace(
        site,
        name=name,
        words=(*entrypoint, *arguments),
        environment=from_files | environment,
        add_variable=lambda name, value: add("-e", f"{name}={value}"),
        unseen=None,
        set_shared_memory=lambda gib: sizes[0].rewritten(f"{gib}g") if sizes else add("--shm-size", f"{gib}g"),
        image=image,
        container=settings.record(),
        gpus=(*site.gpus, *gpus),
    )
    return inner, bool(entrypoint)


def _options(words: list[Word]) -> Iterator[tuple[str, Word]]:
    """Takes them off the list, up to the image."""
    while words and words[0].value.startswith("-"):
        word = words.pop(0)
        if word.value == "--":
            return
        if word.value.startswith("--"):
            option, equals, _ = word.value[2:].partition("=")
            if equals or option in _SWITCHES:
                yield option, word.after(len(option) + 3)
            elif words:
                yield option, words.pop(0)
            continue
        for count, letter in enumerate(word.value[1:], 2):
            option = _SHORT.get(letter, letter)
            if option in _SWITCHES:
                yield option, word
            elif count < len(word.value) or words:
                yield option, word.after(count + (word.value[count] == "=")) if word.value[count:] else words.pop(0)
                break


def _entrypoint(word: Word) -> list[Word]:
    if word.value.startswith("["):  # Podman also takes a JSON list.
        return [Word.plain(each) for each in re.findall(r'"([^"]*)"', word.value)]
    return [word] if word.value else []


def _mount(settings: Settings, word: Word) -> None:
    fields = {key: value for key, _, value in (each.partition("=") for each in word.value.split(","))}
    source = fields.get("source") or fields.get("src") or ""
    target = fields.get("target") or fields.get("destination") or fields.get("dst") or ""
    settings.mount(source, target, fields.get("readonly", fields.get("ro")) in ("", "true", "1"), word.unknown)


def _add_option(source: str, image: Word, option: str, value: str) -> list[Edit]:
    if (place := image.place) is None:
        return []
    continued = re.search(r"[ \t]*\\\n[ \t]*\Z", source[: place.start])
    return [Edit(place.start, place.start, f"{option} {place.escape(value)}{continued[0] if continued else ' '}")]


def _devices(source: str, words: list[Word], names: Sequence[str], count: int) -> list[Edit]:
    """Podman takes one --device for each GPU. Those in the file go, and the new ones stand in place of the first."""
    places = [word.place for word in words if word.place]
    starts = [len(re.sub(r"(\s*\\\n)?[ \t]*(--device\s+)?\Z", "", source[: place.start])) for place in places]
    options = "".join(f" --device nvidia.com/gpu={name}" for name in resized(names, count))
    return [Edit(start, place.end, options * (start == starts[0])) for start, place in zip(starts, places, strict=True)]
