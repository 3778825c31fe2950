"""What Poisson arrivals do to one replica whose closed-loop curve is known.

The requests in flight are a birth-death process. They arrive at a fixed rate, and with n of them in flight they leave
as fast as a closed loop of n users is served (a flow-equivalent server: Chandy, Herzog and Woo 1975). Prompts also
queue for their prefill, as in an M/G/1 queue with the mean wait of Pollaczek and Khinchine and an exponential tail.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autotune.sizing.roofline import Floats
from autotune.spec.limits import Limit, Statistic

# Of what a replica can serve at the most. Nearer to that, a small error of the estimate is an endless queue.
_MOST_UTILIZATION = 0.9
# A request's TPOT is a mean over its life, so it strays less than the crowd that it met. Simulations gave 0.7 to 0.9.
_SPREAD_KEPT = 0.88
_SAMPLES = 4000
_BISECTIONS = 16


@dataclass(frozen=True)
class Queue:
    # With 1, 2, 3... requests in flight.
    requests_per_s: Floats
    tpot_ms: Floats
    # For a place in the batch.
    waiting_ms: Floats
    # Of the mean prompt: its TTFT on an idle replica, and the time by which it holds up the prompts behind it.
    alone_ms: float
    prefill_ms: float
    # The workload's requests.
    input_tokens: Floats
    output_tokens: Floats

    def capacity(self, limits: Sequence[Limit]) -> float:
        """The highest rate that meets the limits, or 0."""
        low, high = 0.0, _MOST_UTILIZATION * min(float(self.requests_per_s.max()), 1000 / self.prefill_ms)
        for _ in range(_BISECTIONS):
            rate = (low + high) / 2
            expected = self.latencies_ms(rate, (limit.statistic for limit in limits))
            holds = all(expected[limit.statistic.name] <= limit.max_ms for limit in limits)
            low, high = (rate, high) if holds else (low, rate)
        return low

    def latencies_ms(self, rate: float, statistics: Iterable[Statistic]) -> dict[str, float]:
        """By each statistic's name."""
        prompts, outputs, crowd_quantiles, wait_quantiles = self._requests
        # An arrival finds the stationary number of requests, and is one more.
        log_odds = np.cumsum(np.append(0, np.log(rate / self.requests_per_s[:-1])))
        below = np.cumsum(np.exp(log_odds - log_odds.max()))
        others = np.searchsorted(below / below[-1], crowd_quantiles)
        at_arrival = self.tpot_ms[others]
        tpot = at_arrival.mean() + _SPREAD_KEPT * (at_arrival - at_arrival.mean())

        busy = rate * self.prefill_ms / 1000
        mean_wait_if_busy = self.prefill_ms * np.mean(prompts**2) / (2 * (1 - busy))
        behind_prompts = mean_wait_if_busy * np.maximum(np.log(busy / wait_quantiles), 0)
        step_under_way = np.where(others, tpot, 0)
        ttft = self.alone_ms + self.prefill_ms * (prompts - 1) + behind_prompts + step_under_way
        ttft += self.waiting_ms[others]
        e2e = ttft + tpot * (outputs - 1)
        ms = {"ttft": ttft, "tpot": tpot, "e2e": e2e, "user_tok_per_s": e2e / outputs}
        return {each.name: float(np.percentile(ms[each.metric], each.percentile)) for each in statistics}

    @cached_property
    def _requests(self) -> tuple[Floats, Floats, Floats, Floats]:
        """A Latin hypercube, the same at every rate: prompts over their mean, outputs, and two quantiles."""
        rng, even = np.random.default_rng(0), (np.arange(_SAMPLES) + 0.5) / _SAMPLES
        rows = (even * len(self.input_tokens)).astype(int)
        prompts = self.input_tokens[rows] / self.input_tokens.mean()
        return prompts, self.output_tokens[rows], rng.permutation(even), rng.permutation(even)
