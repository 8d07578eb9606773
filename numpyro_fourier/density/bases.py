"""Probabilities and quantiles of any base distribution, safe to differentiate everywhere."""

import math
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import logsumexp, ndtri

from numpyro_fourier.density import families, mixtures, roots, series, special, supports
from numpyro_fourier.density.families import Position

# A bin is narrow when its ends' tail probabilities differ by less than this fraction.
_NARROW = 0.05


class ClosedDistribution(dist.TransformedDistribution):
    """A line squashed onto an interval, with a stated log density at each of the two ends.

    The limit there is zero or infinite, either of which would spoil the score of a datum at an
    end. No probability changes.
    """

    pytree_data_fields = ("log_at_low", "log_at_high")

    def __init__(self, base: Any, steps: list[Any], log_at_low: Any, log_at_high: Any) -> None:
        self.log_at_low, self.log_at_high = log_at_low, log_at_high
        super().__init__(base, steps)


def _pull(steps: list[Any], y: Array) -> tuple[Array, Any]:
    """Undo the transforms, and return the log of the derivative of doing so."""
    log_slope = 0.0
    for step in reversed(steps):
        x = step.inv(y)
        log_slope = log_slope - step.log_abs_det_jacobian(x, y)
        y = x
    return y, log_slope


def locate(base: dist.Distribution, value: Array) -> Position:
    """Locate any value. Beyond the support, the tail and the density are exactly zero."""
    found = _locate(*supports.unwrap(base), value)
    if not isinstance(base, ClosedDistribution):
        return found
    first, last = supports.ends(base, value)
    # An end may have been rounded on its way through the transforms.
    slack = 2 * jnp.finfo(value.dtype).eps * jnp.maximum(-first, last)
    at_end = (value == first) | ((last - slack <= value) & (value <= last + slack))
    stated = jnp.where(value == first, base.log_at_low, base.log_at_high)
    return found._replace(log_density=jnp.where(at_end, stated, found.log_density))


def _locate(family: Any, steps: list[Any], value: Array) -> Position:
    is_mixture = mixtures.is_mixture(family)
    pulled = lax.stop_gradient(_pull(steps, value)[0])
    support: Any = family.support
    inside = jnp.isfinite(pulled) & support(pulled)
    for step in steps[-1:]:
        # Even powers have inverses that accept values which they never produce.
        inside &= step.codomain(value) | isinstance(step, dist.transforms.AffineTransform)
    low, high = supports.limits(support)
    # A family's cdf may have an infinite slope at a closed end.
    regular = inside & (isinstance(family, dist.Uniform) | ((low < pulled) & (pulled < high)))

    if isinstance(family, dist.Cauchy | dist.StudentT):
        # Their own log_prob squares this, and overflows where a heavy tail still has mass.
        regular &= jnp.isfinite((pulled - family.loc) / family.scale)
    elif not (is_mixture or isinstance(family, dist.Uniform | dist.Normal | dist.Logistic)):
        # So may its formulas overflow, as Gumbel's do, far beyond any mass.
        regular &= lax.stop_gradient(family.log_prob(pulled)) > -jnp.inf

    # Masking a result afterwards would not stop NaN in its gradient, so swap the input first.
    anchor = supports.push(steps, supports.interior_point(family, pulled))
    anchor = lax.stop_gradient(anchor)
    x, log_slope = _pull(steps, jnp.where(regular, value, anchor))
    found = (mixtures if is_mixture else families).position(family, x)
    beyond: Any = -jnp.inf
    if hasattr(support, "upper_bound") and not isinstance(family, dist.Uniform):
        at_end = family.log_prob(jnp.where(inside, pulled, x)) + _pull(steps, value)[1]
        beyond = jnp.where(inside, lax.stop_gradient(at_end), -jnp.inf)
    return Position(
        upper=jnp.where(regular, found.upper ^ supports.is_decreasing(steps), value > anchor),
        tail=jnp.where(regular, found.tail, 0),
        log_tail=jnp.where(regular, found.log_tail, -jnp.inf),
        inner=jnp.where(regular, found.inner, 0.5),
        log_density=jnp.where(regular, found.log_density + log_slope, beyond),
    )


def turn(position: Position) -> Array:
    """Return the cdf, less 1 above the median."""
    return jnp.where(position.upper, -position.tail, position.tail)


def log_side(position: Position, upper: Any) -> Array:
    """Return the log probability above the position where ``upper``, and below it elsewhere."""
    return jnp.where(position.upper == upper, position.log_tail, jnp.log1p(-position.tail))


def log_mass(base: dist.Distribution, low: Array, high: Array) -> tuple[Position, Array]:
    """Return the position of ``low``, and the log probability from there to ``high``."""
    family, steps = supports.unwrap(base)
    if not mixtures.is_mixture(family):
        return _log_mass(family, steps, low, high)
    # Between two peaks, the mixture's own tails are too nearly equal to be subtracted.
    parts = mixtures.each(family, lambda component: _log_mass(component, steps, low, high)[1])
    return locate(base, low), mixtures.total(*parts)


def _log_mass(family: Any, steps: list[Any], low: Array, high: Array) -> tuple[Position, Array]:
    both = _locate(family, steps, jnp.stack([low, high]))
    start, stop = (Position(*(field[i] for field in both)) for i in range(2))
    straddles = ~start.upper & stop.upper
    larger = jnp.where(start.upper, start.log_tail, stop.log_tail)
    smaller = jnp.where(start.upper, stop.log_tail, start.log_tail)
    gap = jnp.minimum(smaller - jnp.where(larger == -jnp.inf, 0, larger), 0)
    between = start.inner + stop.inner
    wide = jnp.where(straddles, special.log_positive(between), larger + special.log1mexp(gap))

    # In a narrow bin that difference cancels, and the density is nearly linear: integrate it.
    narrow = jnp.where(straddles, between < _NARROW / 2, gap > -_NARROW)
    narrow &= (low < high) & (smaller > -jnp.inf)
    rule = series.gauss_legendre(5 if low.dtype == jnp.float64 else 3)
    nodes, weights = (jnp.asarray(a, low.dtype).reshape((-1,) + (1,) * low.ndim) for a in rule)
    width = jnp.where(narrow, high - low, 1)
    heights = _locate(family, steps, jnp.where(narrow, low + width * nodes, jnp.inf)).log_density
    narrow &= jnp.ptp(heights, axis=0) < 4 * _NARROW
    heights = jnp.where(narrow, heights, 0)
    integrated = special.log_positive(width) + logsumexp(heights + jnp.log(weights), 0)
    return start, jnp.where(narrow, integrated, jnp.where(low < high, wide, -jnp.inf))


def _solve_quantile(family: Any, upper: Array, log_tail: Array) -> Array:
    """Invert the family's tails. Its own ``icdf`` loses them, so is only a start."""
    side = jnp.where(upper, -1, 1)
    anchor = supports.interior_point(family, log_tail)

    def measure(x: Array) -> tuple[Array, Array]:
        position = locate(family, x)
        return log_side(position, upper), position.log_density

    def probe(x: Array) -> tuple[Array, Array, Array]:
        reached, log_density = measure(x)
        tolerance = 2 * jnp.finfo(x.dtype).eps * (1 - log_tail)
        return side * (reached - log_tail), roots.log_mass_slope(log_density, reached), tolerance

    def solve() -> Array:
        if mixtures.is_mixture(family):
            # The components' own quantiles bracket the mixture's.
            log_weights, ends = mixtures.each(family, lambda part: quantile(part, upper, log_tail))
            guess = (jnp.exp(log_weights) * ends).sum(-1).astype(log_tail.dtype)
            return roots.newton(probe, guess, ends.min(-1), ends.max(-1))
        try:
            guess = family.icdf(jnp.where(upper, -jnp.expm1(log_tail), jnp.exp(log_tail)))
        except (ImportError, NotImplementedError):
            guess = anchor
        guess = jnp.where(jnp.isfinite(guess), guess, anchor).astype(log_tail.dtype)
        return roots.newton(probe, guess, *supports.limits(family.support))

    def residual(x: Array) -> Array:
        reached = measure(x)[0]
        return jnp.where(reached > -jnp.inf, side * (reached - log_tail), 0)

    return roots.implicit_root(residual, solve, log_tail, series.floor(log_tail.dtype))


def quantile(
    base: dist.Distribution, upper: Array, log_tail: Array, tail: Array | None = None
) -> Array:
    """Return the value with a given finite log probability beyond it, of at most one half.

    Giving the ``tail`` itself, where it does not underflow, is quicker.
    """
    family, steps = supports.unwrap(base)
    upper = upper ^ supports.is_decreasing(steps)
    small = jnp.exp(log_tail) if tail is None else tail
    if isinstance(family, dist.Uniform):
        reach = small * (family.high - family.low)
        return supports.push(steps, jnp.where(upper, family.high - reach, family.low + reach))
    if isinstance(family, dist.Logistic):
        z = jnp.log(1 - small) - log_tail
    elif isinstance(family, dist.Normal):
        z = special.normal_from_log_tail(log_tail) if tail is None else -ndtri(tail)
    elif isinstance(family, dist.Laplace):
        z = -log_tail - math.log(2)
    else:
        return supports.push(steps, _solve_quantile(family, upper, log_tail))
    return supports.push(steps, family.loc + family.scale * jnp.where(upper, z, -z))


def quantile_from_logs(base: dist.Distribution, log_cdf: Array, log_sf: Array) -> Array:
    """Return the value with these log tails, from whichever is smaller."""
    upper = log_sf < log_cdf
    return quantile(base, upper, jnp.where(upper, log_sf, log_cdf))
