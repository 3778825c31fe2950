"""Conversations as the client holds them. A request that stands alone is a conversation of one turn."""

import itertools
import math
import string
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from autotune.measure.client.stream import Sample
from autotune.measure.requests.items import SALT_TOKENS, Item
from autotune.measure.requests.pictures import attached
from autotune.measure.requests.workload import Workload
from autotune.spec.client_request import Chat, ClientRequest, Texts
from autotune.spec.workload import GOLDEN, Message


class Session:
    """Each turn holds the engine's own answer to the last, since that is what a prefix cache has.

    Sessions under different salts share no prefix and no picture, and neither do two laps through a file. Within a
    lap, they share what the workload shares. The lengths are the same whatever the salt.
    """

    def __init__(self, workload: Workload, places: list[int], salt: int, lap: int = 0) -> None:
        self._workload, self._places, self._salt, self._lap = workload, places, salt, lap
        # The next one. It may be moved on, and recorded answers then stand in for the turns between.
        self.turn = 0
        self._prompt: list[int] = []
        self._built, self._has_history = 0, False
        self._answers: dict[int, Sample] = {}

    def __len__(self) -> int:
        return len(self._places)

    @property
    def next_item(self) -> Item | None:
        return self._item(self.turn) if self.turn < len(self) else None

    def request(self, done: float = 0) -> tuple[ClientRequest, Sample]:
        """The next turn, and the sample for its answer. The share of that which is `done` is sent as prompt."""
        item, turn = self._item(self.turn), self.turn
        sample, prompt = self.sample(done), self._prompt_of(turn)
        if isinstance(prompt, list) and (written := item.output_tokens - sample.asked_tokens):
            prompt = prompt + self._workload.answer(item, self._salt, self._index(turn))[:written]
        request = ClientRequest(prompt, sample.asked_tokens, item.adapter, item.settings, self.next_item is not None)
        self._answers[turn] = replace(Sample.of(request), is_midway=sample.is_midway, work=sample.work)
        return request, self._answers[turn]

    def sample(self, done: float = 0) -> Sample:
        """Takes the next turn without writing its prompt, which is all that a simulated engine needs."""
        item, place = self._item(self.turn), self._places[self.turn]
        inputs, _, shared, cached, think_s = (float(column[place]) for column in self._workload.requests)
        written = 0 if isinstance(item.content, Texts) else int(item.output_tokens * done)
        inputs += 0 if item.content else written
        work = inputs, shared, cached if self._has_history else shared, think_s
        self.turn, self._has_history = self.turn + 1, True
        return Sample(round(inputs), item.output_tokens - written, is_midway=done > 0, work=work)

    def with_pictures(self, request: ClientRequest) -> ClientRequest:
        """This takes milliseconds, and may run in another thread."""
        if not isinstance(request.prompt, Chat):
            return request
        return replace(request, prompt=attached(request.prompt, (self._workload.seed, self._salt, self._lap)))

    def _prompt_of(self, turn: int) -> list[int] | Chat | Texts:
        """Turns that fall on different replicas begin differently, so that they find nothing of each other cached."""
        content, home = self._item(turn).content, self._workload.homes[self._places[turn]]
        if isinstance(content, Texts):
            return self._texts(content)
        if content:
            return self._chat(content, home)
        ids, ordinary = self._ids(turn), self._workload.ordinary
        return [ids[0], int(ordinary[(ids[1] + home) % len(ordinary)]), *ids[2:]] if home and ids[1:] else ids

    def _ids(self, turn: int) -> list[int]:
        for each in range(self._built, turn + 1):
            item = self._item(each)
            history = (self._prompt + self._answer(each - 1))[: item.kept] if item.kept else []
            self._prompt = history + self._workload.prompt(item, self._salt, self._lap, self._index(each))
        self._built = turn + 1
        return self._prompt

    def _answer(self, turn: int) -> list[int]:
        """Of the planned length, even if the engine's own was cut short or has not come yet."""
        item, sample = self._item(turn), self._answers.pop(turn, None)
        heard = (sample and sample.ids) or []
        if len(heard) >= item.output_tokens:
            return heard
        return heard + self._workload.answer(item, self._salt, self._index(turn))[len(heard) :]

    def _chat(self, chat: Chat, home: int) -> Chat:
        messages = list(chat.messages)
        for earlier, sample in self._answers.items():
            asked = self._item(earlier).content
            at = len(asked.messages) if isinstance(asked, Chat) else len(messages)
            if sample.text and at < len(messages) and messages[at].role == "assistant" and not messages[at].details:
                messages[at] = Message("assistant", ("".join(sample.text),))
        first, mark = messages[0], self._mark(home)
        if first.parts and isinstance(first.parts[0], str):  # A picture in this place is stamped instead.
            messages[0] = replace(first, parts=(_marked(first.parts[0], mark), *first.parts[1:]))
        return replace(chat, messages=tuple(messages))

    def _texts(self, texts: Texts) -> Texts:
        mark = self._mark(self._index(0))
        if texts.query:
            return replace(texts, query=_marked(texts.query, mark))
        return Texts(tuple(_marked(text, mark) for text in texts.documents))

    def _mark(self, index: int) -> str:
        rng = np.random.default_rng([self._workload.seed, self._salt, self._lap, index])
        return "".join(string.ascii_lowercase[each] for each in rng.integers(26, size=SALT_TOKENS))

    def _item(self, turn: int) -> Item:
        return self._workload.items[self._places[turn]]

    def _index(self, turn: int) -> int:
        return self._lap * len(self._workload.items) + self._places[turn]


def _marked(text: str, mark: str) -> str:
    return mark + text[len(mark) :]


def sessions(workload: Workload, salt: int, start: int = 0, step: int = 1) -> Iterator[Session]:
    """Endless."""
    conversations = workload.conversations
    for index in itertools.count(workload.first_of(len(conversations)) + start, step):
        lap, number = divmod(index, len(conversations))
        yield Session(workload, conversations[number], salt, lap)


def midway(workload: Workload, source: Iterator[Session], numbers: range) -> Iterator[tuple[Session, float]]:
    """Sessions as a glance at a busy server would find them, each with the share of its answer that is done.

    A long answer is in flight for longer, so it is met more often in proportion.
    """
    longest, owed = float(workload.requests.outputs.max()), 0.5
    for number in numbers:
        while owed < 1:
            session = next(source)
            session.turn = int(number * math.sqrt(2) % 1 * len(session))
            owed += session.next_item.output_tokens / longest if session.next_item else 0
        owed -= 1
        yield session, (number + 1) * GOLDEN % 1


def replayed(workload: Workload, salt: int) -> Iterator[tuple[int, Session]]:
    """Endless, in the order of a trace: each request's session, at that turn, with a number of its own."""
    turns = {
        place: (number, turn)
        for number, places in enumerate(workload.conversations)
        for turn, place in enumerate(places)
    }
    going: dict[int, Session] = {}
    for index in itertools.count(workload.first_of(len(turns))):
        lap, place = divmod(index, len(turns))
        number, turn = turns[place]
        session = going.pop(number, None) or Session(workload, workload.conversations[number], salt, lap)
        session.turn = turn
        if turn + 1 < len(session):
            going[number] = session
        yield lap * len(workload.conversations) + number, session
