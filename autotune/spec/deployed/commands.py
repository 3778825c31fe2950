"""Looks through wrappers, shells and containers for the engine that a command starts."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import dropwhile, pairwise
from pathlib import PurePosixPath

from autotune.spec.deployed import docker
from autotune.spec.deployed.launchers import entrypoint, launched, mentions_engine
from autotune.spec.deployed.shell import follow
from autotune.spec.deployed.site import FileReading, Gpus, Site
from autotune.spec.deployed.text import Edit, Text, Word
from autotune.spec.files import read_text

_SHELLS = {"sh", "bash", "dash", "zsh", "ash"}
# Each runs the command that follows its own options.
_WRAPPERS = {
    *("env", "exec", "command", "nohup", "setsid", "time", "timeout", "stdbuf", "unbuffer", "flock", "screen"),
    *("sudo", "doas", "gosu", "runuser", "nice", "ionice", "chrt", "taskset", "numactl", "prlimit"),
    *("tini", "dumb-init", "catatonit", "srun", "systemd-run", "opentelemetry-instrument", "ddtrace-run"),
    *("uv", "uvx", "conda", "mamba", "micromamba", "pixi", "poetry", "pipenv", "pdm", "pipx"),
    *("su", "tmux", "sbatch", "apptainer", "singularity"),
}
# These only speak of a command.
_QUOTERS = {"echo", "printf", "pkill", "pgrep", "grep"}
# These do the same whatever an engine's variables are.
_HOUSEKEEPING = {*_QUOTERS, "mkdir", "rm", "ls", "cat", "tee", "date", "sleep", "wait", "trap", "ulimit", "exit"}
_MAX_WRAPPER_WORDS = 200
SLURM_GPUS = r"--gres[= ]gpu:(?:[A-Za-z][\w.-]*:)?|--gpus(?:-per-node|-per-task)?[= ](?:[A-Za-z][\w.-]*:)?|-G ?"


def start(reading: FileReading, site: Site) -> None:
    """Adds the engines that `site.words` start to the reading."""
    reading.step()
    words = site.words
    program = _program(words[0])
    if launched(words):
        reading.sites += [] if {"--help", "-h"} & {word.value.partition("=")[0] for word in words} else [site]
    elif program in _SHELLS and (flag := _command_flag(words)):
        _follow_word(reading, site, words[flag + 1], words[flag + 2 :])
    elif script := _script(site):
        path, text, arguments = script
        with reading.forgiving(path, text.value):
            follow(text, arguments, reading, site.noting(f"The engine's command is in {path}."), start)
    elif docker.is_run(words):
        start_container(reading, *docker.read_run(reading, site))
    elif program in _WRAPPERS and (inner := _wrapped(site)):
        start(reading, _unwrapped(site, inner))
    elif program in _WRAPPERS and (
        line := next((w for w in words if " " in w.value and mentions_engine(w.value)), None)
    ):
        line = line.after(line.value.index("=") + 1) if line.value.startswith("--") and "=" in line.value else line
        _follow_word(reading, replace(site, wrappers=(*site.wrappers, program)), line, ())
    else:
        reading.others.append(_named(words[0]) if words[0].unknown else _shown(words))
        reading.neighbours += [] if program in _HOUSEKEEPING else [site]


def start_container(reading: FileReading, site: Site, own_entrypoint: bool) -> None:
    """`site.words` are the whole command only if the file names an entrypoint, or the image has none."""
    assert site.image
    before, others, neighbours = len(reading.sites), len(reading.others), len(reading.neighbours)
    if site.words:
        start(reading, site)
    if len(reading.sites) > before:
        return
    first, is_likely = entrypoint(site.image.value, site.words)
    if first and not own_entrypoint:
        del reading.neighbours[neighbours:]
        reading.sites.append(replace(site, words=(*first, *site.words), is_guessed=True, is_likely=is_likely))
    else:
        reading.neighbours.append(site)
    reading.others[others:] = [
        " ".join([_named(site.image), *(f"with {each}" for each in reading.others[others:][-1:])])
    ]


def _follow_word(reading: FileReading, site: Site, script: Word, arguments: Sequence[Word]) -> None:
    """What could not be filled in is still spelled $NAME. In single quotes, the inner shell would take it for text."""

    def doubted(word: Word) -> Word:
        is_open = not word.unknown and re.search(r"\$[\w{(]|%[a-zA-Z]", word.value)
        return replace(word, text=replace(word.text, unknown=script.unknown)) if is_open else word

    before = len(reading.sites)
    follow(replace(script.text, unknown=None), arguments, reading, site, start)
    reading.sites[before:] = [replace(each, words=tuple(map(doubted, each.words))) for each in reading.sites[before:]]


def _script(site: Site) -> tuple[str, Text, Sequence[Word]] | None:
    """A script that the command runs, if the manifest or this machine has it. Its arguments begin with $0."""
    words = site.words
    if _program(words[0]) in _SHELLS:
        words = tuple(dropwhile(lambda word: word.value.startswith("-"), words[1:]))
    name = words[0].value if words else ""
    if name in site.files:
        return name, site.files[name], words
    path = site.on_host(name) if name.endswith(".sh") else None
    if path and os.access(path, os.R_OK) and path.is_file():
        return (
            name,
            Text.plain(read_text(path, "script")),
            (words[0] if site.container else Word.plain(str(path)), *words[1:]),
        )
    return None


def _wrapped(site: Site) -> int:
    """Where the wrapped command begins, so that no wrapper's own options need be known."""
    for number, word in enumerate(site.words[1:_MAX_WRAPPER_WORDS], 1):
        if _program(word) in _QUOTERS:
            break
        if _leads_on(site.words[number:], site):
            return number
    return 0


def _named(word: Word) -> str:
    return f"{word.value} ({word.unknown})" if word.unknown else word.value


def _program(word: Word) -> str:
    return PurePosixPath(word.value).name


def _shown(words: Sequence[Word]) -> str:
    """Without arguments, which may be secrets, unless it is a script's name."""
    if words[0].value == "eval":
        return " ".join(["eval", *(f"({word.unknown})" for word in words if word.unknown)])
    return " ".join([words[0].value, *(word.value for word in words[1:2] if word.value.endswith((".sh", ".py")))])


def _command_flag(words: Sequence[Word]) -> int:
    return next((n for n, word in enumerate(words[:-1]) if re.fullmatch(r"-[a-z]*c[a-z]*", word.value)), 0)


def _leads_on(words: Sequence[Word], site: Site) -> bool:
    program = _program(words[0])
    if "=" in words[0].value or words[0].value.startswith("-"):
        return False
    is_shell = program in _SHELLS or words[0].value in site.files or program.endswith(".sh")
    return bool(launched(words) or is_shell or docker.is_run(words) or program in _WRAPPERS)


def _unwrapped(site: Site, inner: int) -> Site:
    program, options = _program(site.words[0]), site.words[1:inner]
    values, environment = [word.value for word in options], dict(site.environment)
    if program == "sudo" and not any(re.match(r"-\w*E|--preserve-env", value) for value in values):
        environment, site = {}, replace(site, unseen=None, add_variable=partial(_through_env, site.words[inner]))
    if program == "env":
        unset = {name for option, name in pairwise(values) if option in ("-u", "--unset")}
        environment = {name: word for name, word in environment.items() if name not in unset and "-i" not in values}
    if program in ("env", "sudo"):
        environment |= dict(filter(None, (word.assignment() for word in options)))
    if any(value.startswith("--container-image") for value in values):
        site = site.noting("The image that srun starts is left out. Give it with --image to tune in it.")
    gpus = list(site.gpus)
    for option, word in zip(["", *values], options if program == "srun" else (), strict=False):
        is_value = option in ("--gres", "--gpus", "--gpus-per-node", "--gpus-per-task", "-G")
        gpus += Gpus.counted(word, r"(?:[A-Za-z][\w.-]*:)*" if is_value else SLURM_GPUS)
    wrappers = site.wrappers if program in ("env", "exec", "command") else (*site.wrappers, program)
    return replace(site, words=site.words[inner:], environment=environment, wrappers=wrappers, gpus=tuple(gpus))


def _through_env(command: Word, name: str, value: str) -> list[Edit]:
    """sudo passes on only those variables that stand after it."""
    place = command.place
    return [Edit(place.start, place.start, f"env {place.escape(f'{name}={value}')} ")] if place else []
