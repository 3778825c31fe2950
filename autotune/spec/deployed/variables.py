"""A script's variables. Each is certain, or says why it is not."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from autotune.spec.deployed.text import Text, Word

_OF_THE_SHELL = re.compile(r"[^\w@]|_|S?RANDOM|E?UID|PPID|OLDPWD|HOSTNAME|\w+TYPE|\w*SECONDS|LINENO|BASH\w*|PIPESTATUS")
_OF_THE_CALL = ("@", "0", "PWD", "BASH_SOURCE")


def unknown(why: str) -> Word:
    return Word.plain("$unknown", why)


@dataclass
class Variables:
    # Those of our own environment.
    outer: Mapping[str, Text]
    # Each is a list, as in bash: empty if it is unset. Every assignment makes a new list. The arguments are in @.
    own: dict[str, list[Word]]
    exported: set[str] = field(default_factory=set)
    # What may have set any variable, and how they all stood at that moment.
    upset_by: str | None = None
    stale: Mapping[str, list[Word]] = field(default_factory=dict)

    def __getitem__(self, name: str) -> list[Word]:
        if name == "#" or (name.isdecimal() and name != "0"):
            return self._of_arguments(name)
        if self.upset_by and name not in _OF_THE_CALL and self.own.get(name) is self.stale.get(name):
            return [unknown(f"{self.upset_by} may set ${name}")]
        if name in self.own:
            return self.own[name]
        if _OF_THE_SHELL.fullmatch(name):
            return [unknown(f"only a running shell has ${name}")]
        return [Word(self.outer[name])] if name in self.outer else []

    def _of_arguments(self, name: str) -> list[Word]:
        """An unknown word may be several, so none after it is certain either."""
        words = self.own["@"] if name == "#" else self.own["@"][: int(name[:9])]
        doubted = [word for word in words if word.unknown]
        return doubted[:1] or ([Word.plain(str(len(words)))] if name == "#" else words[int(name[:9]) - 1 :])

    def forget(self, names: Iterable[str], why: str) -> None:
        for name in names:
            self.own[name] = [unknown(f"${name} depends on `{why}`, which autotune does not follow")]

    @property
    def doubts(self) -> object:
        return self.upset_by, {name for name, words in self.own.items() if any(word.unknown for word in words)}

    @property
    def environment(self) -> dict[str, Word]:
        return {name: words[0] for name, words in self.own.items() if name in self.exported and words}
