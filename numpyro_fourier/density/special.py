"""Special functions in logarithms, differentiable to any order in every argument.

JAX's incomplete beta has no derivative in its shapes, and its incomplete gamma no second one, so
a base with learned shapes could not use them. Both also underflow in the tails.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import erfc, gammaln, ndtri

# The continued fractions need about 6 shape^(1/3) levels, so this serves shapes up to 1e4.
_LEVELS = 128


def log1mexp(x: Array) -> Array:
    """Return ``log(1 - exp(x))`` for ``x <= 0``, with a finite derivative at 0."""
    near, zero = x > -math.log(2), x > -jnp.finfo(x.dtype).tiny
    rest = -jnp.expm1(jnp.where(near & ~zero, x, -1))
    far = jnp.log1p(-jnp.exp(jnp.where(near, -1, x)))
    return jnp.where(zero, -jnp.inf, jnp.where(near, log_positive(rest), far))


@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    """Return ``1 / x``. The usual derivative squares ``x``, which underflows long before it."""
    return 1 / x


reciprocal.defjvps(lambda tangent, result, _: -(tangent * result) * result)


@jax.custom_jvp
def _log(x: Array) -> Array:
    return jnp.log(x)


_log.defjvps(lambda tangent, _, x: tangent * reciprocal(x))


def log_positive(x: Array) -> Array:
    """Return ``log(x)``, or ``-inf`` with zero derivative where ``x`` is not positive."""
    vanishes = x < jnp.finfo(x.dtype).tiny
    return jnp.where(vanishes, -jnp.inf, _log(jnp.where(vanishes, 1, x)))


def log_add(a: Array, b: Array) -> Array:
    """Return ``logaddexp(a, b)``, with finite derivatives where either is ``-inf``."""
    first = a > b
    larger, smaller = jnp.where(first, a, b), jnp.where(first, b, a)
    gap = smaller - jnp.where(larger == -jnp.inf, 0, larger)
    return larger + jnp.log1p(jnp.exp(gap))


def _log_mills_ratio(z: Array) -> Array:
    """The log of the normal tail over the normal density, by its series for large ``z``."""
    total = jnp.ones_like(z)
    for k in range(15, 0, -2):
        total = 1 - k * total * (1 / z) ** 2
    return jnp.log(total / z)


def _asymptotic_from(dtype: np.dtype) -> float:
    return 20.0 if dtype == np.float64 else 8.0


def normal_log_tail(z: Array) -> Array:
    """Return ``log P(Z > z)`` for a standard normal and ``z >= 0``."""
    limit = _asymptotic_from(z.dtype)
    is_far = z > limit
    near, far = jnp.where(is_far, 0, z), jnp.where(is_far, z, limit)
    asymptote = _log_mills_ratio(far) - far * far / 2 - math.log(2 * math.pi) / 2
    return jnp.where(is_far, asymptote, jnp.log(erfc(near / math.sqrt(2)) / 2))


def normal_from_log_tail(log_tail: Array) -> Array:
    """Invert :func:`normal_log_tail`."""
    limit = -(_asymptotic_from(log_tail.dtype) ** 2) / 2 - 4
    is_far = log_tail < limit
    exponent = -2 * jnp.where(is_far, log_tail, limit) - math.log(2 * math.pi)
    z = jnp.sqrt(exponent)
    for _ in range(6 if log_tail.dtype == np.float64 else 4):
        z = jnp.sqrt(exponent + 2 * _log_mills_ratio(z))
    return jnp.where(is_far, z, -ndtri(jnp.exp(jnp.where(is_far, -1, log_tail))))


def _log_fraction(numerators: Callable[[Array], tuple[Array, Array]], like: Array) -> Array:
    """Return ``log(1 + d_1 / (1 + d_2 / ...))``, given ``d_(2m+1)`` and ``d_(2m+2)`` for each m."""

    def fold(rest: Array, level: Array) -> tuple[Array, None]:
        odd, even = numerators(level)
        return 1 + odd / (1 + even / rest), None

    levels = jnp.arange(_LEVELS, dtype=like.dtype)
    return jnp.log(lax.scan(fold, jnp.ones_like(like), levels, reverse=True)[0])


def both_tails(log_tail: Array, upper: Array) -> tuple[Array, Array]:
    """Return the log probabilities below and above, given the one that `upper` names."""
    other = log1mexp(log_tail)
    return jnp.where(upper, other, log_tail), jnp.where(upper, log_tail, other)


def gamma_log_tails(shape: Array, x: Array) -> tuple[Array, Array]:
    """Return the logs of the lower and upper regularised incomplete gamma functions."""
    upper = x > shape + 1
    large = jnp.where(upper, x, 1)

    def numerators(m: Array) -> tuple[Array, Array]:
        n = shape + 2 * m
        odd = jnp.where(upper, (m + 1 - shape) / large, -(shape + m) * x / (n * (n + 1)))
        return odd, (m + 1) * jnp.where(upper, 1 / large, x / ((n + 1) * (n + 2)))

    front = shape * log_positive(x) - x - gammaln(shape) - jnp.log(jnp.where(upper, x, shape))
    return both_tails(front - _log_fraction(numerators, front), upper)


def beta_log_tails(a: Array, b: Array, log_x: Array, log_1mx: Array) -> tuple[Array, Array]:
    """Return the logs of the regularised incomplete beta function and of its complement."""
    front = a * log_x + b * log_1mx + gammaln(a + b) - gammaln(a) - gammaln(b)
    upper = jnp.exp(log_x) > (a + 1) / (a + b + 2)
    a, b = jnp.where(upper, b, a), jnp.where(upper, a, b)
    x = jnp.exp(jnp.where(upper, log_1mx, log_x))

    def numerators(m: Array) -> tuple[Array, Array]:
        n = a + 2 * m
        odd = -(a + m) * (a + b + m) * x / (n * (n + 1))
        return odd, (m + 1) * (b - m - 1) * x / ((n + 1) * (n + 2))

    return both_tails(front - jnp.log(a) - _log_fraction(numerators, front), upper)
