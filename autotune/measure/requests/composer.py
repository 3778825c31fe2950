"""Composes a preset's prompts from passages that were written for this project.

Having the model write them would take minutes on a CPU, and would leave `plan` and `bench` without. Stored studies
rely on this text: `digest` tells them if it has changed.
"""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

import numpy as np

from autotune.measure.requests.tokens import CHARACTERS_PER_TOKEN, Ids, Tokens
from autotune.spec.workload import Message

_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"
# Each asks for new text, and for more of it than a request takes: past its natural end, a model repeats itself.
_TASKS = {
    "prose": (
        "In your own words and at great length, write {} for {}, inspired by the last passage.",
        "an essay, a short story, a lecture, a radio play, a magazine feature, a critical review, a practical guide, "
        "a letter, an interview, a debate, a research proposal, a memoir",
        "children, specialists, sceptics, new colleagues, historians, investors, travellers, retired engineers",
    ),
    "code": (
        "Write {} in {} for the last file, complete and with comments.",
        "a port, a test suite, a benchmark, a command-line tool, a web service, a faster replacement, a fuzzer",
        "Python, TypeScript, Go, Rust, Java, C, Kotlin, Swift",
    ),
}


@dataclass(frozen=True)
class Composer:
    """A prompt is one turn of a chat: passages in a random order, and a task."""

    # Those of its own genre, then the others.
    passages: tuple[list[Ids], ...]
    tasks: list[Ids]
    # The tokens that a model needs first, and what its chat template puts before and after the user's words.
    bos: Ids
    head: Ids
    tail: Ids
    digest: bytes

    @classmethod
    def of(cls, tokens: Tokens, genre: str, shortest: int) -> "Composer":
        """The chat template is left out if it would take over half of the `shortest` prompt."""

        def ids(text: str) -> Ids:
            return np.array(tokens.encode(text, special=False), dtype=np.int32)

        genres = [_passages(name) for name in sorted(_TASKS, key=lambda name: name != genre)]
        wording, *blanks = _TASKS[genre]
        tasks = [wording.format(*words) for words in itertools.product(*(blank.split(", ") for blank in blanks))]
        before, _, after = (tokens.render_chat([Message("user", (_PLACEHOLDER,))]) or "").partition(_PLACEHOLDER)
        head, tail, bos = ids(before), ids(after or "\n\n"), np.array(tokens.bos(), dtype=np.int32)
        head = head[len(bos) :] if np.array_equal(head[: len(bos)], bos) else head
        if 2 * (len(head) + len(tail)) > shortest:
            head, tail = head[:0], tail[:0]
        passages = tuple([ids(f"{text}\n\n") for text in texts] for texts in genres)
        digest = hashlib.sha256(repr((genres, tasks)).encode()).digest()
        return cls(passages, list(map(ids, tasks)), bos, head, tail, digest)

    def prompt(self, length: int, shared: int, marks: tuple[Ids, Ids], seed: list[int], index: int) -> Ids:
        """Under one seed, all prompts have their first `shared` tokens in common.

        The marks are a few random tokens that keep a prefix cache from matching any more than that: the first is the
        seed's and the second the prompt's own.
        """
        common, own = np.random.default_rng([*seed, 0]), np.random.default_rng([*seed, 1, index])
        opening, unused = [self.bos, marks[1], self.head], self.passages
        if shared:
            prefix, unused = self._draw(shared, unused, common)
            opening = [np.concatenate([self.bos, marks[0], self.head, *prefix])[:shared], marks[1]]
        front = np.concatenate(opening)[:length]
        room = length - len(front)
        body, _ = self._draw(room, unused, own)
        back = np.concatenate([*reversed(body), self.tasks[own.integers(len(self.tasks))], self.tail])
        return np.concatenate([front, back[len(back) - room :]])

    def _draw(
        self, count: int, unused: tuple[list[Ids], ...], rng: np.random.Generator
    ) -> tuple[list[Ids], tuple[list[Ids], ...]]:
        """Passages of at least `count` tokens, and those that are left. None comes twice until all have come."""
        drawn: list[Ids] = []
        while True:
            left = tuple([group[at] for at in rng.permutation(len(group)).tolist()] for group in unused)
            for group in left:
                while group and count > 0:
                    drawn.append(group.pop())
                    count -= len(drawn[-1])
            if count <= 0:
                return drawn, left
            unused = self.passages


@dataclass(frozen=True)
class Corpus:
    """The same passages, for what an engine takes as text."""

    words: str
    # Where each of its tokens begins.
    starts: Sequence[int]
    seed: int

    @classmethod
    def of(cls, tokens: Tokens | None, seed: int) -> "Corpus":
        words = "\n\n".join(_passages("prose")) + "\n\n"
        return cls(words, tokens.starts(words) if tokens else range(0, len(words), CHARACTERS_PER_TOKEN), seed)

    def text(self, length: int, index: int) -> str:
        """About this many tokens, from a place that the index chooses."""
        first = int(np.random.default_rng([self.seed, index]).integers(len(self.starts)))
        laps, last = divmod(first + length, len(self.starts))
        return (self.words * (laps + 1))[self.starts[first] : laps * len(self.words) + self.starts[last]]


def _passages(genre: str) -> list[str]:
    return (files(__package__) / "passages" / f"{genre}.txt").read_text(encoding="utf-8").strip().split("\n%%\n")
