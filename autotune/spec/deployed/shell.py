"""Follows a script without running it. Whatever may or may not run makes the variables that it sets unknown."""

import operator
import os
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from autotune.errors import InputError
from autotune.spec.deployed.expand import Expander
from autotune.spec.deployed.site import FileReading, Site
from autotune.spec.deployed.syntax import Node, Script, chained
from autotune.spec.deployed.text import Edit, Text, Word
from autotune.spec.deployed.variables import Variables
from autotune.spec.files import read_text

# Whether a command succeeds. None if only running it would tell.
Status = bool | None
# Is given each command that is not the shell's own.
Start = Callable[[FileReading, Site], None]
# What pasting does to a continued line: spaces after its backslash, or empty lines before more of the command.
_BROKEN_CONTINUATION = r"(?<=\\)[ \t]+(?=\n)|(?<=\\\n)\s*\n(?=[ \t]*(?:-|\S+ --|.*\\\n))"
_STRAY_FLAG = re.compile(r"(?:[\s\\]|#.*\n)*+-")
# These set up a tool or a login, and are taken to leave the script's own variables alone.
_SETUP = re.compile(r"(activate|setvars\.sh|shrc|profile)\W*$|/profile\.d/|\$\(\S*(conda|mamba|pyenv) ")
# These may set any variable, or change what later commands mean.
_UPSETS = re.compile(
    r"eval |builtin |command (read|cd|\.|source|export|eval)\b|trap .* (DEBUG|RETURN)|shopt .*(lastpipe|aliases)"
    r"|wait .*-p|unset -f|(read|mapfile|unset|printf -v) .*\$unknown"
)
_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")


class _Exit(Exception):
    pass


def follow(text: Text, arguments: Sequence[Word], reading: FileReading, site: Site, start: Start) -> None:
    """`arguments` begin with $0."""
    folder = (site.container.workdir or "/") if site.container else str(site.folder)
    own = {name: [word] for name, word in site.environment.items()} | {"PWD": [Word.plain(folder)]}
    own |= {"0": [*arguments[:1]], "BASH_SOURCE": [*arguments[:1]], "@": [*arguments[1:]]}
    # A script in a container sees nothing of our environment.
    variables = Variables({} if site.container else reading.ambient, own, set(site.environment), site.unseen)
    mended = text.without(_BROKEN_CONTINUATION).without(r"\\\s*\Z")
    if mended.value.count("\\\n") > text.value.count("\\\n") or mended.value.count("\n") < text.value.count("\n"):
        site = site.noting("Spaces or empty lines after a backslash were skipped. A shell would end the command there.")
    script = Script.parse(mended)
    with suppress(_Exit):
        _Shell(reading, site, start, script, variables).run(script.statements)


@dataclass
class _Shell:
    reading: FileReading
    site: Site
    start: Start
    script: Script
    variables: Variables
    functions: dict[str, tuple[Script, Node] | None] = field(default_factory=dict)
    exports_all: bool = False
    # The local variables of the function that runs.
    locals: list[str] = field(default_factory=list)

    def run(self, statements: list[Node]) -> Status:
        status: Status = True
        for statement in statements:
            self.reading.step()
            for redirect in statement.get("Redirs", []):
                self._expand.whole(redirect.get("Word"))
                self.reading.rest += [self._expand.whole(redirect["Hdoc"]).value] if "Hdoc" in redirect else []
            node = statement.get("Cmd", {"Type": "Block"})
            status = self._apart([{"Cmd": node}]) if statement.get("Background") else self._command(node)
            status = _negated(status) if statement.get("Negated") else status
        return status

    @property
    def _expand(self) -> Expander:
        return Expander(self.reading, self.script, self.variables, self.site.container is None)

    def _source(self, node: Node) -> str:
        return self.script.spelling(node).value

    def _command(self, node: Node) -> Status:
        lenient = replace(self._expand, lenient=True)
        match node.get("Type", "IfClause"):  # An else has no type.
            case "CallExpr" if "Args" in node:
                return self._call(node, lenient if self._source(node["Args"][0]) in ("[", "test") else self._expand)
            case "CallExpr":
                for each in node["Assigns"]:
                    self._assign(each["Name"]["Value"], self._assigned(each))
                return None if re.search(r"\$\(|`", self._source(node)) else True
            case "DeclClause":
                self._declare(node)
            case "BinaryCmd" if node["Op"] in ("&&", "||"):
                return self._chain(chained({"Cmd": node}, node["Op"]), ends_on=node["Op"] == "||")
            case "BinaryCmd":
                self._apart([node["X"]])
                self._apart([node["Y"]])
            case "Block" | "TimeClause":
                return self.run([node["Stmt"]] if "Stmt" in node else node.get("Stmts", []))
            case "Subshell":
                self._apart(node.get("Stmts", []))
            case "FuncDecl":
                self.functions[node["Name"]["Value"]] = None if self.site.doubt else (self.script, node["Body"])
            case "TestClause":
                return self._extended_test(node["X"], lenient)
            case "IfClause":
                holds = self.run(node.get("Cond", []))
                ways = {True: node.get("Then", []), False: [{"Cmd": node["Else"]}] if "Else" in node else []}
                for way in [] if holds is not None else ways.values():
                    self._maybe(node, partial(self.run, way))
                return None if holds is None else self._past_a_check(partial(self.run, ways[holds]), ways[not holds])
            case "CaseClause":
                for item in node.get("Items", []):
                    self._maybe(node, partial(self.run, item.get("Stmts", [])))
            case "WhileClause" if self.run(node["Cond"]) is bool(node.get("Until")):
                pass  # As when it reads arguments, and there are none.
            case "WhileClause":
                self._repeat(node, [*node.get("Do", []), *node["Cond"]])
            case "ForClause" if self.variables["@"] or not re.fullmatch(r'\w+( in "\$@")?', self._source(node["Loop"])):
                self._expand.unfollowed(node["Loop"])
                self.variables.forget(re.findall(r"^\w+", self._source(node["Loop"])), self._headline(node))
                self._repeat(node, node.get("Do", []))
            case "ArithmCmd" | "LetClause":
                self._expand.unfollowed(node)
        return None

    def _apart(self, statements: list[Node]) -> Status:
        """Runs the statements in a subshell, whose variables end with it."""
        copy = replace(self.variables, own=dict(self.variables.own), exported=set(self.variables.exported))
        with suppress(_Exit):
            replace(self, variables=copy, functions=dict(self.functions)).run(statements)
        return None

    def _headline(self, node: Node) -> str:
        return re.sub(r"(?s)^(el)?if |(\n|; then|; do).*", "", self._source(node))[:60]

    def _maybe(self, condition: Node, way: Callable[[], object]) -> None:
        doubt, before, shown = self.site.doubt, dict(self.variables.own), self._headline(condition)
        self.site = replace(self.site, doubt=shown)
        with suppress(_Exit):
            way()
        self.site = replace(self.site, doubt=doubt)
        self.variables.forget([name for name, now in self.variables.own.items() if now is not before.get(name)], shown)

    def _past_a_check(self, way: Callable[[], Status], other: list[Node]) -> Status:
        """A way that exits before any engine starts is not the one that the script takes where it really runs."""
        before = dict(self.variables.own)
        try:
            return way()
        except _Exit:
            if self.reading.sites:
                raise
        self.variables.own = before
        self.run(other)
        return None

    def _repeat(self, node: Node, body: list[Node]) -> None:
        """Any number of times. Each pass may make more variables unknown, so only the last one's engines count."""
        count, doubts = len(self.reading.sites), None
        while doubts != (doubts := self.variables.doubts):
            del self.reading.sites[count:]
            self._maybe(node, partial(self.run, body))

    def _chain(self, statements: list[Node], ends_on: bool) -> Status:
        status = self.run(statements[:1])
        if len(statements) == 1 or status is ends_on:
            return status
        if status is not None:
            return self._past_a_check(partial(self._chain, statements[1:], ends_on), [])
        self._maybe(statements[0], partial(self._chain, statements[1:], ends_on))
        return None

    def _test(self, words: list[Word]) -> Status:
        match [word.value for word in words]:
            case _ if any(word.unknown for word in words):
                return None
            case [] | [_] as values:
                return any(values)
            case ["-n" | "-z" as kind, value]:
                return bool(value) == (kind == "-n")
            case ["-f" | "-e" | "-r", name] if re.search(r"env[^/]*$", name) and (path := self.site.on_host(name)):
                # Only settings beside the script: this machine's other files say nothing of the one that serves.
                is_beside = self.reading.file and path.is_relative_to(self.reading.file.parent)
                return os.access(path, os.R_OK) if is_beside else None
            case [left, "=" | "==" | "!=" as kind, right] if not re.search(r"[*?[(\\]", right):
                return (left == right) == (kind != "!=")
            case [left, "-eq" | "-ne" | "-lt" | "-le" | "-gt" | "-ge" as kind, right]:
                are_numbers = _NUMBER.fullmatch(left) and _NUMBER.fullmatch(right)
                return getattr(operator, kind[1:])(int(left), int(right)) if are_numbers else None
            case ["!", *rest] if len(rest) < 4:
                return _negated(self._test(words[1:]))
        return None

    def _extended_test(self, node: Node, expand: Expander) -> Status:
        """One test in `[[ ]]`."""
        kind, sides = node.get("Op", ""), [node[side] for side in "XY" if side in node] or [node]
        if kind == "!":
            return _negated(self._extended_test(node["X"], expand))
        *left, right = (expand.whole(side) if "Parts" in side else expand.unfollowed(side) for side in sides)
        return self._test([*left, Word.plain(kind or "-n"), right])

    def _assigned(self, node: Node) -> list[Word]:
        name, items = node["Name"]["Value"], node.get("Array", {}).get("Elems", [])
        before = self.variables[name] if node.get("Append") else []
        if any("Index" in each for each in (node, *items)):
            return [self._expand.unfollowed(node)]
        if "Array" in node:
            self.reading.step(len(words := self._expand.fields(*(each["Value"] for each in items))))
            return [*before, *words]
        # A list that is extended may begin empty, unless it is a search path that an image sets.
        is_extended = re.search(rf"[: ]\$\{{?{name}\b|\$({name}|\{{{name}\}})[: ]", self._source(node))
        if is_extended and not self.variables[name] and not (self.site.container and name.endswith("PATH")):
            self.variables.own[name] = [Word.plain("")]
        word, others = self._expand.whole(node.get("Value")), self.variables.own.get(name, [])[1:]
        return [Word(Text.join([before[0].text, word.text])) if before else word, *others]

    def _assign(self, name: str, words: list[Word], exports: bool = False) -> None:
        self.variables.own[name] = list(words)
        if exports or self.exports_all or name in self.variables.outer:
            self.variables.exported.add(name)

    def _declare(self, node: Node) -> None:
        """All its values are worked out before any is assigned."""
        variant, options, assignments = node["Variant"]["Value"], "", list[tuple[str, list[Word] | None]]()
        for each in node.get("Args", []):
            if "Name" in each:
                assignments.append((each["Name"]["Value"], None if each.get("Naked") else self._assigned(each)))
            elif assignment := (word := self._expand.whole(each["Value"])).assignment():
                assignments.append((assignment[0], [assignment[1]]))
            elif re.fullmatch(r"[-+]\w*", word.value):
                options += word.value
            else:
                self._upset(f"`{variant}` of a list of variables", node)
        if set(options) - set("-aAfrgxp"):
            raise InputError(f"autotune does not follow `{variant} {options}`. Give the engine's command alone.")
        for name, words in assignments:
            if variant in ("local", "declare", "typeset") and name not in self.locals:
                self.locals.append(name)
                self.variables.forget([name], f"{variant} {name}")
            self._assign(name, self.variables[name] if words is None else words, variant == "export" or "x" in options)

    def _call(self, node: Node, expand: Expander) -> Status:
        words = expand.fields(*node["Args"])
        name, *values = [word.value for word in words] or [":"]
        prefixes, apart = {}, replace(self, variables=replace(self.variables, own=dict(self.variables.own)))
        for each in node.get("Assigns", []):
            prefixes[each["Name"]["Value"]] = apart.variables.own[each["Name"]["Value"]] = apart._assigned(each)
        match name:
            case _ if name in self.functions:
                self._function(node, name, words[1:], prefixes)
            case "eval" if not any(word.unknown for word in words):
                self._run_text(node, Text.join(text for word in words[1:] for text in (word.text, Text.plain(" "))))
            case _ if _UPSETS.match(" ".join([name, *values])) or (name == "$unknown" and self.functions):
                self._upset(f"`{self._headline(node).split()[0]}`", node)
                self._start(node, words, prefixes)
            case "true" | "false" | ":":
                return name != "false"
            case "[" | "test":
                return self._test(words[1 : -1 if name == "[" else None])
            case "cd" if values and values[-1] != "-" and not (words[-1].unknown or self.variables["PWD"][0].unknown):
                folder = os.path.normpath(Path(self.variables["PWD"][0].value, values[-1]))
                self.variables.own["PWD"] = [Word.plain(folder)]
                self.site = self.site if self.site.container else replace(self.site, folder=Path(folder))
            case "cd" | "pushd" | "popd":
                self.variables.forget(["PWD"], name)
            case "set" if re.fullmatch(r"([-+]\w+ ?|(?<=o )\w+ ?)*", options := " ".join(values)):
                for sign in re.findall(r"([-+])(?:\w*a|\w*o allexport)", options):
                    self.exports_all = sign == "-"
            case "shift" if (count := "".join(values) or "1").isdecimal() and not self.variables["#"][0].unknown:
                arguments = self.variables["@"]
                self.variables.own["@"] = arguments[int(count[:9]) :] if int(count[:9]) <= len(arguments) else arguments
            case "shift" | "set":
                self.variables.forget(["@"], self._headline(node))
            case "unset" if all(value.isidentifier() and value != "PWD" for value in values):
                self.variables.own |= {each: [] for each in values}
                self.variables.exported -= set(values)
            case "getopts" if len(values) == 2 and not self.variables["@"]:
                return False
            case "read" | "mapfile" | "readarray" | "getopts" | "unset" | "printf" if (
                name != "printf" or "-v" in values
            ):
                self.variables.forget([*re.findall(r"[A-Za-z_]\w*", " ".join(values)), "REPLY", "OPTARG"], name)
            case "source" | "." if values:
                self._include(node, words[1])
            case "exit" | "return":
                raise _Exit
            case _:
                self._start(node, words, prefixes)
        return None

    def _function(self, call: Node, name: str, arguments: list[Word], prefixes: dict[str, list[Word]]) -> None:
        if (function := self.functions[name]) is None:
            return self._upset(f"the function {name}, which is defined under a condition,", call)
        outer, self.locals = (self.locals, self.variables["@"]), list(prefixes)
        self.variables.own["@"] = arguments
        for each, words in prefixes.items():
            self._assign(each, words, exports=True)
        try:
            return self._run_in(call, function[0], [function[1]])
        finally:
            self.variables.forget(self.locals, f"a local variable of {name}")
            self.locals, self.variables.own["@"] = outer

    def _run_in(self, call: Node, script: Script, statements: list[Node]) -> None:
        """What has a `return` may end at any point."""
        outer = self.script

        def run() -> None:
            self.script = script
            try:
                self.run(statements)
            finally:
                self.script = outer

        may_return = any(re.search(r"\breturn\b", script.spelling(each).value) for each in statements)
        self._maybe(call, run) if may_return else run()

    def _run_text(self, call: Node, text: Text) -> None:
        script = Script.parse(text)
        self._run_in(call, script, script.statements)

    def _include(self, call: Node, word: Word) -> None:
        path = None if word.unknown else self.site.on_host(word.value)
        if path and path.name == "activate" and self.site.container is None:
            searched = Text.join(word.text for word in self.variables["PATH"]).value
            self._assign("PATH", [Word.plain(f"{path.parent}:{searched}")], exports=True)
        elif path and os.access(path, os.R_OK) and path.is_file() and not _SETUP.search(str(path)):
            outer, self.variables.own["BASH_SOURCE"] = self.variables["BASH_SOURCE"], [Word.plain(str(path))]
            self._run_text(call, Text.plain(read_text(path, "sourced file")))
            self.variables.own["BASH_SOURCE"] = outer
        else:
            self._upset(f"{self._source(call['Args'][1])}, which was not read,", call)

    def _upset(self, cause: str, node: Node) -> None:
        self.site = self.site.noting(f"Whatever {cause} sets is left out of the engine's variables.")
        if not _SETUP.search(self._source(node)):
            self.variables.upset_by, self.variables.stale = cause, dict(self.variables.own)
            self.site = replace(self.site, unseen=cause)

    def _start(self, node: Node, words: list[Word], prefixes: dict[str, list[Word]]) -> None:
        sites, count = self.reading.sites, len(self.reading.sites)
        if re.match(r"--?[A-Za-z]", words[0].value) and sites:
            if self.reading.file:
                raise InputError(
                    f"{words[0].value.partition('=')[0]} begins a command of its own, so the engine never gets it. "
                    "End the line before it with a backslash, and keep comments out of a continued command."
                )
            sites[-1] = replace(sites[-1], words=(*sites[-1].words, *words))
            return
        environment = self.variables.environment | {name: value[0] for name, value in prefixes.items() if value}
        add = self.site.add_variable or partial(_prefix, self.script.spelling(node))
        self.start(self.reading, replace(self.site, words=tuple(words), environment=environment, add_variable=add))
        has_stray_flags = _STRAY_FLAG.match(self.script.text.value, self.script.characters[node["End"]["Offset"]])
        if words[0].value == "exec" and len(sites) > count and not has_stray_flags:
            raise _Exit


def _negated(status: Status) -> Status:
    return None if status is None else not status


def _prefix(command: Text, name: str, value: str) -> list[Edit]:
    span = command.span
    return [Edit(span.start, span.start, span.escape(f"{name}={shlex.quote(value)} "))] if span else []
