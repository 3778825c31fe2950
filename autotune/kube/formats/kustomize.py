"""Kustomize folders. kubectl renders them, and a change goes into the folder's own files, never into a base."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from autotune.kube.formats.data import Object, at, dump, load, objects_in, put
from autotune.kube.formats.tools import output_of
from autotune.spec.deployed.nodes import documents
from autotune.spec.deployed.site import FileReading
from autotune.spec.deployed.text import Edit, edited
from autotune.spec.files import read_text

NAMES = ("kustomization.yaml", "kustomization.yml", "Kustomization")
_MARK = "# Written by `autotune apply`.\n"


def render(reading: FileReading) -> str:
    """With the reading's text in place of its file. Notes the folder's other files that a change may go into."""
    assert reading.file
    folder, file = reading.file.parent.resolve(), reading.layer or reading.file
    for root in documents(read_text(reading.file, "kustomization")):
        items = (each for key in ("resources", "patchesStrategicMerge", "patches") for each in root[key])
        paths = ((folder / (each["path"] or each).value).resolve() for each in items if "\n" not in each.value)
        reading.layers = [path for path in paths if path.is_relative_to(folder) and path.is_file()][::-1]
    if reading.source == read_text(file, "deployment"):
        return output_of("kubectl", "kustomize", str(folder))
    with tempfile.TemporaryDirectory() as scratch:
        _mirror(Path(scratch), file.parent.resolve() / file.name).write_text(reading.source, encoding="utf-8")
        return output_of("kubectl", "kustomize", "--load-restrictor=LoadRestrictionsNone", f"{scratch}{folder}")


def _mirror(scratch: Path, file: Path) -> Path:
    """The place of the file in a copy of its folders, where all else is a link, so that ../base leads to the base."""
    for folder in reversed(file.parents):
        (copy := scratch / folder.relative_to("/")).mkdir(exist_ok=True)
        with suppress(PermissionError):
            for entry in folder.iterdir():
                if not file.is_relative_to(entry):
                    (copy / entry.name).symlink_to(entry)
    return scratch / file.relative_to("/")


def patched(source: str, before: str, after: str) -> str:
    """The kustomization, with JSON patches that turn what it renders into `after`."""
    settings = load(source)[0]
    for old, new in zip(objects_in(before), objects_in(after), strict=False):
        if operations := list(_operations(old, new, "")):
            # Patches come before the folder's own prefix and suffix.
            name = old["metadata"]["name"].removeprefix(settings.get("namePrefix", ""))
            target = {"kind": old["kind"], "name": name.removesuffix(settings.get("nameSuffix", ""))}
            source = _with_patch(source, target, operations)
    return source


def _with_patch(source: str, target: Object, operations: list[Object]) -> str:
    """Each object has one patch of ours, however often it is changed."""
    for entry, data in zip(documents(source)[0]["patches"], load(source)[0].get("patches") or [], strict=True):
        if (node := entry["patch"]).value.startswith(_MARK) and data.get("target") == target:
            text = _text(reduce(_joined, operations, load(node.value)[0]))
            if entry.is_flow:
                return edited(source, *node.word.rewritten(text))
            indent = "\n" + " " * (entry.start - source.rfind("\n", 0, entry.start) + 1)
            return edited(source, Edit(node.start, node.end, indent.join(["|-", *text.split("\n")])))
    return put(source, (0, "patches"), [{"target": target, "patch": _text(operations)}])


def _joined(earlier: list[Object], operation: Object) -> list[Object]:
    path, lists = operation["path"], {f"{each['path']}/-": each["value"] for each in earlier}
    if path in lists:
        lists[path].append(operation["value"])
    if path in lists or (operation["op"] == "test" and operation in earlier):
        return earlier
    return [*(each for each in earlier if path[-1] == "-" or not f"{each['path']}/".startswith(f"{path}/")), operation]


def _text(operations: list[Object]) -> str:
    return _MARK + dump([operations]).rstrip("\n")


def _operations(old: Any, new: Any, path: str) -> Iterator[Object]:
    """A list of arguments is added to, or replaced whole: a position in it would not outlast a change of the base."""
    are_lists = isinstance(old, list) and isinstance(new, list)
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in new.items():
            yield from _operations(old.get(key), value, f"{path}/{key.replace('~', '~0').replace('/', '~1')}")
    elif are_lists and new[: len(old)] == old:
        yield from ({"op": "add", "path": f"{path}/-", "value": each} for each in new[len(old) :])
    elif are_lists and len(old) == len(new) and all(at(each, "name") for each in old):
        for number, (was, now) in enumerate(zip(old, new, strict=True)):
            if was != now:
                yield {"op": "test", "path": f"{path}/{number}/name", "value": was["name"]}
                yield from _operations(was, now, f"{path}/{number}")
    else:
        yield {"op": "add", "path": path, "value": new}
