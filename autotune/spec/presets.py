"""The workloads that need no file."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from autotune.spec.workload import GOLDEN, Row

PRESET_REQUESTS = 1000
IMAGE_SIZE = 1024, 768


@dataclass(frozen=True)
class Preset:
    """Mean lengths, the sigma of their logarithm, and the share of the prompt that all requests have in common."""

    input_tokens: int
    output_tokens: int
    sigma: float
    shared: float = 0.0
    genre: str = "prose"
    # Of a conversation: each later prompt is the last one, its answer, and so many new tokens.
    turns: int = 1
    added_tokens: int = 0
    images: int = 0
    # For a model that embeds or reranks: so many texts a request, each of `input_tokens`.
    texts: int = 0

    def rows(self, seed: int) -> list[Row]:
        prefix = self.input_tokens * self.shared
        inputs = _lengths(self.input_tokens - prefix, self.sigma, GOLDEN, seed)
        added = _lengths(self.added_tokens, self.sigma, GOLDEN, seed)
        rows, history = [], 0
        for index, output in enumerate(_lengths(self.output_tokens, self.sigma, math.sqrt(2) - 1, seed)):
            conversation, turn = divmod(index, self.turns)
            length = history + added[index] if turn else round(prefix) + inputs[conversation]
            session, blocks = str(conversation) if self.turns > 1 else None, (0,) if prefix and not turn else ()
            rows.append(Row(input_tokens=length, output_tokens=output, blocks=blocks, session=session))
            history = length + output
        return rows


PRESETS = {
    "chat": Preset(1024, 256, 0.4),
    "rag": Preset(4096, 256, 0.3, shared=0.5),
    "code": Preset(2048, 64, 0.5, genre="code"),
    "batch": Preset(512, 512, 0.3),
    "reasoning": Preset(1024, 4096, 0.6),
    "agent": Preset(2048, 128, 0.5, shared=0.75, genre="code", turns=8, added_tokens=384),
    "vision": Preset(64, 128, 0.4, images=1),
    "embed": Preset(128, 1, 0.3, texts=8),
}


def _lengths(mean: float, sigma: float, stride: float, seed: int) -> list[int]:
    """Lognormal lengths without the outer 2% on each side.

    An irrational stride through the quantiles gives even a short probe nearly the whole distribution.
    """
    quantiles = (0.02 + 0.96 * ((seed * PRESET_REQUESTS + index + 1) * stride % 1) for index in range(PRESET_REQUESTS))
    factors = [math.exp(sigma * NormalDist().inv_cdf(quantile)) for quantile in quantiles]
    unit = mean * len(factors) / sum(factors)
    return [max(2, round(unit * factor)) for factor in factors]
