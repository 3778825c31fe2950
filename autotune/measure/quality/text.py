"""Holds a candidate's outputs against the baseline's, on real text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from autotune.measure.quality.examinee import SALT, Examinee
from autotune.measure.quality.prompts import PROMPTS
from autotune.measure.requests.composer import Composer
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import Workload
from autotune.records import Quality, QualityMethod, Reference

_PROMPTS = 16
# To score a prompt, an engine holds logits for each of its tokens, outside the memory that it planned for.
_SCORED_TOKENS = 512
_CONTINUATION_TOKENS = 32
_MARGIN_TOKENS = 8
_LONG_PROMPTS = 4
_LEAST_LONG_TOKENS, _MOST_LONG_TOKENS = 128, 32768
_CUE_TOKENS, _RECALLED_TOKENS = 24, 16
_FAR = 1e9  # Stands for a distance that is endless or no number.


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
        ids = _end_of(workload.prompt(item, SALT, place, place), min(room, _MOST_LONG_TOKENS))
        quoted = len(ids) * (place + 1) // (_LONG_PROMPTS + 2)
        prompts.append(ids if len(ids) <= _SCORED_TOKENS else ids[:-_CUE_TOKENS] + ids[quoted : quoted + _CUE_TOKENS])
    return prompts


def _end_of(ids: list[int], length: int) -> list[int]:
    return ids if len(ids) <= length else ids[:1] + ids[1 - length :]


def make_reference(
    baseline: Examinee, tokens: Tokens, prompts: list[list[int]], calibrate: bool, with_cache: bool
) -> Reference | None:
    """`calibrate` also measures the baseline against itself, for candidates that can only be compared greedily."""
    short = _answered(baseline, tokens, [each for each in prompts if len(each) <= _SCORED_TOKENS])
    if short is None:
        return None
    long = _answered(baseline, tokens, [each for each in prompts if len(each) > _SCORED_TOKENS], _RECALLED_TOKENS)
    prompts, continuations = short.prompts, short.continuations
    scores, own = baseline.log_likelihoods(list(zip(prompts, continuations, strict=True))), None
    drift = _drift(baseline, prompts) if with_cache else 0.0
    if calibrate or scores is None or drift is None:
        # In other batches, since the size of a batch alone changes the rounding.
        half = len(prompts) // 2
        again = _continue(baseline, tokens, prompts[:half]) + _continue(baseline, tokens, prompts[half:])
        own = disagreement(continuations, again)
    return Reference(prompts, continuations, scores, own, long, drift=drift or 0, answers=_answers(baseline, tokens))


def check(candidate: Examinee, tokens: Tokens, reference: Reference, tolerance: float, with_cache: bool) -> Quality:
    """The first comparison that fails, or else the first of all. Each is judged apart, or the others would drown it."""
    qualities = (
        Quality(method, distance if distance < _FAR else _FAR, distance <= tolerance)
        for method, distance in _distances(candidate, tokens, reference, with_cache)
    )
    first = next(qualities)
    return next((quality for quality in qualities if not quality.passed), first) if first.passed else first


def _distances(
    candidate: Examinee, tokens: Tokens, reference: Reference, with_cache: bool
) -> Iterator[tuple[QualityMethod, float]]:
    prompts, continuations, own = reference.prompts, reference.continuations, reference.own_disagreement or 0
    pairs, drift = list(zip(prompts, continuations, strict=True)), None
    if reference.log_likelihoods and (scores := candidate.log_likelihoods(pairs)):
        yield "log_likelihood", _moved(reference.log_likelihoods, scores, continuations)
        drift = _drift(candidate, prompts) if with_cache else 0.0
    if drift is None:
        yield "greedy_agreement", max(disagreement(continuations, _continue(candidate, tokens, prompts)) - own, 0)
    else:
        yield "decoding_from_the_cache", drift - reference.drift
    if long := reference.long:
        recalled = _continue(candidate, tokens, long.prompts, _RECALLED_TOKENS)
        yield "agreement_on_long_prompts", disagreement(long.continuations, recalled)
    answers = _answers(candidate, tokens) if reference.answers else {}
    for kind, expected in reference.answers.items():
        method: QualityMethod = "agreement_on_images" if kind == "images" else "agreement_on_adapters"
        yield method, disagreement(expected, answers.get(kind, [])) - own


def _drift(examinee: Examinee, prompts: list[list[int]]) -> float | None:
    """How far decode steps, which read the KV cache, are from a prefill, which under latent attention does not."""
    decoded = examinee.decoded(prompts, _CONTINUATION_TOKENS)
    if not decoded or len(decoded) != len(prompts):
        return None
    continuations = [ids for ids, _ in decoded]
    scores = examinee.log_likelihoods(list(zip(prompts, continuations, strict=True)))
    return _moved(scores, [score for _, score in decoded], continuations) if scores else None


def _moved(old: list[float], new: list[float], continuations: list[list[int]]) -> float:
    """The change of log-likelihood for each token."""
    return sum(abs(one - other) for one, other in zip(old, new, strict=True)) / max(sum(map(len, continuations)), 1)


def disagreement(expected: Sequence[list[int]], got: Sequence[list[int]]) -> float:
    """The chance that a token differs, given the same tokens before it; 1 if there is nothing to compare."""
    parted = compared = 0
    for one, other in zip_longest(expected, got, fillvalue=list[int]()):
        same = next((at for at, token in enumerate(one) if other[at : at + 1] != [token]), len(one))
        parted += same < len(one)
        compared += min(same + 1, len(one))
    return parted / compared if compared else 1


def _answered(
    examinee: Examinee, tokens: Tokens, prompts: list[list[int]], count: int = _CONTINUATION_TOKENS
) -> Reference | None:
    """The prompts to which it wrote any text."""
    pairs = [pair for pair in zip(prompts, _continue(examinee, tokens, prompts, count), strict=True) if pair[1]]
    return Reference([prompt for prompt, _ in pairs], [text for _, text in pairs], None, None) if pairs else None


def _continue(
    examinee: Examinee, tokens: Tokens, prompts: list[list[int]], count: int = _CONTINUATION_TOKENS
) -> list[list[int]]:
    # Engines agree on returning text, not ids.
    texts = examinee.texts(prompts, count) if prompts else []
    return [tokens.encode(text, special=False)[:count] for text in texts]


def _answers(examinee: Examinee, tokens: Tokens) -> dict[str, list[list[int]]]:
    answers = examinee.answers(_CONTINUATION_TOKENS)
    return {kind: [tokens.encode(text, special=False) for text in texts] for kind, texts in answers.items()}
