"""Posterior summaries for one row by brute force: the trapezoid rule on a very fine grid."""

from typing import NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid


class Summary(NamedTuple):
    log_marginal: float
    mean: float
    sd: float
    lfsr: float
    point_mass_prob: float
    quantiles: np.ndarray


def posterior(grid, prior, likelihood, levels, prob=0.0, likelihood_at_zero=0.0):
    """``prior`` and ``likelihood`` are densities on the grid, and ``prob`` is a mass at zero."""
    joint = (1 - prob) * prior * likelihood
    total = np.trapezoid(joint, grid) + prob * likelihood_at_zero
    joint, at_zero = joint / total, prob * likelihood_at_zero / total
    mean = np.trapezoid(grid * joint, grid)
    variance = np.trapezoid((grid - mean) ** 2 * joint, grid) + at_zero * mean**2
    cdf = cumulative_trapezoid(joint, grid, initial=0)
    negative = np.interp(0.0, grid, cdf)
    lfsr = min(negative + at_zero, 1 - negative)
    quantiles = np.interp(levels, cdf + at_zero * (grid >= 0), grid)
    return Summary(np.log(total), mean, np.sqrt(variance), lfsr, at_zero, quantiles)
