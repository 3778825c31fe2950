"""The requests of a study, as token ids."""

import hashlib
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from autotune.errors import InputError
from autotune.measure.composer import Composer
from autotune.measure.tokens import Ids, Tokens, plain_ids
from autotune.sizing.roofline import Lengths
from autotune.spec.study import TrafficSpec
from autotune.spec.traffic import TRACE_BLOCK_TOKENS, read_traffic
from autotune.spec.workload import PRESETS, Row

DEFAULT_OUTPUT_TOKENS = 256
_SALT_TOKENS = 3
_BURSTY_SHAPE = 0.25  # Gaps from a gamma distribution that vary twice as much as Poisson's.
_GAPS_PER_BLOCK = 50
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True, slots=True)
class Item:
    input_tokens: int
    output_tokens: int
    text: Ids | None = None
    blocks: tuple[int, ...] = ()
    at_s: float | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    items: list[Item]
    ordinary: Ids
    block_tokens: int
    seed: int = 0
    # Each draw begins at another request, and has other gaps.
    draw: int = 0
    # Writes the prompts that have only a length. Without it, they are random tokens.
    composer: Composer | None = None

    @property
    def real_text(self) -> bool:
        return self.composer is not None or all(item.text is not None for item in self.items)

    @property
    def longest(self) -> Item:
        return max(self.items, key=lambda item: item.input_tokens + item.output_tokens)

    @property
    def longest_tokens(self) -> int:
        return self.longest.input_tokens + self.longest.output_tokens

    @cached_property
    def lengths(self) -> Lengths:
        inputs = statistics.fmean(item.input_tokens for item in self.items)
        outputs = statistics.fmean(item.output_tokens for item in self.items)
        return Lengths(inputs, outputs, self._shared_tokens() / len(self.items) / inputs)

    @property
    def digest(self) -> str:
        digest = hashlib.sha256(self.composer.digest if self.composer else b"")
        for item in self.items:
            digest.update(repr((item.input_tokens, item.output_tokens, item.blocks, item.at_s)).encode())
            digest.update(b"" if item.text is None else item.text.tobytes())
        return digest.hexdigest()[:16]

    @property
    def recorded_rate(self) -> float | None:
        return (len(self.items) - 1) / self.items[-1].at_s if self.items[-1].at_s else None

    def __str__(self) -> str:
        lengths = self.lengths
        shared = f" ({lengths.shared:.0%} shared)" if lengths.shared >= 0.01 else ""
        size = "" if self.name in PRESETS else f" ({len(self.items):,} requests)"
        means = f"{lengths.input_tokens:,.0f} tokens in{shared} and {lengths.output_tokens:,.0f} out"
        return f"{self.name}{size}: on average {means}{', as text' if self.composer else ''}"

    def as_begun(self, digest: str | None) -> "Workload":
        """A study or a nightly job that began with a preset of random tokens goes on with them."""
        random = replace(self, composer=None)
        return random if self.composer and random.digest == digest else self

    def within(self, context: int) -> "Workload":
        fitting = [item for item in self.items if item.input_tokens + item.output_tokens <= context]
        return replace(self, items=fitting)

    def requests(self, salt: int, start: int = 0, step: int = 1) -> Iterator[tuple[list[int], int]]:
        """Endless (prompt, output tokens). The lengths are the same whatever the salt.

        Prompts under different salts share no prefix, and neither do two laps through a file of prompts. Within a
        lap, they share what the workload shares.
        """
        for index in itertools.count(self._first + start, step):
            lap, place = divmod(index, len(self.items))
            item = self.items[place]
            yield self.prompt(item, salt, 0 if self.name in PRESETS else lap, index), item.output_tokens

    def prompt(self, item: Item, salt: int, lap: int = 0, index: int = 0) -> list[int]:
        if item.text is not None:
            # The first token stays, since many models need their BOS.
            salted = np.concatenate(
                [item.text[:1], self._random(_SALT_TOKENS, salt, 0, lap), item.text[1 + _SALT_TOKENS :]]
            )
            return list(salted[: item.input_tokens].tolist())
        if self.composer:
            marks = self._random(_SALT_TOKENS, salt, 1), self._random(_SALT_TOKENS, salt, 2, index)
            common = len(item.blocks) * self.block_tokens
            return list(self.composer.prompt(item.input_tokens, common, marks, [self.seed, salt], index).tolist())
        shared = [self._random(self.block_tokens, salt, 1, lap, block) for block in item.blocks]
        own = self._random(max(item.input_tokens - len(shared) * self.block_tokens, 0), salt, 2, index)
        return list(np.concatenate([*shared, own])[: item.input_tokens].tolist())

    def gaps(self, arrivals: str, rate: float) -> Iterator[float]:
        """Endless seconds between arrivals, with `rate` as their mean."""
        if arrivals == "trace":
            times = np.array([item.at_s for item in self.items], dtype=float)
            recorded = [*(np.diff(times) * (self.recorded_rate or rate) / rate), 1 / rate]
            yield from itertools.islice(itertools.cycle(recorded), self._first, None)
        rng = np.random.default_rng([self.seed, self.draw])
        while True:
            # Each block is scaled to the exact rate, or chance alone would move a short probe's load by a tenth.
            block = rng.gamma(_BURSTY_SHAPE if arrivals == "bursty" else 1, size=_GAPS_PER_BLOCK)
            yield from block / block.mean() / rate

    @property
    def _first(self) -> int:
        """Steps of the golden ratio keep any number of draws far apart."""
        return int(self.draw * _GOLDEN % 1 * len(self.items))

    def _random(self, count: int, *seed: int) -> Ids:
        return self.ordinary[np.random.default_rng([self.seed, *seed]).integers(len(self.ordinary), size=count)]

    def _shared_tokens(self) -> int:
        """Tokens whose whole prefix an earlier request also had, counted in blocks."""
        seen, shared = set(), 0
        for item in self.items:
            size = self.block_tokens if item.text is None else 64
            text = (
                []
                if item.text is None
                else [item.text[at : at + size].tobytes() for at in range(0, len(item.text), size)]
            )
            prefix, hits = 0, 0
            for block in text or item.blocks:
                prefix = hash((prefix, block))
                hits += prefix in seen
                seen.add(prefix)
            shared += min(hits * size, item.input_tokens - 1)
        return shared


def read_rows(spec: TrafficSpec) -> list[Row]:
    """The part of a workload that needs no model, so that its mistakes are reported first."""
    preset = PRESETS.get(spec.workload)
    rows = preset.rows(spec.seed) if preset else read_traffic(Path(spec.workload), spec.seed)
    if not spec.output_tokens and any(not row.characters and not row.output_tokens for row in rows):
        raise InputError(f"{spec.workload} has requests without output_tokens. Add them, or give --output-tokens.")
    if spec.pattern == "trace" and not rows[-1].at_s:
        raise InputError(f"Trace arrivals need a timestamp on each request, and {spec.workload} has none. Use poisson.")
    return rows


def prepare(spec: TrafficSpec, rows: list[Row], tokens: Tokens | None, vocabulary: int = 32000) -> Workload:
    def item(row: Row) -> Item:
        text, reply = None, 0
        if row.prompt or row.messages:
            if tokens is None:
                raise InputError("A workload of text needs a tokenizer.json, and the model has none. Give --tokenizer.")
            ids = tokens.encode(row.prompt) if row.prompt else tokens.encode_chat(row.messages)
            text = np.resize(np.array(ids or [0], dtype=np.int32), spec.input_tokens or max(len(ids), 1))
            reply = len(tokens.encode(row.reply, special=False)) if row.reply else 0
        inputs = spec.input_tokens or (row.input_tokens or 1 if text is None else len(text))
        outputs = spec.output_tokens or row.output_tokens or reply or DEFAULT_OUTPUT_TOKENS
        return Item(inputs, outputs, text, row.blocks, row.at_s)

    preset = PRESETS.get(spec.workload)
    block = round((spec.input_tokens or preset.input_tokens) * preset.shared) if preset else TRACE_BLOCK_TOKENS
    ordinary = tokens.ordinary() if tokens else plain_ids(vocabulary)
    items = list(map(item, rows))
    shortest = min(each.input_tokens for each in items)
    composer = Composer.of(tokens, preset.genre, shortest) if preset and tokens else None
    return Workload(Path(spec.workload).name, items, ordinary, block, spec.seed, composer=composer)
