"""Fleishman's cubic, which gives a normal a skew and heavier tails."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from numpyro.distributions import constraints, transforms

_LEAST = 1e-6  # cubic coefficient, below which the closed form of the root would cancel


class CubicTransform(transforms.Transform):
    """``x + square * x^2 + cube * x^3``, which rises if ``3 * cube > square^2``, or both are 0."""

    domain = codomain = constraints.real
    sign = 1

    def __init__(self, square: Any, cube: Any) -> None:
        self.square, self.cube = square, cube

    def __call__(self, x: Any) -> Array:
        return x * (1 + x * (self.square + x * self.cube))

    def _derivative(self, x: Any) -> Array:
        return 1 + x * (2 * self.square + 3 * x * self.cube)

    def _inverse(self, y: Any) -> Array:
        a, c = lax.stop_gradient((self.square, jnp.maximum(self.cube, _LEAST)))
        # About its inflection the cubic is odd, and Cardano's formula has one real root.
        middle = -a / (3 * c)
        width = jnp.sqrt((1 + a * middle) / (3 * c))
        t = (lax.stop_gradient(y) - middle * (1 + 2 * a * middle / 3)) / (2 * c * width**3)
        root = jnp.exp(jnp.log(jnp.abs(t) + jnp.sqrt(1 + t * t)) / 3)
        x = middle + jnp.sign(t) * width * (root - 1 / root)
        # Newton's steps undo the rounding, and carry the first and second derivatives.
        for _ in range(2):
            x = x - (self(x) - y) / self._derivative(x)
        return x

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return jnp.log(self._derivative(x))

    def tree_flatten(self) -> Any:
        return (self.square, self.cube), (("square", "cube"), {})
