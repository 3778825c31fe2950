"""Holds a candidate's outputs against the baseline's, on real text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from autotune.measure.quality.prompts import PROMPTS
from autotune.measure.requests.composer import Composer
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import Workload
from autotune.records import Quality, Reference

_PROMPTS = 16
# To score a prompt, an engine holds logits for each of its tokens, outside the memory that it planned for.
_SCORED_TOKENS = 512
_CONTINUATION_TOKENS = 32
_MARGIN_TOKENS = 8
_LONG_PROMPTS = 4
_LEAST_LONG_TOKENS, _MOST_LONG_TOKENS = 128, 32768
_CUE_TOKENS, _RECALLED_TOKENS = 24, 16
_SALT = 2**42


class Oracle(Protocol):
    """A running engine."""

    def texts(self, prompts: list[list[int]], tokens: int) -> list[str]:
        """Greedy continuations of this many tokens."""

    def log_likelihoods(self, pairs: list[tuple[list[int], list[int]]]) -> list[float] | None:
        """Of each continuation after its prompt; None if the launch cannot tell."""


def quality_prompts(workload: Workload, tokens: Tokens, context: int) -> list[list[int]]:
    """The ends of the workload's own prompts if it has text, else the project's; and some as long as its requests."""
    if workload.task != "generate":
        return []
    texts = [item.text.tolist() for item in workload.items if item.text is not None and not item.kept]
    chosen = texts[:: max(len(texts) // _PROMPTS, 1)][:_PROMPTS] or [tokens.encode(text) for text in PROMPTS]
    room = max(context - _CONTINUATION_TOKENS - _MARGIN_TOKENS, 2)
    short = [_end_of(ids, min(room, _SCORED_TOKENS)) for ids in chosen if len(ids) > 1]
    return short + _long_prompts(workload, tokens, max([_LEAST_LONG_TOKENS, *map(len, short)]), room)


def _long_prompts(workload: Workload, tokens: Tokens, least: int, room: int) -> list[list[int]]:
    """At even steps through the workload's lengths, from the longest down.

    One that cannot be scored ends by quoting an earlier part of itself, each from another depth. A sound model goes
    on with the quotation and is sure of it, so rounding changes nothing, whereas a loss of long-range attention does.
    """
    items = sorted((item for item in workload.items if item.input_tokens > least), key=lambda item: -item.input_tokens)
    if not items or room <= least:
        return []
    if not workload.composer:
        workload = replace(workload, composer=Composer.of(tokens, "prose", least))
    prompts = []
    for place in range(_LONG_PROMPTS):
        item = items[place * len(items) // _LONG_PROMPTS]
        item = replace(item, blocks=(), kept=0, text=None if item.kept else item.text)
        ids = _end_of(workload.prompt(item, _SALT, place, place), min(room, _MOST_LONG_TOKENS))
        quoted = len(ids) * (place + 1) // (_LONG_PROMPTS + 2)
        prompts.append(ids if len(ids) <= _SCORED_TOKENS else ids[:-_CUE_TOKENS] + ids[quoted : quoted + _CUE_TOKENS])
    return prompts


def _end_of(ids: list[int], length: int) -> list[int]:
    return ids if len(ids) <= length else ids[:1] + ids[1 - length :]


def make_reference(oracle: Oracle, tokens: Tokens, prompts: list[list[int]], calibrate: bool) -> Reference | None:
    """`calibrate` also measures the baseline against itself, for candidates that can only be compared greedily."""
    short = _answered(oracle, tokens, [each for each in prompts if len(each) <= _SCORED_TOKENS])
    if short is None:
        return None
    long = _answered(oracle, tokens, [each for each in prompts if len(each) > _SCORED_TOKENS], _RECALLED_TOKENS)
    prompts, continuations = short.prompts, short.continuations
    scores, own = oracle.log_likelihoods(list(zip(prompts, continuations, strict=True))), None
    if calibrate or scores is None:
        # In other batches, since the size of a batch alone changes the rounding.
        half = len(prompts) // 2
        again = _continue(oracle, tokens, prompts[:half]) + _continue(oracle, tokens, prompts[half:])
        own = disagreement(continuations, again)
    return Reference(prompts, continuations, scores, own, long)


def check(oracle: Oracle, tokens: Tokens, reference: Reference, tolerance: float) -> Quality:
    """The long prompts are judged apart, or the short ones would drown them."""
    quality = _check_short(oracle, tokens, reference, tolerance)
    if quality.passed and (long := reference.long):
        distance = disagreement(long.continuations, _continue(oracle, tokens, long.prompts, _RECALLED_TOKENS))
        if distance > tolerance:
            return Quality("agreement_on_long_prompts", distance, passed=False)
    return quality


def _check_short(oracle: Oracle, tokens: Tokens, reference: Reference, tolerance: float) -> Quality:
    pairs = list(zip(reference.prompts, reference.continuations, strict=True))
    if reference.log_likelihoods is not None and (scores := oracle.log_likelihoods(pairs)) is not None:
        moved = sum(abs(new - old) for new, old in zip(scores, reference.log_likelihoods, strict=True))
        distance = moved / sum(map(len, reference.continuations))
        return Quality("log_likelihood", distance if distance < 1e9 else 1e9, distance <= tolerance)
    rate = disagreement(reference.continuations, _continue(oracle, tokens, reference.prompts))
    distance = max(rate - (reference.own_disagreement or 0), 0)
    return Quality("greedy_agreement", distance, distance <= tolerance)


def disagreement(expected: Sequence[list[int]], got: Sequence[list[int]]) -> float:
    """The chance that a token differs, given the same tokens before it. After a first difference, nothing compares."""
    parted = compared = 0
    for one, other in zip(expected, got, strict=True):
        same = next((at for at, token in enumerate(one) if other[at : at + 1] != [token]), len(one))
        parted += same < len(one)
        compared += min(same + 1, len(one))
    return parted / max(compared, 1)


def _answered(
    oracle: Oracle, tokens: Tokens, prompts: list[list[int]], count: int = _CONTINUATION_TOKENS
) -> Reference | None:
    """The prompts to which it wrote any text."""
    pairs = [pair for pair in zip(prompts, _continue(oracle, tokens, prompts, count), strict=True) if pair[1]]
    return Reference([prompt for prompt, _ in pairs], [text for _, text in pairs], None, None) if pairs else None


def _continue(
    oracle: Oracle, tokens: Tokens, prompts: list[list[int]], count: int = _CONTINUATION_TOKENS
) -> list[list[int]]:
    # Engines agree on returning text, not ids.
    texts = oracle.texts(prompts, count) if prompts else []
    return [tokens.encode(text, special=False)[:count] for text in texts]
