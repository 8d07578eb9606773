"""Monotone transforms that NumPyro lacks, from which the fits build base distributions."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

# Below this, softplus(x) is exp(x) to every digit, even once multiplied by a sharpness.
_LINEAR = -60.0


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


def _halves(x: Any, sharpness: Any, xp: Any) -> tuple[Any, Any]:
    """The sharpness, divided in the ratio exp(x). Neither part is quite zero."""
    return tuple(sharpness / (1 + xp.exp(xp.clip(side * x, -30, 30))) for side in (-1, 1))


def _plateau_width(sharpness: Any, xp: Any) -> Any:
    """The plateau's standard deviation, in units of the logistic's."""
    return xp.sqrt(1 + (sharpness / (2 * math.pi)) ** 2)


def flattened(x: Any, sharpness: Any, xp: Any) -> Any:
    below, above = _halves(x, sharpness, xp)
    edges = xp.log(xp.expm1(-below) / xp.expm1(-above) * (above / below))
    return (x + sharpness * xp.tanh(x / 2) / 2 + edges) / _plateau_width(sharpness, xp)


def unflattened(y: Any, sharpness: Any, xp: Any) -> Any:
    # By symmetry, work on the lower side, where the cdf keeps its digits.
    low = xp.where(y > 0, -y, y) * _plateau_width(sharpness, xp)
    s = low + sharpness / 2 + xp.log(-xp.expm1(-sharpness)) - xp.logaddexp(0, low - sharpness / 2)
    near = xp.maximum(s, _LINEAR)
    log_cdf = xp.log(xp.logaddexp(0, near) / sharpness) + (s - near)
    x = log_cdf - xp.log1p(-xp.exp(log_cdf))
    return xp.where(y > 0, -x, x)


def plateau_log_slope(x: Any, sharpness: Any, xp: Any) -> Any:
    below, above = _halves(x, sharpness, xp)
    terms = -1 / xp.expm1(-below) - 1 / xp.expm1(-above) - 1
    return xp.log(below * terms * above / sharpness / _plateau_width(sharpness, xp))


def _powered(x: Any, power: Any, xp: Any) -> Any:
    """The logit at which a logistic's upper tail is this power of what it is at x."""
    near = xp.maximum(x, _LINEAR)
    hazard = power * xp.logaddexp(0, near)
    return hazard + xp.log(-xp.expm1(-hazard)) + (x - near)


def _edge_width(sharpness: Any, xp: Any) -> Any:
    """About the standard deviation after ``_powered``, in units of the logistic's."""
    return xp.sqrt(1 + 3 * (sharpness / math.pi) ** 2)


def edged(x: Any, sharpness: Any, xp: Any) -> Any:
    return (_powered(x, sharpness, xp) - sharpness) / _edge_width(sharpness, xp)


def unedged(y: Any, sharpness: Any, xp: Any) -> Any:
    return _powered(y * _edge_width(sharpness, xp) + sharpness, 1 / sharpness, xp)


def edge_log_slope(x: Any, sharpness: Any, xp: Any) -> Any:
    near = xp.maximum(x, _LINEAR)
    rise = -xp.expm1(-sharpness * xp.logaddexp(0, near))
    return xp.log(sharpness / _edge_width(sharpness, xp) / rise) - xp.logaddexp(0, -near)


class RealWarp(_Warp):
    """A warp of the real line, from formulas for itself, its inverse and the log of its slope."""

    formulas: tuple[Callable, Callable, Callable]

    def __call__(self, x: Any) -> jax.Array:
        return self.formulas[0](x, self.parameter, jnp)

    def _inverse(self, y: Any) -> jax.Array:
        return self.formulas[1](y, self.parameter, jnp)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        return self.formulas[2](x, self.parameter, jnp)


class SinhTransform(RealWarp):
    """y = (sinh(x + skew) - sinh(skew)) / cosh(skew), which has slope 1 at the origin."""

    formulas = sinh_warped, sinh_unwarped, sinh_log_slope


class SkewTransform(RealWarp):
    """y = x + tanh(skew) (sqrt(4 + x^2) - 2), which stretches one tail and squeezes the other."""

    formulas = skewed, unskewed, skew_log_slope


class PlateauTransform(RealWarp):
    """Turns a logistic variable into its sum with a uniform one, ``parameter`` times as wide.

    The result keeps the logistic's variance, and has a flat top between two soft edges.
    """

    formulas = flattened, unflattened, plateau_log_slope


class EdgeTransform(RealWarp):
    """Turns a logistic variable into an exponential one with a soft edge.

    The density rises ``parameter`` times as fast as it falls.
    """

    formulas = edged, unedged, edge_log_slope


class MirroredEdgeTransform(RealWarp):
    """The same, with the edge above."""

    formulas = (
        lambda x, sharpness, xp: -edged(-x, sharpness, xp),
        lambda y, sharpness, xp: -unedged(-y, sharpness, xp),
        lambda x, sharpness, xp: edge_log_slope(-x, sharpness, xp),
    )


class OddsTransform(_Warp):
    """Multiplies the odds x / (1 - x) by a ratio, with a finite slope at both ends of [0, 1]."""

    domain = codomain = constraints.unit_interval

    def __call__(self, x: Any) -> jax.Array:
        return self.parameter * x / (self.parameter * x + (1 - x))

    def _inverse(self, y: Any) -> jax.Array:
        return y / (y + self.parameter * (1 - y))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        return jnp.log(self.parameter) - 2 * jnp.log(self.parameter * x + (1 - x))
