"""Expands a shell's words: quotes, variables with their defaults, and the commands that find a script's folder."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from autotune.spec.deployed.site import FileReading
from autotune.spec.deployed.syntax import Node, Script, chained
from autotune.spec.deployed.text import Text, Word, backslashed, in_double_quotes, in_single_quotes
from autotune.spec.deployed.variables import Variables, unknown

_NOTHING = Text.plain("")
_ARRAY = re.compile(r'"(?:\$@|\$\{@\}|\$\{(\w+)\[@\]\})"|\$\{(\w+)\[@\]\+"\$\{\2\[@\]\}"\}')
_PARAMETER = re.compile(
    r"\$\{?(?P<name>\w+|[^{])(?:\[(?P<index>[0@*])\])?(?:(?P<trim>##\*/|%/\*)|(?P<op>:?[-=+?]).*)?\}?"
)
_ASSIGNED = re.compile(r"(\w+)(?:\[[^]]*\])?\s*(?:(?:[-+*/%&|^:]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--)\s*(\w+)")
# A text, and whether spaces split it.
_Part = tuple[Text, bool]


@dataclass(frozen=True)
class Expander:
    reading: FileReading
    script: Script
    variables: Variables
    # Whether the script sees this machine's files.
    is_here: bool
    # In a condition, a variable that is not set is empty. Elsewhere it is most likely set where the script really runs.
    lenient: bool = False

    def whole(self, node: Node | None) -> Word:
        """Expands a word without splitting it, as in an assignment."""
        if not node:
            return Word(_NOTHING)
        return Word.spelled(Text.join(text for text, _ in self._parts(node, False)), self.script.spelling(node))

    def fields(self, *nodes: Node) -> list[Word]:
        return [word for node in nodes for word in self._fields(node)]

    def unfollowed(self, node: Node) -> Word:
        """What it may assign is forgotten. What it may read is noted, so that no edit changes that unseen."""
        spelling = " ".join(self.script.spelling(node).value.split())
        names, shown = re.findall(r"\w+", spelling), re.sub(r"(?<=.{60}).+", "...", spelling)
        self.reading.rest += [word.value for name in names for word in self.variables.own.get(name, [])]
        if node.get("Type") != "CmdSubst":
            self.variables.forget(map("".join, _ASSIGNED.findall(spelling)), shown)
        return unknown(f"only a shell can work out {shown}, and autotune runs nothing")

    def _fields(self, node: Node) -> list[Word]:
        spelling = self.script.spelling(node)
        if array := _ARRAY.fullmatch(spelling.value):
            return self.variables[array[1] or array[2] or "@"]
        parts = list(self._parts(node, False))
        bare = re.sub(r"\\.", "", "".join(part["Value"] for part in node["Parts"] if part["Type"] == "Lit"))
        loose = "".join(text.value for text, splits in parts if splits)
        is_split_otherwise = "IFS" in self.variables.own and re.search(r"[^A-Za-z0-9]", loose)
        if re.search(r"\*|\{.*(,|\.\.).*\}", bare) or "*" in loose or is_split_otherwise:
            return [self.unfollowed(node)]
        return _split(parts, Word.spelled(_NOTHING, spelling))

    def _parts(self, node: Node, quoted: bool) -> Iterator[_Part]:
        for part in node.get("Parts", []):
            spelling = self.script.spelling(part)
            match part["Type"]:
                case "Lit" if quoted:
                    yield spelling.sub(r'\\[\\"$`\n]', _unescaped).within(in_double_quotes), False
                case "Lit":
                    yield from self._literal(spelling, part is node["Parts"][0])
                case "SglQuoted" if not (quoted or part.get("Dollar")):
                    yield spelling[1:-1].within(in_single_quotes), False
                case "DblQuoted":
                    yield Text.join(text for text, _ in self._parts(part, True)), False
                case "ParamExp" if form := _PARAMETER.fullmatch(spelling.value):
                    yield from self._parameter(part, form, quoted)
                case "CmdSubst" if "Stmts" not in part:  # `# A comment` among continued lines.
                    yield _NOTHING, True
                case "CmdSubst" if path := self._path(part["Stmts"]):
                    yield Text.plain(path), not quoted
                case _:
                    yield self.unfollowed(part).text, False

    def _literal(self, spelling: Text, is_first: bool) -> Iterator[_Part]:
        if is_first and re.match(r"~(/|$)", spelling.value) and (home := self.variables["HOME"]):
            yield home[0].text, False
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

    def _parameter(self, part: Node, form: re.Match[str], quoted: bool) -> Iterator[_Part]:
        name, operation, operand = form["name"], form["op"] or "", part.get("Exp", {}).get("Word", {})
        every = form["index"] if form["index"] in ("@", "*") else name if name in ("@", "*") else None
        words = self.variables[name.replace("*", "@")][: None if every else 1]
        value = Text.join(text for word in words for text in (Text.plain(" "), word.text))[1:]
        is_set, kind = bool(value.value if operation.startswith(":") else words), operation.lstrip(":")
        if value.unknown:
            yield value, False
        elif "Length" in part or "Excl" in part or (quoted and every == "@" and len(words) > 1):
            yield self.unfollowed(part).text, False
        elif kind == "=" and not is_set:
            self.variables.own[name] = [assigned := self.whole(operand)]
            yield assigned.text, not quoted
        elif kind == ("+" if is_set else "-"):
            yield from self._parts(operand, quoted)
        elif kind == "+":
            yield _NOTHING, True
        elif not (words or self.lenient or every):
            yield Text.plain(form[0], f"${name} is not set"), False
        elif form["trim"] and "/" in value.value:
            cut = value.value.rindex("/")
            yield value[:cut] if form["trim"] == "%/*" else value[cut + 1 :], not quoted
        else:
            yield value, not quoted

    def _path(self, statements: list[Node]) -> str | None:
        """What `dirname`, `basename`, `realpath`, `readlink -f` or `pwd` prints, perhaps after a `cd`."""
        steps, folder = [each for statement in statements for each in chained(statement, "&&")], self.variables["PWD"]
        for step in steps:
            nodes = step.get("Cmd", {}).get("Args", []) if step.get("Cmd", {}).get("Type") == "CallExpr" else []
            words = [word for word in self.fields(*nodes) if word.value != "--"]
            if not folder or any(word.unknown for word in (*words, *folder)):
                return None
            match [word.value for word in words], step is steps[-1]:
                case ["cd", path] | ["cd", "-P", path], False:
                    folder = [Word.plain(os.path.normpath(PurePosixPath(folder[0].value, path)))]
                case ["pwd"] | ["pwd", "-P"], True:
                    return folder[0].value
                case ["dirname", path], True if path.strip("/"):
                    return os.path.dirname(path.rstrip("/")) or "."  # noqa: PTH120  It keeps a leading ./
                case ["basename", path], True:
                    return PurePosixPath(path).name
                case ["realpath", path] | ["readlink", "-f", path], True if self.is_here:
                    return os.path.realpath(PurePosixPath(folder[0].value, path))
                case _:
                    break
        return None


def _unescaped(escape: Text) -> Text:
    return escape.standing_for(escape.value[1:].replace("\n", ""))


def _split(parts: list[_Part], spelled: Word) -> list[Word]:
    fields: list[list[Text]] = [[]]
    for text, splits in parts:
        if not splits or text.unknown:
            fields[-1].append(text)
            continue
        for match in re.finditer(r"(\s+)|\S+", text.value):
            fields.append([]) if match[1] else fields[-1].append(text[match.start() : match.end()])
    texts = [Text.join(each) for each in fields if each]
    is_one_variable = len(parts) == 1 and parts[0][1]
    if len(texts) == 1 and not (is_one_variable and texts[0].value.startswith("-")):
        return [replace(spelled, text=texts[0])]
    # Words that are spelled inside a variable's value cannot be grouped by quotes.
    return [Word.spelled(text, text, str if is_one_variable else shlex.quote) for text in texts]
