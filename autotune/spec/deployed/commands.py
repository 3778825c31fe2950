"""Looks through wrappers, shells and containers for the engine that a command starts."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import PurePosixPath

from autotune.spec.deployed import docker
from autotune.spec.deployed.launchers import entrypoint, launched
from autotune.spec.deployed.shell import follow
from autotune.spec.deployed.site import Gpus, Reading, Site
from autotune.spec.deployed.text import Edit, Word

_SHELLS = {"sh", "bash", "dash", "zsh", "ash"}
# Each runs the command that follows its own options.
_WRAPPERS = {
    *("env", "exec", "command", "nohup", "setsid", "time", "timeout", "stdbuf", "unbuffer", "flock", "screen"),
    *("sudo", "doas", "gosu", "runuser", "nice", "ionice", "chrt", "taskset", "numactl", "prlimit"),
    *("tini", "dumb-init", "catatonit", "srun", "systemd-run", "opentelemetry-instrument", "ddtrace-run"),
    *("uv", "uvx", "conda", "mamba", "micromamba", "pixi", "poetry", "pipenv", "pdm", "pipx"),
}
SLURM_GPUS = r"--gres[= ]gpu:(?:[A-Za-z][\w.-]*:)?|--gpus(?:-per-node|-per-task)?[= ](?:[A-Za-z][\w.-]*:)?|-G ?"


def start(reading: Reading, site: Site) -> None:
    """Adds the engines that `site.words` start to the reading."""
    reading.step()
    words = site.words
    program = _program(words[0])
    if launched(words):
        reading.sites.append(site)
    elif program in _SHELLS and (flag := _command_flag(words)):
        script = words[flag + 1]
        # What an outer shell or Kubernetes could not fill in is still spelled $NAME, and is found again there.
        follow(replace(script.text, unknown=None), list(words[flag + 3 :]), reading, site, start)
    elif held := next((n for n, word in enumerate(words[:3], 1) if word.value in site.files), 0):
        follow(site.files[words[held - 1].value], list(words[held:]), reading, site, start)
    elif docker.is_run(words):
        start_container(reading, *docker.read_run(reading, site))
    elif program in _WRAPPERS and (inner := next((n for n in range(1, len(words)) if _leads_on(words[n:], site)), 0)):
        start(reading, _unwrapped(site, inner))
    else:
        reading.others.append(f"{words[0].value} ({words[0].unknown})" if words[0].unknown else _shown(words))


def start_container(reading: Reading, site: Site, own_entrypoint: bool) -> None:
    """`site.words` are the whole command only if the file names an entrypoint, or the image has none."""
    assert site.image
    before, others = len(reading.sites), len(reading.others)
    if site.words:
        start(reading, site)
    if len(reading.sites) > before:
        return
    if not own_entrypoint and (first := entrypoint(site.image.value, site.words)):
        reading.sites.append(replace(site, words=(*first, *site.words), is_guessed=True))
    reading.others[others:] = [" ".join([site.image.value, *(f"with {each}" for each in reading.others[others:][-1:])])]


def _program(word: Word) -> str:
    return PurePosixPath(word.value).name


def _shown(words: Sequence[Word]) -> str:
    """Without arguments, which may be secrets, unless it is a script's name."""
    return " ".join([words[0].value, *(word.value for word in words[1:2] if word.value.endswith((".sh", ".py")))])


def _command_flag(words: Sequence[Word]) -> int:
    return next((n for n, word in enumerate(words[:-1]) if re.fullmatch(r"-[a-z]*c[a-z]*", word.value)), 0)


def _leads_on(words: Sequence[Word], site: Site) -> bool:
    program = _program(words[0])
    if "=" in words[0].value or words[0].value.startswith("-"):
        return False
    is_shell = program in _SHELLS or words[0].value in site.files
    return bool(launched(words) or is_shell or docker.is_run(words) or program in _WRAPPERS)


def _unwrapped(site: Site, inner: int) -> Site:
    program, options = _program(site.words[0]), site.words[1:inner]
    values, environment = [word.value for word in options], dict(site.environment)
    if program == "sudo" and not any(re.match(r"-\w*E|--preserve-env", value) for value in values):
        environment, site = {}, replace(site, add_variable=partial(_through_env, site.words[inner]))
    if program == "env":
        unset = {name for option, name in pairwise(values) if option in ("-u", "--unset")}
        environment = {name: word for name, word in environment.items() if name not in unset and "-i" not in values}
    if program in ("env", "sudo"):
        environment |= dict(filter(None, (word.assignment() for word in options)))
    gpus = list(site.gpus)
    for option, word in zip(["", *values], options if program == "srun" else (), strict=False):
        is_value = option in ("--gres", "--gpus", "--gpus-per-node", "--gpus-per-task", "-G")
        gpus += Gpus.counted(word, r"(?:[A-Za-z][\w.-]*:)*" if is_value else SLURM_GPUS)
    wrappers = site.wrappers if program in ("env", "exec", "command") else (*site.wrappers, program)
    return replace(site, words=site.words[inner:], environment=environment, wrappers=wrappers, gpus=tuple(gpus))


def _through_env(command: Word, name: str, value: str) -> Edit | None:
    """sudo passes on only those variables that stand after it."""
    place = command.place
    return place and Edit(place.start, place.start, f"env {place.escape(f'{name}={value}')} ")
