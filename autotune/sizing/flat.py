"""The flat prior, for models of which the roofline knows nothing: those that embed or rerank."""

import numpy as np

from autotune.sizing.cards import Card
from autotune.sizing.model import Model
from autotune.sizing.roofline import PARTS, Curve, Floats, Lengths

NOTE = (
    "autotune cannot estimate the speed of a model that embeds or reranks, "
    "so the search starts from a flat prior: it has no favourite, and tries each setting."
)
# Guesses that only place the first probes: a request's way through the front end, a text's, and the GPU's use.
_REQUEST_S, _TEXT_S, _COMPUTE = 0.01, 2e-4, 0.3


def flat_curve(model: Model, card: Card, lengths: Lengths, users: Floats) -> Curve:
    """One server with a queue, whatever the knobs. The search fits its two times: one fixed, and one for each user."""
    texts, parts = lengths.output_tokens, np.zeros((len(PARTS), len(users)))
    arithmetic = 2 * (model.dense + model.experts * model.active_share) * lengths.input_tokens
    parts[PARTS.index("compute")] = users * (arithmetic / (card.tflops * 1e12 * _COMPUTE) + texts * _TEXT_S)
    parts[PARTS.index("launching")] = _REQUEST_S
    seconds = parts.sum(axis=0)
    each_ms = 1e3 * seconds / texts
    return Curve(users * texts / seconds, each_ms, each_ms, (parts / seconds).T, 0 * users, np.full_like(users, 1e-9))
