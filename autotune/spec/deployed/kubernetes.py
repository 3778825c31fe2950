"""Kubernetes workloads: whatever holds a pod's `containers`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

from autotune.errors import InputError
from autotune.spec.deployed.commands import start_container
from autotune.spec.deployed.docker import Settings
from autotune.spec.deployed.nodes import YamlNode
from autotune.spec.deployed.record import SHARED_MEMORY_GIB
from autotune.spec.deployed.site import FileReading, Gpus, Site
from autotune.spec.deployed.text import Edit, Text, Word

_SCALED = ("Deployment", "StatefulSet", "ReplicaSet", "ReplicationController", "Rollout", "DeploymentConfig")
_MAX_POD_DEPTH = 6
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_UNITS = _BINARY | {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}


def read_kubernetes(reading: FileReading, roots: list[YamlNode], folder: Path) -> None:
    objects = [each for root in roots for each in (root["items"] if root["items"].is_list else [root])]
    maps: dict[str, dict[str, YamlNode]] = {}
    scalers: dict[tuple[str, str], str] = {}
    for each in objects:
        kind, metadata = each["kind"].value, each["metadata"]
        if kind == "ConfigMap":
            maps.setdefault(metadata["name"].value, {})[metadata["namespace"].value] = each["data"]
        elif target := each["spec"]["scaleTargetRef"]:
            scalers[metadata["namespace"].value, target["name"].value] = f"the {kind} {metadata['name'].value}"
    for workload in (each for each in objects if each["kind"].value not in ("ConfigMap", "Secret")):
        # A chart may put a checksum of one object into another.
        reading.nodes += [] if reading.kind == "helm" else [workload]
        scaler = scalers.get((workload["metadata"]["namespace"].value, workload["metadata"]["name"].value))
        for pod in _pods(reading, workload["spec"], _MAX_POD_DEPTH):
            for node in *pod["initContainers"], *pod["containers"]:
                reading.nodes.append(node)
                with reading.forgiving(node["name"].value, node.program):
                    site = _Container(workload, pod, node, maps).site(folder)
                    site = replace(site, set_replicas=f"{scaler} sets the number of replicas") if scaler else site
                    if any(node.node is each.node for each in pod["containers"]):
                        start_container(reading, site, bool(node["command"]))
                    else:
                        reading.neighbours.append(site)


def _pods(reading: FileReading, node: YamlNode, depth: int) -> Iterator[YamlNode]:
    reading.step()
    if node["containers"].is_list:
        yield node
    elif depth:
        for child in *node.fields.values(), *node:
            yield from _pods(reading, child, depth - 1) if child.fields or child.is_list else ()


@dataclass(frozen=True)
class _Container:
    workload: YamlNode
    pod: YamlNode
    node: YamlNode
    # The data of each ConfigMap in the file, by its name and then its namespace.
    maps: Mapping[str, Mapping[str, YamlNode]]

    def site(self, folder: Path) -> Site:
        node, spec = self.node, self.workload["spec"]
        environment, absent = self._environment()
        settings, files = self._settings(folder)
        is_scaled = self.workload["kind"].value in _SCALED
        quantities = (each for part in node["resources"].fields.values() for each in part.fields.items())
        return Site(
            folder,
            self.workload["metadata"]["name"].value,
            words=tuple(_filled(item.word, environment) for item in (*node["command"], *node["args"])),
            environment=environment,
            add_variable=self._add_variable,
            unseen=next((f"the {each}, which is not in the file," for each in absent if "Secret " not in each), None),
            image=_filled(node["image"].word, {}),
            container=settings.record(),
            files=files,
            gpus=tuple(gpu for key, value in quantities if key.endswith("/gpu") for gpu in Gpus.counted(value.number)),
            replicas=next((each.count for each in Gpus.counted(spec["replicas"].word)), 1) if is_scaled else None,
            set_replicas=partial(spec.put, ["replicas"]) if is_scaled else Site.set_replicas,
            set_shared_memory=self._set_shared_memory,
            nodes=(self.workload, node),
            notes=tuple(f"The variables of the {each} are left out. Set those that it needs here." for each in absent),
        )

    def _map(self, reference: YamlNode) -> YamlNode:
        """An object without a namespace is applied to that of the others, unless they have several."""
        named, namespace = self.maps.get(reference["name"].value, {}), self.workload["metadata"]["namespace"].value
        spaces = [namespace, ""] if namespace else ["", *(named if len(named) == 1 else ["default"])]
        return next((named[each] for each in spaces if each in named), YamlNode(""))

    def _environment(self) -> tuple[dict[str, Word], list[str]]:
        environment: dict[str, Word] = {}
        absent = []
        for each in self.node["envFrom"]:
            if data := self._map(each["configMapRef"]):
                environment |= {each["prefix"].value + key: value.word for key, value in data.fields.items()}
            else:
                name = (each["configMapRef"] or each["secretRef"])["name"].value
                absent.append(f"{'ConfigMap' if each['configMapRef'] else 'Secret'} {name}")
        for each in self.node["env"]:
            name, origin = each["name"].value, each["valueFrom"]
            key = origin["configMapKeyRef"]
            if not origin:
                environment[name] = _filled(each["value"].word, environment)
            elif value := self._map(key)[key["key"].value]:
                environment[name] = value.word
            else:
                environment[name] = Word.plain(f"${name}", f"the cluster sets {name} ({', '.join(origin.fields)})")
        return environment, absent

    def _settings(self, folder: Path) -> tuple[Settings, dict[str, Text]]:
        node, settings, files = self.node, Settings(folder), {}
        volumes = {each["name"].value: each for each in self.pod["volumes"]}
        for mount in node["volumeMounts"]:
            target, part = mount["mountPath"].value, mount["subPath"].value
            volume = volumes.get(mount["name"].value) or YamlNode(node.source)
            if volume["hostPath"]:
                source = PurePosixPath(volume["hostPath"]["path"].value, part)
                settings.mount(str(source), target, mount["readOnly"].is_true)
            elif target.rstrip("/") == "/dev/shm":
                settings.shm_bytes = bytes_of(volume["emptyDir"]["sizeLimit"].value) or SHARED_MEMORY_GIB << 30
            else:
                kinds = ", ".join(key for key in volume.fields if key != "name")
                settings.left_out.append(f"the mount of {target} ({kinds})")
            for key, value in self._map(volume["configMap"]).fields.items():
                if part in ("", key):
                    files[target if part else str(PurePosixPath(target, key))] = value.word.text
        settings.secrets = [each["secretRef"]["name"].value for each in node["envFrom"] if each["secretRef"]]
        settings.ipc_host |= self.pod["hostIPC"].is_true
        settings.workdir = node["workingDir"].value or None
        settings.left_out += [key for key in ("ports", "securityContext", "lifecycle") if node[key]]
        settings.left_out += ["privileged"] if node["securityContext"]["privileged"].is_true else []
        settings.left_out += [key for key in ("hostNetwork", "hostPID", "initContainers") if self.pod[key]]
        settings.left_out += [f"the limit of {key}" for key in ("cpu", "memory") if node["resources"]["limits"][key]]
        return settings, files

    def _add_variable(self, name: str, value: str) -> list[Edit]:
        return self.node.put(["env"], [{"name": name, "value": _escaped(value)}])

    def _set_shared_memory(self, gib: int) -> list[Edit]:
        names = [each["name"].value for each in self.node["volumeMounts"] if each["mountPath"].value == "/dev/shm"]
        for volume in (each for each in self.pod["volumes"] if each["name"].value in names):
            return volume.put(["emptyDir", "sizeLimit"], f"{gib}Gi")
        volume_of_memory = {"name": "engine-shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{gib}Gi"}}
        mount = self.node.put(["volumeMounts"], [{"name": "engine-shm", "mountPath": "/dev/shm"}])
        return [*mount, *self.pod.put(["volumes"], [volume_of_memory])]


def _escaped(text: str) -> str:
    return re.sub(r"\$(?=[$(])", "$$", text)


def _filled(word: Word, environment: Mapping[str, Word]) -> Word:
    """Kubernetes puts a variable's value in for $(NAME), and leaves any other $(...) or ${...} to a shell."""

    def value(found: Text) -> Text:
        name = found.value[2:-1]
        if found.value == "$$":
            return found.standing_for("$")
        if found.value[1] == "{":
            return replace(found, unknown=f"{found.value} is a placeholder, for a tool such as envsubst to render")
        if name in environment:
            return environment[name].text
        return replace(found, unknown=f"the file does not set {found.value}")

    place, text = word.place, word.text.within(_escaped).sub(r"\$\$|\$\([A-Za-z_][\w.-]*\)|\$\{\w+\}", value)
    return Word(text, place and place._replace(escape=lambda new: place.escape(_escaped(new))), word.layout)


def bytes_of(quantity: str) -> int | None:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)([A-Za-z]*)", quantity)
    if quantity and not (match and match[2] in _UNITS):
        raise InputError(f"{quantity!r} is not a size of memory. Write it as 16Gi.")
    return int(float(match[1]) * _UNITS[match[2]]) if match else None
