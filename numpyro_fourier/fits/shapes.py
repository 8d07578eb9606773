"""The standard distributions from which the fits' bases are built."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

Pair = tuple[np.ndarray, np.ndarray]


class Shape(NamedTuple):
    """A standard distribution. ``slopes(z, log_density)`` differentiates its log density twice."""

    cdf: Callable[[np.ndarray], np.ndarray]
    log_density: Callable[[np.ndarray], np.ndarray]
    slopes: Callable[[np.ndarray, np.ndarray], tuple]
    quantile: Callable[[np.ndarray], np.ndarray]
    sd: float


def _exp(z: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(z, 300.0))


SHAPES = {
    "normal": Shape(
        ndtr, lambda z: -0.5 * (z * z + np.log(2 * np.pi)), lambda z, log: (-z, -1.0), ndtri, 1.0
    ),
    "logistic": Shape(
        expit,
        lambda z: -np.abs(z) - 2 * np.log1p(np.exp(-np.abs(z))),
        lambda z, log: (-np.tanh(z / 2), -2 * np.exp(log)),
        logit,
        np.pi / np.sqrt(3),
    ),
    # The log of a Weibull variable, and its mirror image for a half-line that runs downwards.
    "weibull": Shape(
        lambda z: -np.expm1(-_exp(z)),
        lambda z: z - _exp(z),
        lambda z, log: (1 + log - z, log - z),
        lambda q: np.log(-np.log1p(-q)),
        np.pi / np.sqrt(6),
    ),
    "mirrored weibull": Shape(
        lambda z: np.exp(-_exp(-z)),
        lambda z: -z - _exp(-z),
        lambda z, log: (-1 - log - z, log + z),
        lambda q: -np.log(-np.log(q)),
        np.pi / np.sqrt(6),
    ),
}
# These are warps of the logistic.
SHAPES |= dict.fromkeys(["plateau", "edge", "mirrored edge"], SHAPES["logistic"])


def sine_rule(size: int) -> Pair:
    """Probabilities and weights that average over (0, 1), with nodes far into both tails."""
    angles = np.pi * (np.arange(size) + 0.5) / size
    return np.sin(angles / 2) ** 2, np.sin(angles) / np.sin(angles).sum()
