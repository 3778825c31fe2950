"""The shape of the traffic: presets, and the rows that a workload file is read into."""

import math
from dataclasses import dataclass
from statistics import NormalDist

PRESET_REQUESTS = 1000


@dataclass(frozen=True, slots=True)
class Row:
    """One request: a prompt, chat messages, or only a length."""

    prompt: str | None = None
    messages: tuple[tuple[str, str], ...] = ()
    reply: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    at_s: float | None = None
    # Rows that begin with the same blocks share that much of their prompt.
    blocks: tuple[int, ...] = ()

    @property
    def characters(self) -> int:
        return len(self.prompt or "") + len(self.reply or "") + sum(len(text) for _, text in self.messages)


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
