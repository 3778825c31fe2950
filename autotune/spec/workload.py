"""The shape of the traffic: presets, and the rows that a workload file is read into."""

import math
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

PRESET_REQUESTS = 1000
TRACE_BLOCK_TOKENS = 512  # What one of Mooncake's hash_ids stands for.

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Picture:
    """A data URL, or the absolute path of a file."""

    source: str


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
        return len(self.text) + (len(str(self.details)) if self.details else 0)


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
class Traffic:
    """A workload as far as it is known without the model."""

    rows: list[Row]
    # What each of a row's blocks stands for.
    block_tokens: int = TRACE_BLOCK_TOKENS
    # Of the text that is written for rows that have only a length. Without one, they get random tokens.
    genre: str | None = None
    # What was left out, or how it was read.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Preset:
    """Mean lengths, the sigma of their logarithm, and the share of the prompt that all requests have in common."""

    input_tokens: int
    output_tokens: int
    sigma: float
    shared: float = 0.0
    genre: str = "prose"

    def rows(self, seed: int) -> list[Row]:
        prefix = self.input_tokens * self.shared
        inputs = _lengths(self.input_tokens - prefix, self.sigma, (math.sqrt(5) - 1) / 2, seed)
        outputs = _lengths(self.output_tokens, self.sigma, math.sqrt(2) - 1, seed)
        return [
            Row(input_tokens=round(prefix) + own, output_tokens=output, blocks=(0,) if prefix else ())
            for own, output in zip(inputs, outputs, strict=True)
        ]


PRESETS = {
    "chat": Preset(1024, 256, 0.4),
    "rag": Preset(4096, 256, 0.3, shared=0.5),
    "code": Preset(2048, 64, 0.5, genre="code"),
    "batch": Preset(512, 512, 0.3),
}


def _lengths(mean: float, sigma: float, stride: float, seed: int) -> list[int]:
    """Lognormal lengths without the outer 2% on each side.

    An irrational stride through the quantiles gives even a short probe nearly the whole distribution.
    """
    quantiles = (0.02 + 0.96 * ((seed * PRESET_REQUESTS + index + 1) * stride % 1) for index in range(PRESET_REQUESTS))
    factors = [math.exp(sigma * NormalDist().inv_cdf(quantile)) for quantile in quantiles]
    unit = mean * len(factors) / sum(factors)
    return [max(2, round(unit * factor)) for factor in factors]
