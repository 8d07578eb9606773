"""Pointwise credible bands, over the fits that the search tried."""

import numpy as np
from scipy.special import softmax

from numpyro_fourier.fits.draws import Draws, root_basis
from numpyro_fourier.fits.model import Expansion, Model
from numpyro_fourier.fits.optimum import Optimum
from numpyro_fourier.threads import one_blas_thread

_DRAWS = 4000
_BLOCK = 256


def _shares(fits: list[Optimum]) -> np.ndarray:
    """Divide the draws among the fits in proportion to their evidence."""
    return np.round(_DRAWS * softmax([fit.log_evidence for fit in fits])).astype(int)


def _laplace_draws(
    fit: Optimum, t: np.ndarray, log_jacobian: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Draws of the density, with its square root linear in the parameters.

    The base and the low frequencies trade off along a curved ridge, which draws of the parameters
    themselves would leave. The square root keeps the band positive, and open at a near-zero.
    """
    density = np.exp(fit.model.log_density(t) - log_jacobian)
    # The point mass has the last row and column, and is no part of this density.
    size = len(fit.factor) - len(fit.model.log_odds)
    scores = Expansion(fit.model, t).scores()[:size, : len(t)]
    draws = density * (1 + noise @ (fit.factor[:size].T @ scores) / 2) ** 2
    return np.where(density > 0, draws, 0.0)


def _posterior_draws(
    model: Model, t: np.ndarray, log_jacobian: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    return abs(weights @ root_basis(model, t, model.log_density(t) - log_jacobian)) ** 2


@np.errstate(all="ignore")
@one_blas_thread()
def credible_band(
    fits: list[Optimum], drawn: Draws | None, grid: np.ndarray, prob: float
) -> tuple[np.ndarray, np.ndarray]:
    """Equal-tailed limits for the density of u, widened if need be to hold the first fit.

    If none are ``drawn`` from the posterior, each fit has its Laplace approximation.
    """
    leader = fits[0].model
    support = leader.base.support
    rng = np.random.default_rng(0)
    noises = [
        (fit, rng.standard_normal((share, len(fit.factor))))
        for fit, share in zip(fits, _shares(fits), strict=True)
        if share and not drawn
    ]
    limits = np.zeros((2, len(grid)))
    inside = np.flatnonzero(support.contains(grid))
    for start in range(0, len(inside), _BLOCK):
        index = inside[start : start + _BLOCK]
        t = leader.base.link(grid[index], leader.params)
        log_jacobian = support.log_jacobian(t)
        if drawn:
            draws = [
                _posterior_draws(fits[k].model, t, log_jacobian, x)
                for k, x in drawn.weights.items()
            ]
        else:
            draws = [_laplace_draws(fit, t, log_jacobian, noise) for fit, noise in noises]
        lower, upper = np.quantile(np.vstack(draws), [(1 - prob) / 2, (1 + prob) / 2], axis=0)
        best = np.exp(leader.log_density(t) - log_jacobian)
        limits[:, index] = np.minimum(lower, best), np.maximum(upper, best)
    return limits[0], limits[1]
