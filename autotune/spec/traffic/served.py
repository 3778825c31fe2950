"""Requests like those that a server has counted."""

import bisect
import itertools
import math
import random
import statistics
from dataclasses import replace

from autotune.records import Histogram, Served
from autotune.spec.traffic.hits import with_hits
from autotune.spec.workload import GOLDEN, Row, Traffic, mixed

_REQUESTS = 1000


def traffic_like(served: Served, seed: int) -> Traffic:
    inputs = mixed(_lengths(served.inputs), GOLDEN, seed)
    # An embedding model generates nothing.
    outputs = mixed(_lengths(served.outputs), math.sqrt(2) - 1, seed) if served.outputs.mean else [0] * _REQUESTS
    rows = [Row(input_tokens=own, output_tokens=out or None) for own, out in zip(inputs, outputs, strict=True)]
    if served.rate:
        rng = random.Random(seed)
        times = [0, *itertools.accumulate(rng.expovariate(1) for _ in rows[1:])]
        unit_s = (len(rows) - 1) / served.rate / times[-1]
        rows = [replace(row, at_s=round(time * unit_s, 6)) for row, time in zip(rows, times, strict=True)]
    note = (
        f"The workload is an estimate from {served.engine}'s counts of {served.requests:,} requests: on average "
        f"{served.inputs.mean:,.0f} tokens in, {served.hit_rate:.0%} of them cached, and {served.outputs.mean:,.0f} "
        "out. Its prompts are random tokens."
    )
    traffic = Traffic(rows, notes=(note, *served.notes), served=served)
    if not served.hit_rate:
        return traffic
    rows, block_tokens = with_hits(rows, [served.hit_rate * tokens for tokens in inputs])
    return replace(traffic, rows=rows, block_tokens=block_tokens)


def _lengths(histogram: Histogram) -> list[int]:
    """Evenly spaced quantiles, with the histogram's mean.

    A bucket is wide, and says nothing of where in it the lengths lie. The mean does: they fill the same part of each
    bucket, from its lower or its upper edge.
    """
    # The last bucket is open. vLLM's context ends before the next edge of its series, which is 2 or 2.5 times as far.
    edges = [0, *histogram.edges, 2.5 * histogram.edges[-1]] if histogram.edges else []
    shares = [0, *itertools.accumulate(histogram.shares, max), 1]
    spans = []
    for quantile in ((index + 0.5) / _REQUESTS for index in range(_REQUESTS if edges else 0)):
        bucket = bisect.bisect_left(shares, quantile)
        within = (quantile - shares[bucket - 1]) / (shares[bucket] - shares[bucket - 1])
        spans.append((edges[bucket - 1] + 1, max(edges[bucket] - edges[bucket - 1] - 1, 0), within))
    lengths = [1.0] * _REQUESTS
    if spans:
        lowest, width = (statistics.fmean(span[part] for span in spans) for part in (0, 1))
        middle = min(max((histogram.mean - lowest) / (width or 1), 0), 1)
        reach = min(middle, 1 - middle)
        lengths = [low + width * (middle + reach * (2 * within - 1)) for low, width, within in spans]
    # The quantiles miss a rare length, and the open bucket may reach further.
    scale = histogram.mean / statistics.fmean(lengths)
    totals = [0, *(round(total * scale) for total in itertools.accumulate(lengths))]
    return [max(1, after - before) for before, after in itertools.pairwise(totals)]
