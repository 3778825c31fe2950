"""An engine's words, told apart: its model, and each flag with its values."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from autotune.errors import InputError
from autotune.spec.command import FLAG
from autotune.spec.deployed.launchers import Launcher, launched
from autotune.spec.deployed.site import Site
from autotune.spec.deployed.text import Word
from autotune.spec.space import looks_like_switch


@dataclass
class GivenFlag:
    # As it is typed, with its dashes.
    name: str
    # With the value, if `=` joins them.
    word: Word
    values: list[Word] = field(default_factory=list)

    @property
    def key(self) -> str:
        return self.name.lstrip("-").replace("_", "-")

    @property
    def is_joined(self) -> bool:
        return self.word.value != self.name

    @property
    def words(self) -> list[Word]:
        return [self.word] if self.is_joined else [self.word, *self.values]


@dataclass
class Arguments:
    launcher: Launcher
    start: list[str]
    positional: list[Word]
    flags: list[GivenFlag]

    @classmethod
    def of(cls, site: Site) -> "Arguments":
        found = launched(site.words)
        assert found, "a site is where an engine starts"
        launcher, start, words = found
        arguments = cls(launcher, start, *grouped(words))
        arguments._take_model_from_flags()
        return arguments

    @property
    def model(self) -> Word | None:
        named = [flag.values[0] for flag in self.flags if flag.key in self.launcher.model_flags and flag.values]
        return next(iter([*named[::-1], *self.positional]), None)

    def last(self, key: str) -> Word | None:
        return next((flag.values[0] for flag in reversed(self.flags) if flag.key == key and flag.values), None)

    def _take_model_from_flags(self) -> None:
        """It may follow a switch, or another flag's value. Without the engine at hand, only the words' form tells."""
        if self.model or self.last("config"):
            return
        free = [flag for flag in self.flags if not flag.is_joined and flag.values and "=" not in flag.values[-1].value]
        after_switch = [flag for flag in free if looks_like_switch(flag.key)]
        after_value = [flag for flag in free if len(flag.values) > 1]
        takes_path = r"name|path|dir|file|template|token|plugin|url|endpoint|model|config|cert|module|adapter|key"
        after_other = [flag for flag in free if "/" in flag.values[-1].value and not re.search(takes_path, flag.key)]
        likeliest = sorted(
            [*after_switch, *after_value, *after_other], key=lambda flag: "/" not in flag.values[-1].value
        )
        if likeliest:
            self.positional.append(likeliest[0].values.pop())


def grouped(words: Iterable[Word]) -> tuple[list[Word], list[GivenFlag]]:
    """The words that belong to no flag, and the flags."""
    positional, flags = list[Word](), list[GivenFlag]()
    for word in words:
        if FLAG.match(word.value):
            name, equals, _ = word.value.partition("=")
            _check_flag(name, word)
            flags.append(GivenFlag(name, word, [word.after(len(name) + 1)] if equals else []))
        else:
            (flags[-1].values if flags and not flags[-1].is_joined else positional).append(word)
    return positional, flags


def _check_flag(name: str, word: Word) -> None:
    if "$" in name:
        word.known(f"The flag {name}")
    if re.search(r"\s", name):
        flag = name.split()[0]
        raise InputError(
            f"{flag} and what follows it are one argument, which the engine would refuse. "
            f"Give each as an item of its own, or write {flag}=VALUE."
        )
