"""Quantiles of the series, measured from either end of [0, 1]."""

import math

import jax.numpy as jnp
from jax import Array, lax

from numpyro_fourier.density import polynomial, roots, series
from numpyro_fourier.density.polynomial import read

# With this many cells to a cycle, a cubic in each cell is exact to float32's rounding error.
_CELLS_PER_CYCLE = 32
# A batch is solved in chunks of about this many coefficients, which stay in the cache.
_COEFS_PER_CHUNK = 2**11


def _look_up(terms: Array, integrated: Array, mass: Array, upper: Array, cells: int) -> Array:
    """Invert a cubic Hermite table of one series, with a row for each end."""
    side = jnp.array([[1], [-1]], mass.dtype)
    turns = side * jnp.arange(cells + 1, dtype=mass.dtype) / cells
    masses = (side * series.evaluate_integral(integrated, turns)).ravel()
    slopes = series.density(terms, turns).ravel() / cells

    def descend(level: Array, index: Array) -> Array:
        ahead = index + (cells // 2 >> level).astype(index.dtype)
        return jnp.where(read(masses, ahead[..., None]) <= mass, ahead, index)

    first = jnp.where(upper, jnp.int32(cells + 1), jnp.int32(0))
    index = lax.fori_loop(0, cells.bit_length() - 1, descend, first)[..., None]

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
    return ((index[..., 0] - first) + jnp.clip(fraction, 0, 1)) / cells + 0 * before


def _solve(coefs: Array, mass: Array, upper: Array) -> Array:
    terms = series.normalise(coefs)
    integrated = series.integrate(terms)
    side = jnp.where(upper, -1, 1).astype(mass.dtype)
    eps = jnp.finfo(mass.dtype).eps
    cells = 2 ** math.ceil(math.log2(_CELLS_PER_CYCLE * max(len(terms) - 1, 8)))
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


def _solve_in_chunks(coefs: Array, mass: Array, upper: Array) -> Array:
    """Solve a large batch piece by piece, so that a slow root holds up only its neighbours."""
    batch = coefs.shape[:-2]
    count, chunk = math.prod(batch), max(_COEFS_PER_CHUNK // coefs.shape[-2], 64)
    if count <= 16 * chunk or mass.shape[-len(batch) :] != batch or not polynomial.on_one_cpu():
        return _solve(coefs, mass, upper)
    rows = coefs.reshape(count, *coefs.shape[-2:])
    targets = mass.reshape(-1, count), upper.reshape(-1, count)

    def fill(number: Array, found: Array) -> Array:
        start = jnp.minimum(number * chunk, count - chunk)
        masses, uppers = (lax.dynamic_slice_in_dim(a, start, chunk, 1) for a in targets)
        solved = _solve(lax.dynamic_slice_in_dim(rows, start, chunk), masses, uppers)
        return lax.dynamic_update_slice_in_dim(found, solved, start, 1)

    return lax.fori_loop(0, math.ceil(count / chunk), fill, targets[0]).reshape(mass.shape)


def distance_from_end(coefs: Array, mass: Array, upper: Array) -> Array:
    """Return how far from 0, or from 1 where ``upper``, the series gathers ``mass <= 1/2``.

    ``coefs`` are the pairs as users give them.
    """
    coefs = coefs.astype(mass.dtype)
    terms = series.normalise(coefs)
    shape = jnp.broadcast_shapes(coefs.shape[:-2], mass.shape)
    mass, upper = jnp.broadcast_to(mass, shape), jnp.broadcast_to(upper, shape)
    side = jnp.where(upper, -1, 1).astype(mass.dtype)
    return roots.implicit_root(
        lambda distance: side * series.integral(terms, side * distance) - mass,
        lambda: _solve_in_chunks(coefs, mass, upper),
        mass,
        min_slope=float(jnp.finfo(mass.dtype).eps) ** 2,
    )
