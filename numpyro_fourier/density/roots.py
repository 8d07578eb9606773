"""Roots of increasing functions, element by element."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_fourier.density.special import reciprocal


class _Search(NamedTuple):
    point: Array
    low: Array
    high: Array
    last_residual: Array
    done: Array
    steps: Array


def _midpoint(low: Array, high: Array) -> Array:
    """Halve the count of floats in a bracket, which closes any bracket in 32 or 64 steps."""
    integer = jnp.dtype(f"int{8 * low.dtype.itemsize}")

    def rank(x: Array) -> Array:
        bits = lax.bitcast_convert_type(jnp.abs(x), integer)
        return jnp.where(x < 0, -bits, bits)

    a, b = rank(low), rank(high)
    middle = (a >> 1) + (b >> 1) + (a & b & 1)
    size = lax.bitcast_convert_type(jnp.abs(middle), low.dtype)
    return jnp.where(middle < 0, -size, size)


def from_nearer_end(uniform: Array) -> tuple[Array, Array]:
    """Return uniform draws as masses to invert, and whether each is counted from the upper end."""
    # Move to the middle of the generator's cells, so that neither 0 nor 1 is ever inverted.
    upper, half_cell = uniform >= 0.5, jnp.finfo(uniform.dtype).eps / 2
    return jnp.where(upper, 1 - (uniform + half_cell), uniform + half_cell), upper


def log_mass_slope(log_density: Array, log_mass: Array) -> Array:
    """Return density over mass, or NaN where the logs are so large that their difference is noise.

    :func:`newton` would take a slope that is far too steep to mean that it had arrived.
    """
    resolved = jnp.abs(log_mass) * jnp.finfo(log_mass.dtype).eps < 0.01
    return jnp.where(resolved, jnp.exp(log_density - log_mass), jnp.nan)


def newton(
    probe: Callable[[Array], tuple[Array, Array, Array]], guess: Array, low: Array, high: Array
) -> Array:
    """Find a root by Newton's method, bisecting whenever a step leaves the bracket or stalls.

    Args:
        probe: Returns the residual at a point, its slope, and the residual that counts as zero.
            A slope of NaN asks for bisection.
        guess: The start. It sets the shape and type of the result.
        low: A lower bound on the root, possibly infinite.
        high: An upper bound, likewise.
    """
    info = jnp.finfo(guess.dtype)
    low, high = (
        jnp.broadcast_to(jnp.clip(end, info.min, info.max), guess.shape).astype(guess.dtype)
        for end in (low, high)
    )

    def improve(state: _Search) -> _Search:
        x = state.point
        # XLA would otherwise compile, and run, the probe again for each field of the state.
        residual, slope, tolerance = lax.optimization_barrier(probe(x))
        low = jnp.where(residual < 0, x, state.low)
        high = jnp.where(residual > 0, x, state.high)
        target, middle = x - residual / slope, _midpoint(low, high)
        size = jnp.abs(residual)
        fast = (low < target) & (target < high) & (size <= state.last_residual / 2)
        # Keep enough steps for bisection to close the bracket.
        fast &= state.steps < 3 * info.bits - 2
        exhausted = ((target == x) & jnp.isfinite(slope)) | (middle <= low) | (middle >= high)
        done = state.done | ~(size > tolerance) | exhausted
        x = jnp.where(done, x, jnp.where(fast, target, middle))
        x = jnp.where(jnp.isnan(residual), jnp.nan, x)
        return _Search(x, low, high, jnp.where(fast, size, jnp.inf), done, state.steps + 1)

    def unfinished(state: _Search) -> Array:
        return ~jnp.all(state.done) & (state.steps < 4 * info.bits)

    guess = jnp.where((low <= guess) & (guess <= high), guess, _midpoint(low, high))
    unknown = jnp.full(guess.shape, jnp.inf, guess.dtype)
    start = _Search(guess, low, high, unknown, jnp.zeros(guess.shape, bool), jnp.int32(0))
    return lax.while_loop(unfinished, improve, start).point


def implicit_root(
    residual: Callable[[Array], Array], solve: Callable[[], Array], like: Array, min_slope: float
) -> Array:
    """Return ``solve()``, differentiated as the root of ``residual`` and not through its steps.

    ``like`` has the root's shape and type. Slopes below ``min_slope`` are raised to it, so that
    a flat spot gives a large derivative and not an infinite one.
    """

    def divide_by_slope(linear: Callable[[Array], Array], tangent: Array) -> Array:
        slope = linear(jnp.ones_like(tangent))
        return tangent * reciprocal(jnp.where(slope > min_slope, slope, min_slope))

    return lax.custom_root(residual, like, lambda *_: solve(), divide_by_slope)
