"""Reads and times one request's stream of server-sent events."""

from dataclasses import dataclass
from time import monotonic
from typing import Any

import msgspec
from msgspec import Struct

from autotune.spec.client_request import Chat, ClientRequest, Texts


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    # LMDeploy's name, and that of the others.
    output_ids: list[int] | None = None
    token_ids: list[int] | None = None


class _Usage(Struct, gc=False):
    completion_tokens: int | None = None
    prompt_tokens: int | None = None


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None


class _Outputs(Struct, gc=False):
    data: list[msgspec.Raw] = []
    results: list[msgspec.Raw] = []


_decode = msgspec.json.Decoder(_Event).decode
_decode_outputs = msgspec.json.Decoder(_Outputs | list[msgspec.Raw]).decode
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


@dataclass(slots=True)
class Sample:
    """One request. Latency counts from `intended`, so a client that sends late hides no queueing."""

    # 0 where only the engine can count them.
    input_tokens: int
    asked_tokens: int
    intended: float = 0.0
    sent: float = 0.0
    first: float = 0.0
    last: float = 0.0
    chunks: int = 0
    characters: int = 0
    first_characters: int = 0
    # 0 unless the engine told how many tokens its first chunk held.
    first_tokens: int = 0
    # The output tokens and the prompt's, as the engine's `usage` counts them.
    tokens: int = 0
    prompt_tokens: int | None = None
    done: bool = False
    error: str | None = None
    # The answer's text and token ids. None where they need not be kept.
    text: list[str] | None = None
    ids: list[int] | None = None
    may_end_early: bool = False
    # False for vectors and scores, which come at once. Each counts as a token.
    is_streamed: bool = True
    # Whether it was sent part-way through its answer.
    is_midway: bool = False
    # For a replay: its prompt's tokens, those that are shared and those that are cached, and the pause before it.
    work: tuple[float, float, float, float] = (0, 0, 0, 0)

    @classmethod
    def of(cls, request: ClientRequest) -> "Sample":
        prompt = request.prompt
        return cls(
            len(prompt) if isinstance(prompt, list) else 0,
            request.output_tokens,
            text=[] if request.is_continued and isinstance(prompt, Chat) else None,
            ids=[] if request.is_continued and isinstance(prompt, list) else None,
            may_end_early=request.may_end_early,
            is_streamed=not isinstance(prompt, Texts),
        )

    @property
    def ttft_ms(self) -> float:
        return 1000 * (self.first - self.intended)

    @property
    def e2e_ms(self) -> float:
        return 1000 * (self.last - self.intended)

    @property
    def opening_tokens(self) -> int:
        """The tokens of the first chunk. Unless told, judged by its share of the text."""
        if self.first_tokens or self.tokens <= self.chunks:
            return self.first_tokens or 1
        share = self.first_characters / self.characters if self.characters else 1 / self.chunks
        return min(max(round(self.tokens * share), 1), self.tokens - self.chunks + 1)

    @property
    def tpot_ms(self) -> float | None:
        later = self.tokens - self.opening_tokens
        return 1000 * (self.last - self.first) / later if later > 0 and self.chunks > 1 else None

    def latency_ms(self, metric: str, now: float) -> float:
        """An answer that was cut off is taken to go on at its pace. One that has not begun has waited until `now`."""
        if metric == "ttft":
            return 1000 * ((self.first or now) - self.intended)
        # With a single token so far, its pace is at best the time that it has waited for the next.
        pace_ms = self.tpot_ms or (0 if self.done or not self.last else 1000 * max(now - self.last, 0))
        if metric == "tpot":
            return pace_ms
        rest_ms = 0 if self.done else max(self.asked_tokens - self.tokens, 0) * pace_ms
        e2e_ms = 1000 * ((self.last or now) - self.intended) + rest_ms
        return e2e_ms / (1 if metric == "e2e" else self.asked_tokens)

    @property
    def gap_ms(self) -> float | None:
        return 1000 * (self.last - self.first) / (self.chunks - 1) if self.chunks > 1 else None


def take_in(sample: Sample, data: bytes, now: float) -> bytes:
    """Read the whole lines in `data`, and return what is left. This is the client's hot path."""
    lines = data.split(b"\n")
    for line in lines[:-1]:
        if not line or not line.startswith(b"data:"):
            continue
        try:
            event = _decode(line[5:])
        except _UNREADABLE:
            if b"[DONE]" not in line:
                sample.error = "the stream held something other than JSON"
            continue
        usage = event.usage
        if event.choices:
            choice = event.choices[0]
            delta = choice.delta
            text = (choice.text if delta is None else delta.content or delta.reasoning or delta.reasoning_content) or ""
            # A token may have no text, but a chat stream's opening and any stream's closing event hold no token.
            counted = usage is not None and (usage.completion_tokens or 0) > sample.tokens > 0
            if text or counted or choice.output_ids or (delta is None and choice.finish_reason is None):
                if not sample.chunks:
                    sample.first, sample.first_characters = now, len(text)
                    sample.first_tokens = len(choice.output_ids or ()) or (usage and usage.completion_tokens) or 0
                sample.last = now
                sample.chunks += 1
                sample.characters += len(text)
                if sample.text is not None:
                    sample.text.append(text)
            if sample.ids is not None:
                sample.ids += choice.output_ids or choice.token_ids or ()
            if choice.finish_reason in ("abort", "error"):
                sample.error = f"error in the stream: finish reason {choice.finish_reason}"
        elif problem := event.error or event.message:
            said = problem.get("message", problem) if isinstance(problem, dict) else problem
            sample.error = f"error in the stream: {said!s:.300}"
        if usage is not None:
            sample.tokens, sample.prompt_tokens = usage.completion_tokens or 0, usage.prompt_tokens
    return lines[-1]


def take_whole(sample: Sample, body: bytes, now: float) -> None:
    """Counts the vectors or scores, without the cost of reading their numbers."""
    try:
        answer = _decode_outputs(body)
    except _UNREADABLE:
        sample.error = "the answer held something other than vectors or scores"
        return
    sample.tokens = sample.first_tokens = len(answer if isinstance(answer, list) else answer.data or answer.results)
    sample.first, sample.last, sample.chunks = now, now, 1


def conclude(sample: Sample) -> None:
    if sample.may_end_early and sample.tokens:
        sample.asked_tokens = sample.tokens
    sample.error = sample.error or _shortfall(sample)
    sample.done = True


def _shortfall(sample: Sample) -> str | None:
    if not sample.tokens and sample.chunks:
        return "the stream ended without a count of its tokens"
    if sample.tokens < sample.asked_tokens:
        return "cut short: fewer output tokens than were asked for"
    if sample.prompt_tokens and sample.prompt_tokens < sample.input_tokens:
        return "cut short: the engine read only part of the prompt"
    if not sample.chunks:  # One token, with no text, in the closing event.
        sample.first = sample.last = monotonic()
        sample.chunks = 1
    return None
