"""Tells what kind of file a text is, and finds the engines that it starts."""

import re
from pathlib import Path

from autotune.errors import InputError
from autotune.kube.formats.render import rendered
from autotune.spec.deployed.commands import SLURM_GPUS, start
from autotune.spec.deployed.compose import read_compose
from autotune.spec.deployed.kubernetes import read_kubernetes
from autotune.spec.deployed.launchers import LAUNCHERS
from autotune.spec.deployed.shell import follow
from autotune.spec.deployed.site import FileReading, Gpus, Site
from autotune.spec.deployed.systemd import read_unit
from autotune.spec.deployed.text import Text, Word
from autotune.spec.deployed.variables import unknown

_COMMENTS = re.compile(r"(?:\s*+(?:#(?!!)|;).*)*+\s*")
_YAML = re.compile(r"""---|%YAML|\{\{|(?:- +|\{\s*)?["']?[\w./-]+["']?[ \t]*:[\s"'{[]""")
_UNIT = re.compile(r"\[\w+\]")
_TEMPLATE = re.compile(r"(?m)^[^#\n]*?(\{\{-? *(?:\.Values|\.Release|\.Chart|include|toYaml|if |range )[^}\n]*)")
_SHOWN = 6


def tidied(source: str) -> str:
    """Without what copying from a page adds: no-break spaces, and a Markdown fence. Every line keeps its place."""
    return re.sub(r"\A\s*```\w*|(?<=\n)```\s*\Z", lambda fence: re.sub(r"\S", " ", fence[0]), source).replace(
        "\xa0", " "
    )


def find_sites(reading: FileReading, chosen: str = "") -> list[Site]:
    """Every start of an engine; or those that `chosen` names, or the one that it counts to."""
    source, folder = reading.source, reading.file.parent if reading.file else Path.cwd()
    if "\0" in source:
        raise InputError("It is not text. Give a script, a Compose file, a Kubernetes manifest or a systemd unit.")
    try:
        opening = _COMMENTS.sub("", source, count=1)
        if _UNIT.match(opening):
            reading.kind = "systemd"
            read_unit(reading, folder)
        elif _YAML.match(opening) or reading.chart:
            _read_yaml(reading, folder, chosen)
        else:
            _read_script(reading, folder)
    except RecursionError:
        raise InputError("It is nested too deeply to follow. Give the engine's command alone.") from None
    # Beside an engine, a doubtful one is a router or an exporter with an engine in its name.
    sites = [site for site in reading.sites if site.is_likely] or reading.sites
    if not sites:
        raise _no_engine(reading)
    picked = [site for number, site in enumerate(sites, 1) if chosen in ("", site.name, str(number))]
    if not picked:
        raise InputError(f"It has no engine called {chosen}. Choose from: {', '.join(names(sites))}.")
    return picked


def names(sites: list[Site]) -> list[str]:
    named = [site.name for site in sites]
    return [name if name and named.count(name) == 1 else str(number) for number, name in enumerate(named, 1)]


def _read_yaml(reading: FileReading, folder: Path, chosen: str) -> None:
    if (template := _TEMPLATE.search(reading.source)) and re.search(r"(?m)^apiVersion:", reading.source):
        raise InputError(
            f"Only Helm can fill in {template[1]}}}}}. Give its values with --chart, or what `helm template` prints."
        )
    roots = rendered(reading, chosen)
    if reading.kind != "shell" or any(root["apiVersion"] for root in roots):
        reading.kind = "kubernetes" if reading.kind == "shell" else reading.kind
        read_kubernetes(reading, roots, folder)
    elif compose := [root for root in roots if root["services"].fields]:
        reading.kind = "compose"
        read_compose(reading, compose[0], folder)
    else:
        keys = ", ".join([key for root in roots for key in root.fields][:_SHOWN])
        raise InputError(
            f"It is YAML of a kind that autotune does not read{keys and f', with the keys {keys:.200}'}. "
            "If these are Helm values, name their chart with --chart. Otherwise give the engine's own command."
        )


def _read_script(reading: FileReading, folder: Path) -> None:
    text = Text.at(reading.source).without(r"\A\s*\$ ")
    unquoted = re.sub(r"(?m)(^|\s)#.*|\"[^\"]*\"|'[^']*'", "", text.value)
    if word := re.search(r"(?<![^\s=])([\u2013\u2014][a-z]|[\u2018\u201c])\S*", unquoted):
        raise InputError(f"{word[0]:.40} begins with a typographic dash or quote. Write two hyphens, or a plain quote.")
    gpus = [
        gpu
        for line in re.finditer(r"(?m)^#SBATCH[ \t]+(\S+(?: [^\s#]+)?)", text.value)
        for option in [text[line.start(1) : line.end(1)]]
        for gpu in Gpus.counted(Word.spelled(option, option, str), SLURM_GPUS)
    ]
    name = Word.plain(str(reading.file)) if reading.file else unknown("pasted text has no file")
    follow(text, [name], reading, Site(folder, gpus=tuple(gpus)), start)


def _no_engine(reading: FileReading) -> InputError:
    seen = list(dict.fromkeys(reading.others))[-_SHOWN:]
    starts = " or ".join(f"`{' '.join([each.engine, *each.subcommand])}`" for each in LAUNCHERS)
    runs = f" It runs {', '.join(f'{each:.120}' for each in seen)}." if seen else ""
    return InputError(f"It starts no engine that autotune knows.{runs} Give the file or the command that has {starts}.")
