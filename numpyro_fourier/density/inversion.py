"""Quantiles of the series, measured from either end of [0, 1]."""

import math

import jax.numpy as jnp
from jax import Array

from numpyro_fourier.density import roots, series

# With this many cells to a cycle, a cubic in each cell is exact to float32's rounding error.
_CELLS_PER_CYCLE = 32


def _look_up(terms: Array, integrated: Array, mass: Array, upper: Array, cells: int) -> Array:
    """Invert a cubic Hermite table of one series, with a row for each end."""
    side = jnp.array([[1], [-1]], mass.dtype)
    turns = side * jnp.arange(cells + 1, dtype=mass.dtype) / cells
    masses = (side * series.evaluate_integral(integrated, turns)).ravel()
    slopes = series.density(terms, turns).ravel() / cells

    def read(table: Array, index: Array) -> Array:
        return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    first = jnp.where(upper, jnp.int32(cells + 1), jnp.int32(0))
    index = first
    for level in reversed(range(cells.bit_length() - 1)):
        index = jnp.where(read(masses, index + 2**level) <= mass, index + 2**level, index)

    before = read(masses, index)
    rest, rise = mass - before, read(masses, index + 1) - before
    left, right = read(slopes, index), read(slopes, index + 1)
    # Start from the quadratic that matches the cell's mass and its left slope.
    root = jnp.sqrt(jnp.maximum(left * left + 4 * (rise - left) * rest, 0))
    fraction = jnp.where(left + root > 0, 2 * rest / (left + root), 0)
    square, cube = 3 * rise - 2 * left - right, left + right - 2 * rise
    excess = fraction * (left + fraction * (square + fraction * cube)) - rest
    step = excess / (left + fraction * (2 * square + 3 * fraction * cube))
    fraction = jnp.where(jnp.abs(step) < fraction / 2, fraction - step, fraction)
    return ((index - first) + jnp.clip(fraction, 0, 1)) / cells + 0 * before


def _solve(terms: Array, mass: Array, upper: Array) -> Array:
    integrated = series.integrate(terms)
    side = jnp.where(upper, -1, 1).astype(mass.dtype)
    eps = jnp.finfo(mass.dtype).eps
    cells = 2 ** math.ceil(math.log2(_CELLS_PER_CYCLE * len(terms)))
    if math.prod(terms.shape[2:]) == 1 and mass.size >= cells:
        shared = terms.reshape(-1, 2), integrated.reshape(-1, 2)
        guess = _look_up(*shared, mass, upper, cells)
        if mass.dtype == jnp.float32:
            return guess
    else:
        guess = mass

    def probe(distance: Array) -> tuple[Array, Array, Array]:
        turn = side * distance
        excess = side * series.evaluate_integral(integrated, turn) - mass
        return excess, series.density(terms, turn), 2 * eps * (mass + distance)

    # The density never exceeds N + 1.
    return roots.newton(probe, guess, mass / (len(terms) + 1), jnp.ones_like(mass))


def distance_from_end(terms: Array, mass: Array, upper: Array) -> Array:
    """Return how far from 0, or from 1 where ``upper``, the series gathers ``mass <= 1/2``."""
    shape = jnp.broadcast_shapes(terms.shape[2:], mass.shape)
    mass, upper = jnp.broadcast_to(mass, shape), jnp.broadcast_to(upper, shape)
    side = jnp.where(upper, -1, 1).astype(mass.dtype)
    return roots.implicit_root(
        lambda distance: side * series.integral(terms, side * distance) - mass,
        lambda: _solve(terms, mass, upper),
        mass,
        min_slope=float(jnp.finfo(mass.dtype).eps) ** 2,
    )
