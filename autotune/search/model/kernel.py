"""Which points should stray from the roofline alike, and a Gaussian process that learns from that."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.search.domain import Candidate, Dimension
from autotune.sizing.roofline import Curve, Floats

Indices = NDArray[np.intp]
# Single precision halves the time that the worlds take.
Normals = NDArray[np.float32]
# Values that a scale may take, each with its prior probability.
Options = Mapping[float, float]

_LOAD_REACH = 1.5  # How far, in the logarithm of the load, a probe's lesson carries.
_TILE_REACH = 0.25  # Kernels work in tiles, so some batch sizes are luckier than their neighbours.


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
        spreads = np.array([each.spread for each in dimensions])
        self._spreads = np.repeat(spreads, [len(root) for root in self._roots])
        self._distances = np.sqrt(-np.log(1 - np.minimum(self._spreads / 0.15, 0.7)))

    def between(self, a: Points, b: Points) -> Correlations:
        ours, theirs = self._features(a), self._features(b)
        knobs = (ours * self._spreads**2) @ theirs.T
        ours, theirs = ours * self._distances, theirs * self._distances
        config = np.exp(ours @ theirs.T - (ours**2).sum(axis=1)[:, None] / 2 - (theirs**2).sum(axis=1) / 2)
        users, rows = np.unique(a.users, return_inverse=True)
        apart = np.abs(np.log(users)[:, None] - np.log(b.users))
        load, tile = (1 + apart / _LOAD_REACH) * np.exp(-apart / _LOAD_REACH), np.exp(-apart / _TILE_REACH)
        return Correlations(knobs[:, b.owner][a.owner], config[:, b.owner][a.owner], load[rows], tile[rows])

    def within(self, points: Points) -> Correlations:
        one = np.ones(len(points.users))
        return Correlations((self._features(points) ** 2 @ self._spreads**2)[points.owner], one, one, one)

    def _features(self, points: Points) -> Floats:
        """A block of columns for each knob, which is zero in another engine's configurations."""
        codes = np.array([each.codes for each in points.candidates])
        engines = np.array([each.config.engine for each in points.candidates])[:, None]
        blocks = [
            root[column] * (engines == dimension.engine if dimension.engine else len(dimension.values) > 1)
            for dimension, root, column in zip(self._dimensions, self._roots, codes.T, strict=True)
        ]
        return np.hstack(blocks)


class GaussianProcess:
    """A Gaussian process whose covariance is a sum of terms, each at the scale that explains the data best."""

    def __init__(self, terms: Sequence[Floats], options: Sequence[Options], values: Floats) -> None:
        count = len(values)
        # With the values as a last row, one Cholesky factor holds both the determinant and the whitened values.
        bordered = np.full((count + 1, count + 1), 1e12)
        bordered[count, :count] = bordered[:count, count] = values

        def fitted(scales: tuple[float, ...]) -> tuple[float, tuple[float, ...], Floats]:
            bordered[:count, :count] = _weighted(terms, scales)
            root = np.linalg.cholesky(bordered)
            belief = sum(np.log(option[scale]) for option, scale in zip(options, scales, strict=True))
            return belief - (root[count, :count] ** 2).sum() / 2 - np.log(root.diagonal()[:count]).sum(), scales, root

        _, self.scales, root = max(map(fitted, itertools.product(*options)), key=lambda fit: fit[0])
        self._whiten, self._white = np.linalg.inv(root[:count, :count]).T, root[count, :count]

    def posterior(self, cross: Sequence[Floats], own: Sequence[Floats]) -> tuple[Floats, Floats]:
        """The mean and the covariance, or the variances if `own` holds vectors. Terms of noise are left off."""
        weights, prior = _weighted(cross, self.scales) @ self._whiten, _weighted(own, self.scales)
        known = weights @ weights.T if prior.ndim == 2 else np.einsum("ij,ij->i", weights, weights)
        return weights @ self._white, prior - known


def _weighted(terms: Sequence[Floats], scales: Sequence[float]) -> Floats:
    return np.asarray(sum(scale**2 * term for scale, term in zip(scales, terms, strict=False)))


def _similarity(dimension: Dimension) -> Floats:
    """Neighbouring numbers act alike. The last row stands for a value that is not among the dimension's."""
    ordered = np.array([type(value) in (int, float) for value in dimension.values] + [False])
    places = np.arange(len(ordered))
    if ordered.sum() < 3:
        return np.eye(len(ordered))
    apart = np.abs(places[:, None] - places) / max(ordered.sum() / 5, 1)
    return np.where(np.outer(ordered, ordered), (1 + apart) * np.exp(-apart), np.eye(len(ordered)))
