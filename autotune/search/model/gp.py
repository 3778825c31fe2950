"""Gaussian process regression (Rasmussen and Williams 2006, "Gaussian Processes for Machine Learning", 2.2 and 5.4).

Its hyperparameters are the maximum a posteriori on a small grid.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from autotune.sizing.roofline import Floats

# Values that a scale may take, each with its prior probability.
Options = Mapping[float, float]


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
        """The mean and the covariance. Terms of noise, which come last, are left off."""
        weights, prior = _weighted(cross, self.scales) @ self._whiten, _weighted(own, self.scales)
        return weights @ self._white, prior - weights @ weights.T


def _weighted(terms: Sequence[Floats], scales: Sequence[float]) -> Floats:
    return np.asarray(sum(scale**2 * term for scale, term in zip(scales, terms, strict=False)))
