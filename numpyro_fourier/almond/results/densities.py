"""The uncertainty in the density at a site of a fitted model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond.model.compilation import jitted, to_model
from numpyro_fourier.almond.model.distributions import distribution
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.columns import check_grid

_AT_ONCE = 2**20  # values of the density


def _root(programs: Programs, theta: jax.Array, grid: jax.Array, site: str) -> jax.Array:
    found = distribution(programs, programs.space.constrain(programs.space.unravel(theta)), site)
    if found.batch_shape or found.event_dim > 1 or found.is_discrete:
        raise ValueError(
            f"A band is for one continuous scalar or vector distribution, and site '{site}' has a "
            f"{type(found).__name__} of shape {found.shape()}. Write it as a shift and a "
            "scale of one shared distribution, and name that site."
        )
    check_grid(grid, found.event_shape)
    inside = found.support(grid)
    safe = jnp.where(inside.T, grid.T, found.support.feasible_like(grid).T).T
    return jnp.where(inside, jnp.exp(found.log_prob(safe) / 2), 0.0)


def _roots(programs: Programs, thetas: jax.Array, grid: jax.Array, *, site: str) -> jax.Array:
    return jax.vmap(lambda theta: _root(programs, theta, grid, site))(thetas)


def _tangents(
    programs: Programs, theta: jax.Array, basis: jax.Array, grid: jax.Array, *, site: str
) -> Any:
    def along(x: jax.Array) -> Any:
        return jax.jvp(lambda theta: _root(programs, theta, grid, site), (theta,), (x,))

    return jax.vmap(along, out_axes=(None, 0))(basis.T)


def band_of_draws(
    programs: Programs, thetas: np.ndarray, site: str, grid: np.ndarray, prob: float
) -> tuple[np.ndarray, np.ndarray]:
    """The quantiles at each point of the densities at rows of params."""
    compiled, found = jitted(programs.call.model.cache, _roots, site=site), []
    for part in np.array_split(grid, 1 + len(grid) * len(thetas) // _AT_ONCE):
        roots = np.asarray(compiled(programs, to_model(thetas), to_model(part)), float)
        found.append(np.quantile(roots**2, [0.5 - prob / 2, 0.5 + prob / 2], axis=0))
    lower, upper = np.hstack(found)
    return lower, upper


def normal_band(
    programs: Programs,
    theta: np.ndarray,
    basis: np.ndarray,
    covariances: list[np.ndarray],
    site: str,
    grid: np.ndarray,
    reach: float,
) -> tuple[np.ndarray, np.ndarray]:
    """With the square root of the density taken as linear in the params.

    The base and the low frequencies trade off along a curved ridge, which draws of the params
    themselves would leave. The square root keeps the band positive, and open at a near-zero.
    """
    inputs = jax.tree.map(to_model, (theta, basis, grid))
    root, slopes = map(
        np.asarray, jitted(programs.call.model.cache, _tangents, site=site)(programs, *inputs)
    )
    slopes = np.nan_to_num(slopes)
    error = np.sqrt(np.max([(slopes * (x @ slopes)).sum(0) for x in covariances], axis=0))
    return np.maximum(root - reach * error, 0.0) ** 2, (root + reach * error) ** 2
