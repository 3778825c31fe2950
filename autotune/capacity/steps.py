"""How long a step of an engine takes: the roofline's parts, each times a factor that real requests tell."""

import math
from dataclasses import dataclass, replace

import numpy as np

from autotune.estimates import EngineModel
from autotune.sizing import roofline
from autotune.sizing.cards import Card, card_of_type
from autotune.sizing.memory import Shape, sequence_gib
from autotune.sizing.model import Model
from autotune.sizing.roofline import Floats, Lengths

# A step's parts; what a decode costs over a prompt's token; a request's time outside the scheduler; the cache's size.
FACTORS = (*roofline.PARTS, "decode", "request", "cache")
# Raising these together makes everything that much slower. The decode's factor comes on top of its parts'.
IS_A_TIME = np.array([name not in ("decode", "cache") for name in FACTORS], dtype=float)
# The sizes of step, in tokens, between which the time is interpolated.
KNOTS = 2.0 ** np.arange(21)
_DECODES, _CHUNK = 64.0, 1024.0  # At these sizes the roofline is read for the cost of one more decode or token.
_MOST = 12  # Of a factor. A fit may try anything on its way, and a step's time must stay a number.
# How far the roofline may be off, as standard deviations of logarithms: all times together, and each factor by itself.
_LEVEL, _ROUGH_LEVEL = 0.1, 1.2
_OWN = np.array([0.2, 0.35, 0.3, 0.5, 0.4, 0.7, 0.8, 0.8, 0.08])
_ROUGH_OWN = np.array([0.8, 0.8, 0.8, 0.8, 0.8, 0.8, 1.5, 1.2, 0.08])


@dataclass(frozen=True)
class StepPrior:
    """One launch as the roofline sees it. A vector of `factors` has the logarithm of each of `FACTORS`."""

    # For each part but the last: the seconds at each knot, then for a decode, a cached token and an attended pair.
    parts: Floats
    # Its `step_s` is empty.
    scheduler: EngineModel
    # Whether the roofline is little more than a guess: on a CPU, for an unknown card, for images and embeddings.
    is_rough: bool

    @classmethod
    def of(cls, model: Model, card: Card, shape: Shape, lengths: Lengths, kv_cache_gib: float) -> "StepPrior":
        width, context = roofline.width_of(shape), lengths.input_tokens + lengths.output_tokens / 2
        texts = 1 if model.task == "generate" else lengths.output_tokens
        decodes = np.append(0 * KNOTS, [_DECODES, 0, 0, 1])
        chunks = np.append(KNOTS, [0, _DECODES * width, _CHUNK, 0])
        plain = replace(shape, graph_batch=10**9)
        empty = roofline.step_s(model, card, plain, decodes, 0, chunks, 0)[:-1] * shape.pp
        full = roofline.step_s(model, card, plain, decodes[-2:], context, chunks[-2:], _CHUNK)[:-1] * shape.pp
        attended, cached = (full - empty[:, -2:]).T
        per_decode = (empty[:, -4] - empty[:, -3]) / _DECODES
        parts = np.column_stack([empty[:, : len(KNOTS)], per_decode, cached / context, attended / (_CHUNK**2 / 2)])
        # Where memory is tight, the estimate may be too low. A launch that starts at all holds one full context.
        cache_gib = max(kv_cache_gib, sequence_gib(model, shape, shape.context))
        scheduler = EngineModel(
            launching_s=model.layers * roofline.EAGER_LAYER_S,
            request_s=roofline.REQUEST_S,
            graph_tokens=shape.graph_batch,
            token_budget=max(shape.token_budget / shape.pp, width),
            batch=max(shape.batch * shape.dp / texts, 1),
            cache_tokens=shape.dp * cache_gib / sequence_gib(model, shape, context) * context,
            ranks=shape.dp * shape.pp,
            width=width,
            tokens_per_step=shape.tokens_per_step,
            streams=model.task == "generate",
            prefix_cache=shape.prefix_cache,
        )
        is_known = card.known and not card.is_cpu and model.known and not lengths.has_images
        return cls(parts, scheduler, is_rough=not (is_known and scheduler.streams))

    @classmethod
    def guessed(cls, model: Model, lengths: Lengths) -> "StepPrior":
        """For a server of which nothing is known: vLLM's usual limits on a common card, and an ample cache."""
        context = math.ceil(lengths.input_tokens + lengths.output_tokens)
        shape = Shape(tp=1, batch=256, token_budget=2048, context=context, dtype="bfloat16", graph_batch=512)
        ample_gib = 2 * shape.batch * sequence_gib(model, shape, context)
        return replace(cls.of(model, card_of_type("A100"), shape, lengths, ample_gib), is_rough=True)

    @property
    def covariance(self) -> Floats:
        level, own = (_ROUGH_LEVEL, _ROUGH_OWN) if self.is_rough else (_LEVEL, _OWN)
        return np.asarray(level**2 * np.outer(IS_A_TIME, IS_A_TIME) + np.diag(own**2))

    def model(self, factors: Floats | None = None) -> EngineModel:
        *parts, launching, decode, request, cache = (
            [1.0] * len(FACTORS) if factors is None else np.exp(factors.clip(-_MOST, _MOST)).tolist()
        )
        *step_s, decode_s, cached_s, attended_s = (parts @ self.parts).tolist()
        return self.scheduler.changed(
            step_s=tuple(step_s),
            decode_s=decode * max(decode_s, 0),
            cached_s=cached_s,
            attended_s=attended_s,
            launching_s=launching * self.scheduler.launching_s,
            request_s=request * self.scheduler.request_s,
            cache_tokens=cache * self.scheduler.cache_tokens,
        )
