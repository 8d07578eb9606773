"""Two monotone transforms that NumPyro lacks, from which the fits build base distributions."""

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


class SinhTransform(_Warp):
    """y = (sinh(x + skew) - sinh(skew)) / cosh(skew), which has slope 1 at the origin."""

    def __call__(self, x: Any) -> jax.Array:
        return 2 * jnp.cosh(x / 2 + self.parameter) * jnp.sinh(x / 2) / jnp.cosh(self.parameter)

    def _inverse(self, y: Any) -> jax.Array:
        skew = self.parameter
        return jnp.arcsinh(y * jnp.cosh(skew) + jnp.sinh(skew)) - skew

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        skew = self.parameter
        return jnp.logaddexp(x + skew, -x - skew) - jnp.logaddexp(skew, -skew)


class OddsTransform(_Warp):
    """Multiplies the odds x / (1 - x) by a ratio, with a finite slope at both ends of [0, 1]."""

    domain = codomain = constraints.unit_interval

    def __call__(self, x: Any) -> jax.Array:
        return self.parameter * x / (self.parameter * x + (1 - x))

    def _inverse(self, y: Any) -> jax.Array:
        return y / (y + self.parameter * (1 - y))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        return jnp.log(self.parameter) - 2 * jnp.log(self.parameter * x + (1 - x))
