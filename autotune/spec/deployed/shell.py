"""Follows a script without running it: its variables, functions, and those conditions that it decides itself."""

import os
import re
import shlex
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from autotune.errors import InputError
from autotune.spec.deployed.conditions import extended_test, joined, matches, negated, simple_test
from autotune.spec.deployed.expand import Expander, Scope
from autotune.spec.deployed.launchers import mentions_engine
from autotune.spec.deployed.site import Reading, Site
from autotune.spec.deployed.syntax import Node, Script
from autotune.spec.deployed.text import Edit, Text, Word
from autotune.spec.files import read_text

Status = bool | None
# Is given each command that is not the shell's own.
Start = Callable[[Reading, Site], None]
# What pasting does to a continued line: spaces after its backslash, or empty lines before more of the command.
_BROKEN_CONTINUATION = r"(?<=\\)[ \t]+(?=\n)|(?<=\\\n)\s*\n(?=[ \t]*(?:-|\S+ --|.*\\\n))"
_STRAY_FLAG = re.compile(r"(?:[\s\\]|#.*\n)*+-")


class _Exit(Exception):
    pass


class _Return(Exception):
    pass


def follow(text: Text, arguments: list[Word], reading: Reading, site: Site, start: Start) -> None:
    given = {name: word.text for name, word in site.environment.items()}
    # A script in a container sees nothing of our environment.
    outer: Mapping[str, Text] = given if site.container else ChainMap(given, reading.ambient)  # type: ignore[arg-type]
    scope = Scope(outer, {"@": arguments, "PWD": [Word.plain(str(site.folder))]})
    reading.step()
    mended = text.without(_BROKEN_CONTINUATION).without(r"\\\s*\Z")
    if mended.value.count("\\\n") > text.value.count("\\\n") or mended.value.count("\n") < text.value.count("\n"):
        site = site.noting("Spaces or empty lines after a backslash were skipped. A shell would end the command there.")
    with suppress(_Exit, _Return):
        _Shell(reading, site, start, Script.parse(mended), scope).run_all()


@dataclass
class _Shell:
    reading: Reading
    site: Site
    start: Start
    script: Script
    scope: Scope
    exported: dict[str, None] = field(default_factory=dict)
    exports_all: bool = False
    functions: dict[str, tuple[Script, Node]] = field(default_factory=dict)

    def run_all(self, statements: list[Node] | None = None) -> Status:
        status: Status = True
        for statement in self.script.statements if statements is None else statements:
            self.reading.step()
            status = self._run(statement["Cmd"]) if "Cmd" in statement else None
            status = negated(status) if statement.get("Negated") else status
        return status

    @property
    def _expand(self) -> Expander:
        return Expander(self.script, self.scope)

    def _run(self, node: Node) -> Status:
        match node.get("Type", "IfClause"):  # An else has no type.
            case "CallExpr":
                return self._call(node)
            case "DeclClause":
                self._declare(node)
            case "BinaryCmd":
                return self._pair(node)
            case "Block":
                return self.run_all(node.get("Stmts", []))
            case "Subshell":
                scope = Scope(self.scope.outer, dict(self.scope.variables))
                with suppress(_Exit):
                    replace(self, scope=scope, exported=dict(self.exported)).run_all(node.get("Stmts", []))
            case "TimeClause" if "Stmt" in node:
                return self.run_all([node["Stmt"]])
            case "FuncDecl":
                self.functions[node["Name"]["Value"]] = self.script, node["Body"]
            case "TestClause":
                return extended_test(node["X"], replace(self._expand, lenient=True))
            case "IfClause":
                then, otherwise = partial(self.run_all, node.get("Then", [])), node.get("Else")
                condition = node.get("Cond", [])
                rest = partial(self._run, otherwise) if otherwise else None
                self._either(self.run_all(condition), condition[-1] if condition else node, then, rest)
            case "CaseClause":
                self._case(replace(self._expand, lenient=True).whole(node["Word"]), node, node.get("Items", []))
            case "WhileClause":
                holds = self.run_all(node["Cond"])
                holds = negated(holds) if node.get("Until") else holds
                self._either(holds, node["Cond"][-1], partial(self.run_all, node.get("Do", [])))
            case "ForClause":
                self._loop(node)
        return None

    def _either(
        self, holds: Status, condition: Node, then: Callable[[], object], otherwise: Callable[[], object] | None = None
    ) -> None:
        """Where the condition cannot be decided, takes both ways, and forgets the variables on which they differ."""
        ways = [then, otherwise or (lambda: None)]
        if holds is not None:
            ways[not holds]()
            return
        shown = self.script.spelling(condition).value.partition("\n")[0].rstrip("; ")[:60]
        site, before, ends = self.site, self.scope.variables, []
        for way in ways:
            self.site, self.scope.variables = replace(site, doubt=shown), dict(before)
            with suppress(_Exit, _Return):
                way()
                ends.append(self.scope.variables)
        self.site, self.scope.variables = site, dict(ends[0] if ends else before)
        for name in ends[0].keys() | ends[1].keys() if len(ends) == 2 else ():
            if len({tuple(word.value for word in end.get(name, [])) for end in ends}) > 1:
                self.scope.variables[name] = [Word.plain(f"${name}", f"${name} depends on `{shown}`")]

    def _pair(self, node: Node) -> Status:
        left, is_or = self.run_all([node["X"]]), node["Op"] == "||"
        if node["Op"] not in ("&&", "||"):
            self.run_all([node["Y"]])
            return None
        # A step such as `cd` is taken to succeed. Only a test is a question.
        if left is None and not re.search(r"\[|\(\(|\b(test|command|which|grep)\b", self._source(node["X"])):
            left = True
        right: list[Status] = []
        self._either(negated(left) if is_or else left, node["X"], lambda: right.append(self.run_all([node["Y"]])))
        return joined(left, right[0], is_or) if right else left

    def _source(self, node: Node) -> str:
        return self.script.spelling(node).value

    def _case(self, word: Word, node: Node, items: list[Node]) -> None:
        if items:
            holds: Status = False
            for pattern in items[0]["Patterns"]:
                holds = joined(holds, self._source(pattern) == "*" or matches(word, pattern, self._expand), True)
            then = partial(self.run_all, items[0].get("Stmts", []))
            self._either(holds, node, then, partial(self._case, word, node, items[1:]))

    def _loop(self, node: Node) -> None:
        loop = node["Loop"]
        name = loop["Name"]["Value"] if "Name" in loop else re.findall(r"\w+|$", self._source(loop))[0]
        items = [word for item in loop.get("Items", []) for word in self._expand.fields(item)]
        if "InPos" not in loop and "Name" in loop:
            items = self.scope.get("@") or []
        elif "Name" not in loop or any(word.unknown or re.search(r"[*?{]", word.value) for word in items):
            items = [Word.plain(f"${name}", f"${name} changes in a loop")]
        for item in items:
            self.reading.step()
            self.scope.variables[name] = [item]
            self.run_all(node.get("Do", []))

    def _assigned(self, node: Node) -> list[Word]:
        name = node["Name"]["Value"]
        before = (self.scope.get(name) or []) if node.get("Append") else []
        if "Index" in node:
            return [Word.plain(f"${name}", f"${name} is set item by item")]
        if "Array" in node:
            items = (each["Value"] for each in node["Array"].get("Elems", []) if "Value" in each)
            words = [*before, *(word for item in items for word in self._expand.fields(item))]
            for _ in words:
                self.reading.step()
            return words
        spelling = self._source(node["Value"]) if "Value" in node else ""
        # A list that is extended may begin empty, unless it is a search path that an image sets.
        is_extended = re.search(rf"[: ]\$\{{?{name}\b|\$({name}|\{{{name}\}})[: ]", spelling)
        if is_extended and self.scope.get(name) is None and not (self.site.container and name.endswith("PATH")):
            self.scope.variables[name] = [Word.plain("")]
        word = self._expand.whole(node.get("Value"))
        return [Word(Text.join([before[0].text, word.text])) if before else word]

    def _assign(self, name: str, words: list[Word], exports: bool = False) -> None:
        self.scope.variables[name] = words
        if exports or self.exports_all:
            self.exported[name] = None

    def _declare(self, node: Node) -> None:
        exports = node["Variant"]["Value"] == "export"
        for each in node.get("Args", []):
            if not each.get("Naked"):
                self._assign(each["Name"]["Value"], self._assigned(each), exports)
            elif "Name" in each:
                self.exported |= {each["Name"]["Value"]: None} if exports else {}
            elif assignment := (word := self._expand.whole(each["Value"])).assignment():
                self._assign(assignment[0], [assignment[1]], exports)
            elif word.unknown:
                self.site = self.site.noting(f"Some variables are left out: {word.unknown}.")
            else:
                exports |= word.value.startswith("-") and "x" in word.value

    def _call(self, node: Node) -> Status:
        arguments = node.get("Args", [])
        expand = replace(self._expand, lenient=bool(arguments) and self._source(arguments[0]) in ("[", "test"))
        words = [word for argument in arguments for word in expand.fields(argument)]
        if not words:
            for each in node.get("Assigns", []):
                self._assign(each["Name"]["Value"], self._assigned(each))
            return True
        name, values = words[0].value, [word.value for word in words[1:]]
        if name in self.functions:
            return self._function(*self.functions[name], words[1:])
        match name:
            case "true" | "false" | ":":
                return name != "false"
            case "[" | "test":
                return simple_test(words[1 : -1 if name == "[" else None])
            case "cd" if len(words) == 2 and not words[1].unknown and self.site.container is None:
                self.site = replace(self.site, folder=Path(os.path.normpath(self.site.folder / values[0])))
                self.scope.variables["PWD"] = [Word.plain(str(self.site.folder))]
            case "set":
                self._set(words[1:])
            case "shift":
                count = "".join(values)[:4]
                self.scope.variables["@"] = (self.scope.get("@") or [])[int(count) if count.isdecimal() else 1 :]
            case "unset":
                self.scope.variables |= {each: [] for each in values}
            case "read" | "mapfile" | "readarray" | "getopts":
                self.scope.variables |= {each: [Word.plain(f"${each}", f"`{name}` sets ${each}")] for each in values}
            case "source" | "." if values:
                self._include(words[1])
            case "eval":
                line = Word(Text.join(text for word in words[1:] for text in (word.text, Text.plain(" "))))
                if mentions_engine(line.value) and line.known("What `eval` is given"):
                    self._run_script(line.text)
            case "return":
                raise _Return
            case "exit" if self.reading.sites or self.site.doubt:  # A check that fails here may pass in production.
                raise _Exit
            case _:
                self._start(node, words)
        return None

    def _set(self, words: list[Word]) -> None:
        for number, word in enumerate(words):
            if word.value == "--":
                self.scope.variables["@"] = words[number + 1 :]
                return
            if re.fullmatch(r"[-+]\w*a\w*|allexport", word.value):
                self.exports_all = not words[number - (word.value == "allexport")].value.startswith("+")

    def _function(self, script: Script, body: Node, arguments: list[Word]) -> Status:
        outer, self.script = (self.script, self.scope.variables["@"]), script
        self.scope.variables["@"] = arguments
        try:
            return self.run_all([body])
        except _Return:
            return None
        finally:
            self.script, self.scope.variables["@"] = outer

    def _run_script(self, text: Text) -> None:
        script = Script.parse(text)
        self._function(script, {"Cmd": {"Type": "Block", "Stmts": script.statements}}, self.scope.variables["@"])

    def _include(self, word: Word) -> None:
        path = None if word.unknown else self.site.on_host(word.value)
        if path and path.name == "activate" and self.site.container is None:
            searched = Text.join(word.text for word in self.scope.get("PATH") or []).value
            self._assign("PATH", [Word.plain(f"{path.parent}:{searched}")], exports=True)
        elif path and os.access(path, os.R_OK) and path.is_file() and not path.name.endswith(("rc", "profile")):
            self._run_script(Text.plain(read_text(path, "sourced file")))
        else:
            what = f"a sourced file ({word.unknown})" if word.unknown else word.value
            self.site = self.site.noting(f"Whatever {what} sets is left out, since it was not read.")

    def _start(self, node: Node, words: list[Word]) -> None:
        sites = self.reading.sites
        if re.match(r"--?[A-Za-z]", words[0].value) and sites:
            if not self.reading.is_pasted:
                raise InputError(
                    f"{words[0].value.partition('=')[0]} begins a command of its own, so the engine never gets it. "
                    "End the line before it with a backslash, and keep comments out of a continued command."
                )
            sites[-1] = replace(sites[-1], words=(*sites[-1].words, *words))
            return
        names = [*self.site.environment, *self.exported]
        environment = {
            name: found[0]
            for name in names
            if (found := self.scope.variables.get(name, [self.site.environment.get(name)])) and found[0]
        }
        environment |= {each["Name"]["Value"]: self._assigned(each)[0] for each in node.get("Assigns", [])}
        before = len(sites)
        add = self.site.add_variable or partial(_prefix, self.script.spelling(node))
        self.start(self.reading, replace(self.site, words=tuple(words), environment=environment, add_variable=add))
        has_stray_flags = _STRAY_FLAG.match(self.script.text.value, self.script.characters[node["End"]["Offset"]])
        if words[0].value == "exec" and len(sites) > before and not has_stray_flags:
            raise _Exit


def _prefix(command: Text, name: str, value: str) -> Edit | None:
    span = command.span
    return span and Edit(span.start, span.start, span.escape(f"{name}={shlex.quote(value)} "))
