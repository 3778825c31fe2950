"""The requests of a study."""

import hashlib
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from autotune.capacity.requests import BURSTY_SHAPE, Requests
from autotune.errors import InputError
from autotune.measure.requests.composer import Composer
from autotune.measure.requests.items import SALT_TOKENS, Item, Items
from autotune.measure.requests.pictures import guessed_tokens
from autotune.measure.requests.tokens import Ids, Tokens, plain_ids
from autotune.records import Served, Task
from autotune.sizing.roofline import Floats, Lengths
from autotune.spec.client_request import Chat
from autotune.spec.presets import PRESETS
from autotune.spec.study import TrafficSpec
from autotune.spec.traffic import read_traffic
from autotune.spec.workload import GOLDEN, Rates, Traffic, mixed

_STRETCH = 32  # About the requests of a short probe.
_NEIGHBOURS = 8  # So many stay together where prompts share prefixes.
_TEXT_BLOCK_TOKENS = 64  # A prefix cache holds whole blocks. Engines have 1 to 128 tokens in one.


@dataclass(frozen=True)
class Workload:
    name: str
    items: list[Item]
    ordinary: Ids
    block_tokens: int
    seed: int = 0
    # Each draw begins at another request, and has other gaps.
    draw: int = 0
    # The turns of a conversation fall at random on so many replicas.
    replicas: int = 1
    # Writes the prompts that have only a length. Without it, they are random tokens.
    composer: Composer | None = None
    task: Task = "generate"
    # What was left out or changed.
    notes: tuple[str, ...] = ()
    rates: Rates | None = None

    @cached_property
    def conversations(self) -> list[list[int]]:
        """The places of each one's turns among the items, in the order in which they are sent.

        A probe sends a short stretch of them. So where lengths drift, as in a sorted file, they are mixed.
        """
        found: dict[object, list[int]] = {}
        for place, item in enumerate(self.items):
            found.setdefault((place,) if item.session is None else item.session, []).append(place)
        own = list(found.values())
        if not _drifts(np.array([(self.items[at].input_tokens, self.items[at].output_tokens) for at, *_ in own])):
            return own
        run = _NEIGHBOURS if sum(self._shared_tokens()) > 0.05 * len(self.items) * self.mean_input_tokens else 1
        return [places for start in mixed(list(range(0, len(own), run))) for places in own[start : start + run]]

    @property
    def has_conversations(self) -> bool:
        return len(self.conversations) < len(self.items)

    @cached_property
    def images(self) -> float:
        """The mean number of images in a request."""
        return statistics.fmean(len(item.pictures) for item in self.items)

    @property
    def facts(self) -> frozenset[str]:
        """The facts about this traffic that a knob's `needs` may name."""
        facts = {"real_text": self.real_text, "conversations": self.has_conversations, "images": self.images}
        return frozenset(name for name, holds in facts.items() if holds)

    @property
    def real_text(self) -> bool:
        return self.composer is not None or all(item.text is not None or item.content for item in self.items)

    @property
    def longest(self) -> int:
        """The place of the request that needs most of the context."""
        sizes = [item.context_tokens + sum(map(guessed_tokens, item.pictures)) for item in self.items]
        return sizes.index(max(sizes))

    @property
    def longest_tokens(self) -> int:
        """The context that the longest request needs, less its pictures, whose tokens only the engine knows."""
        return max(item.context_tokens for item in self.items)

    @property
    def mean_input_tokens(self) -> float:
        """Text alone counts, not images."""
        return statistics.fmean(item.input_tokens for item in self.items)

    @cached_property
    def lengths(self) -> Lengths:
        pictured = statistics.fmean(sum(map(guessed_tokens, item.pictures)) for item in self.items)
        return Lengths(
            input_tokens=self.mean_input_tokens + pictured,
            output_tokens=statistics.fmean(item.output_tokens for item in self.items),
            shared=float(self.requests.cached.mean()) / (self.mean_input_tokens + pictured),
            think_s=statistics.fmean(item.think_s for item in self.items),
            has_images=bool(pictured),
        )

    @cached_property
    def homes(self) -> list[int]:
        """The replica that each request falls on. A turn finds in the cache only what turns on that replica left."""
        replicas = self.replicas if self.has_conversations else 1
        return list(np.random.default_rng(self.seed).integers(replicas, size=len(self.items)).tolist())

    @cached_property
    def requests(self) -> Requests:
        """Its items as the simulation of an engine needs them."""
        shared, cached = list(self._shared_tokens()), [0] * len(self.items)
        for places in self.conversations:
            left: dict[int, int] = {}  # On each replica, how much of the conversation's present prompt.
            for place in places:
                item, home = self.items[place], self.homes[place]
                left = {each: min(tokens, item.kept) for each, tokens in left.items()}
                shared[place] = min(shared[places[0]], item.kept) if item.kept else shared[place]
                cached[place] = max(shared[place], (left.get(home, 0) - 1) // _TEXT_BLOCK_TOKENS * _TEXT_BLOCK_TOKENS)
                left[home] = item.input_tokens + item.output_tokens
        inputs = (item.input_tokens + sum(map(guessed_tokens, item.pictures)) for item in self.items)
        outputs, think_s = zip(*((item.output_tokens, item.think_s) for item in self.items), strict=True)
        return Requests.of(list(zip(inputs, outputs, shared, cached, think_s, strict=True)))

    @property
    def digest(self) -> str:
        digest = hashlib.sha256(self.composer.digest if self.composer else b"")
        for item in self.items:
            digest.update(repr((item.input_tokens, item.output_tokens, item.blocks, item.at_s)).encode())
            digest.update(b"" if item.text is None else item.text.tobytes())
            more = item.session is not None, item.kept, item.think_s, item.adapter, item.settings, item.content
            digest.update(ascii((item.session, more)).encode() if any(more) else b"")
        return digest.hexdigest()[:16]

    @property
    def recorded_rate(self) -> float | None:
        return (len(self.items) - 1) / self.items[-1].at_s if self.items[-1].at_s else None

    @property
    def recorded_gaps(self) -> Floats | None:
        """The time after each request, in units of the mean. The last is followed by the first."""
        if not self.recorded_rate:
            return None
        return np.append(np.diff(np.array([item.at_s for item in self.items], dtype=float)) * self.recorded_rate, 1)

    def for_probe(self, draw: int, replicas: int) -> "Workload":
        """The workload of one probe. Cached properties are kept, unless the number of replicas changes them."""
        drawn = replace(self, draw=draw, replicas=replicas)
        if not self.has_conversations or replicas == self.replicas:
            drawn.__dict__.update(requests=self.requests, conversations=self.conversations)
        return drawn

    @property
    def remarks(self) -> list[str]:
        """What is good to know of it. Unlike its notes, these cast no doubt on a result."""
        return [f"The workload's file has {self.rates}."] if self.rates else []

    def __str__(self) -> str:
        lengths, inputs = self.lengths, self.mean_input_tokens
        size = "" if self.name in PRESETS else f" ({len(self.items):,} requests)"
        if self.task != "generate":
            each = inputs / lengths.output_tokens
            means = [f"{lengths.output_tokens:.3g} texts of {each:,.0f} tokens to {self.task} in a request"]
        else:
            shared = f" ({lengths.shared:.0%} shared)" if lengths.shared >= 0.01 else ""
            means = [f"{inputs:,.0f} tokens in{shared} and {lengths.output_tokens:,.0f} out"]
        if self.images:
            means.append(f"{self.images:.3g} image{'s' * (self.images != 1)} a request")
        if self.has_conversations:
            means.append(f"{len(self.items) / len(self.conversations):.3g} turns a conversation")
        if lengths.think_s:
            means.append(f"{lengths.think_s:.3g} s of think time")
        return f"{self.name}{size}: on average {', '.join(means)}{', as text' if self.composer else ''}"

    def within(self, context: int) -> "Workload":
        """A conversation ends before its first turn that is too long."""
        fitting = (
            place
            for places in self.conversations
            for place in itertools.takewhile(lambda place: self.items[place].context_tokens <= context, places)
        )
        return replace(self, items=[self.items[place] for place in sorted(fitting)])

    def prompt(self, item: Item, salt: int, lap: int = 0, index: int = 0) -> list[int]:
        """The item's token ids, after those that it keeps of its conversation."""
        if item.kept:
            return self._any_text(item.text, item.input_tokens - item.kept, salt, 3, index)
        if item.text is not None:
            # The first token stays, since many models need their BOS.
            salted = np.concatenate(
                [item.text[:1], self._random(SALT_TOKENS, salt, 0, lap), item.text[1 + SALT_TOKENS :]]
            )
            return list(salted[: item.input_tokens].tolist())
        lap = 0 if self.name in PRESETS else lap
        if self.composer:
            marks = self._random(SALT_TOKENS, salt, 1), self._random(SALT_TOKENS, salt, 2, index)
            common = len(item.blocks) * self.block_tokens
            return list(self.composer.prompt(item.input_tokens, common, marks, [self.seed, salt], index).tolist())
        shared = [self._random(self.block_tokens, salt, 1, lap, block) for block in item.blocks]
        own = self._random(max(item.input_tokens - len(shared) * self.block_tokens, 0), salt, 2, index)
        return list(np.concatenate([*shared, own])[: item.input_tokens].tolist())

    def answer(self, item: Item, salt: int, index: int) -> list[int]:
        """An answer of the planned length, to stand in for the engine's own."""
        return self._any_text(item.answer, item.output_tokens, salt, 4, index)

    def gaps(self, arrivals: str, rate: float) -> Iterator[float]:
        """Endless seconds between arrivals, with `rate` as their mean."""
        if arrivals == "trace" and (recorded := self.recorded_gaps) is not None:
            yield from itertools.islice(itertools.cycle(recorded / rate), self.first_of(len(recorded)), None)
        rng, shape = np.random.default_rng([self.seed, self.draw]), BURSTY_SHAPE if arrivals == "bursty" else 1
        while True:
            yield rng.gamma(shape) / shape / rate

    def first_of(self, count: int) -> int:
        """Steps of the golden ratio keep any number of draws far apart."""
        return int(self.draw * GOLDEN % 1 * count)

    def _any_text(self, known: Ids | None, count: int, salt: int, purpose: int, index: int) -> list[int]:
        if known is None and self.composer:
            nothing, seed = self.ordinary[:0], [self.seed, salt, purpose]
            known = replace(self.composer, bos=nothing).prompt(count, 0, (nothing, nothing), seed, index)
        return list((self._random(count, salt, purpose, index) if known is None else np.resize(known, count)).tolist())

    def _random(self, count: int, *seed: int) -> Ids:
        return self.ordinary[np.random.default_rng([self.seed, *seed]).integers(len(self.ordinary), size=count)]

    def _shared_tokens(self) -> Iterator[int]:
        """Of each item, the whole blocks that an earlier request to the same adapter also began with."""
        seen = set()
        for item in self.items:
            if item.kept:
                yield 0
                continue
            size = self.block_tokens if item.text is None else _TEXT_BLOCK_TOKENS
            text = (
                []
                if item.text is None
                else [item.text[at : at + size].tobytes() for at in range(0, len(item.text), size)]
            )
            prefix, hits = hash((item.adapter, *item.pictures)), 0
            for block in text or item.blocks:
                prefix = hash((prefix, block))
                hits += prefix in seen
                seen.add(prefix)
            yield min(hits * size, item.input_tokens - 1)


def _drifts(lengths: Ids) -> bool:
    """Whether the means of stretches differ by over a tenth, and by twice what chance explains."""
    if len(lengths) < 2 * _STRETCH:
        return False
    means = lengths[: len(lengths) // _STRETCH * _STRETCH].reshape(-1, _STRETCH, 2).mean(axis=1)
    allowed = np.maximum(0.1 * lengths.mean(axis=0), 2 * lengths.std(axis=0) / _STRETCH**0.5)
    return bool((means.std(axis=0) > allowed).any())


def read_rows(spec: TrafficSpec, served: Served | None = None) -> Traffic:
    """The part of a workload that needs no model, so that its mistakes are reported first."""
    if preset := PRESETS.get(spec.workload):
        block = round((spec.input_tokens or preset.input_tokens) * preset.shared)
        traffic = Traffic(preset.rows(spec.seed), block, preset.genre)
    else:
        traffic = read_traffic(spec.workload_url or spec.workload, spec.seed, spec.columns, served)
    rows = traffic.rows
    if spec.pattern == "trace" and (not rows[-1].at_s or any(row.is_conversation for row in rows)):
        remedy = "Name their column, as in --columns timestamp=sent_at:ms, or use --arrivals poisson."
        why = traffic.why_untimed or f"It has none. {remedy}"
        raise InputError(f"Trace arrivals need the time of each request in {spec.workload}. {why}")
    if spec.images_per_request and not (preset and preset.turns == 1 and not preset.texts):
        raise InputError(f"--images-per-request adds none to {spec.workload}. Use it with --workload vision.")
    has_images = spec.images_per_request or (preset.images if preset else any(Chat(r.messages).pictures for r in rows))
    if spec.image_size and not has_images:
        raise InputError(f"{spec.workload} has no images for --image-size. Use it with --workload vision.")
    return traffic


def prepare(
    spec: TrafficSpec, traffic: Traffic, tokens: Tokens | None, vocabulary: int = 32000, task: Task = "generate"
) -> Workload:
    is_unbounded = any(not row.characters and not row.output_tokens for row in traffic.rows)
    if task == "generate" and is_unbounded and not spec.output_tokens:
        raise InputError(f"{spec.workload} has requests without output_tokens. Add them, or give --output-tokens.")
    maker = Items(spec, tokens, task)
    items = maker.of(traffic.rows)
    ordinary = tokens.ordinary() if tokens else plain_ids(vocabulary)
    unwritten = [item.input_tokens - item.kept for item in items if item.text is None and not item.content]
    composer = Composer.of(tokens, traffic.genre, min(unwritten)) if traffic.genre and tokens and unwritten else None
    return Workload(
        Path(spec.workload).name,
        items,
        ordinary,
        traffic.block_tokens,
        spec.seed,
        composer=composer,
        task=task,
        notes=(*traffic.notes, *maker.notes),
        rates=traffic.rates,
    )
