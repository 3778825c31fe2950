"""Keeps a user's text as text, in a shell, in YAML and in comments."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import yaml

from autotune.secrets import REFERENCE, shell_word

# Readers of YAML 1.1 and 1.2 disagree on words such as y and 1e3, so only these go without quotes.
_PLAIN = re.compile(r"(--)?[A-Za-z/][\w./-]+", re.ASCII)


def printable(text: str) -> str:
    """The text on one line, with each control character written as its escape."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def comments(lines: Iterable[str]) -> str:
    return "".join(f"# {printable(line)}\n" for line in lines)


def shell_comments(lines: Iterable[str]) -> str:
    """An interactive zsh reads a comment as a command named #, so its words must do nothing."""
    return comments(map(_inert, map(printable, lines)))


def _inert(line: str) -> str:
    """Prose stays readable: one pair of quotes around a line that has an apostrophe or a bracket."""
    by_word = " ".join(map(shell_word, line.split()))
    return by_word if by_word == line or re.search(r'[$`"\\!]', line) else f'"{line}"'


def flag_lines(argv: list[str], quote: Callable[[str], str] = shell_word) -> list[str]:
    """A command, with each flag on a line of its own."""
    lines: list[list[str]] = []
    for word in argv:
        if word.startswith("--") or not lines:
            lines.append([])
        lines[-1].append(quote(word))
    return [" ".join(words) for words in lines]


def continued(lines: list[str], indent: str = "") -> str:
    return indent + f" \\\n{indent}  ".join(lines) + "\n"


def doubled_dollars(words: Iterable[str], reference: str = r"${\1}") -> list[str]:
    """Compose, Kubernetes and systemd each expand variables, and each reads $$ as $. Only secrets stay references."""
    return [re.sub(rf"\${REFERENCE.pattern}", reference, word.replace("$", "$$")) for word in words]


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None if _PLAIN.fullmatch(data) else "'" if data.isprintable() else "|" if data.endswith("}\n") else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(*documents: dict[str, Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
