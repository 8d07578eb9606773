"""Stand-ins for those of NumPyro's distributions whose second derivatives are slow or missing.

``betaln`` has one of thousands of lines, and the incomplete gamma function has none in its shape.
"""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import digamma, gammaln, xlog1py, xlogy

_STIRLING = 30.0  # from which three terms of the series are within 3e-14
# The digamma function's series in 1 / x**2, which from an argument of `_SHIFT` is within 3e-13.
_SHIFT, _DIGAMMA = 8, (-1 / 132, 1 / 240, -1 / 252, 1 / 120, -1 / 12, 0.0)


def _log_rising(a: Any, count: Any) -> jax.Array:
    """log Gamma(a + count) - log Gamma(a), whose terms would cancel for a large ``a``."""
    large = a > _STIRLING
    small, a = jnp.where(large, 1.0, a), jnp.where(large, a, _STIRLING)

    def remainder(x: jax.Array) -> jax.Array:
        return (1 / 12 - (1 / 360 - x**-2 / 1260) * x**-2) / x

    series = (a - 0.5) * jnp.log1p(count / a) + count * (jnp.log(a + count) - 1)
    series += remainder(a + count) - remainder(a)
    return jnp.where(large, series, gammaln(small + count) - gammaln(small))


@jax.custom_jvp
def _log_multisets(a: Any, count: Any) -> jax.Array:
    """The log of (a + count - 1 choose count), led by whichever is the larger."""
    few = count < a
    lead, rest = jnp.where(few, a, count + 1.0), jnp.where(few, count, a - 1.0)
    return _log_rising(lead, rest) - gammaln(rest + 1.0)


@_log_multisets.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    """digamma(a + count) - digamma(a), by a series whose own derivative is quick to compile."""
    a, count = primals

    def remainder(x: jax.Array) -> jax.Array:
        return jnp.polyval(np.array(_DIGAMMA, x.dtype), x**-2) - 0.5 / x

    steps = sum(count / (a + count + k) / (a + k) for k in range(_SHIFT))
    series = jnp.log1p(count / (a + _SHIFT)) + remainder(a + count + _SHIFT) - remainder(a + _SHIFT)
    return _log_multisets(a, count), (steps + series) * tangents[0]


class _GammaPoisson(dist.GammaPoisson):
    def log_prob(self, value: Any) -> jax.Array:
        a, count = jnp.asarray(self.concentration, float), jnp.asarray(value, float)
        found = _log_multisets(a, count) - xlog1py(a, 1 / self.rate) - xlog1py(count, self.rate)
        return jnp.where(count >= 0, found, -jnp.inf)


class _BetaBinomial(dist.BetaBinomial):
    def log_prob(self, value: Any) -> jax.Array:
        a, b = jnp.asarray(self.concentration1, float), jnp.asarray(self.concentration0, float)
        count, total = jnp.asarray(value, float), jnp.asarray(self.total_count, float)
        found = _log_multisets(a, count) + _log_multisets(b, total - count)
        inside = (count >= 0) & (count <= total)
        return jnp.where(inside, found - _log_multisets(a + b, total), -jnp.inf)


class _StudentT(dist.StudentT):
    def log_prob(self, value: Any) -> jax.Array:
        """Accurate on the way to the normal, where NumPyro's gamma functions cancel."""
        df, z = jnp.asarray(self.df, float), (value - self.loc) / self.scale
        constant = _log_multisets(df / 2, 0.5) - jnp.log(4 * df) / 2 - jnp.log(self.scale)
        return constant - (df + 1) / 2 * jnp.log1p(z**2 / df)


@jax.custom_jvp
def _shape_slope(a: jax.Array, x: jax.Array) -> jax.Array:
    return jax.lax.igamma_grad_a(a, x)


def _density(a: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.exp(xlogy(a - 1, x) - x - gammaln(a))


@_shape_slope.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    (a, x), (da, dx) = primals, tangents
    # The function changes over a or its root. Only the curvature rests on this difference.
    step = jnp.finfo(a.dtype).eps ** (1 / 3) * jnp.minimum(a, jnp.sqrt(a))
    in_a = (_shape_slope(a + step, x) - _shape_slope(a - step, x)) / (2 * step)
    return _shape_slope(a, x), in_a * da + _density(a, x) * (jnp.log(x) - digamma(a)) * dx


@jax.custom_jvp
def _incomplete_gamma(a: jax.Array, x: jax.Array) -> jax.Array:
    return jax.lax.igamma(a, x)


@_incomplete_gamma.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    slope = _shape_slope(*primals) * tangents[0] + _density(*primals) * tangents[1]
    return _incomplete_gamma(*primals), slope


class _Gamma(dist.Gamma):
    def cdf(self, x: Any) -> jax.Array:
        a, x = jnp.broadcast_arrays(jnp.asarray(self.concentration, float), self.rate * x * 1.0)
        at_zero = x <= 0
        return jnp.where(at_zero, 0.0, _incomplete_gamma(a, jnp.where(at_zero, 1.0, x)))


_STAND_INS = {
    dist.GammaPoisson: _GammaPoisson,
    dist.NegativeBinomial2: _GammaPoisson,
    dist.NegativeBinomialProbs: _GammaPoisson,
    dist.BetaBinomial: _BetaBinomial,
    dist.StudentT: _StudentT,
}
CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)


def differentiable(fn: Any, censored: bool = False) -> Any:
    """The same distribution, with a stand-in for it or for the one that it wraps."""
    if kind := _Gamma if censored and type(fn) is dist.Gamma else _STAND_INS.get(type(fn)):
        found = object.__new__(kind)
        vars(found).update(vars(fn))
        return found
    if (base := vars(fn).get("base_dist")) is None:
        return fn
    if (other := differentiable(base, censored or isinstance(fn, CENSORED))) is not base:
        fn = copy.copy(fn)
        fn.base_dist = other
    return fn
