"""The Fourier basis density in several dimensions from its definition, in NumPy and SciPy."""

import numpy as np
from scipy import stats


class Density:
    """The series on frozen SciPy distributions, whose vector is mixed by ``loc + root @ z``."""

    def __init__(self, pairs, frequencies, margins=None, loc=0.0, root=None):
        self.a, self.frequencies = np.asarray(pairs, float) @ [1, 1j], np.asarray(frequencies)
        dim = self.frequencies.shape[1]
        self.margins, self.loc = margins or [stats.norm()] * dim, loc
        self.root = np.eye(dim) if root is None else np.asarray(root)

    def _each(self, method, x):
        return np.stack([getattr(m, method)(x[..., j]) for j, m in enumerate(self.margins)], -1)

    def series(self, t):
        waves = np.exp(-1j * np.pi * (2 * t - 1) @ self.frequencies.T)
        return abs(waves @ self.a) ** 2 / np.sum(abs(self.a) ** 2)

    def whitened(self, y):
        return (np.asarray(y, float) - self.loc) @ np.linalg.inv(self.root).T

    def logpdf(self, y):
        z = self.whitened(y)
        base = self._each("logpdf", z).sum(-1) - np.linalg.slogdet(self.root)[1]
        return np.log(self.series(self._each("cdf", z))) + base

    def rule(self, count):
        """Points and their masses: a trapezoidal rule in each coordinate's normal score."""
        axes = [np.linspace(-7.5, 7.5, count)] * len(self.margins)
        scores = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
        t = stats.norm.cdf(scores)
        masses = self.series(t) * (stats.norm.pdf(scores) * 15 / (count - 1)).prod(-1)
        return self.loc + self._each("ppf", t) @ self.root.T, masses

    def moments(self, count):
        points, masses = self.rule(count)
        return masses @ points, np.cov(points.T, aweights=masses, ddof=0)

    def cell_masses(self, cells, count=12):
        """The masses of a grid of equal cells in the coordinates' cdfs, by Gauss-Legendre rules."""
        (nodes, weights), dim = np.polynomial.legendre.leggauss(count), len(self.margins)
        axis = ((np.arange(cells)[:, None] + (nodes + 1) / 2) / cells).ravel()
        found = self.series(np.stack(np.meshgrid(*[axis] * dim, indexing="ij"), -1))
        for _ in range(dim):
            found = np.moveaxis(found.reshape(*found.shape[:-1], cells, count) @ weights, -1, 0)
        return found / (2 * cells) ** dim

    def cell_counts(self, draws, cells):
        t = self._each("cdf", self.whitened(draws))
        return np.histogramdd(t, cells, [(0, 1)] * t.shape[1])[0]
