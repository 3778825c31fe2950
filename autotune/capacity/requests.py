"""Requests as arrays: those that a workload holds, and those that a probe saw."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.sizing.roofline import Floats, Lengths

BURSTY_SHAPE = 0.25  # Gaps from this gamma distribution vary twice as much as Poisson's.


class Requests(NamedTuple):
    """Lengths in tokens, with one entry for each request."""

    inputs: Floats
    outputs: Floats
    # The start of the prompt that many requests have in common. A prefix cache holds it once for all of them.
    shared: Floats
    # The start of the prompt that a prefix cache has, be it shared or from the conversation's earlier turns.
    cached: Floats
    think_s: Floats

    @classmethod
    def of(cls, rows: Any) -> "Requests":
        """From a row of five numbers for each request."""
        return cls(*np.array(rows, dtype=float).reshape(-1, len(cls._fields)).T.copy())

    @classmethod
    def like(cls, mean: Lengths) -> "Requests":
        shared = mean.shared * mean.input_tokens
        return cls.of([(mean.input_tokens, mean.output_tokens, shared, shared, mean.think_s)])

    def at(self, places: NDArray[Any]) -> "Requests":
        return Requests(*(column[places] for column in self))


class Times(NamedTuple):
    """Seconds at which each request was sent, got its first token, and got its last. NaN for what never happened."""

    sent: Floats
    first: Floats
    last: Floats

    def latencies_ms(self, metric: str, tokens: Floats) -> Floats:
        if metric == "ttft":
            return 1000 * (self.first - self.sent)
        if metric == "tpot":
            return 1000 * (self.last - self.first) / np.maximum(tokens - 1, 1)
        return 1000 * (self.last - self.sent) / (1 if metric == "e2e" else tokens)


@dataclass(frozen=True)
class Observed:
    """What a client saw of one replica in one probe. An answer that was cut off counts with the tokens that it had."""

    # Requests per second, or the users of a closed loop.
    load: float
    is_closed: bool
    requests: Requests
    times: Times
    # Whether each was sent part-way through its answer, to bring the engine into its steady state.
    midway: NDArray[np.bool_]
    opened: float
    closed: float
    ended: float
