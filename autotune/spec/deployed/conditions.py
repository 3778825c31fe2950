"""A shell's tests. None stands for an answer that only running the script would give."""

import operator
from collections.abc import Callable
from fnmatch import fnmatchcase

from autotune.spec.deployed.expand import Expander
from autotune.spec.deployed.syntax import Node
from autotune.spec.deployed.text import Word

_ORDERS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


def negated(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def joined(left: bool | None, right: bool | None, is_or: bool) -> bool | None:
    return is_or if is_or in (left, right) else None if None in (left, right) else not is_or


def simple_test(words: list[Word]) -> bool | None:
    """The arguments of `test` or `[`. A file that this machine has or lacks says nothing of the one that serves."""
    if any(word.unknown for word in words):
        return None
    match [word.value for word in words]:
        case [] | [_] as values:
            return any(values)
        case ["-n" | "-z" as kind, value]:
            return bool(value) == (kind == "-n")
        case [left, "=" | "==" | "!=" as kind, right]:
            return (left == right) == (kind != "!=")
        case [left, kind, right] if kind in _ORDERS and left.isdecimal() and right.isdecimal():
            return _ORDERS[kind](int(left[:18]), int(right[:18]))
        case ["!", *_]:
            return negated(simple_test(words[1:]))
    return None


def extended_test(node: Node, expand: Expander) -> bool | None:
    """What stands in `[[ ]]`."""
    kind = node.get("Op", "")
    if node["Type"] == "Word":
        return simple_test([expand.whole(node)])
    if node["Type"] == "ParenTest" or kind == "!":
        inner = extended_test(node["X"], expand)
        return negated(inner) if kind else inner
    if kind in ("&&", "||"):
        return joined(extended_test(node["X"], expand), extended_test(node["Y"], expand), kind == "||")
    if node["Type"] == "UnaryTest":
        return simple_test([Word.plain(kind), expand.whole(node["X"])])
    if kind in ("=", "==", "!="):
        answer = matches(expand.whole(node["X"]), node["Y"], expand)
        return negated(answer) if kind == "!=" else answer
    return simple_test([expand.whole(node["X"]), Word.plain(kind), expand.whole(node["Y"])])


def matches(word: Word, pattern: Node, expand: Expander) -> bool | None:
    glob = expand.whole(pattern)
    return None if word.unknown or glob.unknown else fnmatchcase(word.value, glob.value)
