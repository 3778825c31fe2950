"""Ways to make a change in a file, neatest first. Whoever uses one reads the result again, to see that it worked."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from autotune.records import Value
from autotune.spec.command import flags_to_knobs, knobs_to_argv
from autotune.spec.deployed.arguments import Arguments, GivenFlag
from autotune.spec.deployed.site import Site, resized
from autotune.spec.deployed.text import Edit, Mark, Word, edited

_PLAIN = re.compile(r"[\w./:@-]+", re.ASCII)
_NUMBER = re.compile(r"-?[0-9.]+")
# A word that YAML would take for something else.
_TYPED = re.compile(r"[^A-Za-z/].*|y|n|yes|no|on|off|true|false|null", re.IGNORECASE)


What = Literal["flag", "variable", "model", "image", "GPUs per replica", "replicas", "GiB of /dev/shm"]


@dataclass(frozen=True)
class Change:
    """From one value to another. None stands for a setting that is absent."""

    what: What
    name: str
    old: Value
    new: Value
    # The engine's other spellings of its flags.
    aliases: dict[str, str]

    def __str__(self) -> str:
        if self.what == "flag":
            return f"take out --{self.name}" if self.new is None else f"set {shlex.join(self.argv)}"
        return f"set {self.name}={shlex.quote(str(self.new))}" if self.name else f"set the {self.what} to {self.new}"

    @property
    def argv(self) -> list[str]:
        return knobs_to_argv({self.name: self.new})

    def is_of(self, flag: GivenFlag) -> bool:
        (knob,) = flags_to_knobs([(flag.name, [word.value for word in flag.values])], self.aliases)
        return self.name in (knob, knob.partition(".")[0])


def ways(source: str, site: Site, change: Change) -> Iterator[str]:
    """The texts that the file might become."""
    arguments, value, edits = Arguments.of(site), str(change.new), list[Edit]()
    word = {"variable": site.environment.get(change.name), "model": arguments.model, "image": site.image}.get(
        change.what
    )
    yield from replaced(source, word, value) if word else ()
    match change.what:
        case "flag":
            yield from flag_ways(source, site.words, arguments.flags, change)
        case "variable" if site.add_variable:
            edits = site.add_variable(change.name, value)
        case "replicas" if callable(site.set_replicas):
            edits = site.set_replicas(int(value))
        case "GiB of /dev/shm" if site.set_shared_memory:
            edits = site.set_shared_memory(int(value))
        case "GPUs per replica" if len({gpus.count for gpus in site.all_gpus}) == 1:
            yield edited(source, *(edit for gpus in site.all_gpus for edit in gpus.resize(int(value))))
            if site.add_variable and not site.gpus:  # Other commands may share the variable.
                edits = site.add_variable(
                    "CUDA_VISIBLE_DEVICES", ",".join(resized(site.all_gpus[-1].names, int(value)))
                )
    yield from [edited(source, *edits)] if edits else []


def flag_ways(source: str, words: Sequence[Word], flags: list[GivenFlag], change: Change) -> Iterator[str]:
    present, argv = list(filter(change.is_of, flags)), change.argv
    if change.new is None:
        yield _removed(source, [word for flag in present for word in flag.words])
    elif change.old is None:
        yield from _added(source, words, flags, argv)
    elif present and len(present[-1].values) == 1 and len(argv) == 2:
        yield from replaced(source, present[-1].values[0], argv[1])


def replaced(source: str, word: Word, value: str) -> Iterator[str]:
    """Where the value is defined, as in TP=2; else where it is used."""
    span, place = word.text.span, word.place
    keeps_type = _NUMBER.fullmatch(word.value) or not _TYPED.fullmatch(value)
    if span and source[span.start : span.end] == word.value and _PLAIN.fullmatch(value) and keeps_type:
        yield edited(source, Edit(span.start, span.end, value))
    if place:
        yield edited(source, *word.rewritten(value))


def _removed(source: str, words: list[Word]) -> str:
    places = {word.place.start: (word.place, word.layout == "flow") for word in words if word.place}
    for _, (place, in_brackets) in sorted(places.items(), reverse=True):
        source = _without(source, place, in_brackets)
    return source


def _without(source: str, place: Mark, in_brackets: bool) -> str:
    """With its line too, if that holds nothing else but a comment."""
    head, _, before = source[: place.start].rpartition("\n")
    after, newline, tail = source[place.end :].partition("\n")
    indent = re.fullmatch(r"([ \t]*)(?:- +)?", before)
    rest = re.fullmatch(r"[ \t]*(,?)[ \t]*(\\?)[ \t]*(#.*)?", after)
    if indent and rest:
        if not rest[2]:
            head = re.sub(r"[ \t]*\\\Z", "", head)
        if in_brackets and not rest[1]:
            head = head.removesuffix(",")
        return head + (f"\n{indent[1]}{rest[3]}" if rest[3] else "") + newline + tail
    comma = ",?" * in_brackets
    gap = re.search(rf"{comma}[ \t]+\Z|,\Z" if in_brackets else r"[ \t]+\Z", before)
    if indent or not gap:
        return source[: place.start] + re.sub(rf"\A[ \t]*{comma}[ \t]*", "", source[place.end :])
    return source[: place.start - len(gap[0])] + source[place.end :]


def _added(source: str, words: Sequence[Word], flags: list[GivenFlag], new: list[str]) -> Iterator[str]:
    """On a line of its own where the flags have such lines, so that no other line changes; else after a word."""
    for flag in reversed(flags):
        if (place := flag.word.place) and (lines := _lines_before(source, flag.word, place, new)):
            yield edited(source, Edit(place.start, place.start, lines))
            break
    for word in reversed(words):
        if place := word.place:
            # An item of a list is quoted as the flag before it is, not as a number must be.
            like = flags[-1].word if flags and word.layout != "words" and word in flags[-1].words else word
            spelled = list(map((like.place or place).escape, new))
            if word.layout == "block":
                before, end = _line_before(source, place), (source + "\n").index("\n", place.end)
                yield edited(source, Edit(end, end, "".join(f"\n{before}{each}" for each in spelled)))
            else:
                gap = ", " if word.layout == "flow" else " "
                yield edited(source, Edit(place.end, place.end, "".join(gap + each for each in spelled)))


def _line_before(source: str, place: Mark) -> str:
    return source[source.rfind("\n", 0, place.start) + 1 : place.start]


def _lines_before(source: str, word: Word, place: Mark, new: list[str]) -> str | None:
    before, spelled = _line_before(source, place), list(map(place.escape, new))
    previous = source[: place.start - len(before)].removesuffix("\n").rpartition("\n")[2]
    if before.strip() or word.layout == "block" or previous.lstrip().startswith("#"):
        return None
    if word.layout == "flow":
        return f"{', '.join(spelled)},\n{before}"
    return " ".join([*spelled, *(["\\"] if previous.rstrip().endswith("\\") else [])]) + f"\n{before}"
