"""Holds a candidate's outputs against the baseline's, on real text."""

from collections.abc import Sequence
from typing import Protocol

from autotune.measure.prompts import PROMPTS
from autotune.measure.tokens import Tokens
from autotune.measure.workload import Workload
from autotune.records import Quality, Reference

_PROMPTS = 16
_PROMPT_TOKENS = 512
_CONTINUATION_TOKENS = 32


class Oracle(Protocol):
    """A running engine."""

    def texts(self, prompts: list[list[int]], tokens: int) -> list[str]:
        """Greedy continuations of this many tokens."""

    def log_likelihoods(self, pairs: list[tuple[list[int], list[int]]]) -> list[float] | None:
        """Of each continuation after its prompt; None if the launch cannot tell."""


def quality_prompts(workload: Workload, tokens: Tokens, context: int) -> list[list[int]]:
    """The ends of the workload's own prompts if it has text, else the project's."""
    texts = [item.text.tolist() for item in workload.items if item.text is not None]
    chosen = texts[:: max(len(texts) // _PROMPTS, 1)][:_PROMPTS] or [tokens.encode(text) for text in PROMPTS]
    room = max(min(_PROMPT_TOKENS, context - _CONTINUATION_TOKENS - 8), 2)
    return [ids if len(ids) <= room else ids[:1] + ids[1 - room :] for ids in chosen if len(ids) > 1]


def make_reference(oracle: Oracle, tokens: Tokens, prompts: list[list[int]], calibrate: bool) -> Reference | None:
    """`calibrate` also measures the baseline against itself, for candidates that can only be compared greedily."""
    pairs = [pair for pair in zip(prompts, _continue(oracle, tokens, prompts), strict=True) if pair[1]]
    if not pairs:
        return None
    prompts, continuations = [prompt for prompt, _ in pairs], [continuation for _, continuation in pairs]
    scores, own = oracle.log_likelihoods(pairs), None
    if calibrate or scores is None:
        # In other batches, since the size of a batch alone changes the rounding.
        half = len(prompts) // 2
        again = _continue(oracle, tokens, prompts[:half]) + _continue(oracle, tokens, prompts[half:])
        own = disagreement(continuations, again)
    return Reference(prompts, continuations, scores, own)


def check(oracle: Oracle, tokens: Tokens, reference: Reference, tolerance: float) -> Quality:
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


def _continue(oracle: Oracle, tokens: Tokens, prompts: list[list[int]]) -> list[list[int]]:
    # Engines agree on returning text, not ids.
    texts = oracle.texts(prompts, _CONTINUATION_TOKENS) if prompts else []
    return [tokens.encode(text, special=False)[:_CONTINUATION_TOKENS] for text in texts]
