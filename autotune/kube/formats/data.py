"""Kubernetes objects as plain data."""

from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from autotune.spec.deployed.nodes import YamlNode, documents
from autotune.spec.deployed.text import edited

Object = dict[str, Any]
# The keys and list positions that lead to a value. In a file, the first is the number of its document.
Address = tuple[Any, ...]


def load(text: str) -> list[Any]:
    """Its documents, as leniently as `documents` reads them."""
    return [yaml.constructor.SafeConstructor().construct_document(root.node) for root in documents(text)]


def objects_in(text: str) -> list[Object]:
    return [each for root in load(text) if isinstance(root, dict) for each in root.get("items") or [root]]


def dump(objects: Iterable[Any]) -> str:
    return yaml.safe_dump_all(objects, sort_keys=False, width=10**6, allow_unicode=True)


def at(data: Any, *keys: str) -> Any:
    """None if any of the keys is missing."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def given(data: Object) -> Object:
    return {key: value for key, value in data.items() if value not in (None, "", [], {})}


def merged(base: Any, patch: Any) -> Any:
    """As a strategic merge does it: lists of mounts go by their path, and those of other objects by their name."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: merged(base.get(key), value) for key, value in patch.items() if value is not None}
    if isinstance(base, list) and isinstance(patch, list) and all(at(each, "name") for each in base + patch):
        old, new = ({each.get("mountPath", each["name"]): each for each in items} for items in (base, patch))
        # A variable's value replaces its valueFrom, and a volume's source the other kinds.
        return list((merged(old, new) if any("image" in each for each in base) else old | new).values())
    return patch


def deployment(name: str, replicas: int, pod: Object, is_autoscaled: bool) -> list[Object]:
    spec = {"replicas": replicas, "template": {"spec": given(pod)}}
    workload = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}
    scaler = {"kind": "autoscaler", "metadata": {"name": f"of {name}"}, "spec": {"scaleTargetRef": {"name": name}}}
    return [workload, scaler] if is_autoscaled else [workload]


def walk(text: str) -> Iterator[tuple[Address, YamlNode]]:
    """Every value in a file. One that has aliases comes once."""
    waiting: list[tuple[Address, YamlNode]] = [((number,), root) for number, root in enumerate(documents(text))][::-1]
    seen = set()
    while waiting:
        address, node = waiting.pop()
        if node.node not in seen:
            seen.add(node.node)
            yield address, node
            waiting += [((*address, key), child) for key, child in (*node.fields.items(), *enumerate(node))][::-1]


def put(text: str, address: Address, value: Any) -> str:
    """As `YamlNode.put` does it."""
    node, keys = documents(text)[address[0]], list(address[1:])
    while any(isinstance(key, int) for key in keys):
        key = keys.pop(0)
        node = list(node)[key] if isinstance(key, int) else node[key]
    return edited(text, *node.put(keys, value))
