"""Continuous draws from the nodes of a product rule, without running the model."""

from typing import NamedTuple

import numpy as np

from numpyro_fourier.almond.mcmc.draws import Rng

_BLUR = 0.45  # of the gap between two nodes: the sd of a normal that leaves a ripple of 4%


class Jitter(NamedTuple):
    """A node by its weight, plus noise, and shrunk so that the mean and variance stay exact."""

    nodes: np.ndarray
    sums: np.ndarray  # (nodes, units): the cumulative weights
    mean: np.ndarray  # (units, dim)
    shrinkage: np.ndarray
    blur: float

    @staticmethod
    def of(nodes: np.ndarray, shares: np.ndarray) -> "Jitter":
        """It overwrites the ``shares``, which have a row for each node."""
        mean, second = (shares.T @ x.astype(shares.dtype) for x in (nodes, nodes**2))
        variance, blur = second - mean**2, _BLUR * np.diff(np.unique(nodes[:, 0])).min()
        sums = np.cumsum(shares, 0, out=shares)
        return Jitter(nodes, sums, mean, np.sqrt(variance / (variance + blur**2)), blur)

    def _chosen(self, levels: np.ndarray) -> np.ndarray:
        """By bisection, in all units at once."""
        (count, units), low = self.sums.shape, np.zeros(levels.shape, np.intp)
        for power in reversed(range((count - 1).bit_length())):
            tried = np.minimum(low + 2**power, count - 1)
            below = self.sums.take((tried - 1) * units + np.arange(units))
            low = np.where(below < levels, tried, low)
        return low

    def draws(self, count: int, rng: Rng) -> np.ndarray:
        x = self.nodes[self._chosen(rng.random((count, len(self.mean))) * self.sums[-1])]
        return self.mean + self.shrinkage * (
            x + self.blur * rng.standard_normal(x.shape) - self.mean
        )
