"""Errors meant for the user. Each message names the cause and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches

FAILED, BAD_INPUT, NONE_FEASIBLE, REGRESSION, INTERRUPTED = 1, 2, 3, 4, 130


class AutotuneError(Exception):
    """The study could not run."""

    exit_code = FAILED


class InputError(AutotuneError):
    """Something the user wrote is wrong."""

    exit_code = BAD_INPUT


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """A remedy for a misspelt word: the nearest known one, else `otherwise`, else all of them."""
    names = list(known)
    if close := get_close_matches(word, names, n=1):
        return f"Did you mean {close[0]}?"
    return otherwise or f"Choose from: {', '.join(names)}."
