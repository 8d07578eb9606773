"""Mean, variance and entropy, by quadrature over the base's probability scale."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_fourier.density import bases, mixtures, series, special, supports

_NODES = 16
# Towards each end, panels shrink by these powers of e. The last two are equally wide in logs.
_DEPTHS = np.array([0, 1, 2, 4, 8, 16, 24, 32, 40, 48, 56])


class Window(NamedTuple):
    """A series and its base, restricted to ``[low, high]``."""

    terms: Array
    base: Any
    log_below: Array  # the base's log probabilities below, inside and above the window
    log_inside: Array
    log_above: Array
    low: Array
    high: Array


def point(window: Window, log_fraction: Array, upper: Any) -> tuple[Array, Array]:
    """Return the value and the turn at a fraction of the way from one end of the window."""
    near = window.log_inside + log_fraction
    far = window.log_inside + jnp.log1p(-jnp.exp(log_fraction))
    log_cdf = special.log_add(window.log_below, jnp.where(upper, far, near))
    log_sf = special.log_add(window.log_above, jnp.where(upper, near, far))
    value = bases.quantile_from_logs(window.base, log_cdf, log_sf)
    value = jnp.where(value < window.low, window.low, value)
    value = jnp.where(value > window.high, window.high, value)
    return value, jnp.where(log_sf < log_cdf, -jnp.exp(log_sf), jnp.exp(log_cdf))


def _panels(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the log nodes and the weights on (0, 1/2], a row a panel, from the middle outwards."""
    nodes, weights = series.gauss_legendre(_NODES)
    width = 0.5 / count
    even = width * (np.arange(count - 1, 0, -1)[:, None] + nodes)
    spans = np.diff(_DEPTHS)[:, None]
    deep = math.log(width) - _DEPTHS[:-1, None] - spans * nodes
    even_weights = np.broadcast_to(width * weights, even.shape)
    return np.vstack([np.log(even), deep]), np.vstack(
        [even_weights, np.exp(deep) * spans * weights]
    )


def _over_mixture(
    window: Window, count: int, weighted: Callable[[Array, Array, Array], Array]
) -> tuple[Array, Array]:
    """Return the sums of :func:`_expect` on each side, over all but the last two panels.

    A mixture's quantiles leap from one peak to the next, so these panels lie on its own axis.
    """
    family, steps = supports.unwrap(window.base)
    like, flipped = window.log_inside, supports.is_decreasing(steps)
    below = jnp.where(flipped, window.log_above, window.log_below)
    above = jnp.where(flipped, window.log_below, window.log_above)
    axis = Window(window.terms, family, below, like, above, like - jnp.inf, like + jnp.inf)
    logs = np.append(np.log(np.arange(count, 1, -1)), -_DEPTHS[:-2]) + math.log(0.5 / count)
    fractions = jnp.asarray(logs, like.dtype).reshape((-1, 1) + (1,) * like.ndim)
    edges = point(axis, fractions, np.array([False, True]).reshape((2,) + (1,) * like.ndim))[0]
    middle, (first, last) = edges[0, 0], edges[-1]
    inner = jnp.concatenate([edges[:, 0], edges[1:, 1], mixtures.knots(family, like)])
    # Only the outermost edges move with the parameters, since the others cancel between panels.
    inner = lax.stop_gradient(jnp.sort(inner, axis=0))
    edges = jnp.where(inner <= first, first, jnp.where(inner >= last, last, inner))
    spread = (-1,) + (1,) * like.ndim
    nodes, weights = (
        jnp.asarray(a, like.dtype).reshape(spread) for a in series.gauss_legendre(_NODES)
    )

    @jax.checkpoint
    def add_panel(sums: Any, ends: Any) -> tuple[Any, None]:
        width = ends[1] - ends[0]
        x = ends[0] + width * nodes
        position = bases.locate(family, x)
        turn = bases.turn(position)
        density = series.density(window.terms, jnp.where(flipped, -turn, turn))
        weight = width * weights * jnp.exp(position.log_density - like) * density
        part = weighted(supports.push(steps, x), density, weight).sum(0)
        upper = (ends[1] > middle) ^ flipped
        parts = jnp.stack([jnp.where(upper, 0, part), jnp.where(upper, part, 0)])
        return (sums[0] + parts, sums[1] + weight.sum(0)), None

    sides = jnp.zeros((2, *like.shape), like.dtype)
    return lax.scan(add_panel, (sides, sides[0]), (edges[:-1], edges[1:]))[0]


def _expect(
    window: Window, weighted: Callable[[Array, Array, Array], Array]
) -> tuple[Array, Array]:
    """Return the mean of a function, and the mean of the series' density over the window.

    ``weighted(value, density, weight)`` is the function times the weight. Forming the product
    there lets a huge value meet a tiny weight before it is squared.
    """
    like = window.log_inside
    # Two panels to a cycle: the entropy's f log f has kinks wherever f is nearly zero.
    count = max(len(window.terms), 32)
    rule = [jnp.asarray(a, like.dtype) for a in _panels(count)]
    spread = (-1, 1) + (1,) * like.ndim
    upper = np.array([False, True]).reshape((2,) + (1,) * like.ndim)

    @jax.checkpoint
    def add_panel(sums: Any, panel: Any) -> tuple[Any, None]:
        total, mass, _, last = sums
        value, turn = point(window, panel[0].reshape(spread), upper)
        density = series.density(window.terms, turn)
        weight = panel[1].reshape(spread) * density
        part = weighted(value, density, weight).sum(0)
        return (total + part, mass + weight.sum((0, 1)), last, part), None

    sides = jnp.zeros((2, *like.shape), like.dtype)
    total, mass = sides, sides[0]
    if mixtures.is_mixture(supports.unwrap(window.base)[0]):
        (total, mass), rule = _over_mixture(window, count, weighted), [a[-2:] for a in rule]
    total, mass, before, last = lax.scan(add_panel, (total, mass, sides, sides), rule)[0]

    # Under a power tail the last panels form a geometric series: sum it, or see it diverge.
    matters = jnp.abs(last) > jnp.finfo(like.dtype).eps * jnp.abs(total)
    ratio = jnp.where(matters, last, 0) / jnp.where(matters, before, 1)
    diverges = (ratio > 0.99) | ~jnp.isfinite(total)
    ratio = jnp.where(diverges, 0, ratio)
    infinite = lax.stop_gradient(jnp.where(total < 0, -jnp.inf, jnp.inf))
    total = jnp.where(diverges, infinite, total + last * ratio / (1 - ratio))
    return total.sum(0) / mass, mass


def _middle(window: Window) -> Array:
    half = jnp.full_like(window.log_inside, -math.log(2))
    return lax.stop_gradient(point(window, half, False)[0])


def mean(window: Window) -> Array:
    """Return the mean: infinite if one tail is too heavy, and NaN if both are."""
    middle = _middle(window)
    return middle + _expect(window, lambda value, _, weight: (value - middle) * weight)[0]


def variance(window: Window) -> Array:
    """Return the variance, infinite if a tail is too heavy."""
    centre = mean(window)
    centre = jnp.where(jnp.isfinite(centre), centre, 0)
    return _expect(window, lambda value, _, weight: (value - centre) * weight * (value - centre))[0]


def entropy(window: Window) -> Array:
    """Return the differential entropy."""

    def weighted(value: Array, density: Array, weight: Array) -> Array:
        log_base = bases.locate(window.base, value).log_density - window.log_inside
        log_density = log_base + special.log_positive(density)
        # The outermost nodes may round onto an end of the support, with next to no weight.
        return -weight * jnp.where(jnp.isfinite(log_density), log_density, 0)

    expected, mass = _expect(window, weighted)
    return expected + jnp.log(mass)
