"""YAML as a tree of nodes, each with its place in the file. No value is retyped."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import yaml

from autotune.errors import InputError
from autotune.spec.deployed.text import Edit, Escape, Mark, Text, Word

_ESCAPE = re.compile(r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|[^\n])")
_ESCAPES: dict[str | None, Escape] = {
    '"': lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    "'": lambda text: text.replace("'", "''"),
}
_MAX_MERGES = 20


def documents(source: str) -> list["Node"]:
    # JSON may be indented with tabs, which YAML forbids. No replacement may move a character.
    text = source.replace("\t", " ") if source.lstrip().startswith("{") else source
    text = re.sub(r"(?<![ \t])[ \t]++$", lambda match: " " * len(match[0]), text, flags=re.MULTILINE)
    try:
        return [Node(source, root) for root in yaml.compose_all(text, yaml.SafeLoader)]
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


@dataclass(frozen=True)
class Node:
    """What is absent is a node too, with nothing in it."""

    source: str
    node: yaml.Node | None = None
    in_flow: bool = False

    def __bool__(self) -> bool:
        return self.node is not None and not self.node.tag.endswith(":null")

    def __getitem__(self, key: str) -> "Node":
        return self.fields.get(key) or Node(self.source)

    def __iter__(self) -> Iterator["Node"]:
        return map(self._child, self.node.value if isinstance(self.node, yaml.SequenceNode) else ())

    def _child(self, node: yaml.Node) -> "Node":
        return Node(self.source, node, self.is_flow)

    @property
    def is_flow(self) -> bool:
        return isinstance(self.node, yaml.CollectionNode) and bool(self.node.flow_style)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @cached_property
    def fields(self) -> dict[str, "Node"]:
        """With those that `<<` merges in."""
        fields: dict[str, Node] = {}
        owners = [self]
        for owner in owners:
            for key, value in owner.node.value if isinstance(owner.node, yaml.MappingNode) else ():
                child = owner._child(value)
                if key.value != "<<":
                    fields.setdefault(key.value if isinstance(key.value, str) else "", child)
                elif len(owners) < _MAX_MERGES:
                    owners += list(child) if child.is_list else [child]
        return fields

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
        """After its anchor and its tag."""
        assert self.node
        index = int(self.node.start_mark.index)
        return index + len(re.findall(r"(?:[&!]\S*\s+)*", self.source[index : index + 200])[0])

    @property
    def end(self) -> int:
        """Of its last value, before any comment."""
        node = self.node
        assert node
        for _ in range(_MAX_MERGES):
            if isinstance(node, yaml.CollectionNode) and not node.flow_style:
                node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
        return len(self.source[: node.end_mark.index].rstrip())

    @property
    def word(self) -> Word:
        if not (self and isinstance(self.node, yaml.ScalarNode)):
            return Word.plain("")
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

    def adding(self, *lines: str, flow: str) -> Edit:
        """One more field or item: `lines` in a block, or `flow` between brackets."""
        assert isinstance(self.node, yaml.CollectionNode)
        start = self.start
        if self.is_flow:
            return Edit(start + 1, start + 1, flow + ", " * bool(self.node.value))
        indent = " " * (start - self.source.rfind("\n", 0, start) - 1)
        # After an alias, the last value lies elsewhere. Then the new lines go first.
        last = self.node.value[-1] if self.is_list else self.node.value[-1][1]
        if not self.is_list or last.start_mark.index < start or self.end < last.start_mark.index:
            return self._before_first(lines, indent)
        end = len(self.source) if (found := self.source.find("\n", self.end)) < 0 else found
        return Edit(end, end, "".join(f"\n{indent}{line}" for line in lines))

    def _before_first(self, lines: tuple[str, ...], indent: str) -> Edit:
        """Or before the second field, where the first shares its line with a list's dash."""
        assert self.node
        start = self.start
        if self.source[start - len(indent) : start].strip() and not self.is_list and len(self.node.value) > 1:
            start = self.node.value[1][0].start_mark.index
        return Edit(start, start, "".join(f"{line}\n{indent}" for line in lines))
