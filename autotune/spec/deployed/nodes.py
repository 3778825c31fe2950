"""YAML as a tree of nodes, each with its place in the file. No value is retyped."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import yaml

from autotune.errors import InputError
from autotune.spec.deployed.text import Edit, Escape, Mark, Text, Word

_ESCAPE = re.compile(r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|[^\n])")
_ESCAPES: dict[str | None, Escape] = {
    '"': lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    "'": lambda text: text.replace("'", "''"),
}
_MAX_MERGES = 20


def documents(source: str, is_editable: bool = True) -> list["YamlNode"]:
    # JSON may be indented with tabs, which YAML forbids. No replacement may move a character.
    text = source.replace("\t", " ") if source.lstrip().startswith("{") else source
    text = re.sub(r"(?<![ \t])[ \t]++$", lambda match: " " * len(match[0]), text, flags=re.MULTILINE)
    try:
        return [YamlNode(source, root, is_editable) for root in yaml.compose_all(text, yaml.SafeLoader)]
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or "it is not YAML"
        raise InputError(f"{f'line {mark.line + 1}: ' if mark else ''}{problem}. Mend the YAML.") from None


def scalar(value: str, style: str | None = None) -> str:
    """In this style of quotes, or in none if no reader of YAML could then take it for anything else."""
    is_word = re.fullmatch(r"(--)?[A-Za-z/][\w./=-]{2,}(:[\w.@-]+)*", value, re.ASCII)
    if style not in ("'", '"') and is_word and value.lower() not in ("true", "false", "null", "yes", "off"):
        return value
    if value.isprintable() and (style == "'" or (style != '"' and '"' in value)):
        return "'" + value.replace("'", "''") + "'"
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, eq=False)
class YamlNode:
    """What is absent is a node too, with nothing in it."""

    source: str
    node: yaml.Node | None = None
    is_editable: bool = True
    in_flow: bool = False
    # The same setting in a file that this one is laid over.
    under: "YamlNode | None" = None

    def __bool__(self) -> bool:
        return self.node is not None and not self.node.tag.endswith(":null")

    def __getitem__(self, key: str) -> "YamlNode":
        return self.fields.get(key, YamlNode(self.source))

    def __iter__(self) -> Iterator["YamlNode"]:
        return map(self._child, self.node.value if isinstance(self.node, yaml.SequenceNode) else ())

    def _child(self, node: yaml.Node) -> "YamlNode":
        return YamlNode(self.source, node, self.is_editable, self.is_flow)

    @property
    def is_flow(self) -> bool:
        return isinstance(self.node, yaml.CollectionNode) and bool(self.node.flow_style)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @cached_property
    def fields(self) -> dict[str, "YamlNode"]:
        """With those that `<<` merges in, and those of the file under it. Of a key given twice, the last counts."""
        fields: dict[str, YamlNode] = {}
        owners = [self]
        for owner in owners:
            pairs = owner.node.value if isinstance(owner.node, yaml.MappingNode) else ()
            own = {key.value if isinstance(key.value, str) else "": owner._child(value) for key, value in pairs}
            if (merged := own.pop("<<", None)) and len(owners) < _MAX_MERGES:
                owners += list(merged) if merged.is_list else [merged]
            fields = own | fields
        under = self.under.fields if self.under and not self.replaces else {}
        return under | {key: replace(child, under=under.get(key)) for key, child in fields.items()}

    @property
    def replaces(self) -> bool:
        """Whether one of Compose's tags keeps it from being merged with what lies under it."""
        return self.node is not None and self.node.tag in ("!override", "!reset")

    @property
    def layers(self) -> list["YamlNode"]:
        return [*(self.under.layers if self.under and not self.replaces else []), self]

    @property
    def digest(self) -> int:
        """A hash of all its values, with those of its aliases."""

        @cache
        def of(node: Any) -> int:
            value = getattr(node, "value", node)
            return hash(tuple(map(of, value)) if isinstance(value, list | tuple) else value)

        return of(tuple(layer.node for layer in self.layers))

    @property
    def value(self) -> str:
        return str(self.node.value) if self and isinstance(self.node, yaml.ScalarNode) else ""

    @property
    def program(self) -> str:
        """Of a container or a service: all that says what it runs."""
        parts = [self[key] for key in ("image", "entrypoint", "command", "args")]
        return " ".join(each.value for part in parts for each in (part, *part))

    @property
    def is_true(self) -> bool:
        return self.value.lower() in ("true", "yes", "on")

    @property
    def start(self) -> int:
        """Where it begins, after its anchor and its tag."""
        assert self.node
        index = int(self.node.start_mark.index)
        return index + len(re.findall(r"(?:[&!]\S*\s+)*", self.source[index : index + 200])[0])

    @property
    def end(self) -> int:
        """Where its last value ends, before any comment."""
        node = self.node
        assert node
        for _ in range(_MAX_MERGES):
            if isinstance(node, yaml.CollectionNode) and not node.flow_style:
                node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
        start = node.start_mark.index
        return int(start + len(self.source[start : node.end_mark.index].rstrip()))

    @property
    def word(self) -> Word:
        if not (self and self.is_editable and isinstance(self.node, yaml.ScalarNode)):
            return Word.plain(self.value)
        style = self.node.style
        text = Text(self.value, tuple(self._marks(style)))
        place = Mark(self.start, self.end, partial(scalar, style=style))
        return Word(text, place, "flow" if self.in_flow else "block")

    @property
    def number(self) -> Word:
        """A word that needs no quotes."""
        word = self.word
        is_bare = word.place and self.source[word.place.start] not in "'\""
        return replace(word, place=word.place._replace(escape=str)) if word.place and is_bare else word

    def _marks(self, style: str | None) -> Iterator[Mark]:
        """Finds each character of the value again, past the indentation and the breaks that YAML took out."""
        source, escape = self.source, _ESCAPES.get(style, str)
        at = source.find("\n", self.start) + 1 if style in ("|", ">") else self.start + bool(style)
        for char in self.value:
            while style == '"' and source.startswith("\\\n", at):
                at += 2 + len(re.findall(r"[ \t]*", source[at + 2 : at + 200])[0])
            while not char.isspace() and source[at : at + 1].isspace():
                at += 1
            if style == '"' and (sequence := _ESCAPE.match(source, at)):
                size = len(sequence[0])
            else:
                is_gone = char.isspace() and not source[at : at + 1].isspace()
                size = 2 if style == char == "'" else 0 if is_gone else 1
            yield Mark(at, at + size, escape)
            at += size

    def put(self, path: Sequence[str], value: Any) -> list[Edit]:
        """Sets a value, with the keys that lead to it. A list's items are added to those that are there."""
        if not self.is_editable:
            return self.under.put(path, value) if self.under else []
        if path and path[0] in self.fields and (edits := self[path[0]].put(path[1:], value)):
            return edits
        for key in reversed(path):
            value = {key: value}
        if self.node is None:
            return []
        if not self:
            return [
                Edit(self.node.start_mark.index, self.node.end_mark.index, " " * (not self.node.value) + _flow(value))
            ]
        if isinstance(self.node, yaml.ScalarNode):
            word = self.word if isinstance(value, str) else self.number
            return word.rewritten(value if isinstance(value, str) else _flow(value))
        return [self._adding(value)] if isinstance(value, list if self.is_list else dict) else []

    def _adding(self, value: Any) -> Edit:
        assert self.node
        start = self.start
        if self.is_flow:
            end = len(self.source[: self.node.end_mark.index - 1].rstrip()) if self.is_list else start + 1
            items, comma = _flow(value)[1:-1], ", " * (bool(self.node.value) and self.source[end - 1] != ",")
            return Edit(end, end, comma + items if self.is_list else items + comma)
        indent = " " * (start - self.source.rfind("\n", 0, start) - 1)
        # After an alias, the last value lies elsewhere. Then the new lines go first.
        last = self.node.value[-1] if self.is_list else self.node.value[-1][0]
        if start <= last.start_mark.index <= self.end:
            end = (self.source + "\n").index("\n", self.end)
            return Edit(end, end, "".join(f"\n{indent}{line}" for line in _block(value)))
        # The first field may share its line with a list's dash.
        if self.source[start - len(indent) : start].strip() and not self.is_list and len(self.node.value) > 1:
            start = self.node.value[1][0].start_mark.index
        return Edit(start, start, "".join(f"{line}\n{indent}" for line in _block(value)))


def _flow(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _block(value: Any) -> list[str]:
    if isinstance(value, str) and "\n" in value.strip() == value:
        return ["|-", *value.split("\n")]
    if isinstance(value, list) and value:
        return [f"{'  ' if n else '- '}{line}" for item in value for n, line in enumerate(_block(item))]
    if not (isinstance(value, dict) and value):
        return [scalar(value) if isinstance(value, str) else _flow(value)]
    lines = []
    for key, item in value.items():
        is_nested = isinstance(item, dict | list) and item
        first, *rest = ["", *_block(item)] if is_nested else _block(item)
        lines += [f"{key}: {first}".rstrip(), *(f"  {line}" for line in rest)]
    return lines
