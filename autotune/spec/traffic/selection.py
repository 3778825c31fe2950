"""Picks a sample that stands for a whole file, whatever the order of its records."""

import random
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from autotune.spec.traffic.survey import Survey
from autotune.spec.workload import GOLDEN

# A file of up to MAX_ROWS is kept whole. A sample needs that many only where its requests build on one another.
MAX_ROWS, SAMPLE_ROWS = 20_000, 5_000
MAX_CHARACTERS = 16_000_000
_DRAWS, _GOOD, _ENOUGH = 48, 0.01, 0.025
_KEYS = 2**16
_STEP = int(GOLDEN * _KEYS)

Places = NDArray[np.intp]


def select(survey: Survey, seed: int) -> Places:
    """The places of the records to keep, in order.

    A random sample of heavy-tailed lengths often misses their mean by 5%. So several are drawn, and the one is kept
    whose mean and p95 lengths lie nearest to the file's.
    """
    total = len(survey.inputs)
    if total <= MAX_ROWS and survey.characters <= MAX_CHARACTERS:
        return np.arange(total)
    rows = MAX_ROWS if survey.has("hash_ids", "parent") else SAMPLE_ROWS
    share = min(rows / total, MAX_CHARACTERS / (survey.characters or 1))
    whole, rng = _profile(survey, slice(None)), random.Random(seed)
    least, best = np.inf, np.arange(1)
    for keys, certain in _ways(survey):
        for _ in range(_DRAWS):
            keys += rng.randrange(_KEYS)
            is_kept = keys <= int(share * (_KEYS - 1))
            is_kept[certain] = True
            places = np.flatnonzero(is_kept)
            misfit = float(np.abs(_profile(survey, places) / whole - 1).max())
            if misfit < least and share * total / 2 <= len(places) <= 1.5 * share * total + 1:
                least, best = misfit, places
            if least < _GOOD:
                break
        if least < _ENOUGH:
            break
    return best


def _ways(survey: Survey) -> Iterator[tuple[NDArray[np.uint16], Places]]:
    """A key for each record, and the records that every sample has. Records with one key are kept together.

    The first way keeps most: whole sessions, long runs of neighbours, which share prefixes, and the longest request,
    which sets the context. Steps of the golden ratio spread the runs evenly over the file.
    """
    longest = np.argmax(survey.inputs + survey.outputs, keepdims=True)
    for run in (512, 16, 1) if survey.has("hash_ids", "parent") else (16, 1):
        keys = _runs(len(survey.inputs), run)
        if len(survey.sessions):
            np.copyto(keys, survey.sessions, where=survey.sessions != 0)
        keys *= _STEP
        yield keys, longest
    yield keys, longest[:0]
    if len(survey.sessions):
        yield _runs(len(survey.inputs), 1) * _STEP, longest[:0]


def _runs(total: int, length: int) -> NDArray[np.uint16]:
    return np.arange(total // length + 1, dtype=np.uint32).astype(np.uint16).repeat(length)[:total]


def _profile(survey: Survey, places: Places | slice) -> NDArray[np.float64]:
    known = (lengths[lengths > 0] for lengths in (survey.inputs[places], survey.outputs[places]))
    return np.array([(each.mean(dtype=float), _p95(each)) if len(each) else (1, 1) for each in known])


def _p95(lengths: NDArray[np.float16]) -> float:
    lengths.view(np.uint16).partition(place := int(0.95 * len(lengths)))  # Positive floats sort as their bits do.
    return float(lengths[place])
