"""The Fourier basis density from its definition, in NumPy and SciPy float64."""

import numpy as np
from scipy import integrate, optimize


def random_pairs(seed, num_freqs, batch=(), decay=0.0):
    """Coefficients that float32 holds exactly, so that both precisions see one density."""
    pairs = np.random.default_rng(seed).normal(size=(*batch, num_freqs + 1, 2))
    pairs /= np.arange(1, num_freqs + 2)[:, None] ** decay
    return pairs.astype(np.float32).astype(np.float64)


def autocorrelation(pairs):
    a = np.asarray(pairs, float) @ [1, 1j]
    c = np.array([np.sum(a[: len(a) - n] * a[n:].conj()) for n in range(len(a))])
    return c / c[0].real


def series_pdf(pairs, x):
    a = np.asarray(pairs, float) @ [1, 1j]
    amplitude = np.exp(-1j * np.pi * np.multiply.outer(x, np.arange(len(a)))) @ a
    return np.abs(amplitude) ** 2 / (2 * np.sum(np.abs(a) ** 2))


def series_cdf(pairs, x):
    r = autocorrelation(pairs)[1:]
    n = np.arange(1, len(r) + 1)
    waves = (np.exp(1j * np.pi * np.multiply.outer(x, n)) - (-1.0) ** n) / (1j * np.pi * n)
    return (x + 1) / 2 + (waves @ r).real


class Density:
    """The series on a frozen SciPy distribution."""

    def __init__(self, pairs, base):
        self.pairs, self.base = np.asarray(pairs, float), base

    def _x(self, y):
        return 2 * self.base.cdf(np.asarray(y, float)) - 1

    def series_pdf(self, y):
        return series_pdf(self.pairs, self._x(y))

    def logpdf(self, y):
        return np.log(2 * self.series_pdf(y)) + self.base.logpdf(np.asarray(y, float))

    def pdf(self, y):
        return np.exp(self.logpdf(y))

    def cdf(self, y):
        return series_cdf(self.pairs, self._x(y))

    def ppf(self, q):
        def solve(p):
            return optimize.brentq(lambda x: series_cdf(self.pairs, x) - p, -1, 1, xtol=1e-15)

        return self.base.ppf((np.vectorize(solve)(q) + 1) / 2)

    def _integrate(self, function, low, high):
        knots = self.base.ppf(np.linspace(0, 1, len(self.pairs) + 3)[1:-1])
        low, high = np.clip([float(low), float(high)], *self.base.support())
        knots = [low, *knots[(low < knots) & (knots < high)], high]
        pieces = zip(knots[:-1], knots[1:], strict=True)
        return sum(integrate.quad(function, a, b, epsabs=0, epsrel=1e-10)[0] for a, b in pieces)

    def log_mass(self, low, high):
        """By adaptive quadrature of the density, rescaled so that far tails do not underflow."""
        nearest = np.clip(self.base.median(), float(low), float(high))
        shift = self.base.logpdf(nearest)
        return shift + np.log(self._integrate(lambda y: np.exp(self.logpdf(y) - shift), low, high))

    def moments(self, low=-np.inf, high=np.inf):
        """The mean, variance and entropy, given that the value lies between the bounds."""
        log_total = self.log_mass(low, high)

        def expect(function):
            def integrand(y):
                log_pdf = self.logpdf(y) - log_total
                return function(y, log_pdf) * np.exp(log_pdf) if log_pdf > -700 else 0.0

            return self._integrate(integrand, low, high)

        mean = expect(lambda y, _: y)
        return mean, expect(lambda y, _: (y - mean) ** 2), expect(lambda _, log_pdf: -log_pdf)

    def grid_modes(self, grid):
        """The interior local maxima on a fine grid."""
        height = self.logpdf(grid)
        return grid[1:-1][(height[1:-1] > height[:-2]) & (height[1:-1] > height[2:])]
