"""The three normal-means problems of Qiu and Wang's ALMOND paper, and distances to their truth.

In each, x = u + N(0, 1) and the task is to recover the distribution of u.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats

Cdf = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Problem:
    """A finite mixture of frozen SciPy distributions for the latent u."""

    weights: tuple[float, ...]
    components: tuple

    def cdf(self, u: np.ndarray) -> np.ndarray:
        return sum(w * c.cdf(u) for w, c in zip(self.weights, self.components, strict=True))

    def pdf(self, u: np.ndarray) -> np.ndarray:
        return sum(w * c.pdf(u) for w, c in zip(self.weights, self.components, strict=True))

    def sample(self, rng: np.random.Generator, size: int) -> np.ndarray:
        draws = np.stack([c.rvs(size, random_state=rng) for c in self.components])
        return draws[rng.choice(len(draws), size, p=self.weights), np.arange(size)]

    def simulate(self, seed: int, size: int = 1000) -> np.ndarray:
        """The noisy observations x."""
        rng = np.random.default_rng(seed)
        return self.sample(rng, size) + rng.standard_normal(size)


PROBLEMS = {
    "normal": Problem((1.0,), (stats.norm(2.0, np.sqrt(0.5)),)),
    "exponential": Problem((1.0,), (stats.expon(scale=2.0),)),
    "mixture": Problem((0.4, 0.6), (stats.norm(0.0, 0.5), stats.norm(3.0, 0.5))),
}

GRID = np.linspace(-20.0, 60.0, 16001)


def empirical_cdf(draws: np.ndarray) -> Cdf:
    """The cdf of a fit that is known only through its draws."""
    ordered = np.sort(np.ravel(draws))
    return lambda u: np.searchsorted(ordered, u, side="right") / len(ordered)


def distances(cdf: Cdf, true_cdf: Cdf, grid: np.ndarray = GRID) -> tuple[float, float]:
    """The Kolmogorov-Smirnov and Wasserstein-1 distances, on a grid that covers both."""
    gap = np.abs(np.asarray(cdf(grid), dtype=float) - true_cdf(grid))
    return float(gap.max()), float(np.trapezoid(gap, grid))
