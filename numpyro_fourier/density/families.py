"""Tail probabilities of NumPyro's families, accurate where ``1 - cdf`` rounds to zero."""

import math
from functools import singledispatch
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import erf, erfc, gammaln

from numpyro_fourier.density import special
from numpyro_fourier.density.special import log1mexp, log_positive

_LOG_2 = math.log(2)


class Position(NamedTuple):
    """Where a value lies in a distribution, in forms that each keep their relative accuracy."""

    upper: Array  # whether it is above the median
    tail: Array  # the probability beyond it, on its own side
    log_tail: Array
    inner: Array  # the probability between it and the median: 1/2 - tail
    log_density: Array


def _from_logs(family: dist.Distribution, x: Array, log_cdf: Array, log_sf: Array) -> Position:
    upper = log_sf < log_cdf
    log_tail = jnp.where(upper, log_sf, log_cdf)
    tail = jnp.exp(log_tail)
    return Position(upper, tail, log_tail, 0.5 - tail, jnp.asarray(family.log_prob(x)))


def _fold(family: Any, x: Array) -> tuple[Array, Array]:
    """Return the side of a symmetric family's centre, and the distance from it in scales."""
    z = (x - family.loc) / family.scale
    # Unlike abs, a sign fixed with the side keeps every derivative right at the centre.
    return z > 0, jnp.where(z > 0, z, -z)


@singledispatch
def position(family: Any, x: Array) -> Position:
    """Locate ``x``, which must lie in the support."""
    if hasattr(family, "log_sf") and hasattr(family, "log_cdf"):
        return _from_logs(family, x, family.log_cdf(x), family.log_sf(x))
    cdf = family.cdf(x)
    return _from_logs(family, x, log_positive(cdf), log_positive(1 - cdf))


def has_cdf(family: dist.Distribution) -> bool:
    """Return whether :func:`position` can serve a distribution."""
    known = position.dispatch(type(family)) is not position.dispatch(object)
    return known or type(family).cdf is not dist.Distribution.cdf


@position.register
def _uniform(family: dist.Uniform, x: Array) -> Position:
    width = family.high - family.low
    centre = (family.low + family.high) / 2
    # On an interval far from zero, the rounding of its centre would shift the whole series.
    rounding = ((family.low - centre) + (family.high - centre)) / 2
    from_centre = (x - centre) / width - rounding / width
    upper = from_centre > 0
    tail = jnp.where(upper, family.high - x, x - family.low) / width
    inner = jnp.where(upper, from_centre, -from_centre)
    return Position(upper, tail, log_positive(tail), inner, jnp.zeros_like(tail) - jnp.log(width))


@position.register
def _logistic(family: dist.Logistic, x: Array) -> Position:
    upper, z = _fold(family, x)
    odds = jnp.exp(-z)
    log_total = jnp.log(1 + odds)
    log_density = -z - 2 * log_total - jnp.log(family.scale)
    inner = (1 - odds) / (2 + 2 * odds)
    return Position(upper, odds / (1 + odds), -z - log_total, inner, log_density)


@position.register
def _normal(family: dist.Normal, x: Array) -> Position:
    upper, z = _fold(family, x)
    log_density = -z * z / 2 - jnp.log(math.sqrt(2 * math.pi) * family.scale)
    tail, inner = erfc(z / math.sqrt(2)) / 2, erf(z / math.sqrt(2)) / 2
    return Position(upper, tail, special.normal_log_tail(z), inner, log_density)


@position.register
def _laplace(family: dist.Laplace, x: Array) -> Position:
    upper, z = _fold(family, x)
    log_tail = -z - _LOG_2
    log_density = log_tail - jnp.log(family.scale)
    return Position(upper, jnp.exp(-z) / 2, log_tail, -jnp.expm1(-z) / 2, log_density)


def _cauchy_tail(z: Array) -> Array:
    large = z > 1
    angle = jnp.arctan(jnp.where(large, 1 / jnp.where(large, z, 1), z)) / math.pi
    return jnp.where(large, angle, 0.5 - angle)


def _log1p_square(z: Array) -> Array:
    """Return ``log(1 + z^2)`` for ``z >= 0``, also where the square would overflow."""
    larger = jnp.where(z > 1, z, 1)
    return 2 * jnp.log(larger) + jnp.log1p(jnp.where(z > 1, 1 / larger, z) ** 2)


@position.register
def _cauchy(family: dist.Cauchy, x: Array) -> Position:
    upper, z = _fold(family, x)
    tail, log_density = _cauchy_tail(z), -_log1p_square(z) - jnp.log(math.pi * family.scale)
    return Position(upper, tail, log_positive(tail), jnp.arctan(z) / math.pi, log_density)


@position.register
def _student(family: dist.StudentT, x: Array) -> Position:
    upper, z = _fold(family, x)
    half_df = jnp.asarray(family.df, z.dtype) / 2
    ratio = z / jnp.sqrt(2 * half_df)
    log_peak = gammaln(half_df + 0.5) - gammaln(half_df) - jnp.log(2 * math.pi * half_df) / 2
    log_density = log_peak - (half_df + 0.5) * _log1p_square(ratio) - jnp.log(family.scale)
    # The incomplete beta has a square-root singularity at the centre, where Taylor's series serves.
    central = z < jnp.finfo(z.dtype).eps ** 0.25
    small, ratio = jnp.where(central, z, 0), jnp.where(central, 1, ratio)
    taylor = jnp.exp(log_peak) * small * (1 - (1 + 0.5 / half_df) * small**2 / 6)
    log_x = -_log1p_square(ratio)
    log_outer, log_inner = special.beta_log_tails(
        half_df, jnp.full_like(half_df, 0.5), log_x, -_log1p_square(1 / ratio)
    )
    log_tail = jnp.where(central, jnp.log(0.5 - taylor), log_outer - _LOG_2)
    inner = jnp.where(central, taylor, jnp.exp(log_inner) / 2)
    return Position(upper, jnp.exp(log_tail), log_tail, inner, log_density)


@position.register
def _half_normal(family: dist.HalfNormal, x: Array) -> Position:
    z = x / family.scale
    log_sf = special.normal_log_tail(z) + _LOG_2
    return _from_logs(family, x, log_positive(erf(z / math.sqrt(2))), log_sf)


@position.register
def _half_cauchy(family: dist.HalfCauchy, x: Array) -> Position:
    z = x / family.scale
    log_cdf = log_positive(2 * jnp.arctan(z) / math.pi)
    return _from_logs(family, x, log_cdf, log_positive(2 * _cauchy_tail(z)))


@position.register
def _gamma(family: dist.Gamma, x: Array) -> Position:
    shape = jnp.asarray(family.concentration, x.dtype)
    return _from_logs(family, x, *special.gamma_log_tails(shape, family.rate * x))


@position.register
def _beta(family: dist.Beta, x: Array) -> Position:
    a, b = (jnp.asarray(c, x.dtype) for c in (family.concentration1, family.concentration0))
    return _from_logs(family, x, *special.beta_log_tails(a, b, log_positive(x), jnp.log1p(-x)))


@position.register
def _levy(family: dist.Levy, x: Array) -> Position:
    z = jnp.sqrt(family.scale / (x - family.loc))
    log_cdf = special.normal_log_tail(z) + _LOG_2
    return _from_logs(family, x, log_cdf, log_positive(erf(z / math.sqrt(2))))


def _register_log_sf(kind: type, log_sf: Any) -> None:
    position.register(kind, lambda d, x: _from_logs(d, x, log1mexp(log_sf(d, x)), log_sf(d, x)))


def _register_log_cdf(kind: type, log_cdf: Any) -> None:
    position.register(kind, lambda d, x: _from_logs(d, x, log_cdf(d, x), log1mexp(log_cdf(d, x))))


_register_log_sf(dist.Exponential, lambda d, x: -d.rate * x)
_register_log_sf(dist.Weibull, lambda d, x: -((x / d.scale) ** d.concentration))
_register_log_sf(dist.Gompertz, lambda d, x: -d.concentration * jnp.expm1(d.rate * x))
_register_log_sf(dist.LowerTruncatedPowerLaw, lambda d, x: (1 + d.alpha) * jnp.log(x / d.low))
_register_log_sf(
    dist.Kumaraswamy, lambda d, x: d.concentration0 * log1mexp(d.concentration1 * jnp.log(x))
)
_register_log_cdf(dist.Gumbel, lambda d, x: -jnp.exp((d.loc - x) / d.scale))
_register_log_cdf(
    dist.Dagum, lambda d, x: -d.concentration * jax.nn.softplus(d.sharpness * jnp.log(d.scale / x))
)
