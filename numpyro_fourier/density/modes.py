"""Local maxima of a density."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fourier.density import bases, inputs, mixtures, moments, series, supports

_POINTS_PER_CYCLE = 64
_POINTS_PER_KNOT = 32


@jax.jit
def _grid(distribution: Any, log_fractions: Array, upper: Array) -> tuple[Array, Array, Array]:
    window = distribution._window()
    grid = moments.point(window, log_fractions, upper)[0]
    family, steps = supports.unwrap(window.base)
    if mixtures.is_mixture(family):
        # A light component may lie wholly between two quantiles.
        knots = supports.push(steps, mixtures.knots(family, window.low, _POINTS_PER_KNOT))
        grid = jnp.sort(jnp.concatenate([grid, jnp.clip(knots, grid[0], grid[-1])]))
    return grid, window.low, window.high


@jax.jit
def _survey(distribution: Any, values: Array) -> tuple[Array, Array]:
    """Return the log density's slope, against the base's probability, and the series' height."""
    window = distribution._window()
    slope = jax.jvp(distribution._log_density, (values,), (jnp.ones_like(values),))[1]
    position = bases.locate(window.base, values)
    scale = jnp.exp(position.log_tail - position.log_density)
    return slope * scale, series.density(window.terms, bases.turn(position))


def _search(distribution: Any, noise: float) -> np.ndarray:
    count = _POINTS_PER_CYCLE * max(len(distribution._window().terms), 32)
    half = np.concatenate([np.geomspace(1e-12, 0.5 / count, 40), np.arange(1, count // 2) / count])
    fractions = np.concatenate([half, [0.5], half[::-1]])
    upper = np.arange(len(fractions)) > len(half)
    grid, low, high = map(np.asarray, _grid(distribution, np.log(fractions), upper))

    def survey(values: np.ndarray) -> list[np.ndarray]:
        padded = np.concatenate([values, grid[len(values) :]])  # one shape, so one compilation
        return [np.asarray(a)[: len(values)] for a in _survey(distribution, padded)]

    slopes = survey(grid)[0]
    clear = (np.abs(slopes) > 1e-11) & (low < grid) & (grid < high)
    values, rising = grid[clear], slopes[clear] > 0
    if not clear.any():
        return values
    peaks = np.flatnonzero(rising[:-1] & ~rising[1:])
    left, right = values[peaks], values[peaks + 1]
    for _ in range(50):
        middle = (left + right) / 2
        before = survey(middle)[0] > 0
        left, right = np.where(before, middle, left), np.where(before, right, middle)

    at_low, at_high = np.isfinite(low) and not rising[0], np.isfinite(high) and rising[-1]
    if distribution.period is not None:
        at_low, at_high = at_low and at_high, False
    found = np.concatenate([[low] * int(at_low), left, [high] * int(at_high)])
    # Where the series is zero to within its coefficients' rounding, its ripples mean nothing.
    return found[survey(found)[1] > noise]


def find_modes(distribution: Any) -> Array:
    """Return the modes of an unbatched :class:`Continuous`, found in float64."""
    if distribution._shape():
        raise ValueError(
            f"modes() needs an unbatched distribution, since their number varies, but the batch "
            f"shape is {distribution._shape()}. Build one distribution for each row."
        )
    if not inputs.is_concrete(distribution, jnp.zeros(()) + 0):
        raise TypeError("modes() cannot run under jit, vmap or grad, since their number varies.")
    dtype = distribution._dtype()
    exact = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), distribution)
    with jax.enable_x64(True):
        found = _search(exact, float(16 * jnp.finfo(dtype).eps) ** 2)
    return jnp.asarray(found, dtype)
