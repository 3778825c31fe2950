"""Kubernetes workloads: whatever holds a pod's `containers`."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from autotune.errors import InputError
from autotune.spec.deployed.commands import start_container
from autotune.spec.deployed.docker import Settings
from autotune.spec.deployed.nodes import Node, scalar
from autotune.spec.deployed.record import SHARED_MEMORY_GIB
from autotune.spec.deployed.site import Gpus, Reading, Site
from autotune.spec.deployed.text import Edit, Text, Word

_SCALED = ("Deployment", "StatefulSet", "ReplicaSet", "ReplicationController", "Rollout", "DeploymentConfig")
_MAX_POD_DEPTH = 6
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_UNITS = _BINARY | {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}


def read_kubernetes(reading: Reading, roots: list[Node], folder: Path) -> None:
    objects = [each for root in roots for each in (root["items"] if root["items"].is_list else [root])]
    maps = {each["metadata"]["name"].value: each["data"] for each in objects if each["kind"].value == "ConfigMap"}
    for workload in objects:
        for pod in _pods(reading, workload["spec"], _MAX_POD_DEPTH):
            for node in pod["containers"]:
                container = _Container(workload, pod, node, maps)
                with reading.forgiving(node["name"].value, node.program):
                    start_container(reading, container.site(folder), bool(node["command"]))


def _pods(reading: Reading, node: Node, depth: int) -> Iterator[Node]:
    reading.step()
    if node["containers"].is_list:
        yield node
    elif depth:
        for child in *node.fields.values(), *node:
            yield from _pods(reading, child, depth - 1) if child.fields or child.is_list else ()


@dataclass(frozen=True)
class _Container:
    workload: Node
    pod: Node
    node: Node
    # The data of each ConfigMap in the file.
    maps: Mapping[str, Node]

    def site(self, folder: Path) -> Site:
        node, spec = self.node, self.workload["spec"]
        environment, notes = self._environment()
        settings, files = self._settings(folder)
        is_scaled = self.workload["kind"].value in _SCALED
        quantities = (each for part in node["resources"].fields.values() for each in part.fields.items())
        return Site(
            folder,
            self.workload["metadata"]["name"].value,
            words=tuple(_filled(item.word, environment) for item in (*node["command"], *node["args"])),
            environment=environment,
            add_variable=self._add_variable,
            image=node["image"].word,
            container=settings.record(),
            files=files,
            gpus=tuple(gpu for key, value in quantities if key.endswith("/gpu") for gpu in Gpus.counted(value.number)),
            replicas=next((each.count for each in Gpus.counted(spec["replicas"].word)), 1) if is_scaled else None,
            set_replicas=self._set_replicas if is_scaled else None,
            notes=tuple(notes),
        )

    def _environment(self) -> tuple[dict[str, Word], list[str]]:
        environment: dict[str, Word] = {}
        notes = []
        for each in self.node["envFrom"]:
            name = (each["configMapRef"] or each["secretRef"])["name"].value
            if each["configMapRef"] and name in self.maps:
                environment |= {each["prefix"].value + key: value.word for key, value in self.maps[name].fields.items()}
            else:
                kind = "ConfigMap" if each["configMapRef"] else "Secret"
                notes.append(f"The variables of the {kind} {name} are left out. Set those that the engine needs here.")
        for each in self.node["env"]:
            name, origin = each["name"].value, each["valueFrom"]
            key = origin["configMapKeyRef"]
            if not origin:
                environment[name] = _filled(each["value"].word, environment)
            elif (data := self.maps.get(key["name"].value)) and data[key["key"].value]:
                environment[name] = data[key["key"].value].word
            else:
                environment[name] = Word.plain(f"${name}", f"the cluster sets {name} ({', '.join(origin.fields)})")
        return environment, notes

    def _settings(self, folder: Path) -> tuple[Settings, dict[str, Text]]:
        node, settings, files = self.node, Settings(folder), {}
        volumes = {each["name"].value: each for each in self.pod["volumes"]}
        for mount in node["volumeMounts"]:
            target, part = mount["mountPath"].value, mount["subPath"].value
            volume = volumes.get(mount["name"].value) or Node(node.source)
            if volume["hostPath"]:
                source = PurePosixPath(volume["hostPath"]["path"].value, part)
                settings.mount(str(source), target, mount["readOnly"].is_true)
            elif target.rstrip("/") == "/dev/shm":
                settings.shm_bytes = _bytes(volume["emptyDir"]["sizeLimit"].value) or SHARED_MEMORY_GIB << 30
            else:
                kinds = ", ".join(key for key in volume.fields if key != "name")
                settings.left_out.append(f"the mount of {target} ({kinds})")
            for key, value in self.maps.get(volume["configMap"]["name"].value, volume["none"]).fields.items():
                if part in ("", key):
                    files[target if part else str(PurePosixPath(target, key))] = value.word.text
        settings.ipc_host |= self.pod["hostIPC"].is_true
        settings.workdir = node["workingDir"].value or None
        settings.left_out += [key for key in ("ports", "securityContext", "lifecycle") if node[key]]
        settings.left_out += ["privileged"] if node["securityContext"]["privileged"].is_true else []
        settings.left_out += [key for key in ("hostNetwork", "hostPID", "initContainers") if self.pod[key]]
        settings.left_out += [f"the limit of {key}" for key in ("cpu", "memory") if node["resources"]["limits"][key]]
        return settings, files

    def _add_variable(self, name: str, value: str) -> Edit:
        value = _escaped(value)
        lines, flow = (f"- name: {name}", f"  value: {scalar(value)}"), json.dumps({"name": name, "value": value})
        if self.node["env"]:
            return self.node["env"].adding(*lines, flow=flow)
        return self.node.adding("env:", *(f"  {line}" for line in lines), flow=f'"env": [{flow}]')

    def _set_replicas(self, count: int) -> Edit:
        spec = self.workload["spec"]
        if place := spec["replicas"].word.place:
            return Edit(place.start, place.end, str(count))
        return spec.adding(f"replicas: {count}", flow=f'"replicas": {count}')


def _escaped(text: str) -> str:
    return re.sub(r"\$(?=[$(])", "$$", text)


def _filled(word: Word, environment: Mapping[str, Word]) -> Word:
    """Kubernetes puts a variable's value in for $(NAME), and leaves any other $(...) to a shell."""

    def value(found: Text) -> Text:
        name = found.value[2:-1]
        if found.value == "$$":
            return found.standing_for("$")
        if name in environment:
            return environment[name].text
        return replace(found, unknown=f"the file does not set {found.value}")

    place, text = word.place, word.text.within(_escaped).sub(r"\$\$|\$\([A-Za-z_][\w.-]*\)", value)
    return Word(text, place and place._replace(escape=lambda new: place.escape(_escaped(new))), word.layout)


def _bytes(quantity: str) -> int | None:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)([A-Za-z]*)", quantity)
    if quantity and not (match and match[2] in _UNITS):
        raise InputError(f"{quantity!r} is not a size of shared memory. Write it as 16Gi.")
    return int(float(match[1]) * _UNITS[match[2]]) if match else None
