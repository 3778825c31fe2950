"""The rows that a workload is read into."""

import math
from dataclasses import dataclass, field
from typing import Any, TypeVar

from autotune.errors import InputError
from autotune.records import Served
from autotune.spec.limits import format_seconds

TRACE_BLOCK_TOKENS = 512  # What one of Mooncake's hash_ids stands for.
# Steps of this size through the unit interval lie evenly, however few are taken.
GOLDEN = (5**0.5 - 1) / 2

Json = dict[str, Any]
T = TypeVar("T")


def refuse_if_many(problems: list[str], records: int) -> None:
    """A few records that cannot be sent are left out. More are no accident, and the rest would not stand for all."""
    if 2 * len(problems) > records or len(problems) > max(3, 0.05 * records):
        more = f" In all, {len(problems):,} of {records:,} records cannot be sent." if problems[1:] else ""
        raise InputError(problems[0] + more)


def mixed(items: list[T], stride: float = GOLDEN, seed: int = 0) -> list[T]:
    """In an order of which even a short stretch is spread evenly over the given one. `stride` is irrational."""
    ranks = sorted(range(len(items)), key=lambda place: (seed * len(items) + place + 1) * stride % 1)
    return [item for _, item in sorted(zip(ranks, items, strict=True), key=lambda pair: pair[0])]


@dataclass(frozen=True, slots=True)
class Picture:
    """A data URL, or the absolute path of a file."""

    source: str
    # In pixels, once it is known.
    size: tuple[int, int] | None = None

    @classmethod
    def generated(cls, name: str, size: tuple[int, int]) -> "Picture":
        return cls(f"generated:{name}", size)

    @property
    def is_generated(self) -> bool:
        return self.source.startswith("generated:")


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    # None for an answer whose words the file does not have.
    parts: tuple[str | Picture, ...] | None
    # What else a chat template may read, in OpenAI's form: tool_calls, tool_call_id, name and reasoning_content.
    details: Json = field(default_factory=dict)

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts or () if isinstance(part, str))

    @property
    def pictures(self) -> list[Picture]:
        return [part for part in self.parts or () if isinstance(part, Picture)]

    @property
    def characters(self) -> int:
        return len(self.text) + len(self.pictures) + (len(str(self.details)) if self.details else 0)


@dataclass(frozen=True, slots=True)
class Row:
    """One record: a prompt, chat messages, or only a length."""

    prompt: str | None = None
    # They end with the last question. The answer to that is `reply`.
    messages: tuple[Message, ...] = ()
    reply: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    at_s: float | None = None
    # Rows that begin with the same blocks share that much of their prompt.
    blocks: tuple[int, ...] = ()
    tools: tuple[Json, ...] = ()
    # Whether each answer among the messages was a request of its own, or they are only one request's history.
    is_conversation: bool = False
    # Rows with the same one are the turns of a conversation, each with its whole prompt.
    session: str | None = None
    # The pause before it, from the last answer in its conversation.
    think_s: float | None = None
    model: str | None = None
    # Its sampling settings and response_format, by OpenAI's names.
    settings: Json = field(default_factory=dict)
    # Texts to embed together; or with a prompt, the documents to rank for it.
    documents: tuple[str, ...] = ()

    @property
    def characters(self) -> int:
        texts = self.prompt or "", self.reply or "", str(self.tools or ""), *self.documents
        return sum(map(len, texts)) + sum(message.characters for message in self.messages)


@dataclass(frozen=True)
class Rates:
    """How fast the requests of a whole log came, with those that failed. The peak is its busiest minute."""

    requests: int
    span_s: float
    mean_per_s: float
    peak_per_s: float

    def __str__(self) -> str:
        return (
            f"{self.requests:,} requests in {format_seconds(self.span_s)}: {_rate(self.mean_per_s)} requests/s "
            f"on average, and {_rate(self.peak_per_s)} in the busiest minute"
        )

    def needs(self, replica_per_s: float) -> str:
        """`replica_per_s` is the rate that one replica holds within the limits."""
        peak, mean = (math.ceil(rate / replica_per_s) for rate in (self.peak_per_s, self.mean_per_s))
        return (
            f"Your log's peak of {_rate(self.peak_per_s)} requests/s needs {peak:,} replica{'s' * (peak != 1)}, "
            f"and its mean of {_rate(self.mean_per_s)} needs {mean:,}."
        )


def _rate(per_s: float) -> str:
    return f"{per_s:,.0f}" if per_s >= 100 else f"{per_s:.3g}"


@dataclass(frozen=True)
class Traffic:
    """A workload as far as it is known without the model."""

    rows: list[Row]
    # What each of a row's blocks stands for.
    block_tokens: int = TRACE_BLOCK_TOKENS
    # Of the text that is written for rows that have only a length. Without one, they get random tokens.
    genre: str | None = None
    # What was left out, or how it was read.
    notes: tuple[str, ...] = ()
    # The metrics that it was made from, for a study to store.
    served: Served | None = None
    rates: Rates | None = None
    # Why a file's times could not be used, and the remedy.
    why_untimed: str | None = None
