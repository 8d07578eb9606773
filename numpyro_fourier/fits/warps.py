"""Monotone transforms that NumPyro lacks, from which the fits build base distributions."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform


class _Warp(Transform):
    """An increasing transform with one scalar parameter."""

    sign = 1

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter

    def tree_flatten(self) -> tuple:
        return (self.parameter,), (("parameter",), {})

    def eq(self, other: object, static: bool = False) -> Any:
        if not isinstance(other, type(self)):
            return False
        if static:
            return self.parameter is other.parameter
        return jnp.array_equal(self.parameter, other.parameter)


# The formulas take NumPy or jax.numpy as ``xp``, so that a fit and its distribution share them.
def sinh_warped(x: Any, skew: Any, xp: Any) -> Any:
    return 2 * xp.cosh(x / 2 + skew) * xp.sinh(x / 2) / xp.cosh(skew)


def sinh_unwarped(y: Any, skew: Any, xp: Any) -> Any:
    return xp.arcsinh(y * xp.cosh(skew) + xp.sinh(skew)) - skew


def _log_cosh(x: Any, xp: Any) -> Any:
    # Unlike abs(x), a branch keeps the second derivative right at zero.
    size = xp.where(x < 0, -x, x)
    return size + xp.log1p(xp.exp(-2 * size)) - math.log(2)


def sinh_log_slope(x: Any, skew: Any, xp: Any) -> Any:
    return _log_cosh(x + skew, xp) - _log_cosh(skew, xp)


def skewed(x: Any, skew: Any, xp: Any) -> Any:
    return 2 * sinh_warped(xp.arcsinh(x / 2), skew, xp)


def unskewed(y: Any, skew: Any, xp: Any) -> Any:
    return 2 * xp.sinh(sinh_unwarped(y / 2, skew, xp))


def skew_log_slope(x: Any, skew: Any, xp: Any) -> Any:
    angle = xp.arcsinh(x / 2)
    return sinh_log_slope(angle, skew, xp) - _log_cosh(angle, xp)


class SinhTransform(_Warp):
    """y = (sinh(x + skew) - sinh(skew)) / cosh(skew), which has slope 1 at the origin."""

    def __call__(self, x: Any) -> jax.Array:
        return sinh_warped(x, self.parameter, jnp)

    def _inverse(self, y: Any) -> jax.Array:
        return sinh_unwarped(y, self.parameter, jnp)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        return sinh_log_slope(x, self.parameter, jnp)


class SkewTransform(_Warp):
    """y = x + tanh(skew) (sqrt(4 + x^2) - 2), which stretches one tail and squeezes the other.

    A strong skew turns a logistic distribution into nearly an exponential one, edge and all.
    """

    def __call__(self, x: Any) -> jax.Array:
        return skewed(x, self.parameter, jnp)

    def _inverse(self, y: Any) -> jax.Array:
        return unskewed(y, self.parameter, jnp)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        return skew_log_slope(x, self.parameter, jnp)


class OddsTransform(_Warp):
    """Multiplies the odds x / (1 - x) by a ratio, with a finite slope at both ends of [0, 1]."""

    domain = codomain = constraints.unit_interval

    def __call__(self, x: Any) -> jax.Array:
        return self.parameter * x / (self.parameter * x + (1 - x))

    def _inverse(self, y: Any) -> jax.Array:
        return y / (y + self.parameter * (1 - y))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        return jnp.log(self.parameter) - 2 * jnp.log(self.parameter * x + (1 - x))
