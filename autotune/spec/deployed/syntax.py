"""A shell script's syntax tree, from the parser of shfmt (mvdan/sh). Its nodes are documented there."""

import json
import re
import subprocess
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import metadata
from typing import Any

from autotune.errors import InputError
from autotune.spec.deployed.text import Text

Node = dict[str, Any]
_PARSE_TIMEOUT_S = 20


@dataclass(frozen=True)
class Script:
    text: Text
    statements: list[Node]
    # The parser counts bytes. This holds the index of the character at each.
    characters: list[int]

    @classmethod
    def parse(cls, text: Text) -> "Script":
        data = text.value.encode(errors="replace")
        statements, comments = _parsed(data)
        # In a comment, a backslash continues nothing. This parser lets it, and bash does not.
        if continued := [each["Hash"]["Offset"] for each in comments if each["Text"].rstrip("\n").endswith("\\")]:
            mended = bytearray(data)
            for start in continued:
                mended[(data + b"\n").index(b"\n", start) - 1] = ord(" ")
            statements, _ = _parsed(bytes(mended))
        characters = [n for n, char in enumerate(text.value) for _ in char.encode(errors="replace")]
        return cls(text, statements, [*characters, len(text.value)])

    def spelling(self, node: Node) -> Text:
        start, end = (self.characters[min(node[key]["Offset"], len(self.characters) - 1)] for key in ("Pos", "End"))
        # A node takes in a line continuation that touches its end.
        while self.text.value.endswith("\\\n", start, end):
            end -= 2
        return self.text[start:end]


def chained(statement: Node, operator: str) -> list[Node]:
    """The statements that `&&` or `||` joins."""
    node = statement.get("Cmd", {})
    is_chain = node.get("Op") == operator and not statement.keys() & {"Negated", "Background"}
    return [*chained(node["X"], operator), node["Y"]] if is_chain else [statement]


@lru_cache(maxsize=32)  # `apply` reads its file again after each change.
def _parsed(data: bytes) -> tuple[list[Node], list[Node]]:
    """Its statements and its comments."""
    argv = [_shfmt(), "--language-dialect=bash", "--to-json"]
    try:
        done = subprocess.run(argv, input=data, capture_output=True, timeout=_PARSE_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise InputError("The script is too large to parse. Give the engine's command alone.") from None
    if done.returncode:
        problem = re.sub(r"^(\d+):\d+", r"line \1", done.stderr.decode(errors="replace").partition("\n")[0])
        raise InputError(f"This is not a command that a shell could run ({problem}). Check its quotes.")
    comments = []

    def seen(node: Node) -> Node:
        if "Hash" in node and "Text" in node:
            comments.append(node)
        return node

    return json.loads(done.stdout, object_hook=seen).get("Stmts", []), comments


@cache
def _shfmt() -> str:
    return next(str(file.locate()) for file in metadata.files("shfmt-py") or [] if file.name == "shfmt")
