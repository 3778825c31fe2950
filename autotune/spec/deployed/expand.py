"""Expands a shell's words as far as that goes without running anything."""

import codecs
import operator
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from autotune.spec.deployed.syntax import Node, Script
from autotune.spec.deployed.text import Text, Word, backslashed, in_double_quotes, in_single_quotes

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda left, right: int(left / right),
    "%": lambda left, right: left - right * int(left / right),
    "<<": lambda left, right: left << min(right, 64),
    "**": lambda left, right: int(left ** min(right, 64)),
}
_NOTHING = Text.plain("")


@dataclass
class Scope:
    # The variables that the script starts with.
    outer: Mapping[str, Text]
    # Each is a list, as in bash. The script's arguments are in @, and an empty list is an unset variable.
    variables: dict[str, list[Word]] = field(default_factory=dict)

    def get(self, name: str) -> list[Word] | None:
        if name.isdigit() and name != "0":
            return self.variables.get("@", [])[int(name) - 1 : int(name)] or None
        if name == "#":
            return [Word.plain(str(len(self.variables.get("@", []))))]
        if name in self.variables or name in ("@", "*"):
            return self.variables.get(name.replace("*", "@"), [])
        return None if (text := self.outer.get(name)) is None else [Word(text)]


@dataclass(frozen=True)
class Expander:
    script: Script
    scope: Scope
    # In a condition, a variable that is not set is empty, as it is in `${NAME:-default}`.
    lenient: bool = False

    def whole(self, node: Node | None) -> Word:
        """Without splitting, as in an assignment."""
        if not node:
            return Word(_NOTHING)
        return Word.spelled(Text.join(text for text, _ in self._parts(node, False)), self.script.spelling(node))

    def fields(self, node: Node) -> list[Word]:
        parts = node["Parts"]
        lone = parts[0].get("Parts", []) if len(parts) == 1 and parts[0]["Type"] == "DblQuoted" else parts
        if len(lone) == 1 and (items := self._items(lone[0])) is not None:
            if lone is not parts:
                return items
            return [word for item in items for word in _split([(item.text, True)], item)]
        spelled = Word.spelled(_NOTHING, self.script.spelling(node))
        return _split(list(self._parts(node, False)), spelled)

    def _items(self, part: Node) -> list[Word] | None:
        """Of `$@`, `${array[@]}`, and `${array[@]+"${array[@]}"}`."""
        if part["Type"] != "ParamExp" or part.keys() & {"Length", "Excl", "Slice", "Repl"}:
            return None
        if part["Param"]["Value"] != "@" and self.whole(part.get("Index")).value != "@":
            return None
        return list(self.scope.get(part["Param"]["Value"]) or [])

    def _parts(self, node: Node, quoted: bool) -> Iterator[tuple[Text, bool]]:
        """Each with whether spaces split it."""
        for part in node.get("Parts", []):
            spelling = self.script.spelling(part)
            match part["Type"]:
                case "Lit" if quoted:
                    yield spelling.sub(r'\\[\\"$`\n]', _unescaped).within(in_double_quotes), False
                case "Lit":
                    yield from self._literal(spelling, part is node["Parts"][0])
                case "SglQuoted" if part.get("Dollar"):
                    value = codecs.decode(
                        part.get("Value", "").encode("latin-1", "backslashreplace"), "unicode_escape", "replace"
                    )
                    yield Text.plain(value), False
                case "SglQuoted":
                    yield spelling[1:-1].within(in_single_quotes), False
                case "DblQuoted":
                    yield Text.join(text for text, _ in self._parts(part, True)), False
                case "ParamExp":
                    yield from self._parameter(part, quoted)
                case "ArithmExp" if (number := self._number(part["X"])) is not None:
                    yield Text.plain(str(number)), False
                case "CmdSubst" if "Stmts" not in part:  # `# A comment` among continued lines.
                    yield _NOTHING, True
                case "CmdSubst" if spelling.value in ("$(pwd)", "`pwd`"):
                    yield self._value("PWD") or _NOTHING, False
                case "CmdSubst" if (document := self._here_document(part["Stmts"])) is not None:
                    yield document, not quoted
                case _:
                    yield _unknown(spelling), False

    def _here_document(self, statements: list[Node]) -> Text | None:
        """What `$(cat <<EOF)` gives."""
        command, redirects = statements[0].get("Cmd"), statements[0].get("Redirs", [])
        if len(statements) > 1 or not command or self.script.spelling(command).value != "cat" or len(redirects) != 1:
            return None
        if redirects[0]["Op"] != "<<" or "Hdoc" not in redirects[0]:
            return None
        is_literal, texts = re.search(r"['\"\\]", self.script.spelling(redirects[0]["Word"]).value), []
        for part in redirects[0]["Hdoc"]["Parts"]:
            if part["Type"] != "Lit":
                texts += [text for text, _ in self._parts({"Parts": [part]}, True)]
            else:
                text = Text.plain(part["Value"])
                texts.append(text if is_literal else text.sub(r"\\[\\$`\n]", _unescaped))
        return Text.join(texts).without(r"\n+\Z")

    def _literal(self, spelling: Text, is_first: bool) -> Iterator[tuple[Text, bool]]:
        if is_first and re.match(r"~(/|$)", spelling.value) and (home := self._value("HOME")):
            yield home, False
            spelling = spelling[1:]
        done = 0
        # YAML folds a continued line into a backslash and a space. Between words, that is meant as a space.
        for match in re.finditer(r"\\[^ ]|(^\\ |\\ (?=--?[A-Za-z])|\s+)|\\ ", spelling.value):
            if match[1] and (is_first or match.start() or match[1].isspace()):
                if match.start() > done:
                    yield spelling[done : match.start()].sub(r"\\[\s\S]", _unescaped).within(backslashed), False
                yield Text.plain(match[1].lstrip("\\")), True
                done = match.end()
        if done < len(spelling.value):
            yield spelling[done:].sub(r"\\[\s\S]", _unescaped).within(backslashed), False

    def _value(self, name: str, index: str = "0") -> Text | None:
        words = self.scope.get(name) or []
        if name not in ("@", "*") and index.isdigit():
            words = words[int(index) : int(index) + 1]
        return Text.join(text for word in words for text in (Text.plain(" "), word.text))[1:] if words else None

    def _parameter(self, part: Node, quoted: bool) -> Iterator[tuple[Text, bool]]:
        name, spelling = part["Param"]["Value"], self.script.spelling(part)
        index = part.get("Index", {})
        is_all = name in ("@", "*") or (index and self.script.spelling(index).value in ("@", "*"))
        position = self._number(index) if index and not is_all else 0
        value = self._value(name, "@" if is_all else str(position))
        operation, operand = part.get("Exp", {}).get("Op", ""), part.get("Exp", {}).get("Word", {})
        is_set = value is not None and bool(value.value or not operation.startswith(":"))
        kind = operation.lstrip(":")
        if position is None or part.keys() & {"Excl", "Slice"}:
            yield _unknown(spelling), False
        elif value and value.unknown:
            yield value, False
        elif (kind in ("-", "=") and not is_set) or (kind == "+" and is_set):
            if kind == "=":
                self.scope.variables[name] = [self.whole(operand)]
            yield from self._parts(operand, quoted)
        elif kind == "+" or (value is None and (self.lenient or is_all) and "Length" not in part):
            yield _NOTHING, True
        elif "Length" in part and is_all:
            yield Text.plain(str(len(self.scope.get(name) or []))), False
        elif value is None:
            yield Text.plain(spelling.value, f"${name} is not set"), False
        else:
            yield self._edited(value, part, kind) or _unknown(spelling), not quoted

    def _edited(self, text: Text, part: Node, kind: str) -> Text | None:
        value = text.value
        if "Length" in part:
            return Text.plain(str(len(value)))
        if change := part.get("Repl"):
            old, new = self.whole(change.get("Orig")), self.whole(change.get("With"))
            if old.unknown or new.unknown or re.search(r"[*?[]|^[#%]", old.value):
                return None
            return Text.plain(value.replace(old.value, new.value, -1 if change.get("All") else 1))
        if kind in ("#", "##", "%", "%%"):
            pattern, cuts = self.whole(part["Exp"].get("Word")), range(len(value) + 1)
            if kind[0] == "#":
                rests = [value[cut:] for cut in cuts if fnmatchcase(value[:cut], pattern.value)]
            else:
                rests = [value[:cut] for cut in cuts if fnmatchcase(value[cut:], pattern.value)]
            return Text.plain((min if len(kind) == 2 else max)(rests, key=len, default=value), pattern.unknown)
        if kind in (",,", "^^"):
            return Text.plain(value.lower() if kind == ",," else value.upper())
        return text if kind in ("", "-", "=", "?") else None

    def _number(self, node: Node) -> int | None:
        if node["Type"] == "ParenArithm":
            return self._number(node["X"])
        if node["Type"] == "BinaryArithm" and node["Op"] in _ARITHMETIC:
            left, right = self._number(node["X"]), self._number(node["Y"])
            if (
                left is None
                or right is None
                or (node["Op"] in "/%" and not right)
                or max(abs(left), abs(right)) > 2**63
            ):
                return None
            return _ARITHMETIC[node["Op"]](left, right) if right >= 0 or len(node["Op"]) == 1 else None
        text = self.whole(node).text if node["Type"] == "Word" else None
        text = self._value(text.value) if text and text.value.isidentifier() else text
        return int(text.value) if text and re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", text.value) else None


def _unescaped(escape: Text) -> Text:
    return escape.standing_for(escape.value[1:].replace("\n", ""))


def _unknown(spelling: Text) -> Text:
    shown = re.sub(r"(?<=.{60}).+", "...", " ".join(spelling.value.split()))
    return Text.plain("$unknown", f"only a shell can work out {shown}, and autotune runs nothing")


def _split(parts: list[tuple[Text, bool]], spelled: Word) -> list[Word]:
    fields: list[list[Text]] = [[]]
    for text, splits in parts:
        if not splits or text.unknown:
            fields[-1].append(text)
            continue
        for match in re.finditer(r"(\s+)|\S+", text.value):
            fields.append([]) if match[1] else fields[-1].append(text[match.start() : match.end()])
    texts = [Text.join(each) for each in fields if each]
    if len(texts) == 1 and not texts[0].value.startswith("-"):
        return [replace(spelled, text=texts[0])]
    if len(parts) > 1 or not parts or not parts[0][1]:
        if len(texts) == 1:
            return [replace(spelled, text=texts[0])]
        return [Word.spelled(text, text, shlex.quote) for text in texts]
    # These words are spelled inside a variable's value, where quotes would not group them.
    return [Word.spelled(text, text, str) for text in texts]
