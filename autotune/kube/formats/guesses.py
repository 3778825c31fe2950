"""Where a setting may come from, in a file that only its platform understands. Rendering tells which guess is right."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from autotune.errors import InputError
from autotune.kube.formats.data import Address, Object, dump, load, put, walk
from autotune.kube.formats.kserve import SHARED
from autotune.spec.deployed.arguments import grouped
from autotune.spec.deployed.edits import Change, flag_ways
from autotune.spec.deployed.nodes import YamlNode
from autotune.spec.deployed.text import Edit, Text, Word, edited, in_single_quotes, split

Values = list[tuple[Address, YamlNode]]
_ARGUMENTS = re.compile(r"(?i)args$|arguments$|flags$|options$")
_COUNTS = {"GPUs per replica": r"(?i)gpus?(count)?$", "replicas": r"(?i)replica|^count$"}


def guesses(source: str, change: Change, defaults: Iterable[tuple[Address, Object]] = ()) -> Iterator[str]:
    """`defaults` are the settings that the file may leave out, each under its place in the file."""
    skeletons = [(home, dump([values])) for home, values in defaults]
    for ways in _by_key, _by_list, _anywhere:
        yield from ways(source, _own(source), change)
        for home, text in skeletons:
            for changed in ways(text, _own(text), change):
                with suppress(InputError):
                    yield _carried(source, home, load(text)[0], load(changed)[0])


def _own(source: str) -> Values:
    values = list(walk(source))
    shared = {address for address, node in values if node["kind"].value in SHARED}
    return [(address, node) for address, node in values if not any(address[: len(each)] == each for each in shared)]


def _carried(source: str, address: Address, old: Any, new: Any) -> str:
    """The file, with what differs from the defaults."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return source if old == new else put(source, address, new)
    for key, value in new.items():
        source = _carried(source, (*address, key), old.get(key), value)
    return source


def _keyed(values: Values, pattern: str | re.Pattern[str]) -> Values:
    return [(address, node) for address, node in values if re.search(pattern, str(address[-1]))]


def _by_key(source: str, values: Values, change: Change) -> Iterator[str]:
    """A key that is named like the setting, or that has its value."""
    old, new = str(change.old), change.new
    match change.what:
        case "flag":
            names = [change.name, *(alias for alias, name in change.aliases.items() if name == change.name)]
            letters = ("[-_]?".join(map(re.escape, name.split("-"))) for name in names)
            same = [(address, node) for address, node in values if node.value == old and isinstance(address[-1], str)]
            for address, node in _keyed(values, f"(?i)^({'|'.join(letters)})$") + same:
                yield _without(source, node) if new is None else put(source, address, new)
        case "variable":
            named = [(*address, "value") for address, node in values if node["name"].value == change.name]
            for address in named + [address for address, _ in values if address[-1] == change.name]:
                yield put(source, address, str(new))
        case "model" | "image":
            for address, node in values:
                if old in node.value or (change.what == "image" == address[-1] and not node):
                    yield put(source, address, node.value.replace(old, str(new)) or new)
            if parts := re.fullmatch(r"(.+?):([^/]+)", str(new)):
                yield from (put(source, address, parts[2]) for address, _ in _keyed(values, r"(?i)tag$"))
        case "GiB of /dev/shm":
            yield from (put(source, address, f"{new}Gi") for address, _ in _keyed(values, r"(?i)shm|sizeLimit"))
        case _:
            found = [
                (address, node) for address, node in _keyed(values, _COUNTS[change.what]) if node.value in (old, "")
            ]
            # Each alone, and then those that lie together, such as a request and its limit.
            for depth in range(max((len(address) for address, _ in found), default=0), 0, -1):
                for home in dict.fromkeys(address[:depth] for address, _ in found):
                    nodes = (node for address, node in found if address[:depth] == home and not node.fields)
                    yield edited(source, *(edit for node in nodes for edit in node.put([], int(str(new)))))


def _without(source: str, node: YamlNode) -> str:
    """Without the value's line, or its part of a pair of braces."""
    before = re.sub(r"(\n[ \t]*|, *)[\"']?[\w-]+[\"']?: *\Z", "", source[: node.start]) if node.value else source
    comment = re.match(r"([ \t]+#.*)?", source[node.end :])
    is_found = len(before) < node.start and comment
    return edited(source, Edit(len(before), node.end + comment.end(), "")) if comment and is_found else source


def _by_list(source: str, values: Values, change: Change) -> Iterator[str]:
    """Lists and lines of arguments, of variables or of volumes."""
    if change.what == "flag":
        for address, node in values:
            with suppress(InputError):
                yield from _among_arguments(source, address, node, change)
    elif change.what == "variable":
        for address, node in _keyed(values, r"(?i)env(ironment|vars|s)?$"):
            as_mapping, as_list = {change.name: str(change.new)}, [{"name": change.name, "value": str(change.new)}]
            yield put(source, address, as_list if node.is_list or not node else as_mapping)
    elif change.what == "GiB of /dev/shm":
        volume = {"name": "engine-shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{change.new}Gi"}}
        mount = {"name": "engine-shm", "mountPath": "/dev/shm"}
        for volumes, _ in _keyed(values, r"(?i)volumes$"):
            for mounts, _ in _keyed(values, r"(?i)volumeMounts$"):
                yield put(put(source, volumes, [volume]), mounts, [mount])


def _anywhere(source: str, values: Values, change: Change) -> Iterator[str]:
    """The last places for a new flag: any empty list, and any mapping of plain values."""
    for address, node in values if change.what == "flag" and change.old is None else ():
        if node.is_list and not list(node):
            yield put(source, address, change.argv)
        elif address[1:] and node.fields and all(child.value for child in node.fields.values()):
            yield put(source, (*address, change.name), change.new)


def _among_arguments(source: str, address: Address, node: YamlNode, change: Change) -> Iterator[str]:
    words = [each.word for each in node] if node.is_list else split(node.word.text, _unquoted, shlex.quote)
    if any(word.value.startswith("--") for word in words) and (
        node.is_list or isinstance(address[-1], str) or words[1:]
    ):
        # Its platform may pass the items to a shell, which takes a level of quotes off.
        for quote in str, shlex.quote:
            quoted = [_quoting(word, quote) for word in words]
            yield from flag_ways(source, quoted, grouped(quoted)[1], change)
    elif change.old is None and _ARGUMENTS.search(str(address[-1])):
        yield put(source, address, change.argv)
        yield put(source, address, list(map(shlex.quote, change.argv)))
        yield put(source, address, f"{node.value} {shlex.join(change.argv)}".strip())
        yield put(source, address, {change.name: change.new})


def _quoting(word: Word, quote: Callable[[str], str]) -> Word:
    place = word.place
    return replace(word, place=place._replace(escape=lambda value: place.escape(quote(value)))) if place else word


def _unquoted(piece: Text) -> Text:
    """Near enough: a wrong guess costs one rendering."""
    return piece[1:-1].within(in_single_quotes) if piece.value[0] in "'\"" else piece[1:].without(r"\n")
