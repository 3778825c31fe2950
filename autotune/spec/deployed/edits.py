"""Ways to change a word in a file, neatest first. Whoever uses one reads the result again, to see that it worked."""

import re
from collections.abc import Iterator

from autotune.spec.deployed.arguments import Flag
from autotune.spec.deployed.text import Edit, Mark, Word

_PLAIN = re.compile(r"[\w./:@-]+", re.ASCII)
_NUMBER = re.compile(r"-?[0-9.]+")
# A word that YAML would take for something else.
_TYPED = re.compile(r"[^A-Za-z/].*|y|n|yes|no|on|off|true|false|null", re.IGNORECASE)


def replaced(source: str, word: Word, value: str) -> Iterator[str]:
    """Where the value is defined, as in TP=2; else where it is used."""
    span, place = word.text.span, word.place
    keeps_type = _NUMBER.fullmatch(word.value) or not _TYPED.fullmatch(value)
    if span and source[span.start : span.end] == word.value and _PLAIN.fullmatch(value) and keeps_type:
        yield Edit(span.start, span.end, value).on(source)
    if place:
        yield Edit(place.start, place.end, place.escape(value)).on(source)


def removed(source: str, words: list[Word]) -> Iterator[str]:
    places = {word.place.start: (word.place, word.layout == "flow") for word in words if word.place}
    for _, (place, in_brackets) in sorted(places.items(), reverse=True):
        source = _without(source, place, in_brackets)
    yield source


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


def added(source: str, words: tuple[Word, ...], flags: list[Flag], new: list[str]) -> Iterator[str]:
    """On a line of its own where the flags have such lines, so that no other line changes; else after a word."""
    for flag in reversed(flags):
        if (place := flag.word.place) and (lines := _lines_before(source, flag.word, place, new)):
            yield Edit(place.start, place.start, lines).on(source)
            break
    for word in reversed(words):
        if place := word.place:
            # An item of a list is quoted as the flag before it is, not as a number must be.
            like = flags[-1].word if flags and word.layout != "words" and word in flags[-1].words else word
            spelled = list(map((like.place or place).escape, new))
            if word.layout == "block":
                before, end = _line_before(source, place), (source + "\n").index("\n", place.end)
                yield Edit(end, end, "".join(f"\n{before}{each}" for each in spelled)).on(source)
            else:
                gap = ", " if word.layout == "flow" else " "
                yield Edit(place.end, place.end, "".join(gap + each for each in spelled)).on(source)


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
