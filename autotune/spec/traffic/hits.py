"""Gives prompts that have only a length the shared beginnings that explain a server's cache hits."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import replace

from autotune.spec.workload import Row

_BLOCKS_A_PROMPT = 32


def with_hits(rows: Sequence[Row], cached_tokens: Sequence[float]) -> tuple[list[Row], int]:
    """The rows with blocks, and the tokens of a block.

    Each prompt begins like the latest one that is long enough, as the next turn of a conversation does. What it cannot
    share, for want of such a prompt or of a whole block, is passed on to the next, so that the mean is kept.
    """
    block = max(1, int(statistics.fmean(row.input_tokens or 0 for row in rows) / _BLOCKS_A_PROMPT))
    fresh, owed, shared_rows = itertools.count(), 0.0, []
    # Each is longer than all that came after it.
    donors: list[tuple[int, ...]] = [()]
    for row, cached in zip(rows, cached_tokens, strict=True):
        whole = (row.input_tokens or 0) // block
        wanted = max(0, min(round((cached + owed) / block), whole)) if cached else 0
        shared = next((donor for donor in reversed(donors) if len(donor) >= wanted), donors[0])[:wanted]
        owed += cached - len(shared) * block
        blocks = (*shared, *itertools.islice(fresh, whole - len(shared)))
        donors = [*(donor for donor in donors if len(donor) > whole), blocks]
        shared_rows.append(replace(row, blocks=blocks))
    return shared_rows, block
