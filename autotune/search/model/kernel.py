"""Which configurations should stray from the simulation's forecast alike.

Knobs add up, each with a Matérn 3/2 kernel over its ordered values or a delta kernel over unordered ones (Duvenaud,
Nickisch and Rasmussen 2011, "Additive Gaussian processes"). A product kernel holds what they do only together.
"""

from collections.abc import Sequence

import numpy as np

from autotune.search.domain import Candidate, Dimension
from autotune.search.model import priors
from autotune.sizing.roofline import Floats


class Kernel:
    def __init__(self, dimensions: Sequence[Dimension]) -> None:
        self._dimensions = dimensions
        self._roots = [np.linalg.cholesky(_similarity(dimension)) for dimension in dimensions]
        self._scales = np.repeat([each.prior_scale for each in dimensions], [len(root) for root in self._roots])
        apart = np.minimum(self._scales / priors.DECORRELATING_SCALE, priors.MOST_DECORRELATION)
        self._distances = np.sqrt(-np.log(1 - apart))

    def between(self, some: Sequence[Candidate], others: Sequence[Candidate]) -> list[Floats]:
        """The covariance that the knobs' own effects give, how close the configurations are overall, and a level."""
        ours, theirs = self._features(some), self._features(others)
        knobs = (ours * self._scales**2) @ theirs.T
        ours, theirs = ours * self._distances, theirs * self._distances
        closeness = np.exp(ours @ theirs.T - (ours**2).sum(axis=1)[:, None] / 2 - (theirs**2).sum(axis=1) / 2)
        return [knobs, closeness, np.ones_like(knobs)]

    def _features(self, candidates: Sequence[Candidate]) -> Floats:
        """A block of columns for each knob, which is zero in another engine's configurations."""
        codes = np.array([each.codes for each in candidates], dtype=int).reshape(-1, len(self._dimensions))
        engines = np.array([each.config.engine for each in candidates], dtype=str)[:, None]
        blocks = [
            root[column] * (engines == dimension.engine if dimension.engine else len(dimension.values) > 1)
            for dimension, root, column in zip(self._dimensions, self._roots, codes.T, strict=True)
        ]
        return np.hstack(blocks)


def _similarity(dimension: Dimension) -> Floats:
    """Neighbouring numbers act alike. The last row stands for a value that is not among the dimension's."""
    ordered = np.array([type(value) in (int, float) for value in dimension.values] + [False])
    places = np.arange(len(ordered))
    if ordered.sum() < 3:
        return np.eye(len(ordered))
    apart = np.abs(places[:, None] - places) / max(ordered.sum() / priors.ORDINAL_LENGTH_SCALES, 1)
    return np.where(np.outer(ordered, ordered), (1 + apart) * np.exp(-apart), np.eye(len(ordered)))
