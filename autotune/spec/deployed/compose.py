"""Compose files."""

import re
import shlex
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from autotune.errors import InputError
from autotune.spec.deployed.commands import start_container
from autotune.spec.deployed.docker import Settings, passed_on
from autotune.spec.deployed.nodes import YamlNode, documents
from autotune.spec.deployed.site import DEVICE_VARIABLES, FileReading, Gpus, Site, resized
from autotune.spec.deployed.text import Edit, Text, Word, in_double_quotes, in_single_quotes, split
from autotune.spec.files import read_text

_VARIABLE = r"\$(?:\$|[A-Za-z_]\w*|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})"
# What is read here, and what only says how the container is managed.
_UNDERSTOOD = {
    *("image", "entrypoint", "command", "environment", "env_file", "volumes", "shm_size", "ulimits", "working_dir"),
    *("deploy", "gpus", "scale", "runtime", "container_name", "restart", "depends_on", "healthcheck", "labels"),
    *("logging", "profiles", "tty", "stdin_open", "init", "pull_policy", "stop_grace_period"),
}


def read_compose(reading: FileReading, root: YamlNode, folder: Path) -> None:
    beside = reading.env_file(folder / ".env", interpolates=True) if (folder / ".env").exists() else {}
    variables = ChainMap(reading.ambient, {name: word.text for name, word in beside.items()})  # type: ignore[arg-type]
    for name, node in _with_override(reading, root)["services"].fields.items():
        service = _Service(reading, node, variables, folder)
        reading.nodes.append(node)
        with reading.forgiving(name, node.program):
            if node["extends"]:
                raise InputError(f"{name} extends another service. Give what `docker compose config` prints.")
            start_container(reading, service.site(name), bool(service.words("entrypoint")))


def _with_override(reading: FileReading, root: YamlNode) -> YamlNode:
    """Compose lays compose.override.yaml over compose.yaml without being asked."""
    file = reading.file
    if file is None or not re.fullmatch(r"(docker-)?compose\.ya?ml", file.name):
        return root
    for path in sorted(file.parent.glob("*compose.override.y*ml"))[:1]:
        reading.layers.append(path)
        reading.notes.append(f"{path.name} is laid over it, as Compose does.")
        for other in documents(read_text(file if reading.layer else path, "Compose file"), is_editable=False)[:1]:
            return replace(root, under=other) if reading.layer else replace(other, under=root)
    return root


@dataclass(frozen=True)
class _Service:
    reading: FileReading
    node: YamlNode
    variables: Mapping[str, Text]
    folder: Path

    def site(self, name: str) -> Site:
        node, gpus, environment = self.node, self._gpus(), self._environment()
        count = self._filled((node["deploy"]["replicas"] or node["scale"]).number)
        ports = [
            f"{each['published'].value}:0" if each.fields else self._word(each).value for each in self._all("ports")
        ]
        obstacles = {
            "its container_name": node["container_name"],
            "its fixed port": node["network_mode"] or any(re.search(r"(^|:)\d+:\d+(/|$)", port) for port in ports),
            "the GPUs that it names": any(each.names for each in gpus) or environment.keys() & DEVICE_VARIABLES,
        }
        obstacle = next((f"replicas of this service would share {name}" for name in obstacles if obstacles[name]), None)
        return Site(
            self.folder,
            name,
            words=(*self.words("entrypoint"), *self.words("command")),
            environment=environment,
            add_variable=self._add_variable,
            image=self._word(node["image"]),
            container=self._settings().record(),
            gpus=gpus,
            replicas=next((each.count for each in Gpus.counted(count)), None),
            set_replicas=obstacle or ((lambda new: count.rewritten(str(new))) if count.value else Site.set_replicas),
            set_shared_memory=lambda gib: node.put(["shm_size"], f"{gib}gb"),
            nodes=(node,),
        )

    def words(self, key: str) -> list[Word]:
        node = self.node[key]
        if node.is_list:
            return list(map(self._word, node))
        line = self._word(node).text
        words = split(replace(line, unknown=None).without(r"\\\n|(?<=\s)\\(?= +-)"), _unquoted, shlex.quote)
        # Only the words that hold a variable without a value are in doubt.
        return [replace(word, text=self._doubted(word.text)) if line.unknown else word for word in words]

    def _all(self, key: str) -> list[YamlNode]:
        """An override adds to these lists."""
        return [each for layer in self.node[key].layers if layer for each in (layer if layer.is_list else [layer])]

    def _doubted(self, text: Text) -> Text:
        unset = (name for name in re.findall(r"\$\{?(\w+)", text.value) if name not in self.variables)
        return replace(text, unknown=next((f"${name} is not set" for name in unset), None))

    def _word(self, node: YamlNode) -> Word:
        return self._filled(node.word)

    def _filled(self, word: Word) -> Word:
        place = word.place
        text = word.text.within(_doubled).sub(_VARIABLE, self._variable)
        return Word(text, place and place._replace(escape=lambda value: place.escape(_doubled(value))), word.layout)

    def _variable(self, spelling: Text) -> Text:
        match = re.fullmatch(r"\$\{?(\w+)(?:(:?)([-+?])(.*))?\}|\$(\w+)", spelling.value, re.DOTALL)
        if match is None:
            return spelling.standing_for("$") if spelling.value == "$$" else spelling
        name = match[1] or match[5]
        value = self.variables.get(name)
        is_set = value is not None and bool(value.value or not match[2])
        if match[3] == "+" and not is_set:
            return spelling[:0]
        if match[3] == ("+" if is_set else "-"):
            return spelling[match.start(4) : match.end(4)].sub(_VARIABLE, self._variable)
        if value is None:
            return Text(f"${name}", (spelling.span,) * (len(name) + 1), f"${name} is not set")
        return value

    def _environment(self) -> dict[str, Word]:
        environment: dict[str, Word] = {}
        for file in self._all("env_file"):
            path = self.folder / self._word(file["path"] or file).value
            environment |= self.reading.env_file(path, interpolates=True)
        for node in self._all("environment"):
            for name, value in node.fields.items():
                environment[name] = self._word(value) if value else passed_on(name, self.reading)
            if (word := self._word(node)).value:
                environment.update([word.assignment() or (word.value, passed_on(word.value, self.reading))])
        return environment

    def _add_variable(self, name: str, value: str) -> list[Edit]:
        if self.node["environment"].is_list:
            return self.node.put(["environment"], [f"{name}={_doubled(value)}"])
        return self.node.put(["environment", name], _doubled(value))

    def _settings(self) -> Settings:
        node, settings = self.node, Settings(self.folder)
        for volume in self._all("volumes"):
            if volume.fields:
                source, target = self._word(volume["source"]), self._word(volume["target"])
                settings.mount(source.value, target.value, volume["read_only"].is_true, source.unknown)
            else:
                settings.volume(self._word(volume))
        if node["shm_size"]:
            settings.shared_memory(self._word(node["shm_size"]))
        for name, limit in node["ulimits"].fields.items():
            both = f"{limit['soft'].value}:{limit['hard'].value}"
            settings.ulimits.append(f"{name}={both if limit.fields else limit.value}")
        settings.ipc_host |= node["ipc"].value == "host"
        settings.workdir = self._word(node["working_dir"]).value or None
        known = _UNDERSTOOD | ({"ipc"} if settings.ipc_host else set())
        settings.left_out += [key for key in node.fields if key not in known and not key.startswith("x-")]
        settings.left_out += ["deploy.resources.limits"] if node["deploy"]["resources"]["limits"] else []
        return settings

    def _gpus(self) -> tuple[Gpus, ...]:
        gpus: list[Gpus] = []
        for device in *self.node["deploy"]["resources"]["reservations"]["devices"], *self.node["gpus"]:
            gpus += Gpus.counted(self._filled(device["count"].number))
            if ids := list(map(self._word, device["device_ids"])):
                gpus += Gpus.listed(ids[0]) if len(ids) == 1 and "," in ids[0].value else [_listed(self.reading, ids)]
        return tuple(gpus)


def _listed(reading: FileReading, ids: list[Word]) -> Gpus:
    names, first, last = tuple(word.value for word in ids), ids[0].place, ids[-1].place

    def resize(count: int) -> list[Edit]:
        if not (first and last):
            return []
        head = reading.source[reading.source.rfind("\n", 0, first.start) + 1 : first.start]
        gap = ", " if ids[0].layout == "flow" else f"\n{head}"
        return [Edit(first.start, last.end, gap.join(map(first.escape, resized(names, count))))]

    return Gpus(len(ids), resize, names)


def _doubled(text: str) -> str:
    return text.replace("$", "$$")


def _unquoted(piece: Text) -> Text:
    unescaped = partial(Text.sub, pattern=r"\\[\s\S]", replacement=lambda found: found.standing_for(found.value[1]))
    if piece.value[0] == "'":
        return piece[1:-1].within(in_single_quotes)
    return unescaped(piece[1:-1]).within(in_double_quotes) if piece.value[0] == '"' else unescaped(piece)
