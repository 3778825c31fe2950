"""Which points should stray from the roofline alike.

Knobs add up, each with a Matérn 3/2 kernel over its ordered values or a delta kernel over unordered ones (Duvenaud,
Nickisch and Rasmussen 2011, "Additive Gaussian processes"). The load has Matérn 3/2 and 1/2 kernels over its logarithm.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.search.domain import Candidate, Dimension
from autotune.search.model import priors
from autotune.sizing.roofline import Curve, Floats

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Points:
    """Configurations at loads. `owner` tells which of the candidates each point belongs to."""

    candidates: Sequence[Candidate]
    owner: Indices
    users: Floats
    prior: Curve

    @classmethod
    def of(cls, parts: Sequence[tuple[Candidate, Floats, Curve]]) -> "Points":
        candidates, users, curves = zip(*parts, strict=True)
        owner = np.repeat(np.arange(len(parts)), [len(each) for each in users])
        columns = (np.concatenate(column) for column in zip(*(vars(curve).values() for curve in curves), strict=True))
        return cls(candidates, owner, np.concatenate(users), Curve(*columns))

    def __getitem__(self, chosen: Indices) -> "Points":
        prior = Curve(*(column[chosen] for column in vars(self.prior).values()))
        return Points(self.candidates, self.owner[chosen], self.users[chosen], prior)

    def best_of_each(self, values: Floats) -> Indices:
        """For each candidate that has points, the one with the highest value."""
        order = np.lexsort((-values, self.owner))
        return np.asarray(order[np.diff(self.owner[order], prepend=-1) != 0])


@dataclass(frozen=True)
class Correlations:
    """For pairs of points: a matrix for all pairs of two sets, or a vector for each point with itself."""

    # The covariance that the knobs' own effects give, and how close the configurations are overall, up to 1.
    knobs: Floats
    config: Floats
    # How close the loads are, broadly and narrowly, up to 1.
    load: Floats
    tile: Floats


class Kernel:
    def __init__(self, dimensions: Sequence[Dimension]) -> None:
        self._dimensions = dimensions
        self._roots = [np.linalg.cholesky(_similarity(dimension)) for dimension in dimensions]
        scales = np.array([each.prior_scale for each in dimensions])
        self._scales = np.repeat(scales, [len(root) for root in self._roots])
        self._distances = np.sqrt(
            -np.log(1 - np.minimum(self._scales / priors.DECORRELATING_SCALE, priors.MOST_DECORRELATION))
        )

    def between(self, a: Points, b: Points) -> Correlations:
        ours, theirs = self._features(a), self._features(b)
        knobs = (ours * self._scales**2) @ theirs.T
        ours, theirs = ours * self._distances, theirs * self._distances
        config = np.exp(ours @ theirs.T - (ours**2).sum(axis=1)[:, None] / 2 - (theirs**2).sum(axis=1) / 2)
        users, rows = np.unique(a.users, return_inverse=True)
        apart = np.abs(np.log(users)[:, None] - np.log(b.users))
        load, tile = (
            (1 + apart / priors.LOAD_LENGTH_SCALE) * np.exp(-apart / priors.LOAD_LENGTH_SCALE),
            np.exp(-apart / priors.TILE_LENGTH_SCALE),
        )
        return Correlations(knobs[:, b.owner][a.owner], config[:, b.owner][a.owner], load[rows], tile[rows])

    def within(self, points: Points) -> Correlations:
        one = np.ones(len(points.users))
        return Correlations((self._features(points) ** 2 @ self._scales**2)[points.owner], one, one, one)

    def _features(self, points: Points) -> Floats:
        """A block of columns for each knob, which is zero in another engine's configurations."""
        codes = np.array([each.codes for each in points.candidates])
        engines = np.array([each.config.engine for each in points.candidates])[:, None]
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
