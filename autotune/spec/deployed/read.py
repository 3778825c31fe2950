"""From a file or pasted text to the record of what it deploys."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from autotune.errors import InputError
from autotune.kube.formats import kustomize
from autotune.secrets import Vault, is_harmless, is_secret, is_secret_flag, redact
from autotune.spec.command import Command, config_argv, public
from autotune.spec.deployed.arguments import Arguments, GivenFlag, grouped
from autotune.spec.deployed.find import find_sites, names, tidied
from autotune.spec.deployed.launchers import is_makers
from autotune.spec.deployed.record import Deployed
from autotune.spec.deployed.site import DEVICE_VARIABLES, Ambient, FileReading, Site
from autotune.spec.deployed.text import Word
from autotune.spec.files import parse_settings, read_settings, read_text

# What a folder stands for.
_OF_A_FOLDER = (*kustomize.NAMES, "values.yaml")
# Variables that say where the engine runs, and not how.
_OF_THE_PLACE = re.compile(r"HOST|_IP$|ADDR|PORT|IFNAME|HCA|PATH|HOME|DIR|CACHE$|ROOT|DEVICES")


def read_deployed(
    given: str, environment: Mapping[str, str] = os.environ, *, inside: bool = False, chart: str | None = None
) -> Deployed:
    """`given` is the text itself, a file's path, or FILE#NAME for one of several engines in a file.

    `inside` says that autotune runs in the engine's own container. With a `chart`, the file has Helm values for it.
    """
    file, chosen = file_of(given)
    if file is None and len(given.split()) == 1 and not given.lstrip().startswith("{"):
        raise InputError(f"There is no file {redact(given):.200}. Give a file's path, or a whole command in quotes.")
    source = read_text(file, "deployment") if file else re.sub(r"\r\n?", "\n", given.removeprefix("\ufeff"))
    chart = str(Path(chart).expanduser().resolve()) if chart and os.path.lexists(Path(chart).expanduser()) else chart
    reading = FileReading(tidied(source), Ambient(environment), file, is_inside=inside, chart=chart)
    with naming(file):
        return understand(reading, find_sites(reading, chosen), chosen)


def file_of(given: str, folder: Path = Path()) -> tuple[Path | None, str]:
    """The file that is meant, if any, and the name after its #."""
    name, _, chosen = given.strip().rpartition("#")
    for path, part in (given.strip(), ""), (name, chosen):
        if path and "\n" not in path and os.path.lexists(found := folder / os.path.expanduser(path)):  # noqa: PTH111
            found = next((found / name for name in _OF_A_FOLDER if os.path.lexists(found / name)), found)
            return Path(os.path.normpath(found.absolute())), part
    return None, ""


@contextmanager
def naming(file: Path | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot use {file or 'the command'}. {redact(str(error))}") from None


def understand(reading: FileReading, sites: list[Site], chosen: str = "") -> Deployed:
    """Several starts of the same engine are its replicas."""
    first, *others = (_Understanding(reading, site, Arguments.of(site)).record() for site in sites)
    if any(_essence(other) != _essence(first) for other in others):
        doubt = next((f", depending on `{site.doubt}`" for site in sites if site.doubt), "")
        raise InputError(
            f"It starts {len(sites)} engines that differ{doubt}. "
            f"Name one after the file's name, as in FILE#{names(sites)[0]}. They are: {', '.join(names(sites))}."
        )
    is_several = others and not any(site.doubt for site in sites)
    replicas = sum(site.replicas or 1 for site in sites) if is_several else first.replicas
    place = {"file": reading.file and str(reading.file), "part": chosen, "chart": reading.chart}
    place["source"] = sites[0].nodes[0].source if sites[0].nodes else reading.source
    return first.model_copy(update=place | {"kind": reading.kind, "replicas": replicas})


def steers(name: str) -> bool:
    """Whether a variable is a setting of the engine or of a library under it."""
    return is_harmless(name, "text")


def _essence(deployed: Deployed) -> object:
    command = deployed.parsed
    flags = [each for each in command.flags if not each[0].endswith(("port", "host", "server-name"))]
    settings = {k: v for k, v in command.environment.items() if k not in DEVICE_VARIABLES and "PORT" not in k}
    return deployed.engine, deployed.model, deployed.image, sorted(flags), settings


@dataclass
class _Understanding:
    reading: FileReading
    site: Site
    arguments: Arguments

    @cached_property
    def vault(self) -> Vault:
        given = {name: word.value for name, word in self.site.environment.items()} | self.reading.ambient.taken
        return Vault(value for name, value in given.items() if is_secret(name))

    def record(self) -> Deployed:
        site, arguments = self.site, self.arguments
        image = (site.image.known("The image") or None) if site.image else None
        if image is not None and not re.fullmatch(r"\w[\w./:@-]*", image, re.ASCII):
            raise InputError(f"{image[:80]!r} is not an image's name. Write NAME:TAG.")
        arguments.flags[:0] = self._saved_flags()
        flags = list(filter(None, map(self._flag, arguments.flags)))
        model = self.vault.keep("--model", (self._path(word.known("The model")) for word in arguments.positional[:1]))
        for word in arguments.positional[1:]:
            stray = word.known("An argument")
            raise InputError(f"The command has a stray word, {stray!r}, after the model. Remove or quote it.")
        variables, unknown = self._variables()
        searched = variables.pop("PATH", None)
        variables |= self.vault.variables
        whole = Command(variables | dict.fromkeys(filter(is_secret, unknown), ""), self._start() + model, flags, [])
        command = public(whole)
        private = {name: value for name, value in variables.items() if name in command.withheld}
        stored = f"{command} {image}"
        inherited = {
            name: value
            for name, value in self.reading.ambient.taken.items()
            if value and not is_secret(name) and name != "HOME" and all(part in stored for part in value.split())
        }
        return Deployed(
            engine=arguments.launcher.engine,
            model=self._model(command),
            command=str(command),
            image=image,
            container=site.container,
            gpus=next((gpus.count for gpus in reversed(site.all_gpus)), None),
            replicas=site.replicas,
            workload=self._workload(),
            notes=[redact(note, private) for note in self._notes(command, unknown, inherited)],
            inherited=inherited,
            private=private | ({"PATH": searched} if searched else {}),
            typed=str(public(whole, lambda _, value: bool(value) and redact(value, {}) == value)),
        )

    def _workload(self) -> dict[str, str] | None:
        if self.reading.kind not in ("kubernetes", "kustomize") or self.site.replicas is None:
            return None
        return {key: self.site.nodes[0][key].value for key in ("apiVersion", "kind")} | {"name": self.site.name}

    def _start(self) -> list[str]:
        """Outside a container, with the program where the file's own folder and PATH have it."""
        program, *rest = self.arguments.start
        searched = self.site.environment.get("PATH")
        if self.site.container is None and "/" in program:
            program = self._path(program)
        elif self.site.container is None and searched and not searched.unknown:
            found = shutil.which(program, path=searched.value)
            program = found if found and found != shutil.which(program) else program
        return [program, *rest]

    def _path(self, value: str, is_model: bool = True) -> str:
        """A file as this machine has it. Any other value stays as it is, as does a model in the working folder."""
        site = self.site
        path = site.on_host(value) if value else None
        if site.container and self.reading.is_inside:
            return value
        if site.container:
            return str(path) if path and (value.startswith("/") or os.path.lexists(path)) else value
        stays = value.startswith("/") or (site.folder == Path.cwd() and (is_model or not self.reading.file))
        return str(path) if path and not stays and os.path.lexists(path) else value

    def _flag(self, flag: GivenFlag) -> tuple[str, list[str]] | None:
        launcher = self.arguments.launcher
        is_ours = flag.key in launcher.address_flags or is_secret_flag(flag.name.partition(".")[0])
        values = [word.known(f"The value of {flag.name}") for word in flag.values[is_ours:]]
        if is_ours:  # autotune sets the address itself, and asks for no key.
            is_unknown = flag.key in launcher.address_flags and any(word.unknown for word in flag.values)
            return None if is_unknown else (flag.name, [word.value for word in flag.values])
        is_file = self.site.container is None and any(re.search(r"/|\.\w+$", value) for value in values)
        if flag.key in launcher.model_flags or (is_file and "name" not in flag.key):
            values = [self._path(value, flag.key in launcher.model_flags) for value in values]
        return None if flag.key == "config" else (flag.name, self.vault.keep(flag.name, values))

    def _saved_flags(self) -> list[GivenFlag]:
        """Those of the engine's config file. The command's own come after them, and win."""
        if (word := self.arguments.last("config")) is None:
            return []
        name, what = word.known("The value of --config"), "engine's config file"
        text = self.site.files.get(name)
        saved = parse_settings(text.value, what, name) if text else read_settings(Path(self._path(name, False)), what)
        _, flags = grouped(map(Word.plain, config_argv(saved)))
        named = self.arguments.launcher.model_flags if self.arguments.model else ()
        return [flag for flag in flags if flag.key not in named]

    def _model(self, command: Command) -> str | None:
        flags = {flag.lstrip("-").replace("_", "-"): values[0] for flag, values in command.flags if values}
        named = [flags[key] for key in self.arguments.launcher.model_flags if key in flags]
        return next(iter([*named, *command.words[len(self.arguments.start) :]]), None)

    def _variables(self) -> tuple[dict[str, str], dict[str, str]]:
        """Those with a value, which our own environment may supply, and for each other why it has none."""
        variables, unknown, ours = {}, {}, self.reading.ambient.environment
        for name, word in self.site.environment.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                self.reading.notes.append(f"The variable {name[:60]!r} is left out, since no shell could set it.")
            elif not word.unknown:
                variables[name] = word.value
            elif name in ours and name not in ("PATH", *DEVICE_VARIABLES):
                variables[name] = ours[name]
            elif steers(name) and word.value.strip("${}") != name and not _OF_THE_PLACE.search(name):
                word.known(f"The engine's variable {name}")
            elif name not in ("PATH", *DEVICE_VARIABLES):
                # The arguments of a command that fetches a secret may be secrets too.
                unknown[name] = re.sub(r"(work out \S+) .*(?=, and autotune)", r"\1 ...", word.unknown)
        if (token := self.arguments.last("hf-token")) and not token.unknown:
            variables["HF_TOKEN"] = token.value
        return variables, unknown

    def _notes(self, command: Command, unknown: dict[str, str], inherited: dict[str, str]) -> list[str]:
        site, notes = self.site, [*self.reading.notes, *self.site.notes]
        notes += [
            f"The engine does not get {name}, since {why}. Set it here if it is needed."
            for name, why in unknown.items()
        ]
        passed = [name for name in command.withheld if not name.startswith("-") and name not in unknown]
        lists = {
            "The engine gets these, but autotune does not store their values": passed,
            "Trials run without these flags, whose values are not stored": [n for n in command.withheld if n[0] == "-"],
            "Taken from this environment": list(inherited),
            "Trials run without these wrappers": [name for name in site.wrappers if name != "nohup"],
            "Left out of the container's settings": site.container.left_out
            if site.container and not self.reading.is_inside
            else [],
        }
        notes += [f"{text}: {', '.join(items)}." for text, items in lists.items() if items]
        if site.image and not site.image.value:
            notes.append("The file names no image for the engine. Give --image, or the installed engine is used.")
        if site.is_guessed and site.image and not is_makers(site.image.value):
            notes.append(f"The image's entrypoint is taken to be `{' '.join(self.arguments.start)}`.")
        return list(dict.fromkeys(notes))
