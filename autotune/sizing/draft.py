"""Speculative decoding: what proposes the tokens, and how many of them a step can expect to keep."""

import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Literal

import numpy as np

from autotune.errors import InputError
from autotune.sizing.config import ModelConfig, Settings
from autotune.sizing.model import Model

Method = Literal["ngram", "mtp", "eagle", "eagle3", "model"]

# The chance that a draft token is kept, given that those before it were. Rough priors, until a probe has measured it.
_ACCEPTANCE: dict[Method, float] = {"ngram": 0.25, "mtp": 0.75, "eagle": 0.6, "eagle3": 0.65, "model": 0.65}
_PADDING = 0.01  # Models with one tokenizer may pad their vocabularies differently.


@dataclass(frozen=True)
class Draft:
    """A checkpoint that proposes tokens for another. `name` is a hub id with its commit, or a folder."""

    name: str
    revision: str | None
    method: Method
    model: Model
    # Whether it is saved by the speculators library, whose format not every engine reads.
    speculators_format: bool = False


@dataclass(frozen=True)
class Speculation:
    method: Method
    # How many tokens are drafted in a row, and how many the model checks in a step, which is more for a tree.
    depth: int
    width: int
    # None for n-grams, and for a draft that was not described.
    drafter: Model | None = None

    def tokens_per_step(self, acceptance: float | None = None) -> float:
        chance = _ACCEPTANCE[self.method] if acceptance is None else acceptance
        return sum(chance**place for place in range(self.depth + 1))

    def acceptance(self, tokens_per_step: float) -> float:
        """The inverse of `tokens_per_step`, which carries a measurement over to other depths."""
        chances = np.linspace(0, 1, 101)
        return float(np.interp(tokens_per_step, list(map(self.tokens_per_step, chances)), chances))


def read_draft(name: str, revision: str | None, settings: Settings, own: Model, target: Model) -> Draft:
    """`settings` is its config.json, and `own` what that describes."""
    config = ModelConfig(settings)
    marks = f"{settings.get('speculators_model_type')} {settings.get('architectures')} {PurePosixPath(name).name}"
    if other := re.search("dflash|dspark|medusa", marks.lower()):
        raise InputError(
            f"{name} is a {other[0]} draft, and --draft takes EAGLE heads and draft models. "
            "Give the engine's own flags for it with --set or --space."
        )
    method: Method = "eagle" if "eagle" in marks.lower() else "model"
    if re.search(r"eagle[-_]?3(?![\d.]*b)", marks.lower()) or config.number("draft_vocab_size"):
        method = "eagle3"
    if abs(own.vocabulary - target.vocabulary) > _PADDING * target.vocabulary:
        raise InputError(
            f"The draft {name} has a vocabulary of {own.vocabulary:,}, and the model one of {target.vocabulary:,}. "
            "Give a draft with the model's tokenizer."
        )
    if method != "model":
        if (hidden := config.number("target_hidden_size") or own.hidden) != target.hidden:
            raise InputError(
                f"The EAGLE head {name} is for a hidden size of {hidden}, and the model's is {target.hidden}. "
                "Give a head that was trained for this model."
            )
        # It shares the model's embedding, and may score only the commonest tokens.
        own = replace(own, embedding=(config.number("draft_vocab_size") or own.vocabulary) * own.hidden, tied=True)
    return Draft(name, revision, method, own, "speculators_model_type" in settings)
