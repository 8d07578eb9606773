"""Densities with known answers: Marron and Wand's (1992) fifteen normal mixtures, and others."""

import numpy as np
from scipy import signal, stats

from problems.normal_means import Problem


def _normals(*parts: tuple[float, float, float]) -> Problem:
    """A mixture, from each component's weight, mean and standard deviation."""
    return Problem(tuple(w for w, _, _ in parts), tuple(stats.norm(m, s) for _, m, s in parts))


def _single(component) -> Problem:
    return Problem((1.0,), (component,))


MARRON_WAND = {
    "Gaussian": _normals((1, 0, 1)),
    "skewed": _normals((1 / 5, 0, 1), (1 / 5, 1 / 2, 2 / 3), (3 / 5, 13 / 12, 5 / 9)),
    "strongly skewed": _normals(*((1 / 8, 3 * (2 / 3) ** k - 3, (2 / 3) ** k) for k in range(8))),
    "kurtotic": _normals((2 / 3, 0, 1), (1 / 3, 0, 0.1)),
    "outlier": _normals((0.1, 0, 1), (0.9, 0, 0.1)),
    "bimodal": _normals((0.5, -1, 2 / 3), (0.5, 1, 2 / 3)),
    "separated bimodal": _normals((0.5, -1.5, 0.5), (0.5, 1.5, 0.5)),
    "skewed bimodal": _normals((0.75, 0, 1), (0.25, 1.5, 1 / 3)),
    "trimodal": _normals((0.45, -1.2, 0.6), (0.45, 1.2, 0.6), (0.1, 0, 0.25)),
    "claw": _normals((0.5, 0, 1), *((0.1, k / 2 - 1, 0.1) for k in range(5))),
    "double claw": _normals(
        (0.49, -1, 2 / 3), (0.49, 1, 2 / 3), *((1 / 350, (k - 3) / 2, 0.01) for k in range(7))
    ),
    "asymmetric claw": _normals(
        (0.5, 0, 1), *((2.0 ** (1 - k) / 31, k + 0.5, 2.0**-k / 10) for k in range(-2, 3))
    ),
    "asymmetric double claw": _normals(
        *((0.46, 2 * k - 1, 2 / 3) for k in range(2)),
        *((1 / 300, -k / 2, 0.01) for k in range(1, 4)),
        *((7 / 300, k / 2, 0.07) for k in range(1, 4)),
    ),
    "smooth comb": _normals(
        *((2 ** (5 - k) / 63, (65 - 96 / 2**k) / 21, 32 / 63 / 2**k) for k in range(6))
    ),
    "discrete comb": _normals(
        *((2 / 7, (12 * k - 15) / 7, 2 / 7) for k in range(3)),
        *((1 / 21, 2 * k / 7, 1 / 21) for k in range(8, 11)),
    ),
}

OTHERS = {
    "uniform": _single(stats.uniform()),
    "triangular": _single(stats.triang(0.2)),
    "beta(2, 5)": _single(stats.beta(2, 5)),
    "exponential": _single(stats.expon()),
    "log-normal": _single(stats.lognorm(1)),
    "Pareto, index 3": _single(stats.pareto(3)),
    "Laplace": _single(stats.laplace()),
    "Student's t, 3 df": _single(stats.t(3)),
    "Cauchy": _single(stats.cauchy()),
    "far clusters": Problem((0.5, 0.5), (stats.logistic(), stats.gamma(3, 100, 0.2))),
}

DENSITIES = MARRON_WAND | OTHERS


def nodes(problem: Problem, size: int = 2000) -> tuple[np.ndarray, np.ndarray]:
    """Sorted points and weights that average over the truth, reaching far into its tails."""
    angles = np.pi * (np.arange(size) + 0.5) / size
    points = np.concatenate([c.ppf(np.sin(angles / 2) ** 2) for c in problem.components])
    weights = np.outer(problem.weights, np.sin(angles)).ravel()
    order = np.argsort(points)
    return points[order], weights[order] / weights.sum()


def kl_divergence(problem: Problem, log_density) -> float:
    """The Kullback-Leibler divergence from the truth, in nats."""
    points, weights = nodes(problem)
    return float(weights @ (np.log(problem.pdf(points)) - log_density(points)))


def count_modes(density: np.ndarray) -> int:
    """The peaks that rise above their surroundings by a fiftieth of the highest."""
    return len(signal.find_peaks(np.pad(density, 1), prominence=density.max() / 50)[0])
