"""Compose files."""

import json
import re
import shlex
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from autotune.spec.deployed.commands import start_container
from autotune.spec.deployed.docker import Settings, passed_on
from autotune.spec.deployed.nodes import Node, scalar
from autotune.spec.deployed.site import Gpus, Reading, Site, resized
from autotune.spec.deployed.text import Edit, Text, Word, in_double_quotes, in_single_quotes, split

_VARIABLE = r"\$(?:\$|[A-Za-z_]\w*|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})"
# What is read here, and what only says how the container is managed.
_UNDERSTOOD = {
    *("image", "entrypoint", "command", "environment", "env_file", "volumes", "shm_size", "ulimits", "working_dir"),
    *("deploy", "gpus", "scale", "runtime", "container_name", "restart", "depends_on", "healthcheck", "labels"),
    *("logging", "profiles", "tty", "stdin_open", "init", "pull_policy", "stop_grace_period"),
}


def read_compose(reading: Reading, root: Node, folder: Path) -> None:
    beside = reading.env_file(folder / ".env", interpolates=True) if (folder / ".env").exists() else {}
    variables = ChainMap(reading.ambient, {name: word.text for name, word in beside.items()})  # type: ignore[arg-type]
    for name, node in root["services"].fields.items():
        service = _Service(reading, node, variables, folder)
        with reading.forgiving(name, node.program):
            start_container(reading, service.site(name), bool(service.words("entrypoint")))


@dataclass(frozen=True)
class _Service:
    reading: Reading
    node: Node
    variables: Mapping[str, Text]
    folder: Path

    def site(self, name: str) -> Site:
        node = self.node
        count = self._filled((node["deploy"]["replicas"] or node["scale"]).number)
        replicas, place = next((each.count for each in Gpus.counted(count)), None), count.place
        return Site(
            self.folder,
            name,
            words=(*self.words("entrypoint"), *self.words("command")),
            environment=self._environment(),
            add_variable=self._add_variable,
            image=self._word(node["image"]),
            container=self._settings().record(),
            gpus=self._gpus(),
            replicas=replicas,
            set_replicas=place and (lambda count: Edit(place.start, place.end, place.escape(str(count)))),
        )

    def words(self, key: str) -> list[Word]:
        node = self.node[key]
        if node.is_list:
            return list(map(self._word, node))
        line = self._word(node).text
        words = split(replace(line, unknown=None).without(r"\\\n|(?<=\s)\\(?= +-)"), _unquoted, shlex.quote)
        # Only the words that hold a variable without a value are in doubt.
        return [replace(word, text=self._doubted(word.text)) if line.unknown else word for word in words]

    def _doubted(self, text: Text) -> Text:
        unset = (name for name in re.findall(r"\$\{?(\w+)", text.value) if name not in self.variables)
        return replace(text, unknown=next((f"${name} is not set" for name in unset), None))

    def _word(self, node: Node) -> Word:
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
        files, node = self.node["env_file"], self.node["environment"]
        for file in files if files.is_list else filter(None, [files]):
            environment |= self.reading.env_file(
                self.folder / self._word(file["path"] or file).value, interpolates=True
            )
        for name, value in node.fields.items():
            environment[name] = self._word(value) if value else passed_on(name, self.reading)
        for word in map(self._word, node):
            environment.update([word.assignment() or (word.value, passed_on(word.value, self.reading))])
        return environment

    def _add_variable(self, name: str, value: str) -> Edit:
        node, value = self.node["environment"], _doubled(value)
        if node.is_list:
            return node.adding(f"- {scalar(f'{name}={value}')}", flow=json.dumps(f"{name}={value}"))
        line, flow = f"{name}: {scalar(value)}", json.dumps({name: value})
        if node:
            return node.adding(line, flow=flow[1:-1])
        return self.node.adding("environment:", f"  {line}", flow=f'"environment": {flow}')

    def _settings(self) -> Settings:
        node, settings = self.node, Settings(self.folder)
        for volume in node["volumes"]:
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


def _listed(reading: Reading, ids: list[Word]) -> Gpus:
    def resize(count: int) -> list[Edit]:
        first, last = ids[0].place, ids[-1].place
        assert first and last
        head = reading.source[reading.source.rfind("\n", 0, first.start) + 1 : first.start]
        names = map(first.escape, resized([word.value for word in ids], count))
        return [Edit(first.start, last.end, (", " if ids[0].layout == "flow" else f"\n{head}").join(names))]

    return Gpus(len(ids), resize)


def _doubled(text: str) -> str:
    return text.replace("$", "$$")


def _unquoted(piece: Text) -> Text:
    unescaped = partial(Text.sub, pattern=r"\\[\s\S]", replacement=lambda found: found.standing_for(found.value[1]))
    if piece.value[0] == "'":
        return piece[1:-1].within(in_single_quotes)
    return unescaped(piece[1:-1]).within(in_double_quotes) if piece.value[0] == '"' else unescaped(piece)
