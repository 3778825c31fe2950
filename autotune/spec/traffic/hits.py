"""The beginnings that prompts share where only their lengths are known: by a trace's hash ids, or by cache hits."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from autotune.errors import InputError
from autotune.spec.workload import TRACE_BLOCK_TOKENS, Row

_BLOCKS_A_PROMPT = 32
_BAILIAN_BLOCK_TOKENS = 16
_BLOCK_SIZES = [1 << power for power in range(10)]


def block_tokens_of(rows: Sequence[Row], is_bailians: bool) -> int:
    """The tokens that one of the hash ids stands for. They may name only the beginning of a prompt."""
    sized = [(row.input_tokens, len(row.blocks)) for row in rows if row.blocks and row.input_tokens]
    if not sized or (not is_bailians and all((ids - 1) * TRACE_BLOCK_TOKENS <= tokens for tokens, ids in sized)):
        return TRACE_BLOCK_TOKENS
    for rounded in math.ceil, math.floor:
        fitting = [size for size in _BLOCK_SIZES if all(rounded(tokens / size) == ids for tokens, ids in sized)]
        if len(fitting) == 1:
            return fitting[0]
    if is_bailians:
        return _BAILIAN_BLOCK_TOKENS
    raise InputError(
        "The lengths do not show how many tokens one of its hash_ids stands for. "
        "Say it, as in --columns block_tokens=16."
    )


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
