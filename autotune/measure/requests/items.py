"""Turns a workload's rows into requests, with the model's own tokenizer and chat template."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from autotune.errors import InputError
from autotune.measure.requests.composer import Corpus
from autotune.measure.requests.pictures import with_size
from autotune.measure.requests.tokens import CHARACTERS_PER_TOKEN, Ids, Tokens
from autotune.records import Task
from autotune.spec.client_request import Chat, Texts
from autotune.spec.presets import IMAGE_SIZE, PRESETS, Preset
from autotune.spec.study import TrafficSpec
from autotune.spec.workload import Json, Message, Picture, Row, mixed, refuse_if_many

DEFAULT_OUTPUT_TOKENS = 256
SALT_TOKENS = 3
# Each turn of a conversation is tokenized whole, so these add up faster than its file grows.
MAX_PROMPT_TOKENS = 10_000_000
_QUERY_TOKENS = 12


@dataclass(frozen=True, slots=True)
class Item:
    """One request. Of `Texts`, the input is all their tokens, and each gives one output."""

    input_tokens: int
    output_tokens: int
    # The prompt, after what is `kept`. None where only its length is known.
    text: Ids | None = None
    blocks: tuple[int, ...] = ()
    at_s: float | None = None
    session: int | None = None
    # So many of its first tokens are the last turn's prompt, and then that turn's answer.
    kept: int = 0
    # As recorded. It stands in where the engine's own is not at hand.
    answer: Ids | None = None
    think_s: float = 0.0
    adapter: str | None = None
    settings: Json = field(default_factory=dict)
    # What is sent in place of token ids.
    content: Chat | Texts | None = None
    # The most tokens that one of its `Texts` takes.
    longest_text: int = 0

    @property
    def context_tokens(self) -> int:
        return self.longest_text or self.input_tokens + self.output_tokens

    @property
    def pictures(self) -> list[Picture]:
        return self.content.pictures if isinstance(self.content, Chat) else []


@dataclass
class Items:
    """`notes` is told of all that is sent otherwise than it was written."""

    spec: TrafficSpec
    tokens: Tokens | None
    task: Task = "generate"
    notes: list[str] = field(default_factory=list)

    def of(self, rows: list[Row]) -> list[Item]:
        """In the order of the rows, with a transcript's turns in its place."""
        if self.task != "generate":
            return [self._paced(self._texts(row, place), row) for place, row in enumerate(rows)]
        conversations: dict[object, list[tuple[int, Row]]] = {}
        for place, row in self._with_pictures(rows):
            conversations.setdefault(row.session or place, []).extend((place, turn) for turn in self._turns(row))
        placed: list[tuple[int, Item]] = []
        tokenized = 0
        for done, (number, turns) in enumerate(mixed(list(enumerate(conversations.values())))):
            if tokenized > MAX_PROMPT_TOKENS:
                self.notes.append(f"A sample of {done:,} conversations is used, since they are long.")
                break
            items = list(self._conversation([row for _, row in turns], number if turns[1:] else None))
            tokenized += sum(item.input_tokens for item in items[1:] if item.text is not None)
            placed += zip((place for place, _ in turns), items, strict=True)
        self._note_what_changes(rows, [item for _, item in placed])
        return [item for _, item in sorted(placed, key=lambda entry: entry[0])]

    def _turns(self, row: Row) -> list[Row]:
        """A transcript's requests: one for each answer, with all that came before it."""
        length = self.spec.output_tokens or row.output_tokens or DEFAULT_OUTPUT_TOKENS
        messages = tuple(
            each if each.parts is not None else replace(each, parts=(self._corpus.text(length, place),))
            for place, each in enumerate(row.messages)
        )
        asked = [at for at in range(1, len(messages)) if messages[at].role == "assistant" != messages[at - 1].role]
        earlier = [
            replace(row, messages=messages[:at], reply=_words(messages[at]), output_tokens=None)
            for at in asked
            if row.is_conversation
        ]
        return [*earlier, replace(row, messages=messages)]

    def _conversation(self, rows: list[Row], session: int | None) -> Iterator[Item]:
        last: tuple[Row, Item, Item] | None = None
        scale = 1.0
        for row in rows:
            recorded = self._recorded(row)
            if last is None and self.spec.input_tokens:
                scale = self.spec.input_tokens / recorded.input_tokens
            kept, start = self._inherited(*last, row, recorded) if last else (0, 0)
            own = max(round((recorded.input_tokens - start) * scale), 1)
            text = None if recorded.text is None else np.resize(recorded.text[start:], own)
            outputs = self.spec.output_tokens or recorded.output_tokens
            item = replace(recorded, input_tokens=kept + own, output_tokens=outputs, text=text, kept=kept)
            item = replace(item, session=session, answer=None if row is rows[-1] else item.answer)
            if any(message.pictures for message in rows[-1].messages):
                item = replace(item, content=Chat(row.messages, row.tools))
            yield self._paced(item, row)
            last = row, recorded, item

    def _inherited(self, before: Row, recorded: Item, sent: Item, row: Row, now: Item) -> tuple[int, int]:
        """How many tokens a turn keeps of the last one as that was sent, and how many recorded ones they replace."""
        whole = sent.input_tokens + sent.output_tokens
        if recorded.text is None or now.text is None:
            history = recorded.input_tokens + recorded.output_tokens
            return (whole, history) if now.input_tokens > history and not row.blocks else (0, 0)
        size = min(len(recorded.text), len(now.text) - 1)
        common = int(np.append(recorded.text[:size] != now.text[:size], True).argmax())
        answer = row.messages[len(before.messages) :][:1]
        # A template drops an earlier answer's reasoning, and with that the cache loses the whole answer.
        if common == len(recorded.text) and answer and answer[0].role == "assistant" and not _has_reasoned(answer[0]):
            return whole, min(common + len(self._encode(_words(answer[0]))), len(now.text) - 1)
        kept = sent.input_tokens - round((len(recorded.text) - common) * sent.input_tokens / len(recorded.text))
        return (kept, common) if min(kept, common) > SALT_TOKENS else (0, 0)

    def _recorded(self, row: Row) -> Item:
        if not (row.prompt or row.messages):
            return Item(row.input_tokens or 1, row.output_tokens or DEFAULT_OUTPUT_TOKENS, None, row.blocks)
        if self.tokens is None and any(message.pictures for message in row.messages):
            inputs = row.input_tokens or sum(self._count(message.text) for message in row.messages)
            return Item(inputs or 1, row.output_tokens or self._count(row.reply or "") or DEFAULT_OUTPUT_TOKENS)
        if self.tokens is None:
            raise InputError("A workload of text needs a tokenizer.json, and the model has none. Give --tokenizer.")
        ids = self.tokens.encode(row.prompt) if row.prompt else self.tokens.encode_chat(row.messages, row.tools)
        text, answer = np.array(ids or [0], dtype=np.int32), self._encode(row.reply or "")
        outputs = row.output_tokens or len(answer) or DEFAULT_OUTPUT_TOKENS
        return Item(len(text), outputs, text, row.blocks, answer=answer if len(answer) else None)

    def _with_pictures(self, rows: list[Row]) -> Iterator[tuple[int, Row]]:
        problems = []
        for place, row in enumerate(rows):
            try:
                yield place, self._illustrated(row, place)
            except InputError as error:
                problems.append(str(error))
        refuse_if_many(problems, len(rows))
        if problems:
            self.notes.append(f"{len(problems):,} of {len(rows):,} requests were left out. {problems[0]}")

    def _illustrated(self, row: Row, place: int) -> Row:
        """With its pictures at their sizes. A preset's row gets generated ones, and a question about them."""
        size = self.spec.image_pixels
        if self._preset and (count := self.spec.images_per_request or self._preset.images):
            pictures = [Picture.generated(f"{place}-{each}", size or IMAGE_SIZE) for each in range(count)]
            words = self._corpus.text(self.spec.input_tokens or row.input_tokens or 1, place)
            return replace(row, messages=(Message("user", (*pictures, words)),), blocks=())

        def sized(message: Message) -> Message:
            parts = (each if isinstance(each, str) else with_size(each, size) for each in message.parts or ())
            return replace(message, parts=tuple(parts)) if message.pictures else message

        return replace(row, messages=tuple(map(sized, row.messages)))

    def _texts(self, row: Row, place: int) -> Item:
        """Engines take these as text, and tokenizing it is a good part of their work."""
        if any(message.pictures for message in row.messages):
            raise InputError(f"{self.spec.workload} has images, and autotune embeds only text. Take them out.")
        query, documents = row.prompt or "\n".join(message.text for message in row.messages), row.documents
        if not (query or documents):
            length, count = self.spec.input_tokens or row.input_tokens or 1, self._preset.texts if self._preset else 1
            documents = tuple(self._corpus.text(length, count * place + each) for each in range(count))
            query = self._corpus.text(min(length, _QUERY_TOKENS), count * place) if self.task == "rerank" else ""
        elif self.spec.input_tokens:
            raise InputError("--input-tokens cannot cut the texts of a file that is embedded or ranked. Leave it out.")
        if self.task == "rerank" and not (query and documents):
            raise InputError(f"The model reranks, so each record of {self.spec.workload} needs a query and documents.")
        if self.task == "embed" and query:
            query, documents = "", (query, *documents)
        lengths = [self._count(text, query or None) for text in documents]
        content, longest = Texts(documents, query or None), max(lengths) + SALT_TOKENS + 1
        return Item(sum(lengths), len(lengths), content=content, longest_text=longest)

    def _paced(self, item: Item, row: Row) -> Item:
        think_s = (row.think_s or 0.0) if self.spec.think_s is None else self.spec.think_s
        settings = row.settings if self.task == "generate" else {}
        return replace(item, at_s=row.at_s, think_s=think_s, adapter=row.model, settings=settings)

    def _note_what_changes(self, rows: list[Row], items: list[Item]) -> None:
        if self.spec.input_tokens and any(item.session is not None for item in items):
            self.notes.append("--input-tokens sets each conversation's first prompt. Later turns add in proportion.")
        if self.spec.input_tokens and not self._preset and any(item.pictures for item in items):
            raise InputError("--input-tokens cannot cut the messages of a file that has images. Leave it out.")
        if any("response_format" in item.settings for item in items):
            self.notes.append("An answer with a response_format ends where its grammar does, which may be early.")
        armed, tokens = next((row for row in rows if row.tools and row.messages), None), self.tokens
        if armed and tokens and tokens.render_chat(armed.messages, armed.tools) is None:
            self.notes.append("No chat template of the model takes these messages, so they are sent as a transcript.")
        elif armed and tokens and tokens.render_chat(armed.messages, armed.tools) == tokens.render_chat(armed.messages):
            self.notes.append("The model's chat template leaves tools out of the prompt, and so does this workload.")

    def _encode(self, text: str) -> Ids:
        return np.array(self.tokens.encode(text, special=False) if self.tokens and text else [], dtype=np.int32)

    def _count(self, text: str, query: str | None = None) -> int:
        return self.tokens.count(text, query) if self.tokens else len(text + (query or "")) // CHARACTERS_PER_TOKEN + 1

    @cached_property
    def _corpus(self) -> Corpus:
        return Corpus.of(self.tokens, self.spec.seed)

    @property
    def _preset(self) -> Preset | None:
        return PRESETS.get(self.spec.workload)


def _words(answer: Message) -> str:
    """All that the model wrote for it."""
    calls = [
        json.dumps(call.get("function", call)).replace('\\"', '"') for call in answer.details.get("tool_calls", [])
    ]
    return "".join([str(answer.details.get("reasoning_content") or ""), answer.text, *calls])


def _has_reasoned(answer: Message) -> bool:
    return bool(answer.details.get("reasoning_content")) or "</think>" in answer.text
