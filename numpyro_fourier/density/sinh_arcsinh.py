"""Jones and Pewsey's transform, which gives a normal a skew and a tail weight."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints, transforms


class SinhArcsinhTransform(transforms.Transform):
    """``sinh(tail * arcsinh(x) + skew)``. A ``tail`` above 1 is heavier than the normal's."""

    domain = codomain = constraints.real
    sign = 1

    def __init__(self, skew: Any, tail: Any) -> None:
        self.skew, self.tail = skew, tail

    def __call__(self, x: Any) -> Array:
        return jnp.sinh(self.tail * jnp.arcsinh(x) + self.skew)

    def _inverse(self, y: Any) -> Array:
        return jnp.sinh((jnp.arcsinh(y) - self.skew) / self.tail)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return jnp.log(self.tail) + (jnp.log1p(y**2) - jnp.log1p(x**2)) / 2

    def tree_flatten(self) -> Any:
        return (self.skew, self.tail), (("skew", "tail"), {})
